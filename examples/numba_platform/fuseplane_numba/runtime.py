"""An engine's threads, and how Numba reads and writes tensors."""

from collections.abc import Iterator
from contextlib import contextmanager

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuseplane.backend import Runtime


class NumbaRuntime(Runtime):
    @contextmanager
    def active(self) -> Iterator[None]:
        limit, before = numba.config.NUMBA_NUM_THREADS, numba.get_num_threads()
        share = max(1, limit // self.device.placement.local_size)
        numba.set_num_threads(min(self.device.options["numba"].num_threads or share, limit))
        try:
            yield
        finally:
            numba.set_num_threads(before)


def declines_dtype(dtype: torch.dtype) -> str | None:
    return None if dtype in (torch.float32, torch.bfloat16) else "it takes float32 and bfloat16"


def array(tensor: Tensor) -> NDArray:
    """A view, unless the rows are strided. NumPy has no bfloat16, so its bits travel as uint16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy()


@numba.njit(cache=True)
def widen(value: np.uint16 | np.float32) -> np.float32:
    return np.uint32(np.uint32(value) << 16).view(np.float32) if isinstance(value, np.uint16) else np.float32(value)


@numba.njit(cache=True)
def store(row: NDArray, i: int, value: float) -> None:
    if isinstance(row[i], np.uint16):
        bits = np.float32(value).view(np.uint32)
        row[i] = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # to the nearest, with ties to even
    else:
        row[i] = value


@numba.njit(cache=True, fastmath={"reassoc", "contract"})
def dot(x: NDArray, y: NDArray) -> np.float32:
    total = np.float32(0)
    for i in range(len(x)):
        total += widen(x[i]) * widen(y[i])
    return total
