"""Repacking a weight, once, into the order in which the kernels read it (weight.h)."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor

from fuseplane.backend import LinearTensors, LinearWeight, WeightScheme
from fuseplane_cpu.instruction import FORMATS, Instruction, Referring, matrix
from fuseplane_cpu.runtime import CpuRuntime

PANEL, RUN = 16, 32  # kPanel and kRun in tile.h
_ELEMENTS = {"int8": 1, "int4": 2, "fp8": 3, "nvfp4": 4, "mxfp4": 4}  # `Element` in weight.h
_FIXED_POINT = 5
_FIXED_PANEL_BYTES, _CORRECTION_BYTES = 24, 3  # `FixedPanel` and `Correction` in weight.h
_WEIGHTS_PER_CORRECTION = 8  # as in fixed_weight.cpp
_ROWS_AT_ONCE, _ROWS_PER_SUM = 64 * PANEL, 4 * PANEL


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def pack(
    spec: LinearWeight, parts: Iterable[LinearTensors], runtime: CpuRuntime, in_fixed_point: bool = False
) -> tuple[Any, ...]:
    """The fields of `Weight`."""
    count, columns = max(spec.num_experts, 1), round_up(spec.out_features, 2 * PANEL)
    bias = torch.zeros(count, columns, dtype=torch.float32) if spec.has_bias else None
    packer = (
        _Quantized(spec, spec.scheme, count * columns, runtime)
        if spec.scheme
        else (_FixedPoint if in_fixed_point else _Dense)(spec, count * columns, runtime)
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
        self.fields = (data, spec.in_features, spec.out_features, FORMATS[spec.dtype], *[0] * 7)

    def add(self, parts: Sequence[LinearTensors], first_column: int) -> None:
        self._runtime.run(*_packing([part.weight.contiguous() for part in parts], first_column, self.fields))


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
        sizes = (spec.in_features, spec.out_features, FORMATS[spec.dtype], _FIXED_POINT)
        self.fields = (codes, *sizes, self._balance, Referring(panels, self._corrections), units, 0, 0, 0)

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


class _Quantized:
    def __init__(self, spec: LinearWeight, scheme: WeightScheme, columns: int, runtime: CpuRuntime) -> None:
        def take(count: int, dtype: torch.dtype, *column: int) -> Tensor:
            shape = torch.Size((columns // PANEL, count, PANEL, *column))
            return runtime.arena.take(shape.numel() * dtype.itemsize).view(dtype).view(shape)

        self._scheme, self._depth = scheme, round_up(spec.in_features, RUN)
        groups = scheme.num_groups(spec.in_features)
        scale_dtype = torch.bfloat16 if "fp4" in scheme.element else getattr(torch, scheme.scale_dtype)
        self._codes = take(self._depth * scheme.bits // 32, torch.uint8, 4)
        self._scales = take(groups, scale_dtype)
        self._zeros = take(groups, torch.int8 if scheme.bits == 4 else torch.int16) if scheme.has_zeros else None
        self._column_scales = torch.zeros(columns, dtype=torch.float32) if scheme.element == "nvfp4" else None
        self.fields = (
            *(self._codes, spec.in_features, spec.out_features, FORMATS[spec.dtype], _ELEMENTS[scheme.element]),
            *(self._scales, self._zeros, self._column_scales),
            *(FORMATS[scale_dtype], scheme.group_size or spec.in_features, groups),
        )

    def add(self, parts: Sequence[LinearTensors], first_column: int) -> None:
        def joined(tensors: list[Any]) -> Tensor:
            return torch.cat(tensors) if len(tensors) > 1 else torch.as_tensor(tensors[0])

        codes = joined([part.weight.view(torch.uint8) for part in parts])
        for start in range(0, len(codes), _ROWS_AT_ONCE):
            _put(self._codes, first_column + start, self._steps(codes[start : start + _ROWS_AT_ONCE]))
        scales = joined([part.scales.float() for part in parts if part.scales is not None])
        if self._scheme.element == "fp8":  # the kernel reads no code as NaN, so the row's scales carry it
            scales = scales.masked_fill((codes | 128).amax(1, keepdim=True) == 255, torch.nan)
        _put(self._scales, first_column, torch.exp2(scales - 127) if self._scheme.element == "mxfp4" else scales)
        if self._zeros is not None:
            _put(self._zeros, first_column, joined([part.zeros for part in parts]))
        if self._column_scales is not None:
            each = [torch.full((len(part.weight),), part.global_scale) for part in parts]
            self._column_scales[first_column : first_column + len(codes)] = joined(each)

    def _steps(self, codes: Tensor) -> Tensor:
        """[rows, steps, 4]."""
        steps = torch.nn.functional.pad(codes, (0, self._depth * self._scheme.bits // 8 - codes.shape[1])).unflatten(
            1, (-1, 4)
        )
        if self._scheme.bits == 8:
            return steps
        # Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7: swap the middle bytes, then the middle nibbles of each half.
        words = steps.contiguous().view(torch.int32)
        for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
            moved = (words ^ words >> shift) & mask
            words = words ^ moved ^ moved << shift
        return words.view(torch.uint8)


def _put(panels: Tensor, first_column: int, rows: Tensor) -> None:
    """Write [columns, count, ...] into [panels, count, PANEL, ...], from the start of a panel."""
    padded = torch.cat((rows, rows.new_zeros(-len(rows) % PANEL, *rows.shape[1:])))
    panels.narrow(0, first_column // PANEL, len(padded) // PANEL).copy_(
        padded.unflatten(0, (-1, PANEL)).transpose(1, 2)
    )
