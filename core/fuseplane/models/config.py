"""The parts of a `config.json` that the engine itself reads."""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict, PositiveInt


class ModelConfig(BaseModel):
    """An architecture's subclass adds its own fields, with transformers' names and defaults."""

    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False, defer_build=True)
    aliases: ClassVar[dict[str, str]] = {}  # other names for fields, as in transformers' `attribute_map`

    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt

    @property
    def max_context(self) -> int:
        return self.max_position_embeddings
