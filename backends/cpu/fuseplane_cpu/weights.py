"""Repacking a weight, once, into the order in which the kernels read it (weight.h)."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor

from fuseplane.backend import LinearTensors, LinearWeight, WeightScheme
from fuseplane_cpu.instruction import FORMATS, Instruction, Referring, matrix
from fuseplane_cpu.runtime import CpuRuntime

PANEL, RUN = 16, 32  # kPanel and kRun in tile.h
_STEP_BYTES = 4 * PANEL  # as in codes.h
_ELEMENTS = ("dense", "fixed", "fp8", "int8", "int4", "table", "uint5", "uint6", "twelve")  # `Element` in codes.h
# `FactorFormat` in weight.h, where uint8 is an exponent.
_FACTOR_FORMATS = (*FORMATS, torch.int16, torch.int8, torch.uint8, torch.float8_e4m3fn)
_NO_FACTORS, _NO_LEVELS = (None, 0, 0, 0, -1), (0, 0, 0)  # the latter are the table and the reach of `Weight`
_DOUBLED_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
_FIXED_PANEL_BYTES, _CORRECTION_BYTES = 24, 3  # `FixedPanel` and `Correction` in weight.h
_WEIGHTS_PER_CORRECTION = 8  # as in fixed_weight.cpp
_ROWS_PER_SUM = 4 * PANEL
_SAMPLED_WEIGHTS = 1 << 16  # from which a 12-bit weight's table is chosen
_WEIGHTS_PER_EXCEPTION = 64  # with more exceptions, 12 bits are slower than 16


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def pack(
    spec: LinearWeight,
    parts: Iterable[LinearTensors],
    runtime: CpuRuntime,
    in_fixed_point: bool = False,
    in_twelve_bits: bool = False,
) -> tuple[Any, ...]:
    """The fields of `Weight`."""
    count, columns = max(spec.num_experts, 1), round_up(spec.out_features, 2 * PANEL)
    bias = torch.zeros(count, columns, dtype=torch.float32) if spec.has_bias else None
    packer = (
        _Quantized(spec, spec.scheme, count * columns, runtime)
        if spec.scheme
        else (_FixedPoint if in_fixed_point else _TwelveBits if in_twelve_bits else _Dense)(
            spec, count * columns, runtime
        )
    )
    remaining = iter(parts)
    for expert in range(count):
        own = list(islice(remaining, len(spec.widths)))
        packer.add(own, expert * columns)
        if bias is not None:
            bias[expert, : spec.out_features] = torch.cat([part.bias for part in own if part.bias is not None])
    return *packer.fields, bias


class _Dense:
    def __init__(self, spec: LinearWeight, columns: int, runtime: CpuRuntime) -> None:
        self._runtime = runtime
        data = runtime.arena.take(columns * round_up(spec.in_features, 2) * spec.dtype.itemsize)
        self.fields = _dense_fields(data, spec.in_features, spec.out_features, FORMATS[spec.dtype])

    def add(self, parts: Sequence[LinearTensors], first_column: int) -> None:
        self._runtime.run(*_packing([part.weight.contiguous() for part in parts], first_column, self.fields))


class _TwelveBits:
    """bfloat16 without loss (twelve_bits.h), or else dense if its exponents vary too much."""

    def __init__(self, spec: LinearWeight, columns: int, runtime: CpuRuntime) -> None:
        self._runtime, self._sizes = runtime, (spec.in_features, spec.out_features, FORMATS[spec.dtype])
        self._dense = torch.zeros(columns // PANEL, PANEL * spec.in_features, dtype=torch.int16)

    def add(self, parts: Sequence[LinearTensors], first_column: int) -> None:
        weights = [part.weight.contiguous() for part in parts]
        self._runtime.run(*_packing(weights, first_column, _dense_fields(self._dense, *self._sizes)))

    @property
    def fields(self) -> tuple[Any, ...]:
        dense, take = self._dense, self._runtime.arena.take
        sample = dense.flatten()[:: dense.numel() // _SAMPLED_WEIGHTS | 1].int() >> 8 & 255
        table = struct.unpack(
            "2q", bytes(sample.bincount(minlength=256).argsort(descending=True, stable=True)[:16].tolist())
        )

        def run(data: Tensor | None, firsts: Tensor, exceptions: Tensor | None) -> tuple[Any, ...]:
            factors = (firsts, *_NO_FACTORS[1:], exceptions, *_NO_FACTORS[1:])
            fields = (data, *self._sizes, _ELEMENTS.index("twelve"), *factors, False, None, *table, 0)
            self._runtime.run(Instruction("pack_twelve_bits", dense, len(dense), (*fields, None)))
            return fields

        run(None, counts := torch.zeros(len(dense), dtype=torch.int32), None)
        if (total := int(counts.sum())) * _WEIGHTS_PER_EXCEPTION > dense.numel():
            return _dense_fields(take(dense.nbytes).copy_(dense.view(torch.uint8).flatten()), *self._sizes)
        firsts = take(counts.nbytes).view(torch.int32).copy_((counts + 1).cumsum(0) - counts - 1)
        return run(take(dense.nbytes * 12 // 16), firsts, take(4 * (total + len(dense))))


def _dense_fields(data: Tensor, *sizes: int) -> tuple[Any, ...]:
    return data, *sizes, _ELEMENTS.index("dense"), *_NO_FACTORS * 2, False, None, *_NO_LEVELS


class _FixedPoint:
    """bfloat16 as 16-bit integers (fixed_point.h).

    Numbers that share a unit should be of one size. So each input's weights are balanced, by the power of two that
    brings their length nearest to the median input's. An input is then large only if it matters to the result.
    """

    def __init__(self, spec: LinearWeight, columns: int, runtime: CpuRuntime) -> None:
        self._runtime, self._width, experts = runtime, spec.in_features, max(spec.num_experts, 1)
        depth, self._columns_each = round_up(spec.in_features, RUN), columns // experts
        self._balance = runtime.arena.take(4 * experts * depth).view(torch.float32).view(experts, depth)
        units, codes = runtime.arena.take(4 * columns), runtime.arena.take(2 * columns * depth)
        self._corrections: list[Tensor] = []
        panels = runtime.arena.take(_FIXED_PANEL_BYTES * columns // PANEL)
        sizes = (spec.in_features, spec.out_features, FORMATS[spec.dtype], _ELEMENTS.index("fixed"))
        factors = (Referring(panels, self._corrections), *_NO_FACTORS[1:], units, *_NO_FACTORS[1:])
        self.fields = (codes, *sizes, *factors, False, self._balance, *_NO_LEVELS)

    def add(self, parts: Sequence[LinearTensors], first_column: int) -> None:
        weights = [part.weight.contiguous() for part in parts]
        expert, arena = first_column // self._columns_each, self._runtime.arena
        lengths, balance = self._input_lengths(weights), self._balance[expert]
        exponents = (lengths / lengths[: self._width].median()).log2_().round_()
        torch.exp2(exponents.nan_to_num_(0, 0).clamp_(-32, 32), out=balance)
        room = arena.take(self._columns_each * len(balance) // _WEIGHTS_PER_CORRECTION * _CORRECTION_BYTES)
        count = torch.zeros(1, dtype=torch.int64)
        conversion = Instruction("convert_to_fixed", (*self.fields, None), expert, balance.reciprocal(), room, count)
        self._runtime.run(*_packing(weights, first_column, self.fields), conversion)
        self._corrections.append(arena.shorten_last(int(count) * _CORRECTION_BYTES))

    def _input_lengths(self, weights: Sequence[Tensor]) -> Tensor:
        """Summed in blocks of a fixed size, so that the number of threads changes no bit."""
        counts = [-(-len(weight) // _ROWS_PER_SUM) for weight in weights]
        sums = torch.zeros(sum(counts), self._balance.shape[1], dtype=torch.float32)
        self._runtime.run(
            *(
                Instruction("sum_squares", matrix(weight), *weight.shape, _ROWS_PER_SUM, matrix(own))
                for weight, own in zip(weights, sums.split(counts), strict=True)
            )
        )
        return sums.cumsum(0)[-1].sqrt_()


def _packing(weights: Sequence[Tensor], first_column: int, fields: tuple[Any, ...]) -> Iterator[Instruction]:
    for weight, start in zip(weights, accumulate(map(len, weights), initial=first_column), strict=False):
        yield Instruction("pack_linear", matrix(weight), start, len(weight), (*fields, None))


class _Factors:
    """`Factors` in weight.h, for each `size` inputs or else for a whole row. A second type is the offsets'."""

    def __init__(self, spec: LinearWeight, columns: int, runtime: CpuRuntime, size: int | None, *dtypes: torch.dtype):
        depth = round_up(spec.in_features, RUN)
        size = size if size and size < spec.in_features else depth
        self._dtypes, self._count = dtypes, -(-depth // size)
        self._starts = list(accumulate((PANEL * dtype.itemsize for dtype in dtypes), initial=0))
        self._data = runtime.arena.take(columns // PANEL * self._count * self._starts[-1])
        self.fields = (self._data, size, self._count, *map(_FACTOR_FORMATS.index, dtypes), -1)[: len(_NO_FACTORS)]

    def placing(self, first_column: int, values: Sequence[Tensor | None]) -> Iterator[Instruction]:
        group_bytes = self._starts[-1]
        for dtype, start, rows in zip(self._dtypes, self._starts, values, strict=False):
            assert rows is not None
            place = (self._data[start:], self._count * group_bytes, dtype.itemsize, 1, group_bytes)
            yield _interleaving(rows.to(dtype), first_column, *place)


class _Quantized:
    def __init__(self, spec: LinearWeight, scheme: WeightScheme, columns: int, runtime: CpuRuntime) -> None:
        self._scheme, self._runtime, self._columns_each = scheme, runtime, round_up(spec.out_features, 2 * PANEL)
        depth = round_up(spec.in_features, RUN)
        self._panel_bytes = depth * PANEL * scheme.bits // 8
        self._codes = runtime.arena.take(columns // PANEL * self._panel_bytes)
        self._factors = [_Factors(spec, columns, runtime, *kind) for kind in _factor_kinds(scheme)]
        self._input_scales = None
        if scheme.has_column_scales:
            self._input_scales = runtime.arena.take(4 * columns // self._columns_each * depth).view(torch.float32)
            self._input_scales = self._input_scales.view(-1, depth)
        table = _table(scheme)
        element = _ELEMENTS.index("table" if table else scheme.element.replace("uint4", "int4"))
        self.fields = (
            *(self._codes, spec.in_features, spec.out_features, FORMATS[spec.dtype], element),
            *self._factors[0].fields,
            *(self._factors[1].fields if self._factors[1:] else _NO_FACTORS),
            *(scheme.has_zeros, self._input_scales, *struct.unpack("2q", struct.pack("16b", *(table or [0] * 16)))),
            reach(scheme),
        )

    def add(self, parts: Sequence[LinearTensors], first_column: int) -> None:
        starts = accumulate((len(part.weight) for part in parts), initial=first_column)
        work = [one for part, start in zip(parts, starts, strict=False) for one in self._placing(part, start)]
        if (bits := self._scheme.bits) < 8:
            num_runs = self._columns_each // PANEL * self._panel_bytes // (bits * _STEP_BYTES)
            own = self._codes[first_column // PANEL * self._panel_bytes :]
            work.append(Instruction("arrange_codes", own, num_runs, bits))
        self._runtime.run(*work)
        if self._input_scales is not None:
            first, *others = (torch.as_tensor(part.column_scales) for part in parts)
            if not all(torch.equal(first, other) for other in others):
                raise ValueError("projections that share a matmul must have the same column scales")
            self._input_scales[first_column // self._columns_each, : len(first)] = first

    def _placing(self, part: LinearTensors, start: int) -> Iterator[Instruction]:
        bits, codes, panel_bytes = self._scheme.bits, self._codes, self._panel_bytes
        yield _interleaving(part.weight, start, codes, panel_bytes, 4, 8 if bits == 8 else 4, bits * _STEP_BYTES)
        if part.high_bits is not None:
            high = codes[4 * _STEP_BYTES :]
            yield _interleaving(part.high_bits, start, high, panel_bytes, 4, bits - 4, bits * _STEP_BYTES)
        for factors, values in zip(self._factors, _factor_values(self._scheme, part), strict=True):
            yield from factors.placing(start, values)


def reach(scheme: WeightScheme) -> int:
    """The largest magnitude of the integers that the kernel multiplies."""
    return max(map(abs, _table(scheme) or [1 << scheme.bits - 1]))


def _table(scheme: WeightScheme) -> tuple[int, ...] | None:
    return _DOUBLED_E2M1 if "fp4" in scheme.element else scheme.table


def _factor_kinds(scheme: WeightScheme) -> list[tuple[Any, ...]]:
    """The size and the types of the groups' factors, and of any that multiply them."""
    own, count = getattr(torch, scheme.scale_dtype), 1 + scheme.has_offsets
    if "fp4" in scheme.element:
        return [
            (scheme.group_size, torch.uint8 if scheme.element == "mxfp4" else torch.float8_e4m3fn),
            (None, torch.float32),
        ]
    if scheme.has_zeros:
        return [(scheme.group_size, own, torch.int8 if scheme.bits == 4 else torch.int16)]
    subgroups = [(scheme.subgroup_size, *[torch.int8] * count)] if scheme.subgroup_size else []
    return [*subgroups, (scheme.group_size, *[own] * count)]


def _factor_values(scheme: WeightScheme, part: LinearTensors) -> list[tuple[Tensor | None, ...]]:
    """In the same order. The kernels read no FP8 code as NaN, so a row's scales carry it."""
    assert part.scales is not None
    if scheme.element == "mxfp4":
        return [(part.scales,), (torch.full((len(part.weight), 1), 0.5, dtype=torch.float32),)]
    if scheme.element == "nvfp4":
        return [(part.scales,), (_one_unless_nan(part.scales) * (part.global_scale / 2),)]
    if scheme.element == "fp8":
        return [(part.scales * _one_unless_nan(part.weight),)]
    subgroups = [(part.sub_scales, part.sub_offsets)] if scheme.subgroup_size else []
    return [*subgroups, (part.scales, part.zeros if scheme.has_zeros else part.offsets)]


def _one_unless_nan(rows: Tensor) -> Tensor:
    has_nan = (rows.view(torch.uint8) | 128).amax(1, keepdim=True) == 255
    return torch.ones_like(has_nan, dtype=torch.float32).masked_fill(has_nan, torch.nan)


def _interleaving(rows: Tensor, first_column: int, *place: Any) -> Instruction:
    """`place` has the fields of `InterleaveArguments` from `panels` on."""
    source = (matrix(rows.contiguous()), rows.shape[1] * rows.element_size(), first_column, len(rows))
    return Instruction("interleave", source, place)
