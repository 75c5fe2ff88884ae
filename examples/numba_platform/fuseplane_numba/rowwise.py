"""Kernels for the ops on rows, and a fusion of our own."""

import numpy as np
import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import Cell, Fusion, Kernel, Site
from fuseplane_numba.runtime import floats, jit, tensor_of


@jit
def _rounded(value, to_bfloat16):
    """To the nearest, and at a tie to the even."""
    bits = np.float32(value).view(np.uint32)
    return np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000 if to_bfloat16 else bits).view(np.float32)


@jit
def _add_norm(x, y, weight, eps, round_first, is_bfloat16):
    totals, out = np.empty_like(x), np.empty_like(x)
    for row in range(len(x)):
        squares = np.float32(0)
        for i in range(len(weight)):
            totals[row, i] = _rounded(x[row, i] + y[row, i], is_bfloat16)
            squares += totals[row, i] * totals[row, i]
        factor = np.float32(1 / np.sqrt(squares / len(weight) + eps))
        for i in range(len(weight)):
            out[row, i] = _rounded(totals[row, i] * factor, is_bfloat16 and round_first) * weight[i]
    return totals, out


@jit
def _silu_and_mul(x):
    gate, up = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
    return gate / (np.float32(1) + np.exp(-gate)) * up


@jit
def _rotate(heads, positions, cos_sin, interleaved):
    out, half = heads.copy(), cos_sin.shape[1] // 2
    for token, head, pair in np.ndindex(len(heads), heads.shape[1], half):
        cos, sin = cos_sin[positions[token], pair], cos_sin[positions[token], half + pair]
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, half + pair)
        out[token, head, a] = heads[token, head, a] * cos - heads[token, head, b] * sin
        out[token, head, b] = heads[token, head, b] * cos + heads[token, head, a] * sin
    return out


def silu_and_mul(x: Tensor) -> Tensor:
    return tensor_of(_silu_and_mul(floats(x)), x.dtype)


def rotary_embedding(
    query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor, head_size: int, interleaved: bool
) -> tuple[Tensor, ...]:
    heads = (floats(x.unflatten(1, (-1, head_size))) for x in (query, key))
    turned = (_rotate(x, positions.numpy(), cos_sin.numpy(), interleaved) for x in heads)
    return tuple(tensor_of(x, query.dtype).flatten(1) for x in turned)


def add_norm(x: Tensor, y: Tensor, weight: Tensor, eps: float, round_first: bool) -> tuple[Tensor, ...]:
    runs = (floats(one).reshape(-1, len(weight)) for one in (x, y))
    results = _add_norm(*runs, floats(weight), eps, round_first, x.dtype == torch.bfloat16)
    return tuple(tensor_of(one, x.dtype).view(x.shape) for one in results)


def rms_norm(x: Tensor, weight: Tensor, eps: float, round_first: bool) -> Tensor:
    return add_norm(x, torch.zeros_like(x), weight, eps, round_first)[1]


def unless_it_rounds(site: Site) -> str | None:
    return "it does not round to float16" if site.args["x"].dtype == torch.float16 else None


@ops.op(shape=lambda x, **_: (x, x), fused=True)
def residual_norm(x: Tensor, y: Tensor, weight: Tensor, eps: float, round_first: bool) -> tuple[Tensor, Tensor]:
    total = x + y
    return total, ops.rms_norm(total, weight, eps, round_first)


FUSIONS = [Fusion("fuse_residual_norm", before=residual_norm.reference, after=residual_norm)]
CELLS = [Cell("fuse_residual_norm", kernel="numba_residual_norm", dtypes=("bfloat16", "float32"))]
KERNELS = [
    Kernel("numba_residual_norm", "residual_norm", lambda site, runtime: add_norm, unless_it_rounds),
    Kernel("numba_rms_norm", "rms_norm", lambda site, runtime: rms_norm, unless_it_rounds),
    Kernel("numba_silu_and_mul", "silu_and_mul", lambda site, runtime: silu_and_mul),
    Kernel("numba_rotary_embedding", "rotary_embedding", lambda site, runtime: rotary_embedding),
]
