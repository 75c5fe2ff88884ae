"""Sampling at fixed shapes. It is `ops.sample`, noise included, so a seed gives the tokens that it gives elsewhere."""

import jax.numpy as jnp
from jax import Array, lax

from fuseplane.backend import Sampling, TokenMasks

from .rowwise import kernel


def sample(logits: Array, sampling: Sampling, masks: TokenMasks) -> Array:
    ids = jnp.arange(logits.shape[1])
    scores = lax.cond(sampling.edit_starts.any(), lambda: penalised(logits, sampling), lambda: logits)
    is_allowed = masks.bits[masks.indices][:, ids // 32] >> ids % 32 & 1 == 1
    scores = jnp.where(is_allowed | (masks.indices < 0)[:, None], scores, -jnp.inf)

    def choose(row: tuple[Array, ...]) -> Array:
        own, temperature, *_ = row
        return lax.cond((temperature > 0) & jnp.isfinite(own.max()), lambda: drawn(*row), own.argmax)

    # One row after another, so that a greedy row skips the sort.
    tokens = lax.map(
        choose, (scores, sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p, sampling.keys)
    )
    return jnp.where(jnp.isfinite(logits[jnp.arange(len(logits)), tokens]), tokens, -1)


def penalised(logits: Array, sampling: Sampling) -> Array:
    ends, tokens = lax.cummax(sampling.edit_starts)[1:], sampling.edit_tokens
    rows = jnp.searchsorted(ends, jnp.arange(len(tokens)), side="right")  # out of bounds for the unused edits
    bias, repetition, subtracted = sampling.edit_values.T
    biased = logits[rows, tokens] + bias
    edited = jnp.where(biased > 0, biased / repetition, biased * repetition) - subtracted
    return logits.at[rows, tokens].set(edited, mode="drop")


def drawn(scores: Array, temperature: Array, min_p: Array, top_k: Array, top_p: Array, key: Array) -> Array:
    weights = jnp.exp((scores - scores.max()) / temperature)
    weights = jnp.where(weights >= min_p, weights, 0)

    def least_kept() -> Array:
        ordered = jnp.sort(weights, descending=True)
        ordered = jnp.where((top_k == 0) | (ordered >= ordered[top_k - 1]), ordered, 0)
        totals = ordered.cumsum()
        return ordered[jnp.where(top_p < 1, (totals < top_p * totals[-1]).sum(), (ordered > 0).sum() - 1)]

    least = lax.cond((top_k > 0) | (top_p < 1), least_kept, lambda: jnp.float32(0))
    return (jnp.where(weights >= least, weights, 0) / noise(key, len(scores))).argmax()


def noise(key: Array, count: int) -> Array:
    bits = jnp.arange(count, dtype=jnp.uint32)
    for half in key:
        bits ^= half
        for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
            bits = (bits ^ bits >> shift) * jnp.uint32(multiplier)
        bits ^= bits >> 15
    return -jnp.log(((bits >> 9).astype(jnp.float32) + 0.5) / (1 << 23))


SAMPLE = kernel(sample)
