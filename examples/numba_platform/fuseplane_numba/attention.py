"""A KV layout of our own, and the attention that reads it."""

from collections.abc import Sequence

import numpy as np
from numba import prange
from torch import Tensor

from fuseplane.backend import AttentionBackend, AttentionLayer, CacheSpec, KVCache, Step
from fuseplane_numba.runtime import floats, parallel_jit, tensor_of


@parallel_jit
def _attend(query, pages, tables, sequences, positions, sinks, scale, window, softcap):
    out = np.zeros_like(query)
    num_tokens, num_heads, size = query.shape
    group, block_size = num_heads // pages.shape[1], pages.shape[3]
    for task in prange(num_tokens * num_heads):
        token, head = task // num_heads, task % num_heads
        table, end = tables[sequences[token]], positions[token] + 1
        first = max(0, end - window)
        scores = np.empty(end - first, np.float32)
        for at in range(first, end):
            key, score = pages[table[at // block_size], head // group, 0, at % block_size], np.float32(0)
            for i in range(size):
                score += query[token, head, i] * key[i]
            scores[at - first] = softcap * np.tanh(score * scale / softcap) if softcap else score * scale
        peak = max(scores.max(), sinks[head])
        total, mixed = np.exp(sinks[head] - peak), out[token, head]
        for at in range(first, end):
            value = pages[table[at // block_size], head // group, 1, at % block_size]
            share = np.exp(scores[at - first] - peak)
            total += share
            for i in range(size):
                mixed[i] += share * value[i]
        for i in range(size):
            mixed[i] /= total
    return out


class HeadMajorCache(KVCache):
    """For each layer, float32 [blocks, KV heads, key or value, block_size, head_size]. Swap blocks come last."""

    @property
    def bytes_per_block(self) -> int:
        return sum(2 * one.num_kv_heads * self.spec.block_size * one.head_size * 4 for one in self.spec.layers)

    @property
    def workspace_bytes(self) -> int:
        return 2 * self.spec.max_tokens * max(one.num_heads * one.head_size for one in self.spec.layers) * 4

    def allocate(self, num_blocks: int, num_swap_blocks: int) -> None:
        self._first_swap = num_blocks
        self._layers = [
            np.empty((num_blocks + num_swap_blocks, one.num_kv_heads, 2, self.spec.block_size, one.head_size), "f4")
            for one in self.spec.layers
        ]

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        for pages in self._layers:
            for source, target in pairs:
                pages[target] = pages[source]

    def swap_out(self, pairs: Sequence[tuple[int, int]]) -> None:
        self.copy_blocks([(block, self._first_swap + swap) for block, swap in pairs])

    def swap_in(self, pairs: Sequence[tuple[int, int]]) -> None:
        self.copy_blocks([(self._first_swap + swap, block) for swap, block in pairs])

    def plan(self, step: Step) -> None:
        self._blocks, self._offsets = np.divmod(step.slots[: step.num_tokens].numpy(), self.spec.block_size)
        lengths = np.diff(step.query_starts[: step.num_seqs + 1].numpy())
        sequences = np.repeat(np.arange(step.num_seqs), lengths)
        self._places = step.block_tables.numpy(), sequences, step.positions[: step.num_tokens].numpy()

    def write(self, layer: AttentionLayer, key: Tensor, value: Tensor | None) -> None:
        for index, part in enumerate((key, value)):
            heads = floats(part).reshape(-1, layer.num_kv_heads, layer.head_size)
            self._layers[layer.index][self._blocks, :, index, self._offsets] = heads

    def attend(self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None) -> Tensor:
        heads = floats(query).reshape(-1, layer.num_heads, layer.head_size)
        extra = np.full(layer.num_heads, -np.inf, "f4") if sinks is None else floats(sinks)
        shape = float(layer.scale), layer.window or self.spec.max_context, float(layer.softcap or 0)
        return tensor_of(_attend(heads, self._layers[layer.index], *self._places, extra, *shape), query.dtype).flatten(
            1
        )


def declines(spec: CacheSpec) -> str | None:
    if any(layer.latent_size for layer in spec.layers):
        return "it does not store latents"
    return "it does not store FP8" if spec.fp8 else None


BACKENDS = [AttentionBackend("numba_attention", HeadMajorCache, declines)]
