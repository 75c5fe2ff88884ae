"""Quantisation schemes, as plain data. Every scale multiplies to dequantise."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd, lcm
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class QuantScheme:
    """How activations are quantised. `ops.quantize` defines the arithmetic."""

    element: Literal["fp8", "int8", "nvfp4"]
    granularity: Literal["static", "token", "group"]  # NVFP4's is "group", of 16, under one static scale
    group_size: int | None = None
    power_of_two: bool = False  # scales are rounded up to one (UE8M0)
    fnuz: bool = False  # FP8 is e4m3fnuz, not e4m3fn

    @property
    def variant(self) -> str:
        """Its name in the support matrix."""
        return self.element if self.element == "nvfp4" else f"{self.element}_{self.granularity}"

    @property
    def has_static_scale(self) -> bool:
        return self.granularity == "static" or self.element == "nvfp4"


NVFP4_ACTIVATIONS = QuantScheme("nvfp4", "group", 16)


@dataclass(frozen=True)
class WeightScheme:
    """How a weight is quantised, whatever the checkpoint's format. `LinearTensors` gives the layout."""

    element: Literal["int4", "int8", "fp8", "nvfp4", "mxfp4", "uint4", "uint5", "uint6"]
    group_size: int | None = None  # inputs that share a scale; None is a whole row. The last group may be short
    scale_rows: int | None = 1  # outputs that share a scale; None is a whole projection
    scale_dtype: Literal["float32", "float16", "bfloat16"] = "float32"  # holds each scale exactly
    has_zeros: bool = False
    act_order: bool = False
    activations: QuantScheme | None = None  # as the checkpoint was calibrated; a kernel may run weight-only
    skipped_activations: str | None = None  # the element that the checkpoint asks for, where no op can multiply it
    # Only the uint elements have these. They have no zeros, act-order or activation scheme.
    table: tuple[int, ...] | None = None  # uint4: the int8 number that each of the 16 codes stands for
    has_offsets: bool = False  # of `scale_dtype` too
    subgroup_size: int | None = None  # inputs that share an int8 multiplier of their group's scale, and of its offset
    has_column_scales: bool = False

    def __post_init__(self) -> None:
        if not self.is_uint and (self.table or self.has_offsets or self.subgroup_size or self.has_column_scales):
            raise ValueError(f"{self.element} has no table, offsets, subgroups or column scales; choose a uint element")
        if self.is_uint and (self.has_zeros or self.act_order or self.activations):
            raise ValueError(f"{self.element} has no zeros, act-order or activation scheme; choose int4 or int8")
        if self.table and (
            self.bits != 4 or len(self.table) != 16 or not -128 <= min(self.table) <= max(self.table) < 128
        ):
            raise ValueError("a table gives an int8 number for each of uint4's 16 codes")
        if (self.group_size or 0) % (self.subgroup_size or 1):
            raise ValueError(f"subgroups of {self.subgroup_size} do not divide groups of {self.group_size}")

    @property
    def is_uint(self) -> bool:
        return self.element.startswith("uint")

    @property
    def bits(self) -> int:
        return int(self.element[-1])

    @property
    def levels(self) -> tuple[int, ...]:
        """What each code of a uint element stands for. Without a table or offsets, the middle code is 0."""
        first = 0 if self.has_offsets else -(1 << self.bits - 1)
        return self.table or tuple(range(first, first + (1 << self.bits)))

    @property
    def cut_unit(self) -> int:
        """A weight's inputs can be divided at multiples of this."""
        sizes = (self.group_size, self.subgroup_size, self.activations and self.activations.group_size)
        return lcm(8 // gcd(8, self.bits), *(size for size in sizes if size))

    def num_groups(self, in_features: int) -> int:
        return -(-in_features // (self.group_size or in_features))

    def row_bytes(self, in_features: int) -> int:
        subgroups = -(-in_features // self.subgroup_size) if self.subgroup_size else 0
        groups = self.num_groups(in_features)
        scales = groups * {"float32": 4}.get(self.scale_dtype, 2) + subgroups
        return in_features * self.bits // 8 + scales * (1 + self.has_offsets) + groups * self.has_zeros

    def __str__(self) -> str:
        size = self.subgroup_size or self.group_size
        groups = f" in groups of {size}" if size and "fp4" not in self.element else ""
        return f"{self.element}{groups}" + (f" with {self.activations.variant} activations" if self.activations else "")


@dataclass(frozen=True)
class LinearTensors:
    """One projection in host memory, in the same layout from every format. `ops.dequantize_weight` defines its value.

    | element | weight | scales |
    |---|---|---|
    | none | [width, in] of the activations' type | |
    | int8 | [width, in] int8 | float32 |
    | int4 | [width, in / 2] uint8: codes 0 to 15, the even input in the low nibble | float32 |
    | fp8 | [width, in] float8_e4m3fn | float32 |
    | nvfp4 | [width, in / 2] uint8: E2M1 codes, packed like int4's | float8_e4m3fn |
    | mxfp4 | the same | uint8: the exponent of 2, plus 127 |
    | uint4, uint5, uint6 | the same: each code's low four bits | float32, of either sign |

    `scales`, `zeros` and `offsets` are always [width, groups]: a scale that several rows share is repeated.
    A uint weight is `(levels[code] * scale * sub_scale + offset * sub_offset) * column_scale`, less what it lacks.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None  # int16, subtracted from the codes. Without them, 8 for int4 and 0 for int8
    global_scale: float = 1.0  # NVFP4's second level
    order: torch.Tensor | None = None  # act-order, int32: the weight's column c, sorted by group, is input order[c]
    input_scale: float | None = None  # if the scheme's activations have a static scale
    high_bits: torch.Tensor | None = None  # [width, in * (bits - 4) / 8] uint8, the first input in the lowest bits
    offsets: torch.Tensor | None = None  # float32
    sub_scales: torch.Tensor | None = None  # [width, subgroups] int8
    sub_offsets: torch.Tensor | None = None  # the same
    column_scales: torch.Tensor | None = None  # [in] float32. Projections that are merged must have the same ones
