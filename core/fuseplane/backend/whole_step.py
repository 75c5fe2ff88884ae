"""The runtime of a device that compiles each step whole, on arrays of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from fuseplane.backend.platform import Runtime

if TYPE_CHECKING:
    import torch

Array: TypeAlias = Any  # the backend's own. The core only adds, slices and indexes them
# From (weights, cache, inputs) to (outputs, cache). Each is a nest of lists, tuples and dicts of arrays.
StepFunction: TypeAlias = Callable[[Any, Any, Any], tuple[Any, Any]]


class WholeStepRuntime(Runtime, ABC):
    """A device with `buckets` has one. Its kernels, weights and cache take arrays wherever others take tensors.

    A `PackedLinear` and the `KVCache` keep all that they hold on the device in their attribute `arrays`.
    """

    @abstractmethod
    def to_array(self, tensor: torch.Tensor) -> Array:
        """A copy on the device of a contiguous tensor in host memory."""

    @abstractmethod
    def to_tensor(self, array: Array) -> torch.Tensor:
        """A copy in host memory."""

    @abstractmethod
    def compile(self, function: StepFunction) -> StepFunction:
        """The function is pure, and gets the same shapes in every call. The cache that it gets is not used again."""

    @abstractmethod
    def num_compilations(self) -> int:
        """How often the device's compiler has run so far, for whatever cause. The kit reads it."""
