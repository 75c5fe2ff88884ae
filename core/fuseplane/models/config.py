"""What the engine knows of any architecture: a few keys of its `config.json`, its experts' layout, and its forward."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt

if TYPE_CHECKING:
    from fuseplane.graph import Value
    from fuseplane.models.scope import Scope


class ModuleNames(NamedTuple):
    """What a checkpoint calls the parts of a decoder."""

    model: str = "model"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"

    @property
    def table(self) -> str:
        return f"{self.model}.{self.embedding}"


USUAL_NAMES = ModuleNames()


class ModelConfig(BaseModel):
    """An architecture's subclass adds its own fields, with transformers' names and defaults."""

    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False, defer_build=True)
    aliases: ClassVar[dict[str, str]] = {}  # other names for fields, as in transformers' `attribute_map`
    names: ClassVar[ModuleNames] = USUAL_NAMES
    is_encoder: ClassVar[bool] = False

    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt

    @property
    def max_context(self) -> int:
        return self.max_position_embeddings

    @property
    def unread_modules(self) -> tuple[str, ...]:
        """Prefixes of tensors that checkpoints may hold, though this configuration has no use for them."""
        return ()


@dataclass(frozen=True)
class Stacking:
    """The layout of a layer's experts, in a checkpoint that stacks them in one tensor."""

    inputs_first: bool = False  # a weight is [experts, inputs, outputs]
    interleaved: bool = False  # gate and up rows alternate; otherwise the gate's come first


@dataclass(frozen=True)
class Architecture:
    config: type[ModelConfig]
    forward: Callable[[Scope, Any], Value]  # takes that config, and returns float32 logits
    stacking: Stacking = field(default_factory=Stacking)
    is_traced: bool = True  # if not, it runs eagerly. The transformers backend decides that for each model


class TransformersConfig(ModelConfig):
    """Of a model that runs on the transformers backend."""

    name: str  # for messages
    reason: str  # why no built-in architecture runs it
    original: Any  # transformers' own
    model_class: Any
    stored_types: dict[str, str] | None = None  # by stored name, if the checkpoint is quantised
