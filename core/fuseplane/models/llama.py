"""Llama, and Mistral, which adds a sliding window."""

from pydantic import PositiveInt

from fuseplane.compiler.graph import Value
from fuseplane.models.decoder import DecoderConfig, decoder, gated_mlp, project_out, project_qkv, rotate
from fuseplane.models.scope import Scope


class LlamaConfig(DecoderConfig):
    attention_bias: bool = False
    mlp_bias: bool = False


class MistralConfig(LlamaConfig):
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def window(self, index: int) -> int | None:
        return self.sliding_window


def attention(x: Value, scope: Scope, config: LlamaConfig, index: int) -> Value:
    query, key, value = project_qkv(x, scope, config, bias=config.attention_bias)
    query, key = rotate(query, key, scope, config)
    mixed = scope.attention(query, key, value, config.head_size, config.window(index))
    return project_out(mixed, scope, config, bias=config.attention_bias)


def mlp(x: Value, scope: Scope, config: LlamaConfig, index: int) -> Value:
    return gated_mlp(x, scope, config.intermediate_size, bias=config.mlp_bias)


def forward(scope: Scope, config: LlamaConfig) -> Value:
    return decoder(scope, config, attention, mlp)
