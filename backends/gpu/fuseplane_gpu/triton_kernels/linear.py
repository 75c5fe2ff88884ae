"""Linear layers in Triton: FP8 or INT8 on both sides, or 16-bit activations on weights that are decoded as read."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fuseplane.backend import LinearTensors, LinearWeight, PackedLinear, QuantScheme, Runtime, token_bucket
from fuseplane_gpu.runtime import GpuRuntime
from fuseplane_gpu.triton_kernels.device.gemm import dequantize_kernel, linear_kernel
from fuseplane_gpu.triton_kernels.operands import Output, ceil_div, is_batch_invariant, rows_of
from fuseplane_gpu.triton_kernels.tiles import (
    MOST_SPLIT_TILES,
    Gemm,
    Processors,
    Tile,
    Tiling,
    gemm_tilings,
    invariant_tiling,
    most_tiles,
)
from fuseplane_gpu.triton_kernels.weights import group_size, pack

_BLAS_ROWS = 256  # from here dequantising for the BLAS is a candidate, and above, the first
_DEQUANTIZED_TILE = Tile(rows=8, columns=0, depth=512)


class Inputs(NamedTuple):
    data: Tensor
    stride: int
    scales: Tensor | None = None  # if `data` is codes
    scale_stride: int = 0


class Splits(NamedTuple):
    """Where the programs that share a tile meet."""

    sums: Tensor  # [tiles, splits, a tile's values] float32
    counters: Tensor  # for each tile, the splits that have finished; zero between launches


@dataclass(frozen=True)
class Form:
    tile: Tile
    num_stages: int
    element: str | None
    bits: int
    group_size: int | None
    subgroup_size: int | None
    run: int  # divides the tile's depth, and the size of a subgroup or else of a group
    table: tuple[int, ...] | None  # the 16 levels of a uint4 element, as the bytes of four words
    has_bf16_pairs: bool
    input_group_size: int | None
    carries: bool  # each tile's FP8 sums are added to the total outside the tensor cores


@dataclass(frozen=True)
class Dequantized:
    """The candidate that writes the weight out in the activations' type, a slice at a time, and calls the BLAS."""


def quantized_inputs(codes: Tensor, scales: Tensor, scale: Tensor | None) -> Inputs:
    """A static `scale` may have a value for each row."""
    if scale is None:
        return Inputs(*rows_of(codes), scales, scales.stride(0))
    return Inputs(*rows_of(codes), scale, int(scale.numel() > 1))


class Linear(PackedLinear):
    """`activations` is the scheme that its input is quantised to, if any.

    4-bit weights that run weight-only are repacked. If a vendor's kernel is to read them, `repacks` must be False.
    """

    def __init__(
        self,
        spec: LinearWeight,
        parts: Iterable[LinearTensors],
        runtime: Runtime,
        activations: QuantScheme | None,
        repacks: bool = True,
    ) -> None:
        super().__init__(spec)
        self.activations = activations
        packed = pack(spec, parts, runtime.device, repacks and activations is None)
        self.weights, self._orders, self._input_scales = packed
        self._order = None if self._orders is None else self._orders[0]
        self._inverse_order = None if self._order is None else self._order.argsort()
        self._is_invariant, self._tilings = is_batch_invariant(runtime), runtime.tilings
        device = cast(GpuRuntime, runtime).device
        self._gpu = Processors(device.num_processors, device.shared_bytes, device.num_stages)
        self._device = device
        # One set serves all of an engine's GEMMs, for they run one after another. It is made before any graph.
        self._counters = cast(GpuRuntime, runtime).shared(
            Splits, lambda: torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device.torch_device)
        )
        self._offers: dict[tuple[object, ...], tuple[str, tuple[Tiling | Dequantized, ...]]] = {}
        self._forms: dict[tuple[object, ...], Form] = {}

    def __call__(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        return self._gemm(Inputs(*rows_of(x if self._order is None else x.index_select(1, self._order))), out_dtype)

    def on_quantized(self, codes: Tensor, scales: Tensor, scale: Tensor | None, out_dtype: torch.dtype) -> Tensor:
        assert self._order is None and self.weights.zeros is None
        return self._gemm(quantized_inputs(codes, scales, scale), out_dtype)

    def rows(self, ids: Tensor) -> Tensor:
        out = self._dequantize(ids, 0, ids.new_empty(len(ids), self.weights.depth, dtype=self.spec.dtype))
        return out if self._inverse_order is None else out.index_select(1, self._inverse_order)

    def _gemm(self, x: Inputs, out_dtype: torch.dtype) -> Tensor:
        num_rows, width = len(x.data), self.spec.out_features
        out = Output(x.data.new_empty(num_rows, width, dtype=out_dtype), width)
        tiling = self._choose(x, num_rows, out_dtype)
        if isinstance(tiling, Dequantized):
            return self._on_blas(x.data, out.data)
        tile, form = tiling.tile, self._form(tiling.tile, tiling.num_stages, x.scales is not None)
        num_tiles = most_tiles(num_rows, width, tile)
        linear_kernel[num_tiles, tiling.num_splits](
            x, self.weights, out, self._splits(tiling, num_tiles), num_rows, form, num_warps=tile.num_warps
        )
        return out.data

    def _on_blas(self, x: Tensor, out: Tensor) -> Tensor:
        width, depth, bias = out.shape[1], self.weights.depth, self.weights.bias
        # Slices are about equal, and start at multiples of 64 outputs, which keeps the BLAS on its aligned kernels.
        blocks, most = ceil_div(width, 64), max(1, GpuRuntime.scratch_bytes // (64 * depth * x.itemsize))
        size = min(width, 64 * ceil_div(blocks, ceil_div(blocks, most)))
        workspace = x.new_empty(size, depth)
        for first in range(0, width, size):
            target = out[:, first : first + size]
            weight = self._dequantize(None, first, workspace[: target.shape[1]])
            if bias is None:
                torch.mm(x[:, :depth], weight.T, out=target)
            else:
                torch.addmm(bias[first : first + size], x[:, :depth], weight.T, out=target)
        return out

    def _dequantize(self, ids: Tensor | None, first: int, out: Tensor) -> Tensor:
        (count, depth), tile = out.shape, _DEQUANTIZED_TILE
        dequantize_kernel[ceil_div(count, tile.rows), ceil_div(depth, tile.depth)](
            ids, self.weights, Output(out, depth), first, count, self._form(tile, 1, False)
        )
        return out

    def _choose(self, x: Inputs, num_rows: int, out_dtype: torch.dtype, num_experts: int = 0) -> Tiling | Dequantized:
        key = token_bucket(num_rows), x.data.dtype, x.scales is not None, out_dtype, num_experts
        if key not in self._offers:
            self._offers[key] = self._offer(*key)
        return self._tilings.choose(*self._offers[key])

    def _offer(
        self, bucket: int, in_dtype: torch.dtype, is_quantized: bool, out_dtype: torch.dtype, num_experts: int
    ) -> tuple[str, tuple[Tiling | Dequantized, ...]]:
        """The problem's name, and its candidates."""
        spec, scheme, count = self.spec, self.spec.scheme, max(num_experts, 1)
        size, input_size = group_size(spec) or 0, (self.activations and self.activations.group_size) or 0
        # Codes on both sides need each step within one group. Others gain from it, unless the steps get short.
        longest_step = gcd(size, input_size) if is_quantized else size if size % 64 == 0 else 0
        longest_step = 0 if scheme and scheme.is_uint else longest_step  # its sums are never scaled
        bits = scheme.bits if scheme else 8 * spec.dtype.itemsize
        gemm = Gemm(
            self.weights.num_outputs // count, spec.in_features, bits, 8 * in_dtype.itemsize, longest_step, count
        )
        weights = f"{scheme or spec.dtype}{' with zeros' * bool(scheme and scheme.has_zeros)}"
        problem = f"gemm of {bucket} rows of {in_dtype} to {out_dtype}, by {count}x{gemm.width}x{gemm.depth} {weights}"
        problem = problem.replace("torch.", "")
        if self._is_invariant:
            return problem, (invariant_tiling(gemm, self._gpu),)
        ours = gemm_tilings(gemm, self._gpu, bucket)
        if bucket < _BLAS_ROWS or scheme is None or num_experts or not in_dtype == out_dtype == spec.dtype:
            return problem, ours
        return problem, (Dequantized(), *ours) if bucket > _BLAS_ROWS else (*ours, Dequantized())

    def _splits(self, tiling: Tiling, num_tiles: int) -> Splits:
        """The sums are empty without a split. That is known only as the kernel runs, so one build serves both."""
        num_parts = num_tiles * tiling.num_splits if tiling.num_splits > 1 else 0
        assert not num_parts or num_tiles <= len(self._counters)
        size = num_parts * tiling.tile.rows * tiling.tile.columns
        return Splits(self._counters.new_empty(size, dtype=torch.float32), self._counters)

    def _form(self, tile: Tile, num_stages: int, is_quantized: bool) -> Form:
        if (key := (tile, num_stages, is_quantized)) not in self._forms:
            scheme, size = self.spec.scheme, group_size(self.spec)
            subgroup_size, table = (scheme.subgroup_size, scheme.table) if scheme else (None, None)
            self._forms[key] = Form(
                tile,
                num_stages,
                element=scheme.element if scheme else None,
                bits=scheme.bits if scheme else 8 * self.spec.dtype.itemsize,
                group_size=size,
                subgroup_size=subgroup_size,
                run=gcd(tile.depth, subgroup_size or size or 0),
                table=table and struct.unpack("<4i", struct.pack("16b", *table)),
                input_group_size=self.activations.group_size if is_quantized and self.activations else None,
                has_bf16_pairs=self._device.has_bf16_pairs,
                carries=is_quantized and self._device.promotes_fp8_sums,
            )
        return self._forms[key]
