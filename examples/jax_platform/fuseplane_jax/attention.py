"""Paged attention for rectangular steps: one sequence of many tokens, or many sequences of one."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from fuseplane.backend import AttentionBackend, AttentionLayer, CacheSpec, KVCache, Step

from .runtime import dtype_of

Pairs = Sequence[tuple[int, int]]
einsum = partial(jnp.einsum, precision="highest")


@jax.jit
def read_block(layers: list[Array], block: int) -> list[Array]:
    return [pages[block] for pages in layers]


@partial(jax.jit, donate_argnums=0)
def write_block(layers: list[Array], block: int, contents: list[Array]) -> list[Array]:
    return [pages.at[block].set(one) for pages, one in zip(layers, contents, strict=True)]


class JaxCache(KVCache):
    """A layer is [blocks, block_size, width] of unsigned integers. To write bfloat16, XLA would widen all of it."""

    @property
    def bytes_per_block(self) -> int:
        return self.spec.block_size * sum(layer.cached_width for layer in self.spec.layers) * self.spec.dtype.itemsize

    @property
    def workspace_bytes(self) -> int:
        spec, gathered = self.spec, self.runtime.device.step_limits.max_batch_context
        keys = min(gathered, spec.max_seqs * spec.max_context) * max(layer.cached_width for layer in spec.layers)
        scores = min(gathered, spec.max_context) * spec.max_tokens * max(layer.num_heads for layer in spec.layers)
        return 3 * 4 * (keys + scores)  # a few copies of each, in float32

    def allocate(self, num_blocks: int, num_swap_blocks: int) -> None:
        size, bits = self.spec.block_size, f"uint{8 * self.spec.dtype.itemsize}"
        self.arrays = [jnp.zeros((num_blocks, size, layer.cached_width), bits) for layer in self.spec.layers]
        self.swapped: dict[int, list[Array]] = {}

    def plan(self, step: Step) -> None:
        self.step = step

    def write(self, layer: AttentionLayer, key: Array, value: Array) -> None:
        pages, size = self.arrays[layer.index], self.spec.block_size
        # It adds a row of padding, because to write a single row XLA would copy the whole layer.
        rows = jnp.pad(jnp.concatenate((key, value), axis=1), ((0, 1), (0, 0))).view(pages.dtype)
        slots = jnp.append(self.step.slots, -1)
        blocks = jnp.where(slots < 0, len(pages), slots // size)  # padding goes out of bounds, and is dropped
        self.arrays[layer.index] = pages.at[blocks, slots % size].set(rows, mode="drop")

    def attend(self, layer: AttentionLayer, query: Array, sinks: Array | None) -> Array:
        step, heads = self.step, (layer.num_kv_heads, layer.num_heads // layer.num_kv_heads)
        stored = self.arrays[layer.index][step.block_tables].view(dtype_of(self.spec.dtype)).astype(jnp.float32)
        stored = stored.reshape(step.num_seqs, -1, 2, layer.num_kv_heads, layer.head_size)
        places = jnp.arange(stored.shape[1])
        is_written = places < step.context_lens[:, None]  # the other slots may hold NaN
        keys, values = stored[:, :, 0], jnp.where(is_written[..., None, None], stored[:, :, 1], 0)

        queries = query.astype(jnp.float32).reshape(step.num_seqs, -1, *heads, layer.head_size)
        scores = einsum("sqhgd,skhd->shgqk", queries, keys) * layer.scale
        if layer.softcap:
            scores = layer.softcap * jnp.tanh(scores / layer.softcap)
        ages = step.positions.reshape(step.num_seqs, 1, 1, -1, 1) - places
        scores = jnp.where((ages >= 0) & (ages < (layer.window or len(places))), scores, -jnp.inf)
        totals = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        if sinks is not None:
            totals = jnp.logaddexp(totals, sinks.astype(jnp.float32).reshape(*heads, 1, 1))
        return einsum("shgqk,skhd->sqhgd", jnp.exp(scores - totals), values).reshape(query.shape).astype(query.dtype)

    # These move one block at a time, so that each has one shape to compile.
    def copy_blocks(self, pairs: Pairs) -> None:
        for source, target in pairs:
            self.arrays = write_block(self.arrays, target, read_block(self.arrays, source))

    def swap_out(self, pairs: Pairs) -> None:
        self.swapped |= {place: read_block(self.arrays, block) for block, place in pairs}

    def swap_in(self, pairs: Pairs) -> None:
        for place, block in pairs:
            self.arrays = write_block(self.arrays, block, self.swapped[place])


def declines(spec: CacheSpec) -> str | None:
    is_latent = any(layer.latent_size for layer in spec.layers)
    return "it has neither an FP8 cache nor MLA" if spec.fp8 or is_latent else None


BACKENDS = [AttentionBackend("jax_attention", JaxCache, declines, block_sizes=(128, 256, 512, 1024))]
