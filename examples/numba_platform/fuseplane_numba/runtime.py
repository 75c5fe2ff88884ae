"""An engine's threads, and the border between PyTorch's tensors and NumPy's arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numba
import numpy as np
import torch

from fuseplane.backend import Runtime
from fuseplane_numba import NAME, NumbaSettings

# Sums may be reordered, so that they vectorise. Compiled code is kept on disk.
jit = numba.njit(cache=True, fastmath={"reassoc", "contract"})
parallel_jit = numba.njit(cache=True, fastmath={"reassoc", "contract"}, parallel=True)


class NumbaRuntime(Runtime):
    @contextmanager
    def active(self) -> Iterator[None]:
        wanted = cast(NumbaSettings, self.device.options[NAME]).num_threads
        most, before = numba.config.NUMBA_NUM_THREADS, numba.get_num_threads()
        numba.set_num_threads(min(most, wanted or max(1, most // self.device.placement.local_size)))
        try:
            yield
        finally:
            numba.set_num_threads(before)


def floats(tensor: torch.Tensor) -> np.ndarray:
    """Numba has no 16-bit floats. Rows may be strided, and one layout means one compilation."""
    return tensor.float().contiguous().numpy()


def tensor_of(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array).to(dtype)
