"""Quantised activations, and the value of quantised weights. Scales are float32 and multiply to dequantise."""

from typing import Any

import torch
from torch import Tensor

from fuseplane.backend import LinearTensors, PackedLinear, QuantScheme, TensorSpec, WeightScheme
from fuseplane.ops.define import op

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def code_dtype(scheme: QuantScheme) -> torch.dtype:
    if scheme.element == "fp8":
        return torch.float8_e4m3fnuz if scheme.fnuz else torch.float8_e4m3fn
    return torch.int8 if scheme.element == "int8" else torch.uint8


def code_range(scheme: QuantScheme) -> float:
    """The largest magnitude that is written."""
    return {"fp8": 224.0 if scheme.fnuz else 448.0, "int8": 127.0, "nvfp4": 6.0}[scheme.element]


def quantized_specs(x: TensorSpec, scheme: QuantScheme, **_: Any) -> tuple[TensorSpec, TensorSpec]:
    """The shape rule of `quantize`, and of each fused op that ends in it."""
    is_fp4 = scheme.element == "nvfp4"
    groups = 0 if scheme.granularity == "static" else -(-x.width // (scheme.group_size or x.width))
    return (
        TensorSpec(x.rows, (x.width // 2 if is_fp4 else x.width,), code_dtype(scheme)),
        TensorSpec(x.rows, (groups,), torch.float8_e4m3fn if is_fp4 else torch.float32),
    )


@op(shape=quantized_specs)
def quantize(x: Tensor, scheme: QuantScheme, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes, and a scale for each group of each row: none if the scheme is static. `scale` is the static one."""
    values, limit = x.float(), code_range(scheme)
    if scheme.granularity == "static":
        assert scale is not None
        return _cast(values / scale, scheme), values.new_empty(x.shape[0], 0)  # `len` would fix the rows for Inductor
    size = scheme.group_size or x.shape[1]
    peaks = torch.nn.functional.pad(values, (0, -x.shape[1] % size)).unflatten(1, (-1, size)).abs().amax(-1)
    if scheme.element == "nvfp4":
        assert scale is not None
        scales = (peaks / limit / scale).clamp(max=448).to(torch.float8_e4m3fn)
        steps = spread(scales.float() * scale, size, x.shape[1])
        return pack_nibbles(to_e2m1(torch.where(steps > 0, values / steps, 0))), scales
    scales = (peaks / limit).clamp(min=1 / (512 * limit))
    if scheme.power_of_two:
        mantissa, exponent = torch.frexp(scales)
        scales = torch.ldexp(torch.ones_like(scales), exponent - (mantissa == 0.5).int())
    return _cast(values / spread(scales, size, x.shape[1]), scheme), scales


@op(shape=lambda codes, weight, out_dtype, **_: TensorSpec(codes.rows, (weight.out_features,), out_dtype))
def quantized_linear(
    codes: Tensor,
    scales: Tensor,
    weight: PackedLinear,
    scheme: QuantScheme,
    scale: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    return weight.on_quantized(codes, scales, scale, out_dtype)


def dequantize(codes: Tensor, scales: Tensor, scheme: QuantScheme, scale: Tensor | None = None) -> Tensor:
    """What the results of `quantize` stand for, in float32."""
    values = from_e2m1(unpack_nibbles(codes)) if scheme.element == "nvfp4" else codes.float()
    if scheme.granularity != "static":
        values = values * spread(scales.float(), scheme.group_size, values.shape[1])
    return values if scale is None else values * scale


def dequantize_weight(
    tensors: LinearTensors, scheme: WeightScheme | None, rows: slice | Tensor = slice(None)
) -> Tensor:
    """Some rows of the weight in float32, with the inputs in their own order."""
    codes = tensors.weight[rows]
    if scheme is None:
        return codes.float()
    assert tensors.scales is not None
    if scheme.is_uint:
        return _dequantize_uint(tensors, scheme, rows)
    codes = unpack_nibbles(codes) if scheme.bits == 4 else codes
    values, scales = from_e2m1(codes) if "fp4" in scheme.element else codes.float(), tensors.scales[rows].float()
    if tensors.zeros is not None:
        values = values - spread(tensors.zeros[rows], scheme.group_size, values.shape[1])
    elif scheme.element == "int4":
        values = values - 8
    scales = torch.exp2(scales - 127) if scheme.element == "mxfp4" else scales * tensors.global_scale
    values = values * spread(scales, scheme.group_size, values.shape[1])
    return values if tensors.order is None else values[:, tensors.order.argsort()]


def _dequantize_uint(tensors: LinearTensors, scheme: WeightScheme, rows: slice | Tensor) -> Tensor:
    codes = unpack_nibbles(tensors.weight[rows])
    width = codes.shape[1]

    def factors(of_groups: Tensor | None, of_subgroups: Tensor | None) -> Tensor:
        assert of_groups is not None
        each = spread(of_groups[rows], scheme.group_size, width)
        return each if of_subgroups is None else each * spread(of_subgroups[rows], scheme.subgroup_size, width)

    if tensors.high_bits is not None:
        codes = codes | unpack_bits(tensors.high_bits[rows], scheme.bits - 4) << 4
    levels = torch.tensor(scheme.levels, dtype=torch.float32, device=codes.device)
    values = levels[codes.int()] * factors(tensors.scales, tensors.sub_scales)
    if scheme.has_offsets:
        values = values + factors(tensors.offsets, tensors.sub_offsets)
    return values if tensors.column_scales is None else values * tensors.column_scales


def spread(per_group: Tensor, group_size: int | None, width: int) -> Tensor:
    """[rows, groups], repeated so that it broadcasts over [rows, width]."""
    return per_group if per_group.shape[1] == 1 else per_group.repeat_interleave(group_size or width, 1)[:, :width]


def pack_nibbles(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Codes of 1 or 2 bits, as `LinearTensors.high_bits` has them."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return (codes.to(torch.uint8).unflatten(-1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def to_e2m1(values: Tensor) -> Tensor:
    """The nearest code, or at a tie the even one. The sign is bit 3."""
    size = values.abs()
    codes = torch.zeros_like(values, dtype=torch.uint8)
    for code in range(1, len(E2M1)):
        middle = (E2M1[code - 1] + E2M1[code]) / 2
        codes = codes + (size > middle if code % 2 else size >= middle)
    return codes | (values < 0).to(torch.uint8) << 3


def from_e2m1(codes: Tensor) -> Tensor:
    return torch.tensor([*E2M1, *(-size for size in E2M1)], device=codes.device)[codes.int()]


def _cast(values: Tensor, scheme: QuantScheme) -> Tensor:
    limit = code_range(scheme)
    return (values.round() if scheme.element == "int8" else values).clamp(-limit, limit).to(code_dtype(scheme))
