"""Ops that take each token's row by itself, and a fusion of two of them."""

from collections.abc import Callable

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import Cell, Fusion, Kernel

from .runtime import array, declines_dtype, dot, store, widen


@numba.njit(cache=True)
def norm_rows(x: NDArray, y: NDArray | None, weight: NDArray, eps: float, round_first: bool, out: NDArray) -> None:
    for token, row in enumerate(x):
        if y is not None:
            for i, addend in enumerate(y[token]):
                store(row, i, widen(row[i]) + widen(addend))
        scale = np.float32(1 / np.sqrt(dot(row, row) / len(row) + eps))
        for i in range(len(row)):
            value = widen(row[i]) * scale
            store(out[token], i, value)
            store(out[token], i, (widen(out[token, i]) if round_first else value) * widen(weight[i]))


@numba.njit(cache=True)
def gate_rows(x: NDArray, out: NDArray) -> None:
    for token, i in np.ndindex(out.shape):
        gate, up = widen(x[token, i]), widen(x[token, out.shape[1] + i])
        store(out[token], i, gate / (1 + np.exp(-gate)) * up)


@numba.njit(cache=True)
def rotate_rows(x: NDArray, positions: NDArray, cos_sin: NDArray, interleaved: bool) -> None:
    half = cos_sin.shape[1] // 2
    for token, head, pair in np.ndindex(len(x), x.shape[1], half):
        row, angles = x[token, head], cos_sin[positions[token]]
        i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, half + pair)
        a, b, cos, sin = widen(row[i]), widen(row[j]), widen(angles[pair]), widen(angles[half + pair])
        store(row, i, a * cos - b * sin)
        store(row, j, b * cos + a * sin)


def runs(x: Tensor, weight: Tensor) -> NDArray:
    return array(x).reshape(-1, len(weight))


def rms_norm(x: Tensor, weight: Tensor, eps: float, round_first: bool) -> Tensor:
    out = x.new_empty(x.shape)
    norm_rows(runs(x, weight), None, array(weight), eps, round_first, runs(out, weight))
    return out


def residual_norm(x: Tensor, y: Tensor, weight: Tensor, eps: float, round_first: bool) -> tuple[Tensor, Tensor]:
    total, out = x.new_empty(x.shape).copy_(x), x.new_empty(x.shape)
    norm_rows(runs(total, weight), runs(y, weight), array(weight), eps, round_first, runs(out, weight))
    return total, out


def silu_and_mul(x: Tensor) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // 2)
    gate_rows(array(x), array(out))
    return out


def rotary_embedding(
    query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor, head_size: int, interleaved: bool
) -> tuple[Tensor, Tensor]:
    query, key = (x.new_empty(x.shape).copy_(x) for x in (query, key))
    for x in (query, key):
        rotate_rows(array(x.unflatten(1, (-1, head_size))), array(positions), array(cos_sin), interleaved)
    return query, key


def kernel(function: Callable[..., object], op: str | None = None) -> Kernel:
    name, declines = function.__name__, lambda site: declines_dtype(site.outputs[0].dtype)
    return Kernel(f"numba_{name}", op or name, lambda site, runtime: function, declines, is_invariant=True)


@ops.op(shape=lambda x, **_: (x, x), fused=True)
def add_then_norm(x: Tensor, y: Tensor, weight: Tensor, eps: float, round_first: bool) -> tuple[Tensor, Tensor]:
    total = x + y
    return total, ops.rms_norm(total, weight, eps, round_first)


PASSES = [Fusion("fuse_residual_norm", before=add_then_norm.reference, after=add_then_norm)]
CELLS = [Cell("fuse_residual_norm", kernel="numba_residual_norm")]
KERNELS = [*map(kernel, (rms_norm, silu_and_mul, rotary_embedding)), kernel(residual_norm, "add_then_norm")]
