"""Arrays to and from PyTorch, and the compiler."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from fuseplane.backend import WholeStepRuntime

EVENTS = Counter[str]()
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: EVENTS.update([event]))


def dtype_of(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


class JaxRuntime(WholeStepRuntime):
    def active(self) -> AbstractContextManager[object]:
        return jax.default_device("cpu")

    def to_array(self, tensor: torch.Tensor) -> jax.Array:
        if tensor.dtype == torch.int64:  # JAX has no such type by default, so it becomes a low and a high half
            return jax.device_put(tensor.numpy()[..., None].view(np.uint32).copy())
        bits = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor  # which NumPy lacks
        return jax.device_put(bits.numpy().view(dtype_of(tensor.dtype)).copy())

    def to_tensor(self, array: jax.Array) -> torch.Tensor:
        return torch.from_dlpack(array).clone()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function, donate_argnums=1)  # the cache is updated in place

    def num_compilations(self) -> int:
        return EVENTS["/jax/core/compile/backend_compile_duration"]
