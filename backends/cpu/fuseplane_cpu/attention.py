"""The paged cache, and the attention that reads it (pages.h, attention.cpp, indexer.cpp)."""

import ctypes
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import AttentionBackend, AttentionLayer, CacheSpec, KVCache, Runtime, Site, Step
from fuseplane_cpu.instruction import FORMATS, NO_NORM, Instruction, matrix
from fuseplane_cpu.native import native_kernel, row_count, unless_one_format
from fuseplane_cpu.runtime import CpuRuntime
from fuseplane_cpu.weights import PANEL, round_up

NAME = "cpu_attention"
_MAX_HEAD_SIZE = 1024  # kMaxHeadSize in pages.h
_PIECE_WORDS, _PARTIAL_HEADER = 6, 16  # of `Piece` in schedule.h, and `Partial` in attention.cpp
_SCORE_BYTES = 16 << 20  # of the tokens that an indexer scores at a time, unless one token's take more
# Chunks of decoding sequences that a step spreads over threads. Beyond these there are tasks enough without.
_SPLIT_SLOTS, _SPLIT_BYTES = 512, 16 << 20


class PagedCache(KVCache):
    """A block holds all of its layers together, so the memory in use is the blocks in use."""

    def __init__(self, spec: CacheSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._cpu = cast(CpuRuntime, runtime)
        self._offsets = [0, *accumulate(self._page_bytes(layer) * layer.num_kv_heads for layer in spec.layers)]
        # With an even number of pages in a large block, one head's pages would compete for the same cache sets.
        page = self._page_bytes(spec.layers[0])
        num_pages = self._offsets[-1] // page
        self._block_bytes = self._offsets[-1] + (page if num_pages >= 32 and num_pages % 2 == 0 else 0)
        self._slot_floats = max(
            one.num_heads * (_PARTIAL_HEADER + round_up(one.value_size, 2 * PANEL)) for one in spec.layers
        )
        self._num_slots = min(_SPLIT_SLOTS, _SPLIT_BYTES // (4 * self._slot_floats))
        self._top_k = max(layer.top_k or 0 for layer in spec.layers)
        row = round_up(max(spec.max_context, spec.max_tokens), 2 * PANEL)
        self._num_scores = max(row, min(spec.max_tokens * row, _SCORE_BYTES // 4)) if self._top_k else 0
        self._step: Step | None = None

    @property
    def bytes_per_block(self) -> int:
        return self._block_bytes

    @property
    def workspace_bytes(self) -> int:
        return 4 * (self._num_slots * self._slot_floats + self._num_scores)

    def attach(self, blocks: Tensor) -> None:
        self.blocks, spec = blocks, self.spec
        # Captured instructions point at these, and `plan` fills them.
        self.slots = torch.empty(spec.max_tokens, dtype=torch.int32)
        self._schedules = {top_k: (ctypes.c_uint64 * 12)() for top_k in (0, self._top_k)}
        self._pieces = torch.empty(2, spec.max_tokens + self._num_slots, _PIECE_WORDS, dtype=torch.int32)
        self._scores = torch.empty(self._num_scores, dtype=torch.float32)
        self._partials = torch.empty(self._num_slots, self._slot_floats, dtype=torch.float32)
        self._arrivals = torch.zeros(self._num_slots, max(one.num_kv_heads for one in spec.layers), dtype=torch.int32)

    def plan(self, step: Step) -> None:
        if step is not self._step:
            tables = (step.query_starts.data_ptr(), step.context_lens.data_ptr(), step.block_tables.data_ptr())
            group = max(layer.num_heads // layer.num_kv_heads for layer in self.spec.layers)
            splits = (self._partials.data_ptr(), self._arrivals.data_ptr(), self._num_slots)
            for (top_k, schedule), pieces in zip(self._schedules.items(), self._pieces, strict=False):
                schedule[:] = [pieces.data_ptr(), 0, 0, *tables, step.block_tables.stride(0), group, top_k, *splits]
            self._step, self._slot_views = step, (self.slots.numpy().data, step.slots.numpy().data)
        self._slot_views[0][: step.num_tokens] = self._slot_views[1][: step.num_tokens]
        for schedule in self._schedules.values():
            self._cpu.library.schedule_attention(schedule, ctypes.c_int64(step.num_seqs))

    def write(self, layer: AttentionLayer, key: Tensor, value: Tensor | None) -> None:
        value = None if value is None else value.contiguous()
        self._cpu.run(_write_kv(row_count(len(key)), None, key.contiguous(), value, self, layer))

    def attend(self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None) -> Tensor:
        out = query.new_empty(len(query), layer.num_heads * layer.value_size)
        self._cpu.run(self.attention(layer, query.contiguous(), sinks, out))
        return out

    def top_k(self, layer: AttentionLayer, query: Tensor, head_weights: Tensor) -> Tensor:
        out = torch.empty(len(query), self._top_k, dtype=torch.int32)
        self._cpu.run(self.indexer(layer, query.contiguous(), head_weights.contiguous(), out))
        return out

    def attend_sparse(self, layer: AttentionLayer, query: Tensor, indices: Tensor) -> Tensor:
        out = query.new_empty(len(query), layer.num_heads * layer.value_size)
        self._cpu.run(self.attention(layer, query.contiguous(), None, out, indices.contiguous()))
        return out

    def attention(
        self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None, out: Tensor, indices: Tensor | None = None
    ) -> Instruction:
        scoring = (layer.num_heads, layer.window, float(layer.scale), float(layer.softcap or 0))
        sinks = None if sinks is None else sinks.float()
        schedule, tensors = self._schedules[0 if indices is None else self._top_k], (matrix(query), matrix(out))
        return Instruction("attention", schedule, tensors, self.pages(layer), scoring, sinks, matrix(indices))

    def indexer(self, layer: AttentionLayer, query: Tensor, head_weights: Tensor, out: Tensor) -> Instruction:
        tensors, scores = tuple(map(matrix, (query, head_weights, out))), (self._scores, self._num_scores)
        return Instruction("top_k", self._schedules[self._top_k], tensors, self.pages(layer), layer.num_heads, scores)

    def pages(self, layer: AttentionLayer) -> tuple[Any, ...]:
        """The fields of `Pages`."""
        spec = self.spec
        place = (self.blocks[0, self._offsets[layer.index] :], self.blocks.stride(0), self._page_bytes(layer))
        sizes = (spec.block_size, layer.num_kv_heads, layer.head_size, layer.latent_size)
        has_rows = bool(layer.top_k) and not layer.is_indexer
        return place, sizes, FORMATS[spec.dtype], spec.fp8, *map(float, self.scales[layer.index]), has_rows

    def _page_bytes(self, layer: AttentionLayer) -> int:
        per_token = layer.head_size + (0 if layer.latent_size else round_up(layer.head_size, PANEL))
        return self.spec.block_size * per_token * (1 if self.spec.fp8 else self.spec.dtype.itemsize)


def _attention(
    num_rows: Tensor,
    out: Tensor,
    query: Tensor,
    cache: PagedCache,
    layer: AttentionLayer,
    sinks: Tensor | None,
    **_: Any,
) -> Instruction:
    return cache.attention(layer, query, sinks, out)


def _top_k(
    num_rows: Tensor,
    out: Tensor,
    query: Tensor,
    head_weights: Tensor,
    cache: PagedCache,
    layer: AttentionLayer,
    **_: Any,
) -> Instruction:
    return cache.indexer(layer, query, head_weights, out)


def _layer_norm(num_rows: Tensor, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Instruction:
    return Instruction(
        "layer_norm", num_rows, matrix(x), matrix(out), x.shape[1], FORMATS[x.dtype], weight, bias, float(eps)
    )


def _write_kv(
    num_rows: Tensor, receipt: Any, key: Tensor, value: Tensor | None, cache: PagedCache, layer: AttentionLayer
) -> Instruction:
    tensors, no_rotation = tuple(map(matrix, (None, key, value, None, None))), (*[None] * 5, NO_NORM, NO_NORM)
    return Instruction("rope_write", num_rows, tensors, no_rotation, cache.slots, cache.pages(layer))


def unless_head_fits(size: int) -> str | None:
    return f"it takes even head sizes up to {_MAX_HEAD_SIZE}, not {size}" if size % 2 or size > _MAX_HEAD_SIZE else None


def _declines_cache(spec: CacheSpec) -> str | None:
    if len({layer.top_k for layer in spec.layers if layer.top_k}) > 1:
        return "it takes sparse layers with one top-k"
    reasons = (unless_head_fits(layer.head_size) for layer in spec.layers)
    return next(filter(None, reasons), None) or unless_one_format(spec)


def unless_ours(site: Site) -> str | None:
    return None if site.attention_backend == NAME else f"the cache belongs to {site.attention_backend}"


_BLOCK_SIZES = (8, 16, 32, 64, 128, 256)  # a block may not be longer than the kernels' chunk
BACKEND = AttentionBackend(
    NAME, PagedCache, _declines_cache, is_invariant=True, shares_pool=True, serves_sparse=True, block_sizes=_BLOCK_SIZES
)
KERNELS = (
    native_kernel(NAME, ops.attention, _attention, unless_ours),
    native_kernel(NAME, ops.write_kv, _write_kv, unless_ours),
    native_kernel(NAME, ops.attention_top_k, _top_k, unless_ours),
    native_kernel("cpu_layer_norm", ops.layer_norm, _layer_norm, lambda site: unless_one_format(site.args["x"]), "x"),
)
