"""The layout in which our GEMMs read their weights. Vendors' kernels start from it too."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fuseplane.backend import Device, LinearTensors, LinearWeight
from fuseplane_gpu.triton_kernels.operands import fp8_storage

_NEGATIVE_ZERO = 0x80  # of e4m3fn; it is e4m3fnuz's NaN
_REPACKED_BYTES = 32 << 20  # at a time, which bounds the temporaries
_BY_GROUP = ("scales", "zeros", "offsets", "sub_scales", "sub_offsets")


class Unsigned(NamedTuple):
    """What the uint elements add. The tables are [groups or subgroups, outputs]."""

    high_bits: Tensor | None  # [outputs, depth / 8]: those of each word of codes, as `_high_words` describes
    offsets: Tensor | None
    sub_scales: Tensor | None
    sub_offsets: Tensor | None
    column_scales: Tensor | None  # [experts, depth]
    expert_outputs: int


class Weights(NamedTuple):
    """The outputs of all projections, expert by expert. Each projection keeps its own scales."""

    codes: Tensor  # [outputs, stride], as `LinearTensors` has them, or int32 if they are repacked
    scales: Tensor | None  # [groups, outputs]; those of the 4-bit floats stay bytes
    zeros: Tensor | None  # [groups, outputs]
    row_scales: Tensor | None  # [outputs] float32, applied to the sums
    bias: Tensor | None
    stride: int
    depth: int
    num_outputs: int
    shifts: Tensor | None  # of each byte in a word, if each group's scales and zeros are whole 32-bit words
    unsigned: Unsigned | None


class Packed(NamedTuple):
    weights: Weights
    orders: Tensor | None  # act-order: for each projection, the input that each column takes
    input_scales: list[float]  # each projection's static one, in this device's FP8 type


def group_size(spec: LinearWeight) -> int | None:
    """None if scaling each sum is enough."""
    scheme = spec.scheme
    if scheme is None:
        return None
    return scheme.group_size or (spec.in_features if scheme.has_zeros or scheme.is_uint else None)


def pack(spec: LinearWeight, parts: Iterable[LinearTensors], device: Device, repacks: bool = False) -> Packed:
    """If it `repacks`, 4-bit codes whose rows are whole blocks of 32 take the order that `_repacked` describes."""
    num_outputs, first = max(spec.num_experts, 1) * spec.out_features, 0
    fp8_type, factor = fp8_storage(device) if spec.scheme and spec.scheme.element == "fp8" else (None, 1.0)
    whole: dict[str, Tensor] = {}
    orders, input_scales, column_scales = [], [], []
    for part in parts:
        width = len(part.weight)
        for name, tensor in _converted(spec, part, fp8_type, factor).items():
            axis = int(name in _BY_GROUP)
            if name not in whole:
                shape = (*tensor.shape[:axis], num_outputs, *tensor.shape[axis + 1 :])
                whole[name] = torch.empty(shape, dtype=tensor.dtype, device=device.torch_device)
            whole[name].narrow(axis, first, width).copy_(tensor)
        orders.append(part.order)
        column_scales += [] if part.column_scales is None else [part.column_scales]
        input_scales.append((part.input_scale or 0.0) * factor)
        first += width
    codes, others = whole["codes"], (whole.get(name) for name in ("scales", "zeros", "row_scales", "bias"))
    if repacks and spec.scheme and spec.scheme.bits < 8 and spec.in_features % 32 == 0:
        _change_rows(codes, _repacked)
        codes = codes.view(torch.int32)
    unsigned = None
    if spec.scheme and spec.scheme.is_uint:
        if (high_bits := whole.get("high_bits")) is not None:
            _change_rows(high_bits, partial(_high_words, bits=spec.scheme.bits - 4))
            high_bits = high_bits.view(torch.int8 if spec.scheme.bits == 5 else torch.int16)
        by_input = torch.stack(column_scales[:: len(spec.names)]).to(device.torch_device) if column_scales else None
        unsigned = Unsigned._make((high_bits, *map(whole.get, _BY_GROUP[2:]), by_input, spec.out_features))
    has_words = "scales" in whole and num_outputs % 4 == 0
    shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=device.torch_device) if has_words else None
    weights = Weights._make((codes, *others, codes.shape[1], spec.in_features, num_outputs, shifts, unsigned))
    if all(order is None for order in orders):
        return Packed(weights, None, input_scales)
    assert spec.num_experts or len(orders) == 1
    stacked = torch.stack([torch.arange(spec.in_features) if order is None else order for order in orders])
    return Packed(weights, stacked.to(device.torch_device, torch.int32), input_scales)


def _change_rows(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    for rows in tensor.split(max(1, _REPACKED_BYTES // tensor.shape[1])):
        rows.copy_(change(rows))


def _high_words(packed: Tensor, bits: int) -> Tensor:
    """For each word of `_repacked`, 8 or 16 bits, which have its input `8 * j + 2 * t + h` in field `j + 4 * h`."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    fields = (packed[..., None] >> shifts & (1 << bits) - 1).view(len(packed), -1, 4, 4, 2).permute(0, 1, 3, 4, 2)
    return (fields.reshape(*packed.shape, -1) << shifts).sum(-1, dtype=torch.uint8)


def _repacked(codes: Tensor) -> Tensor:
    """Each 32 inputs are four 32-bit words. Word `t` has input `8 * j + 2 * t + h` at bit `4 * j + 16 * h`.

    So a shift and a mask leave two neighbours in the halves of a word, which is how tensor cores take them.
    """
    first, second = codes.unflatten(1, (-1, 2, 2, 4)).unbind(3)  # the even and the odd j, each as [j // 2, t]
    halves = (first & 15 | second << 4, first >> 4 | second & 0xF0)
    return torch.stack(halves, 2).permute(0, 1, 4, 2, 3).flatten(1)


def _converted(
    spec: LinearWeight, part: LinearTensors, fp8_type: torch.dtype | None, factor: float
) -> dict[str, Tensor]:
    tensors = {"codes": part.weight} | ({} if part.bias is None else {"bias": part.bias})
    if (scheme := spec.scheme) is None:
        return tensors
    assert part.scales is not None
    if fp8_type is not None:
        bits = part.weight.view(torch.uint8)
        is_fnuz = fp8_type == torch.float8_e4m3fnuz
        tensors["codes"] = (bits.masked_fill(bits == _NEGATIVE_ZERO, 0) if is_fnuz else bits).view(fp8_type)
    if group_size(spec) is None:
        tensors["row_scales"] = part.scales[:, 0] * factor
    elif "fp4" in scheme.element:
        tensors["scales"] = part.scales.view(torch.uint8).T
    else:
        tensors["scales"] = (part.scales * factor).to(getattr(torch, scheme.scale_dtype)).T
    if scheme.element == "nvfp4":
        tensors["row_scales"] = torch.full((len(part.weight),), part.global_scale, dtype=torch.float32)
    if part.high_bits is not None:
        tensors["high_bits"] = part.high_bits
    if part.offsets is not None:
        tensors["offsets"] = part.offsets.to(tensors["scales"].dtype).T
    tensors |= {name: table.T for name in ("sub_scales", "sub_offsets") if (table := getattr(part, name)) is not None}
    if part.zeros is not None:
        tensors["zeros"] = part.zeros.to(torch.int8 if scheme.bits == 4 else torch.int16).T
    return tensors
