"""Unquantised weights, with their projections merged."""

from collections.abc import Iterable

import jax.numpy as jnp
import torch
from jax import Array

from fuseplane.backend import LinearKernel, LinearTensors, LinearWeight, PackedLinear

from .runtime import JaxRuntime, dtype_of


class JaxLinear(PackedLinear):
    def __init__(self, spec: LinearWeight, parts: Iterable[LinearTensors], runtime: JaxRuntime) -> None:
        super().__init__(spec)
        weights, biases = zip(*((part.weight, part.bias) for part in parts), strict=True)
        self.arrays = [runtime.to_array(torch.cat(one)) for one in (weights, biases)[: 1 + spec.has_bias]]

    def __call__(self, x: Array, out_dtype: torch.dtype) -> Array:
        weight, *bias = self.arrays
        rows = jnp.pad(x, ((0, int(len(x) == 1)), (0, 0)))  # for a single row, XLA would first widen the whole weight
        product = jnp.einsum("ti,oi->to", rows, weight, precision="highest", preferred_element_type=jnp.float32)
        return sum(bias, product[: len(x)]).astype(dtype_of(out_dtype))

    def rows(self, ids: Array) -> Array:
        return self.arrays[0][ids]


def declines(weight: LinearWeight) -> str | None:
    return "it takes no quantised weights" if weight.scheme else None


KERNELS = [LinearKernel("jax_linear", JaxLinear, declines, serves_embeddings=True)]
