"""Norms, activations and the rotary embedding. XLA fuses them, so the platform asks for no fusion."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from fuseplane.backend import Kernel


def rms_norm(x: Array, weight: Array, eps: float, round_first: bool) -> Array:
    runs = x.astype(jnp.float32).reshape(len(x), -1, len(weight))
    normalised = runs * jax.lax.rsqrt(jnp.square(runs).mean(-1, keepdims=True) + eps)
    return ((normalised.astype(x.dtype) if round_first else normalised) * weight).astype(x.dtype).reshape(x.shape)


def silu_and_mul(x: Array) -> Array:
    gate, up = jnp.split(x.astype(jnp.float32), 2, axis=1)
    return (jax.nn.silu(gate) * up).astype(x.dtype)


def rotary_embedding(
    query: Array, key: Array, positions: Array, cos_sin: Array, head_size: int, interleaved: bool
) -> tuple[Array, Array]:
    cos, sin = jnp.split(cos_sin[positions][:, None], 2, axis=-1)

    def rotate(x: Array) -> Array:
        turned, rest = jnp.split(x.astype(jnp.float32).reshape(len(x), -1, head_size), [cos_sin.shape[1]], axis=-1)
        first, second = (turned[..., ::2], turned[..., 1::2]) if interleaved else jnp.split(turned, 2, axis=-1)
        pairs = jnp.stack((first * cos - second * sin, second * cos + first * sin), axis=-1 if interleaved else -2)
        return jnp.concatenate((pairs.reshape(turned.shape), rest), axis=-1).reshape(x.shape).astype(x.dtype)

    return rotate(query), rotate(key)


def kernel(function: Callable[..., object]) -> Kernel:
    return Kernel(f"jax_{function.__name__}", function.__name__, lambda site, runtime: function)


KERNELS = [kernel(one) for one in (rms_norm, silu_and_mul, rotary_embedding)]
