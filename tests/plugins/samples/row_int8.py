"""A plugin that adds a checkpoint format: int8 codes, with a scale for each row."""

from collections.abc import Mapping
from typing import Any

from fuseplane.backend import (
    CheckpointError,
    CheckpointFormat,
    LinearTensors,
    Projection,
    TensorStore,
    WeightScheme,
    hookimpl,
)

FUSEPLANE_INTERFACE = 1


class RowInt8(CheckpointFormat):
    names = ("row_int8",)

    def scheme(self, projection: Projection) -> WeightScheme | None:
        return WeightScheme("int8") if projection.role == "linear" else None

    def check(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> None:
        store.check(f"{projection.name}.codes", (projection.width, projection.in_features), dtypes=("I8",))
        store.check(f"{projection.name}.steps", (projection.width, 1), dtypes=("F32",))

    def read(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> LinearTensors:
        return LinearTensors(store.read(f"{projection.name}.codes"), scales=store.read(f"{projection.name}.steps"))


@hookimpl
def fuseplane_checkpoint_format(method: str, config: Mapping[str, Any]) -> CheckpointFormat | None:
    if method != "row_int8":
        return None
    if config.get("bits", 8) != 8:
        raise CheckpointError(f"bits={config['bits']} is not supported; choose a checkpoint with 8")
    return RowInt8()
