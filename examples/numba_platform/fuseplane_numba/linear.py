"""Products and embeddings. Weights stay packed, and are decoded a row at a time."""

from collections.abc import Iterable
from typing import NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuseplane.backend import LinearKernel, LinearTensors, LinearWeight, PackedLinear, Runtime

from .runtime import array, declines_dtype, dot, widen

BITS = {"int8": 8, "int4": 4}


class Matrix(NamedTuple):
    data: NDArray[np.uint8]  # bytes in every scheme, so that each kernel is compiled once
    scales: NDArray[np.float32]
    zeros: NDArray[np.int16]
    bits: int
    group_size: int


@numba.njit(cache=True)
def decode(matrix: Matrix, row: int, width: int) -> NDArray[np.float32]:
    data, size = matrix.data[row], matrix.group_size
    if matrix.bits == 32:
        return data.view(np.float32)
    out = np.empty(width, np.float32)
    if matrix.bits == 16:
        for i, bits in enumerate(data.view(np.uint16)):
            out[i] = widen(bits)
    for group, scale in enumerate(matrix.scales[row]):  # a plain weight has none
        for i in range(group * size, min((group + 1) * size, width)):
            code = np.int8(data[i]) if matrix.bits == 8 else (data[i // 2] >> (i % 2 * 4)) & 15
            out[i] = np.float32(code - matrix.zeros[row, group]) * scale
    return out


@numba.njit(cache=True, parallel=True)
def multiply(x: NDArray, matrix: Matrix, bias: NDArray, out: NDArray) -> None:
    for row in numba.prange(len(bias)):
        weights = decode(matrix, np.intp(row), x.shape[1])
        for token in range(len(x)):
            out[token, row] = dot(x[token], weights) + bias[row]


class NumbaLinear(PackedLinear):
    def __init__(self, spec: LinearWeight, parts: Iterable[LinearTensors], runtime: Runtime) -> None:
        super().__init__(spec)
        scheme, columns = spec.scheme, []
        bits, group_size = (BITS[scheme.element], scheme.group_size) if scheme else (8 * spec.dtype.itemsize, None)
        for part in parts:
            rows = len(part.weight)
            scales = part.scales.expand(rows, -1) * part.global_scale if scheme else torch.empty(rows, 0)
            zeros = torch.tensor(8 if bits == 4 else 0) if part.zeros is None else part.zeros
            bias = torch.zeros(rows) if part.bias is None else part.bias
            columns.append((part.weight, scales, zeros.short().expand_as(scales), bias.float()))
        data, scales, zeros, self.bias = (array(torch.cat(column)) for column in zip(*columns, strict=True))
        self.matrix = Matrix(data.view(np.uint8), scales, zeros, bits, group_size or spec.in_features)

    def __call__(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        out = torch.empty(len(x), len(self.bias), dtype=torch.float32)
        multiply(array(x.float()), self.matrix, self.bias, array(out))
        return out.to(out_dtype)

    def rows(self, ids: Tensor) -> Tensor:
        rows = np.array([decode(self.matrix, row, self.spec.in_features) for row in ids.tolist()])
        return torch.from_numpy(rows).view(len(ids), self.spec.in_features).to(self.spec.dtype)


def declines(weight: LinearWeight) -> str | None:
    if weight.scheme and (weight.scheme.element not in BITS or weight.scheme.act_order):
        return "of quantised weights it takes int8 and int4, without act-order"
    return declines_dtype(weight.dtype)


KERNELS = [LinearKernel("numba_linear", NumbaLinear, declines, serves_embeddings=True, is_invariant=True)]
