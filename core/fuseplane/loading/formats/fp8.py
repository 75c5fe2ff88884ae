"""`fp8`: one scale for each projection, as AutoFP8 writes it, or one for each block, as DeepSeek and Qwen do."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from fuseplane.backend import LinearTensors, Projection, QuantScheme, TensorStore, WeightScheme
from fuseplane.backend.formats import FLOAT_TYPES
from fuseplane.loading.formats import tensors
from fuseplane.loading.formats.base import MIN_GROUP_SIZE, AnyCase, ConfiguredFormat, FormatConfig, Unsupported
from fuseplane.loading.formats.names import transformers_list


class Fp8Config(FormatConfig):
    activation_scheme: Annotated[Literal["dynamic", "static"], AnyCase] = "dynamic"
    fmt: Annotated[Literal["e4m3", "e4m3fn", "float8_e4m3fn", "fp8_e4m3"], AnyCase] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    expert_dtype: Literal["fp8"] = "fp8"
    weight_block_size: tuple[PositiveInt, Annotated[int, Field(ge=MIN_GROUP_SIZE)]] | None = None
    ignored_layers: tuple[str, ...] = ()
    modules_to_not_convert: tuple[str, ...] = ()
    modules_to_convert: Unsupported = None


class Fp8Format(ConfiguredFormat):
    names = ("fp8",)
    config_type = Fp8Config

    def __init__(self, values: Mapping[str, Any]) -> None:
        config = Fp8Config.model_validate(values)
        rows, size = config.weight_block_size or (None, None)
        self._exponents = config.scale_fmt == "ue8m0"
        activations = QuantScheme("fp8", "group" if size else "token", size, self._exponents)
        if config.activation_scheme == "static":
            activations = QuantScheme("fp8", "static")
        self._scheme = WeightScheme("fp8", size, rows, activations=activations)
        self._ignored = transformers_list(config.ignored_layers + config.modules_to_not_convert)

    def scheme(self, projection: Projection) -> WeightScheme | None:
        quantized = projection.role in ("linear", "expert") and projection.name not in self._ignored
        return self._scheme if quantized else None

    def check(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> None:
        store.check(f"{projection.name}.weight", (projection.width, projection.in_features), dtypes=("F8_E4M3",))
        dtypes = (*FLOAT_TYPES, "F8_E8M0", "U8") if self._exponents else FLOAT_TYPES
        store.check(_scale_name(store, projection, scheme), *tensors.scale_shapes(projection, scheme), dtypes=dtypes)
        if tensors.has_input_scale(scheme):
            store.check(_input_scale_name(store, projection), *tensors.SCALAR_SHAPES)

    def read(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> LinearTensors:
        scales = tensors.read_finite(store, _scale_name(store, projection, scheme))
        is_static = tensors.has_input_scale(scheme)
        return LinearTensors(
            store.read(f"{projection.name}.weight"),
            scales=tensors.per_row(scales.float(), projection, scheme),
            input_scale=tensors.read_scalar(store, _input_scale_name(store, projection)) if is_static else None,
        )


def _scale_name(store: TensorStore, projection: Projection, scheme: WeightScheme) -> str:
    """Despite its name, `weight_scale_inv` multiplies too."""
    kinds = ("weight_scale_inv", "weight_scale")
    return _either(store, projection, *(kinds if scheme.group_size else kinds[::-1]))


def _input_scale_name(store: TensorStore, projection: Projection) -> str:
    return _either(store, projection, "input_scale", "activation_scale")


def _either(store: TensorStore, projection: Projection, usual: str, other: str) -> str:
    return f"{projection.name}.{other if f'{projection.name}.{other}' in store else usual}"
