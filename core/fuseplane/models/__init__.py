"""The built-in architectures, by the name in a checkpoint's `architectures`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fuseplane.compiler.graph import Value
from fuseplane.models import llama
from fuseplane.models.config import ModelConfig
from fuseplane.models.scope import Scope


@dataclass(frozen=True)
class Architecture:
    config: type[ModelConfig]
    forward: Callable[[Scope, Any], Value]  # takes that config, and returns float32 logits


ARCHITECTURES = {
    "LlamaForCausalLM": Architecture(llama.LlamaConfig, llama.forward),
}
