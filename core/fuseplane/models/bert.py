"""The encoders BERT, RoBERTa and XLM-R. Each gives its hidden states, which `pooling` turns into one vector."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fuseplane import ops
from fuseplane.backend import Cut, Projection
from fuseplane.graph import Value
from fuseplane.models.config import ModelConfig
from fuseplane.models.scope import Scope
from fuseplane.models.sharing import Share

_FUNCTIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


class BertConfig(ModelConfig):
    is_encoder: ClassVar[bool] = True
    classifier: ClassVar[tuple[str, str]] = ("pooler.dense", "classifier")  # with tanh between them

    vocab_size: PositiveInt = 30522
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"] = "gelu"
    position_embedding_type: Literal["absolute"] | None = None
    is_decoder: Literal[False] = False

    @model_validator(mode="after")
    def _heads_fit(self) -> "BertConfig":
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads does not divide hidden_size; correct one of them")
        return self

    @property
    def max_context(self) -> int:
        return self.max_position_embeddings - self.first_position

    @property
    def first_position(self) -> int:
        """The row of the position table that a sequence starts at."""
        return 0


class RobertaConfig(BertConfig):
    classifier: ClassVar[tuple[str, str]] = ("classifier.dense", "classifier.out_proj")

    vocab_size: PositiveInt = 50265
    pad_token_id: NonNegativeInt = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


class XlmRobertaConfig(RobertaConfig):
    vocab_size: PositiveInt = 30522


def forward(scope: Scope, config: BertConfig, pick: Callable[[Value], Value] = lambda rows: rows) -> Value:
    """`pick` keeps the only rows that are wanted, as soon as no attention needs the others."""
    hidden = embed(scope / "embeddings", config)
    for index, layer in (scope / "encoder.layer").layers(config.num_hidden_layers):
        mixed = attention(hidden, layer / "attention", config)
        if index == config.num_hidden_layers - 1:
            hidden, mixed = pick(hidden), pick(mixed)
        hidden = output(mixed, hidden, layer / "attention.output", config, heads(layer / "attention", config))
        size = config.intermediate_size
        inner = layer.share(size, Projection(f"{layer.prefix}output.dense", config.hidden_size, size))
        x = (layer / "intermediate").linear(hidden, dense=inner, bias=True)
        x = ops.activate(x, _FUNCTIONS.get(config.hidden_act, config.hidden_act))
        hidden = output(x, hidden, layer / "output", config, inner)
    return hidden


def embed(scope: Scope, config: BertConfig) -> Value:
    step, width = scope.step, config.hidden_size
    types = scope.weight("token_type_embeddings", config.type_vocab_size, width, "embedding")
    positions = scope.weight("position_embeddings", config.max_position_embeddings, width, "embedding")
    if config.first_position:  # the rows before it are not loaded
        cut = Cut((positions.out_features, width), range(config.first_position, positions.out_features))
        positions = replace(positions, widths=(config.max_context,), cuts=(cut,))
    hidden = scope.embedding("word_embeddings", config.vocab_size, width) + ops.embedding(step.token_type_ids, types)
    return norm(hidden + ops.embedding(step.positions, positions), scope, config)


def heads(scope: Scope, config: BertConfig) -> Share:
    """This rank's part of the width of all heads."""
    count, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    return scope.share_heads(count, count, size, config.hidden_size, "output.dense")[0] * size


def attention(x: Value, scope: Scope, config: BertConfig) -> Value:
    width = heads(scope, config)
    qkv = (scope / "self").split_linear(x, (len(width),) * 3, query=width, key=width, value=width, bias=True)
    return ops.encoder_attention(*qkv, config.hidden_size // config.num_attention_heads, scope.step.sequences)


def output(x: Value, residual: Value, scope: Scope, config: BertConfig, inputs: Share) -> Value:
    return norm(residual + scope.total(scope.addend(x, inputs, "dense", config.hidden_size, bias=True)), scope, config)


def norm(x: Value, scope: Scope, config: BertConfig) -> Value:
    weight, bias = (scope.parameter(f"LayerNorm.{name}", x.width, torch.float32) for name in ("weight", "bias"))
    return ops.layer_norm(x, weight, bias, config.layer_norm_eps)
