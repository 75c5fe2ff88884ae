"""Paged attention. Each layer's cache is [block, key or value, KV head, slot, head size]."""

from collections.abc import Sequence

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuseplane.backend import AttentionBackend, AttentionLayer, CacheSpec, KVCache, Step

from .runtime import array, declines_dtype, dot, widen

Pairs = Sequence[tuple[int, int]]


@numba.njit(cache=True, parallel=True)
def attend(
    query: NDArray, pages: NDArray, tables: NDArray, spans: NDArray, scale: float, softcap: float, sinks: NDArray
) -> NDArray:
    (tokens, heads), (kv_heads, block_size) = query.shape[:2], pages.shape[2:4]
    out = np.zeros(query.shape, np.float32)
    for task in numba.prange(tokens * heads):
        head, token = divmod(np.intp(task), tokens)
        kv_head, (sequence, first, end) = head * kv_heads // heads, spans[token]
        mix, peak, total = out[token, head], sinks[head], 1.0  # a sink is a key whose value is zero
        for position in range(first, end):
            block, slot = tables[sequence, position // block_size], position % block_size
            score = dot(query[token, head], pages[block, 0, kv_head, slot]) * scale
            score = softcap * np.tanh(score / softcap) if softcap else score
            fade, weight = np.exp(min(peak - score, 0)), np.exp(min(score - peak, 0))
            peak, total = max(peak, score), total * fade + weight
            for i, value in enumerate(pages[block, 1, kv_head, slot]):
                mix[i] += (widen(value) - mix[i]) * np.float32(weight / total)
    return out


def move(sources: Sequence[NDArray], targets: Sequence[NDArray], pairs: Pairs) -> None:
    for source, target in zip(sources, targets, strict=True):
        for old, new in pairs:
            target[new] = source[old]


class NumbaCache(KVCache):
    @property
    def bytes_per_block(self) -> int:
        return sum(pages.nbytes for pages in self.new_pages(1))

    def new_pages(self, count: int) -> list[NDArray]:
        shapes = [(count, 2, layer.num_kv_heads, self.spec.block_size, layer.head_size) for layer in self.spec.layers]
        return [array(torch.empty(shape, dtype=self.spec.dtype)) for shape in shapes]

    def allocate(self, num_blocks: int, num_swap_blocks: int) -> None:
        self.pages, self.swapped = self.new_pages(num_blocks), self.new_pages(num_swap_blocks)

    def plan(self, step: Step) -> None:
        self.tables = array(step.block_tables)
        self.blocks, self.slots = np.divmod(array(step.slots[: step.num_tokens]), self.spec.block_size)
        self.sequences = np.repeat(np.arange(step.num_seqs), np.diff(array(step.query_starts[: step.num_seqs + 1])))
        self.ends = array(step.positions[: step.num_tokens]) + 1

    def write(self, layer: AttentionLayer, key: Tensor, value: Tensor) -> None:
        for half, rows in enumerate((key, value)):
            self.pages[layer.index][self.blocks, half, :, self.slots] = array(rows.unflatten(1, (-1, layer.head_size)))

    def attend(self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None = None) -> Tensor:
        firsts = np.maximum(self.ends - (layer.window or self.ends), 0)
        spans = np.column_stack((self.sequences, firsts, self.ends))
        heads = array(query.float().unflatten(1, (-1, layer.head_size)))
        logits = np.full(layer.num_heads, -np.inf) if sinks is None else array(sinks.double())
        out = attend(heads, self.pages[layer.index], self.tables, spans, layer.scale, layer.softcap or 0.0, logits)
        return torch.from_numpy(out).flatten(1).to(query.dtype)

    def copy_blocks(self, pairs: Pairs) -> None:
        move(self.pages, self.pages, pairs)

    def swap_out(self, pairs: Pairs) -> None:
        move(self.pages, self.swapped, pairs)

    def swap_in(self, pairs: Pairs) -> None:
        move(self.swapped, self.pages, pairs)


def declines(spec: CacheSpec) -> str | None:
    if spec.fp8 or any(layer.latent_size for layer in spec.layers):
        return "it has neither an FP8 cache nor MLA"
    return declines_dtype(spec.dtype)


BACKENDS = [AttentionBackend("numba_attention", NumbaCache, declines, is_invariant=True)]
