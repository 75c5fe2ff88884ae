"""Products that read bfloat16, float32, int8 and int4 weights as they are stored, one row at a time."""

from collections.abc import Iterable

import numpy as np
import torch
from numba import prange
from torch import Tensor

from fuseplane.backend import LinearKernel, LinearTensors, LinearWeight, PackedLinear, Runtime
from fuseplane_numba.runtime import floats, jit, parallel_jit, tensor_of

_ROWS_IN_A_TASK = 32


@jit
def _decode(stored, scales, zeros, group_size, row):
    """Fill `row` from one row's bytes. How many there are tells the type."""
    bits = 8 * len(stored) // len(row)
    if bits == 32:
        row[:] = stored.view(np.float32)
    elif bits == 16:
        halves, words = stored.view(np.uint16), row.view(np.uint32)
        for i in range(len(row)):
            words[i] = np.uint32(halves[i]) << 16
    elif bits == 8:
        for i in range(len(row)):
            row[i] = np.int8(stored[i])
    else:
        for i in range(len(stored)):
            row[2 * i], row[2 * i + 1] = stored[i] & 15, stored[i] >> 4
    for group in range(len(scales)):
        values = row[group * group_size : (group + 1) * group_size]
        for i in range(len(values)):
            values[i] = (values[i] - zeros[group]) * scales[group]


@parallel_jit
def _product(x, stored, scales, zeros, group_size, bias):
    out = np.empty((len(x), len(stored)), np.float32)
    for task in prange(-(-len(stored) // _ROWS_IN_A_TASK)):
        row = np.empty(x.shape[1], np.float32)
        for output in range(task * _ROWS_IN_A_TASK, min(len(stored), (task + 1) * _ROWS_IN_A_TASK)):
            _decode(stored[output], scales[output], zeros[output], group_size, row)
            for token in range(len(x)):
                total = np.float32(0)
                for i in range(len(row)):
                    total += x[token, i] * row[i]
                out[token, output] = total + bias[output]
    return out


class Rows(PackedLinear):
    def __init__(self, spec: LinearWeight, parts: Iterable[LinearTensors], runtime: Runtime) -> None:
        super().__init__(spec)
        self._group_size = (spec.scheme and spec.scheme.group_size) or spec.in_features
        *self._arrays, self._bias = map(np.concatenate, zip(*map(self._columns, parts), strict=True))

    def _columns(self, part: LinearTensors) -> tuple[np.ndarray, ...]:
        scales = torch.empty(len(part.weight), 0) if part.scales is None else part.scales
        middle = 8 if self.spec.scheme and self.spec.scheme.element == "int4" else 0
        zeros = torch.full(scales.shape, middle, dtype=torch.int16) if part.zeros is None else part.zeros
        bias = torch.zeros(len(part.weight)) if part.bias is None else part.bias
        return part.weight.contiguous().view(torch.uint8).numpy(), floats(scales), zeros.numpy(), floats(bias)

    def __call__(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        return tensor_of(_product(floats(x), *self._arrays, self._group_size, self._bias), out_dtype)

    def rows(self, ids: Tensor) -> Tensor:
        out = np.empty((len(ids), self.spec.in_features), np.float32)
        for index, row in zip(ids.tolist(), out, strict=True):
            _decode(*(array[index] for array in self._arrays), self._group_size, row)
        return tensor_of(out, self.spec.dtype)


def declines(weight: LinearWeight) -> str | None:
    if (scheme := weight.scheme) is None:
        return "Numba has no float16" if weight.dtype == torch.float16 else None
    if scheme.element not in ("int8", "int4") or scheme.act_order:
        return "it reads int8 and int4, with the inputs in their own order"
    return None


KERNELS = [LinearKernel("numba_linear", Rows, declines, serves_embeddings=True)]
