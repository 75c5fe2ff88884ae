"""The paged cache, and the kernels that read and write it (pages.h, attention.cpp, rope_write.cpp)."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import AttentionBackend, AttentionLayer, CacheSpec, KVCache, Runtime, Site, Step
from fuseplane_cpu.instruction import FORMATS, Instruction, matrix
from fuseplane_cpu.linear import PANEL
from fuseplane_cpu.memory import reserve
from fuseplane_cpu.native import native_kernel, row_count, unless_one_format
from fuseplane_cpu.runtime import CpuRuntime

NAME = "cpu_attention"
_MAX_HEAD_SIZE = 512  # kMaxHeadSize in pages.h
_PIECE_WORDS = 6  # `Piece` in attention.cpp
_SPLIT_SLOTS = 512  # chunks of decoding sequences that a step spreads over threads; the rest are tasks enough


class PagedCache(KVCache):
    """A block holds all of its layers together, so the memory in use is the blocks in use."""

    def __init__(self, spec: CacheSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._cpu = cast(CpuRuntime, runtime)
        pages = [
            spec.block_size * (one.head_size + _padded(one.head_size, PANEL)) * spec.dtype.itemsize
            for one in spec.layers
        ]
        self._offsets = [0, *accumulate(page * one.num_kv_heads for page, one in zip(pages, spec.layers, strict=True))]
        # With an odd number of pages in a block, one head's pages do not all compete for the same cache sets.
        self._block_bytes = self._offsets[-1] + (0 if self._offsets[-1] // pages[0] % 2 else pages[0])
        self._partial_floats = max(one.num_heads * (16 + _padded(one.head_size, 2 * PANEL)) for one in spec.layers)
        self._step: Step | None = None

    @property
    def bytes_per_block(self) -> int:
        return self._block_bytes

    @property
    def workspace_bytes(self) -> int:
        return 4 * _SPLIT_SLOTS * self._partial_floats

    def allocate(self, num_blocks: int, num_swap_blocks: int) -> None:
        spec = self.spec
        self.blocks = reserve(num_blocks * self._block_bytes).view(num_blocks, self._block_bytes)
        self._swapped = reserve(num_swap_blocks * self._block_bytes).view(num_swap_blocks, self._block_bytes)
        # Recorded instructions point at these three, and `plan` fills them.
        self.slots = torch.empty(spec.max_tokens, dtype=torch.int32)
        self._pieces = torch.empty(spec.max_tokens + _SPLIT_SLOTS, _PIECE_WORDS, dtype=torch.int32)
        self.schedule = (ctypes.c_uint64 * 10)()
        self._partials = torch.empty(_SPLIT_SLOTS, self._partial_floats, dtype=torch.float32)
        self._arrivals = torch.zeros(_SPLIT_SLOTS, max(one.num_kv_heads for one in spec.layers), dtype=torch.int32)

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        _copy(self.blocks, self.blocks, pairs)

    def swap_out(self, pairs: Sequence[tuple[int, int]]) -> None:
        _copy(self.blocks, self._swapped, pairs)

    def swap_in(self, pairs: Sequence[tuple[int, int]]) -> None:
        _copy(self._swapped, self.blocks, pairs)

    def plan(self, step: Step) -> None:
        if step is not self._step:
            self._step = step
            tables = (step.query_starts.data_ptr(), step.context_lens.data_ptr(), step.block_tables.data_ptr())
            group = max(layer.num_heads // layer.num_kv_heads for layer in self.spec.layers)
            splits = (self._partials.data_ptr(), self._arrivals.data_ptr(), _SPLIT_SLOTS)
            self.schedule[:] = (self._pieces.data_ptr(), 0, *tables, step.block_tables.stride(0), group, *splits)
        ctypes.memmove(self.slots.data_ptr(), step.slots.data_ptr(), 4 * step.num_tokens)
        self._cpu.library.schedule_attention(self.schedule, ctypes.c_int64(step.num_seqs))

    def write(self, layer: AttentionLayer, key: Tensor, value: Tensor) -> None:
        self._cpu.run(_write_kv(row_count(len(key)), None, key.contiguous(), value.contiguous(), self, layer))

    def attend(self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None) -> Tensor:
        out = query.new_empty(query.shape)
        self._cpu.run(_attention(None, out, query.contiguous(), None, self, layer, sinks))
        return out

    def pages(self, layer: AttentionLayer) -> tuple[Any, ...]:
        """The fields of `Pages`."""
        sizes = (self._block_bytes, self.spec.block_size, layer.num_kv_heads, layer.head_size)
        return self.blocks[0, self._offsets[layer.index] :], *sizes, FORMATS[self.spec.dtype]


def _copy(sources: Tensor, targets: Tensor, pairs: Sequence[tuple[int, int]]) -> None:
    for source, target in pairs:
        targets[target] = sources[source]


def _padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _attention(
    num_rows: Any,
    out: Tensor,
    query: Tensor,
    written: Any,
    cache: PagedCache,
    layer: AttentionLayer,
    sinks: Tensor | None,
) -> Instruction:
    scoring = (layer.num_heads, layer.window, float(layer.scale), None if sinks is None else sinks.float())
    return Instruction("attention", cache.schedule, matrix(query), matrix(out), cache.pages(layer), scoring)


def _rope_write(
    num_rows: Tensor, tensors: Sequence[Tensor | None], rotation: Any, slots: Any, pages: Any
) -> Instruction:
    return Instruction("rope_write", num_rows, tuple(map(matrix, tensors)), rotation, slots, pages)


def _rotation(query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> tuple[Any, ...]:
    return positions, cos_sin, cos_sin.shape[1], interleaved, query.shape[1] // key.shape[1]


def _write_kv(
    num_rows: Tensor, receipt: Any, key: Tensor, value: Tensor, cache: PagedCache, layer: AttentionLayer
) -> Instruction:
    return _rope_write(num_rows, (None, key, value, None, None), (None,) * 5, cache.slots, cache.pages(layer))


def _rotary_embedding(
    num_rows: Tensor, query_out: Tensor, key_out: Tensor, query: Tensor, key: Tensor, head_size: int, **rope: Any
) -> Instruction:
    sizes = (None, 0, 0, key.shape[1] // head_size, head_size, FORMATS[key.dtype])
    return _rope_write(num_rows, (query, key, None, query_out, key_out), _rotation(query, key, **rope), None, sizes)


def _rope_write_kv(
    num_rows: Tensor,
    query_out: Tensor,
    receipt: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_size: int,
    cache: PagedCache,
    layer: AttentionLayer,
    **rope: Any,
) -> Instruction:
    tensors = (query, key, value, query_out, None)
    return _rope_write(num_rows, tensors, _rotation(query, key, **rope), cache.slots, cache.pages(layer))


def _unless_head_fits(size: int) -> str | None:
    return f"it takes even head sizes up to {_MAX_HEAD_SIZE}, not {size}" if size % 2 or size > _MAX_HEAD_SIZE else None


def _declines_cache(spec: CacheSpec) -> str | None:
    if spec.fp8 or any(layer.latent_size or layer.softcap for layer in spec.layers):
        return "it holds neither FP8 nor latents"
    reasons = (_unless_head_fits(layer.head_size) for layer in spec.layers)
    return next(filter(None, reasons), None) or unless_one_format(spec)


def _unless_ours(site: Site) -> str | None:
    return None if site.attention_backend == NAME else f"the cache belongs to {site.attention_backend}"


def _declines_rope(site: Site) -> str | None:
    query, key, size = site.args["query"], site.args["key"], site.args["head_size"]
    if query.width % key.width:
        return "the key heads do not divide the query heads"
    if "layer" in site.args and site.args["layer"].head_size != size:
        return "the rotated heads are not the cached heads"
    return _unless_head_fits(size) or unless_one_format(query, key)


BACKEND = AttentionBackend(NAME, PagedCache, _declines_cache)
KERNELS = (
    native_kernel(NAME, ops.attention, _attention, _unless_ours),
    native_kernel(NAME, ops.write_kv, _write_kv, _unless_ours),
    native_kernel("cpu_rotary_embedding", ops.rotary_embedding, _rotary_embedding, _declines_rope),
    native_kernel(
        "cpu_rope_write_kv", ops.rope_write_kv, _rope_write_kv, lambda site: _unless_ours(site) or _declines_rope(site)
    ),
)
