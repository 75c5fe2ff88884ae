"""What `fuseplane quantize` saves where no other engine's format can hold the scheme (docs/quantization.md)."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator
from torch import Tensor

from fuseplane.backend import LinearTensors, Projection, TensorStore, WeightScheme
from fuseplane.errors import CheckpointError
from fuseplane.loading.formats.base import ConfiguredFormat, FormatConfig, fitted
from fuseplane.loading.formats.tensors import damaged, read_finite

VERSION = 1
_GROUP = 32


def _known_version(version: int) -> int:
    if version != VERSION:
        raise ValueError(f"version={version} is not the {VERSION} that this Fuseplane reads; upgrade Fuseplane")
    return version


class Group(FormatConfig):
    element: Literal["uint4", "uint5", "uint6", "int8"]
    table: tuple[int, ...] | None = None
    has_column_scales: bool = False
    modules: tuple[str, ...]

    def scheme(self) -> WeightScheme:
        sizes: dict[str, Any] = {"group_size" if self.element == "int8" else "subgroup_size": _GROUP}
        try:
            return WeightScheme(**self.model_dump(exclude={"modules"}), **sizes, scale_dtype="bfloat16")
        except ValueError as error:
            raise CheckpointError(str(error)) from None


class MixedConfig(FormatConfig):
    version: Annotated[int, AfterValidator(_known_version)]
    groups: tuple[Group, ...]


class MixedFormat(ConfiguredFormat):
    names = ("fuseplane",)
    config_type = MixedConfig

    def __init__(self, config: MixedConfig) -> None:
        self._schemes: dict[str, WeightScheme] = {}
        for group in config.groups:
            self._schemes |= dict.fromkeys(group.modules, group.scheme())

    def scheme(self, projection: Projection) -> WeightScheme | None:
        scheme = self._schemes.get(_any_expert(projection.name))
        return scheme and fitted(scheme, projection, _GROUP)

    def check(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> None:
        for kind, (shape, dtype) in _layout(projection, scheme).items():
            store.check(f"{projection.name}.{kind}", shape, dtypes=(dtype,))

    def read(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> LinearTensors:
        found: dict[str, Any] = {}
        for kind, (_, dtype) in _layout(projection, scheme).items():
            name = f"{projection.name}.{kind}"
            found[kind] = store.read(name) if dtype in ("U8", "I8") else read_finite(store, name).float()
            if kind == "column_scales" and found[kind].min() <= 0:
                raise damaged(store, name, "holds a scale that is not positive")
        return LinearTensors(found.pop("codes"), **found)

    def allows_unchecked(self, kind: str) -> bool:
        return False


def stored_tensors(tensors: LinearTensors, projection: Projection, scheme: WeightScheme) -> dict[str, Tensor]:
    assert tensors.scales is not None
    fields = vars(tensors) | {"codes": tensors.weight, "scales": tensors.scales.to(torch.bfloat16)}
    return {kind: fields[kind] for kind in _layout(projection, scheme)}


def stored_config(schemes: Mapping[str, WeightScheme]) -> dict[str, Any]:
    modules: dict[WeightScheme, set[str]] = {}
    for name, scheme in schemes.items():
        modules.setdefault(scheme, set()).add(_any_expert(name))
    groups = [Group.model_validate(vars(scheme) | {"modules": sorted(names)}) for scheme, names in modules.items()]
    return {"quant_method": "fuseplane", **MixedConfig(version=VERSION, groups=tuple(groups)).model_dump()}


def _any_expert(name: str) -> str:
    return re.sub(r"\.experts\.\d+\.", ".experts.*.", name)


def _layout(projection: Projection, scheme: WeightScheme) -> dict[str, tuple[tuple[int, ...], str]]:
    rows, width = projection.width, projection.in_features
    if scheme.element == "int8":
        return {"codes": ((rows, width), "I8"), "scales": ((rows, width // _GROUP), "BF16")}
    return {
        "codes": ((rows, width // 2), "U8"),
        "scales": ((rows, 1), "BF16"),
        "sub_scales": ((rows, width // _GROUP), "I8"),
        **({"high_bits": ((rows, width * (scheme.bits - 4) // 8), "U8")} if scheme.bits > 4 else {}),
        **({"column_scales": ((width,), "F32")} if scheme.has_column_scales else {}),
    }
