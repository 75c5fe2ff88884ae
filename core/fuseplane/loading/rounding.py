"""Rounding a weight to a scheme's codes: the definition, in PyTorch."""

import torch
from torch import Tensor

from fuseplane.backend import LinearTensors, WeightScheme
from fuseplane.ops.quantization import pack_bits, pack_nibbles, spread, to_e2m1

# Shares of a group's range to try. Clipping a little makes the steps finer, and moves them.
_RANGES = {"int4": (1.0, 0.96, 0.92, 0.88, 0.84), "int8": (1.0, 1.008, 1.016, 1.024)}
_SLICE_VALUES = 1 << 17  # small enough that the search stays in the processor's cache


def quantize_weight(dense: Tensor, scheme: WeightScheme, column_scales: Tensor | None = None) -> LinearTensors:
    """Round each weight to the nearest code. Column scales that the scheme has, and that are not given, are 1."""
    if scheme.is_uint:
        return _round_to_levels(dense, scheme, column_scales)
    width, size = dense.shape[1], scheme.group_size or dense.shape[1]
    global_scale = (float(dense.abs().max()) or 1.0) / (448 * 6) if scheme.element == "nvfp4" else 1.0
    step = (scheme.scale_rows or len(dense)) * max(1, _SLICE_VALUES // width // (scheme.scale_rows or len(dense)))
    codes, scales, zeros = [], [], []
    for rows in dense.split(step):
        groups = torch.nn.functional.pad(rows.float(), (0, -width % size)).unflatten(1, (-1, size))
        code, scale, zero = _round(groups / global_scale, scheme)
        code = code.flatten(1)[:, :width]
        codes.append(pack_nibbles(code) if scheme.bits == 4 else code)
        scales.append(scale[..., 0])
        zeros += [] if zero is None else [zero[..., 0].to(torch.int16)]
    order = torch.arange(width, dtype=torch.int32) if scheme.act_order else None
    return LinearTensors(
        torch.cat(codes), None, torch.cat(scales), torch.cat(zeros) if zeros else None, global_scale, order
    )


Rounded = tuple[Tensor, Tensor, Tensor | None]  # codes, scales and zeros, each [rows, groups, values]


def _round(groups: Tensor, scheme: WeightScheme) -> Rounded:
    peaks = groups.abs().amax(-1, keepdim=True)
    if scheme.scale_rows != 1:
        blocks = peaks.split(scheme.scale_rows or len(peaks))
        peaks = torch.cat([block.amax(0, keepdim=True).expand_as(block) for block in blocks])
    match scheme.element:
        case "fp8":
            scales = _stored(peaks / 448, scheme)
            return (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales, None
        case "nvfp4":
            scales = (peaks / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn)
            return to_e2m1(groups / scales.float()), scales, None
        case "mxfp4":
            exponents = (peaks / 6).log2().ceil().clamp(-126, 127)
            return to_e2m1(groups / exponents.exp2()), (exponents + 127).to(torch.uint8), None
    return _round_integer(groups, peaks, scheme)


def _stored(scales: Tensor, scheme: WeightScheme) -> Tensor:
    dtype = getattr(torch, scheme.scale_dtype)
    return scales.clamp(min=1e-7 if dtype == torch.float16 else 1e-30).to(dtype).float()


def _round_integer(groups: Tensor, peaks: Tensor, scheme: WeightScheme) -> Rounded:
    """For each group, the candidate scale with the least squared error."""
    first, last = (0, 15) if scheme.element == "int4" else (-127, 127)
    middle = (first + last + 1) // 2
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    best_error, best_scale, best_zero = torch.full_like(peaks, torch.inf), peaks, peaks
    for share in _RANGES[scheme.element] if scheme.scale_rows == 1 else (1.0,):
        if scheme.has_zeros:
            scale = _stored(share * (high - low) / (last - first), scheme)
            zero = ((first + last) / 2 - (high + low) / 2 / scale).round().clamp(first, last)
        else:
            scale, zero = _stored(share * peaks / (last - middle), scheme), torch.full_like(peaks, middle)
        steps = groups / scale
        misses = steps.round().clamp_(first - zero, last - zero).sub_(steps)
        error = torch.linalg.vector_norm(misses, dim=-1, keepdim=True) * scale
        wins = error < best_error
        best_error = error.minimum(best_error)
        best_scale = scale.where(wins, best_scale)
        best_zero = zero.where(wins, best_zero)
    codes = (groups / best_scale).round_().add_(best_zero).clamp_(first, last).to(torch.int8)
    return codes, best_scale, best_zero if scheme.has_zeros else None


def peak_levels(scheme: WeightScheme) -> tuple[float, ...]:
    """Where a subgroup's largest weight might land, in a uint scheme. A scale's sign lets it take either end."""
    first, *_, last = scheme.levels
    if scheme.table:
        return 1.02 * first, 1.02 * last, 0.96 * first, 1.08 * first
    return first, last, 0.94 * first, first - 0.6, 0.94 * last


def packed_codes(codes: Tensor, scheme: WeightScheme) -> dict[str, Tensor]:
    """The fields of `LinearTensors` that hold codes of 4 to 6 bits."""
    high = {"high_bits": pack_bits(codes >> 4, scheme.bits - 4)} if scheme.bits > 4 else {}
    return {"weight": pack_nibbles(codes & 15), **high}


def _round_to_levels(dense: Tensor, scheme: WeightScheme, column_scales: Tensor | None) -> LinearTensors:
    width, levels = dense.shape[1], torch.tensor(scheme.levels, dtype=torch.float32)
    size, middles = scheme.subgroup_size or scheme.group_size or width, (levels[1:] + levels[:-1]) / 2
    columns = torch.ones(width, dtype=torch.float32) if column_scales is None else column_scales
    slices = []
    for rows in dense.split(max(1, _SLICE_VALUES // width)):
        values, fields = (rows.float() / columns).unflatten(1, (-1, size)), dict[str, Tensor]()
        if scheme.has_offsets:
            values = values - _store(values.amin(-1), scheme, fields, "offsets")[..., None]
            scales = values.amax(-1) / levels[-1]
        else:
            peaks = values.gather(-1, values.abs().argmax(-1, keepdim=True))
            tried = (levels[torch.bucketize(values * (level / peaks), middles)] for level in peak_levels(scheme))
            sums = torch.stack([torch.stack(((one * values).sum(-1), one.square().sum(-1))) for one in tried], -1)
            fitted = sums[0] / sums[1]  # by least squares
            scales = fitted.gather(-1, (fitted * sums[0]).argmax(-1, keepdim=True))[..., 0]
        codes = torch.bucketize(values / _store(scales, scheme, fields, "scales")[..., None], middles)
        slices.append(fields | packed_codes(codes.flatten(1), scheme))
    joined = {name: torch.cat([fields[name] for fields in slices]) for name in slices[0]}
    return LinearTensors(**joined, column_scales=columns if scheme.has_column_scales else None)  # type: ignore[arg-type]


def _store(wanted: Tensor, scheme: WeightScheme, fields: dict[str, Tensor], name: str) -> Tensor:
    """Adds the fields that hold these scales or offsets, and gives the values that they stand for."""
    signs = torch.where(wanted < 0, -1, 1)
    if not scheme.subgroup_size:
        return fields.setdefault(name, signs * _stored(wanted.abs(), scheme))
    count = scheme.group_size // scheme.subgroup_size if scheme.group_size else wanted.shape[1]
    peaks = torch.stack([group.amax(1) for group in wanted.abs().split(count, 1)], 1)
    units = spread(fields.setdefault(name, _stored(peaks / 127, scheme)), count, wanted.shape[1])
    # A scale that is too small clips, which costs more than one that is too large.
    multipliers = signs * (wanted.abs() / units + 0.25).round().clamp(1, 127)
    return units * fields.setdefault(f"sub_{name}", multipliers.to(torch.int8))
