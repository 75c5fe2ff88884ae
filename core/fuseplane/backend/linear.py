"""Linear kernels. Each owns the layout of the weights that it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fuseplane.backend.kernels import accept_all
from fuseplane.backend.platform import Runtime

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class LinearWeight:
    """One or more of a checkpoint's projections of the same input, with their outputs side by side."""

    names: tuple[str, ...]  # of the checkpoint's modules
    widths: tuple[int, ...]  # of their outputs
    in_features: int
    dtype: torch.dtype  # of the activations
    has_bias: bool = False
    is_embedding: bool = False  # its rows are also looked up by token id

    @property
    def out_features(self) -> int:
        return sum(self.widths)

    @property
    def num_bytes(self) -> int:
        return self.out_features * (self.in_features + self.has_bias) * self.dtype.itemsize


@dataclass(frozen=True)
class LinearTensors:
    """One projection as it was read, in host memory."""

    weight: torch.Tensor  # [width, in_features]
    bias: torch.Tensor | None = None


class PackedLinear(ABC):
    """A LinearWeight in a kernel's own layout."""

    @abstractmethod
    def __call__(self, x: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
        """`x @ weight.T + bias`, summed in float32. `x` may have no rows."""

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """`weight[ids]`. Only a kernel that sets `serves_embeddings` is asked."""
        raise NotImplementedError


@dataclass(frozen=True)
class LinearKernel:
    name: str
    pack: Callable[[LinearWeight, Sequence[LinearTensors], Runtime], PackedLinear]
    declines: Callable[[LinearWeight], str | None] = accept_all
    priority: int = 0
    serves_embeddings: bool = False
