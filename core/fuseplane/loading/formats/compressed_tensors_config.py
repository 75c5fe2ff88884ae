"""compressed-tensors' configuration, and the schemes that it describes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from fuseplane.backend import QuantScheme, WeightScheme
from fuseplane.backend.quantization import NVFP4_ACTIVATIONS
from fuseplane.errors import CheckpointError
from fuseplane.loading.formats.base import MIN_GROUP_SIZE, AnyCase, CacheSchemeByName, FormatConfig, Unsupported

# The storage formats that can hold each element. One that has "pack" in its name stores `weight_packed`.
_STORAGE = {
    "fp8": ("float-quantized", "naive-quantized"),
    "int8": ("int-quantized", "pack-quantized", "naive-quantized"),
    "int4": ("pack-quantized",),
    "nvfp4": ("nvfp4-pack-quantized",),
}
_Element = Literal["fp8", "int8", "int4", "nvfp4"]
_ELEMENTS: dict[tuple[str, int], _Element] = {
    ("float", 8): "fp8",
    ("int", 8): "int8",
    ("int", 4): "int4",
    ("float", 4): "nvfp4",
}


def _split_block(value: Any) -> Any:
    return value.split("x") if isinstance(value, str) else value


class Arguments(FormatConfig):
    """How one tensor is quantised."""

    num_bits: Literal[4, 8] = 8
    type: Annotated[Literal["int", "float"], AnyCase] = "int"
    symmetric: bool = True
    group_size: Annotated[int, Field(ge=-1)] | None = None
    strategy: Annotated[Literal["tensor", "channel", "group", "block", "token", "tensor_group"] | None, AnyCase] = None
    block_structure: Annotated[tuple[PositiveInt, PositiveInt] | None, BeforeValidator(_split_block)] = None
    dynamic: bool | Literal["local"] = False
    actorder: Annotated[Literal["group", "dynamic", "weight", "static", True, False], AnyCase] = False

    @property
    def element(self) -> _Element:
        return _ELEMENTS[self.type, self.num_bits]

    @property
    def granularity(self) -> str:
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")

    @property
    def is_nvfp4(self) -> bool:
        return (self.element, self.granularity, self.group_size) == ("nvfp4", "tensor_group", 16) and self.symmetric

    def __str__(self) -> str:
        fields = {"num_bits", "type", "strategy", "group_size", "block_structure", "symmetric", "dynamic"}
        return ", ".join(f"{name}={value}" for name, value in self if name in fields and value is not None)


class Group(FormatConfig):
    targets: tuple[str, ...]
    weights: Arguments | None = None
    input_activations: Arguments | None = None
    output_activations: Unsupported = None
    format: str | None = None

    def scheme(self) -> WeightScheme | None:
        if (weights := self.weights) is None:
            return None
        activations = self._activations(weights)
        if weights.is_nvfp4 and not weights.dynamic:
            return WeightScheme("nvfp4", 16, scale_dtype="bfloat16", activations=activations)
        sharing: dict[str, tuple[int | None, int | None]] = {
            "tensor": (None, None),
            "channel": (1, None),
            "group": (1, weights.group_size or 0),
            "block": weights.block_structure or (1, 0),
        }
        rows, size = sharing.get(weights.granularity, (1, 0))
        is_odd_float = weights.type == "float" and (weights.num_bits == 4 or not weights.symmetric)
        if is_odd_float or weights.dynamic or (size is not None and size < MIN_GROUP_SIZE):
            raise CheckpointError(
                f"weights with {weights} are not supported; choose NVFP4, or else symmetric FP8, int8 or int4 "
                f"by tensor, by channel or in groups of {MIN_GROUP_SIZE} or more"
            )
        return WeightScheme(
            weights.element,
            size,
            rows,
            has_zeros=not weights.symmetric,
            act_order=weights.granularity == "group" and weights.actorder in ("group", "dynamic", True),
            activations=activations,
        )

    def is_packed(self, default_format: str) -> bool:
        assert self.weights is not None
        element, storage = self.weights.element, self.format or default_format
        if storage == "mixed-precision":  # with no format of the group's own, the writer chose by these rules
            return element in ("int4", "nvfp4") or (element == "int8" and self.input_activations is None)
        if storage not in _STORAGE[element]:
            raise CheckpointError(
                f"format={storage} is not supported for {element} weights; save them as {_STORAGE[element][0]}"
            )
        return "pack" in storage

    def _activations(self, weights: Arguments) -> QuantScheme | None:
        if (inputs := self.input_activations) is None:
            return None
        element = inputs.element
        if element == weights.element and inputs.is_nvfp4 and inputs.dynamic == "local":
            return NVFP4_ACTIVATIONS
        if element == weights.element and element in ("fp8", "int8") and inputs.symmetric:
            match inputs.granularity, inputs.dynamic:
                case "tensor", False:
                    return QuantScheme(element, "static")
                # One scale for a whole batch would make a request's numbers depend on its neighbours.
                case "token" | "tensor", True:
                    return QuantScheme(element, "token")
                case "group", True if element == "fp8" and inputs.group_size in (64, 128):
                    return QuantScheme(element, "group", inputs.group_size)
        raise CheckpointError(
            f"input_activations with {inputs} are not supported for {weights.element} weights; choose symmetric ones "
            "of the weights' own type (static, by token, or FP8 in groups of 64 or 128), or none"
        )


class CacheScheme(FormatConfig):
    """The scales that go with any other would be misread as those of an FP8 cache."""

    num_bits: Literal[8] = 8
    type: Annotated[Literal["float"], AnyCase]
    strategy: Annotated[Literal["tensor", "attn_head"], AnyCase] = "tensor"
    symmetric: Literal[True] = True


class Sparsity(FormatConfig):
    format: Literal["dense"] = "dense"  # the zeros are stored like any other value


class CompressedTensorsConfig(FormatConfig):
    config_groups: dict[str, Group] = Field(default_factory=dict)
    format: str = "dense"
    ignore: tuple[str, ...] = ()
    kv_cache_scheme: Annotated[CacheScheme | None, CacheSchemeByName] = None
    sparsity_config: Sparsity | None = None
    moe_sparsity_config: Unsupported = None
    transform_config: Unsupported = None
