"""Checkpoint formats and containers. They read tensors into the common layout, and do no arithmetic with them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fuseplane.backend.parallel import Cut
from fuseplane.backend.quantization import LinearTensors, WeightScheme
from fuseplane.errors import CheckpointError

if TYPE_CHECKING:
    import torch

Role = Literal["linear", "expert", "router", "embedding", "head"]  # a head that is tied is the embedding
FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class TensorStore(ABC):
    """A checkpoint's tensors by name."""

    name: str  # the model's, for messages

    @abstractmethod
    def describe(self, name: str) -> tuple[tuple[int, ...], str] | None:
        """The shape and safetensors' name for the type, or None if there is no such tensor."""

    @abstractmethod
    def read(self, name: str) -> torch.Tensor: ...

    def read_part(self, name: str, cut: Cut) -> torch.Tensor:
        """One rank's part. A store that can do so reads no more."""
        return cut.of(self.read(name))

    def __contains__(self, name: str) -> bool:
        return self.describe(name) is not None

    def check(self, name: str, *shapes: tuple[int, ...], dtypes: Collection[str] = FLOAT_TYPES) -> None:
        """Raises `CheckpointError` unless the tensor is there, with one of these shapes and types."""
        remedy = "check that config.json matches the weights"
        if (found := self.describe(name)) is None:
            raise CheckpointError(f"{self.name} lacks the tensor {name}; {remedy}")
        if found[0] not in shapes:
            raise CheckpointError(f"{name} in {self.name} has shape {list(found[0])}, not {list(shapes[0])}; {remedy}")
        if found[1] not in dtypes:
            raise CheckpointError(f"{name} in {self.name} is {found[1]}, not {' or '.join(dtypes)}; {remedy}")


@dataclass(frozen=True)
class Projection:
    """One of a checkpoint's linear modules."""

    name: str  # such as model.layers.0.self_attn.q_proj
    width: int
    in_features: int
    role: Role = "linear"


class CheckpointFormat(ABC):
    """Made from a model's configuration. The loader itself reads biases, and projections that have no scheme."""

    names: tuple[str, ...]  # what the `quantization` setting may call it, its own name first

    @abstractmethod
    def scheme(self, projection: Projection) -> WeightScheme | None:
        """From the configuration alone. Raises `CheckpointError` for a group size that does not fit."""

    @abstractmethod
    def check(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> None:
        """Raise `CheckpointError` for a missing or misshapen tensor, reading none."""

    @abstractmethod
    def read(self, store: TensorStore, projection: Projection, scheme: WeightScheme) -> LinearTensors: ...

    def allows_unchecked(self, kind: str) -> bool:
        """Whether a quantised module may also hold a tensor, such as `weight_shape`, that `check` did not ask about."""
        return kind != "bias"

    def cache_scale_names(self, store: TensorStore, module: str, kind: str) -> tuple[str, ...]:
        """Where else than in `k_scale` an attention module may keep an FP8 cache's scale. `kind` is "k" or "v"."""
        return ()


class Quantizer(ABC):
    """A platform's fast form of the search that `loading/rounding.py` defines."""

    @abstractmethod
    def round(
        self,
        dense: torch.Tensor,
        scheme: WeightScheme,
        column_scales: torch.Tensor | None,
        peak_levels: Sequence[float],
    ) -> LinearTensors:
        """The scheme is a uint one without offsets, with a bfloat16 scale for each row and subgroups of 32.

        Each subgroup tries its largest weight at each of `peak_levels`. All tensors are in host memory.
        """


class Container(TensorStore):
    """A whole model in one file, or in its parts, shown under the names and in the layout that transformers has."""

    paths: Sequence[Path]  # every file that it reads: the one that it was opened with, and those that `find` gave
    checkpoint_format: CheckpointFormat | None = None  # of its quantised weights

    @abstractmethod
    def names(self) -> list[str]:
        """Of all its tensors."""

    @abstractmethod
    def read_json(self, filename: str) -> dict[str, Any] | None:
        """What `config.json` would hold, or `generation_config.json` or `tokenizer_config.json`. None for others."""

    def tokenizer(self) -> Any:
        """A new `tokenizers.Tokenizer`, or None if it holds none."""
        return None
