"""TRITON_MLA_SPARSE: an indexer picks each token's positions, and MLA reads those alone, in the absorbed form.

Prompts are absorbed too, even below top-k, where the expanded form would take less arithmetic. The indexer scores in
the model's type, not in FP8, and every rank runs all of its heads.
"""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from fuseplane.backend import AttentionLayer, QuantScheme, Step, token_bucket
from fuseplane_gpu.triton_kernels import attention, indexer, rowwise
from fuseplane_gpu.triton_kernels.attention_tiles import (
    LARGE_SHARED_BYTES,
    LEAST_SIDE,
    WIDE_ROWS,
    HeadShape,
    Resources,
    Tiling,
    attention_tilings,
    covering,
    resources_of,
)
from fuseplane_gpu.triton_kernels.device.attention import merge_kernel
from fuseplane_gpu.triton_kernels.device.sparse import sparse_attention_kernel
from fuseplane_gpu.triton_kernels.latent import head_matmul
from fuseplane_gpu.triton_kernels.operands import Output, ceil_div, is_batch_invariant, output_like, rows_of

LEAST_SPLIT = 64  # positions. A list is short, so it is cut finer than a context is


@dataclass(frozen=True)
class Form:
    num_heads: int
    height: int
    keys: int
    head_size: int
    value_size: int
    value_width: int
    rest_width: int
    block_size: int
    top_k: int
    least_split: int


class Cache(attention.Cache):
    @property
    def scratch_bytes(self) -> int:
        device, spec = self.runtime.device, self.spec

        def needed(layer: AttentionLayer) -> int:
            if layer.is_indexer:
                return indexer.scratch_bytes(device, spec)
            split_rows = max(one.waves * one.height for one in self._tilings(layer)) * device.num_processors
            mixed = spec.max_tokens * layer.num_heads * layer.value_size * spec.dtype.itemsize
            return mixed + 4 * split_rows * (layer.value_size + 2)

        return max(map(needed, spec.layers))

    def plan(self, step: Step) -> None:
        """A CUDA graph must serve any context. Other steps size the indexer's launches to their own."""
        super().plan(step)
        if self.is_warming_up or self.runtime.padding(step).captures_attention:
            self._longest = self.spec.max_context
        else:
            self._longest = max(step.on_host.context_lens[: step.num_seqs].tolist(), default=0)

    def top_k(self, layer: AttentionLayer, query: Tensor, head_weights: Tensor) -> Tensor:
        device, pages = self.runtime.device, self.pages(layer)
        return indexer.top_k(device, layer, query, head_weights, pages, self.sequences, self._longest)

    def attend_sparse(self, layer: AttentionLayer, query: Tensor, indices: Tensor) -> Tensor:
        """Rows past the step's last sequence are padding, and their results are not written."""
        heads, shape, tiling = layer.num_heads, self.shape_of(layer), self._sparse_tiling(layer, len(query))
        form = _form(tiling, shape, heads, self.spec.block_size, layer.top_k, LEAST_SPLIT)
        num_tiles, num_splits = len(query) * ceil_div(heads, tiling.height), 1
        if num_tiles and not is_batch_invariant(self.runtime):
            wanted = tiling.waves * self.runtime.device.num_processors // num_tiles
            num_splits = max(1, min(wanted, ceil_div(form.top_k, LEAST_SPLIT)))
        num_rows = len(query) * heads if num_splits > 1 else 0
        totals, counts = query.new_empty(num_rows * num_splits, dtype=torch.float32), indices.new_empty(num_rows)
        partial = attention.Partial(totals.new_empty(len(totals), shape.value_size), totals, counts, self._arrivals)
        out = query.new_empty(len(query), heads * shape.value_size)
        sparse_attention_kernel[num_tiles, num_splits](
            *(rows_of(query), rows_of(indices), self.pages(layer), self.sequences, out, partial, layer.scale, form),
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )
        if num_splits > 1:
            merging = attention.merging_of(shape, max(1, 512 // form.value_width))
            merge_kernel[(ceil_div(num_rows, merging.rows),)](
                *(partial, None, self.sequences, Output(out, shape.value_size), attention.Heads(heads, heads), 0),
                *(heads, num_splits, attention.TRITON_TYPES[query.dtype], None, merging),
            )
        return out

    def _tilings(self, layer: AttentionLayer) -> tuple[Tiling, ...]:
        return _tilings(resources_of(self.runtime.device), self.shape_of(layer), layer.num_heads, self.spec.fp8)

    def _sparse_tiling(self, layer: AttentionLayer, num_tokens: int) -> Tiling:
        if is_batch_invariant(self.runtime):
            return self._tilings(layer)[0]
        sizes = f"{layer.num_heads} heads of {layer.head_size}, top {layer.top_k}, {8 * self.spec.dtype.itemsize} bits"
        problem = f"sparse attention: {sizes}{', FP8 cache' * self.spec.fp8}, {token_bucket(num_tokens)} tokens"
        return self.runtime.tilings.choose(problem, self._tilings(layer))


@cache
def _tilings(device: Resources, shape: HeadShape, num_heads: int, fp8: bool) -> tuple[Tiling, ...]:
    """Those of a decoding token, changed where they would spill, since here each key has an address of its own."""
    # FP8 is widened in registers. A wide tile leaves room for that only where the matmuls need no more of them.
    has_room = not fp8 or (device.shared_bytes >= LARGE_SHARED_BYTES and not device.has_tensor_memory)
    tilings = attention_tilings(device, shape, WIDE_ROWS if num_heads >= WIDE_ROWS and has_room else LEAST_SIDE, True)
    return tuple(replace(one, num_warps=256 // device.warp_size) for one in tilings)


@cache
def _form(tiling: Tiling, shape: HeadShape, num_heads: int, block_size: int, top_k: int, least_split: int) -> Form:
    sizes = shape.main_size + shape.rest_size, shape.value_size, covering(shape.value_size), covering(shape.rest_size)
    return Form(num_heads, tiling.height, tiling.keys, *sizes, block_size, top_k, least_split)


def attention_top_k(
    query: Tensor, head_weights: Tensor, written: Tensor, cache: Cache, layer: AttentionLayer
) -> Tensor:
    return cache.top_k(layer, query, head_weights)


def sparse_attention(
    query: Tensor, indices: Tensor, written: Tensor, cache: Cache, layer: AttentionLayer, value_weight: Tensor
) -> Tensor:
    out = output_like(query, layer.num_heads * value_weight.shape[1])
    head_matmul(cache.runtime, cache.attend_sparse(layer, query, indices), value_weight, out)
    return out.data


def sparse_attention_quant(
    query: Tensor,
    indices: Tensor,
    written: Tensor,
    cache: Cache,
    layer: AttentionLayer,
    value_weight: Tensor,
    scheme: QuantScheme,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if value_weight.shape[1] % (scheme.group_size or 1):  # a group spans heads, which are in different programs
        values = sparse_attention(query, indices, written, cache, layer, value_weight)
        return rowwise.transform(values, scheme, scale).quantized
    out = output_like(query, layer.num_heads * value_weight.shape[1], scheme, scale)
    head_matmul(cache.runtime, cache.attend_sparse(layer, query, indices), value_weight, out, scheme)
    return out.quantized
