"""Descriptions of tensors, which let a model be traced and planned without weights or a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING

from fuseplane.backend.parallel import Cut

if TYPE_CHECKING:
    import torch

TOKENS = "tokens"  # a row for each token in the step
LOGIT_ROWS = "logit_rows"  # a row for each token whose logits are wanted
TOKEN_SHARD = "token_shard"  # a row for each of one rank's share of the tokens
DISPATCHED = "dispatched"  # for each replica that shares the experts, a row for each token of the longest step


def row_counts(
    tokens: int, logit_rows: int, num_ranks: int = 1, num_replicas: int = 1, most_tokens: int = 0
) -> dict[str, int]:
    dispatched = num_replicas * max(tokens, most_tokens)
    return {TOKENS: tokens, LOGIT_ROWS: logit_rows, TOKEN_SHARD: -(-tokens // num_ranks), DISPATCHED: dispatched}


@dataclass(frozen=True)
class TensorSpec:
    """An activation. Only its number of rows changes from step to step. Its rows may be strided."""

    rows: str  # TOKENS, LOGIT_ROWS, TOKEN_SHARD or DISPATCHED
    row_shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def width(self) -> int:
        return prod(self.row_shape)

    def with_width(self, width: int) -> TensorSpec:
        return replace(self, row_shape=(width,))

    def shape(self, counts: Mapping[str, int]) -> tuple[int, ...]:
        return (counts[self.rows], *self.row_shape)

    def num_bytes(self, counts: Mapping[str, int]) -> int:
        return counts[self.rows] * self.width * self.dtype.itemsize


@dataclass(frozen=True)
class Parameter:
    """A checkpoint tensor that kernels receive as it is, in `dtype` and on the device."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    cut: Cut | None = None  # if `shape` is one rank's part
    plus: float = 0.0  # added to the stored values, as by a norm that multiplies by 1 + weight

    @property
    def num_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Constant(ABC):
    """A tensor that follows from the model's configuration. Equal constants are computed once."""

    @property
    @abstractmethod
    def num_bytes(self) -> int: ...

    @abstractmethod
    def compute(self) -> torch.Tensor: ...
