"""What the decoder-only families share: the configuration, the stack of pre-norm layers, and the gated MLP."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, TypeVar

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator

from fuseplane import ops
from fuseplane.backend import Projection
from fuseplane.graph import Value
from fuseplane.models.config import ModelConfig
from fuseplane.models.config import ModuleNames as ModuleNames
from fuseplane.models.rope import RopeParameters, RopeTable, gather_rope_parameters
from fuseplane.models.scope import Scope
from fuseplane.models.sharing import Share


class DecoderConfig(ModelConfig):
    default_rope_theta: ClassVar[float] = 10000.0
    default_rope_scaling: ClassVar[dict[str, Any]] = {}
    default_partial_rotary_factor: ClassVar[float | None] = None  # None: the model always rotates whole heads
    norm_rounds_first: ClassVar[bool] = True
    norm_adds_one: ClassVar[bool] = False  # to its weight

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: RopeParameters
    per_layer_config: None = None

    @classmethod
    def modernized(cls, values: dict[str, Any]) -> dict[str, Any]:
        """config.json's values, with a family's older spellings replaced."""
        return values

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = cls.modernized(values)
        length, part = cls.model_fields["max_position_embeddings"].default, cls.default_partial_rotary_factor
        rope = gather_rope_parameters(values, cls.default_rope_theta, cls.default_rope_scaling, length, part)
        return values | {"rope_parameters": rope, "per_layer_config": values.get("per_layer_config") or None}

    @model_validator(mode="after")
    def _heads_fit(self) -> "DecoderConfig":
        self.check_heads()
        return self

    def check_heads(self) -> None:
        if self.num_attention_heads % self.num_kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads; correct one of them")
        rope, size = self.rope_parameters, self.rotated_size
        if size < self.head_size and self.default_partial_rotary_factor is None:
            raise ValueError("this model rotates whole heads; remove partial_rotary_factor")
        if (size % 2 or not size) and size < self.head_size:
            raise ValueError(f"{size} values of a head cannot be rotated in pairs; correct partial_rotary_factor")
        if size % 2 or not size:
            raise ValueError(f"a head size of {size} cannot be rotated in pairs; correct head_dim")
        if rope.rope_type == "longrope" and len(rope.short_factor) != size // 2:
            raise ValueError(f"RoPE's short_factor does not have {size // 2} values; give one for each pair")

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotated_size(self) -> int:
        return int(self.head_size * self.rope_parameters.partial_rotary_factor)

    @property
    def max_context(self) -> int:
        rope = self.rope_parameters
        if rope.rope_type == "longrope":
            return min(self.max_position_embeddings, rope.original_max_position_embeddings)
        stretched = rope.original_max_position_embeddings * rope.factor if rope.rope_type in ("linear", "yarn") else 0
        return max(self.max_position_embeddings, int(stretched))

    def window(self, index: int) -> int | None:
        """How far back a layer's attention reaches. None is all the way."""
        return None

    def attention_name(self, index: int) -> str:
        """A hybrid model names a layer's first block by its kind."""
        return self.names.attention


def require_every_layer(config: DecoderConfig, name: str) -> None:
    """Of a field that lists the layers, if it is given."""
    if (listed := getattr(config, name)) is not None and len(listed) < config.num_hidden_layers:
        raise ValueError(f"{name} is shorter than num_hidden_layers; list every layer")


class WindowedConfig(DecoderConfig):
    """Some layers have a sliding window."""

    sliding_window: PositiveInt | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    @model_validator(mode="after")
    def _layers_listed(self) -> "WindowedConfig":
        require_every_layer(self, "layer_types")
        return self

    def slides_by_default(self, index: int) -> bool:
        """For a config without `layer_types`."""
        return False

    def window(self, index: int) -> int | None:
        slides = self.layer_types[index] == "sliding_attention" if self.layer_types else self.slides_by_default(index)
        return self.sliding_window if slides else None


Config = TypeVar("Config", bound=DecoderConfig)
Block = Callable[[Value, Scope, Config, int], Value]  # takes the layer's index last, and gives this rank's addend


def decoder(scope: Scope, config: Config, attention: Block[Config], mlp: Block[Config]) -> Value:
    hidden = embed(scope, config)
    for index, layer in layers(scope, config):
        hidden = decoder_layer(hidden, layer, config, index, attention, mlp)
    return lm_head(final_norm(hidden, scope, config), scope, config)


def embed(scope: Scope, config: DecoderConfig, factor: float = 1.0) -> Value:
    return scope.embedding(config.names.table, config.vocab_size, config.hidden_size, factor)


def layers(scope: Scope, config: DecoderConfig) -> Iterator[tuple[int, Scope]]:
    return (scope / config.names.model / "layers").layers(config.num_hidden_layers)


def decoder_layer(
    hidden: Value, layer: Scope, config: Config, index: int, attention: Block[Config], mlp: Block[Config]
) -> Value:
    names = config.names
    x = norm(hidden, layer, config, names.attention_norm)
    hidden += layer.total(attention(x, layer / config.attention_name(index), config, index))
    x = norm(hidden, layer, config, names.mlp_norm)
    return hidden + layer.total(mlp(x, layer / names.mlp, config, index))


def norm(x: Value, scope: Scope, config: DecoderConfig, name: str, size: int | None = None) -> Value:
    """The model's own kind of RMSNorm. With `size`, each run of that many values is normalised alone."""
    if config.norm_adds_one:
        return scope.offset_rms_norm(x, name, config.rms_norm_eps, size)
    return scope.rms_norm(x, name, config.rms_norm_eps, size, config.norm_rounds_first)


def final_norm(hidden: Value, scope: Scope, config: DecoderConfig) -> Value:
    return norm(hidden, scope / config.names.model, config, config.names.final_norm)


def lm_head(hidden: Value, scope: Scope, config: DecoderConfig) -> Value:
    """The logits of the tokens that the step asks for."""
    hidden = scope.step.outputs["hidden_states"] = ops.take_rows(hidden, scope.step.logit_rows)
    vocabulary, is_tied = scope.share(config.vocab_size), config.tie_word_embeddings
    name = config.names.table if is_tied else "lm_head"
    head = scope.weight(name, vocabulary, hidden.width, "embedding" if is_tied else "head")
    return scope.gather(ops.linear(hidden, head, out_dtype=torch.float32), vocabulary)


def heads(scope: Scope, config: DecoderConfig) -> tuple[Share, Share]:
    return scope.share_heads(config.num_attention_heads, config.num_kv_heads, config.head_size, config.hidden_size)


def project_qkv(x: Value, scope: Scope, config: DecoderConfig, bias: bool) -> tuple[Value, Value, Value]:
    q_width, kv_width = (share * config.head_size for share in heads(scope, config))
    sizes = (len(q_width), len(kv_width), len(kv_width))
    query, key, value = scope.split_linear(x, sizes, q_proj=q_width, k_proj=kv_width, v_proj=kv_width, bias=bias)
    return query, key, value


def project_out(mixed: Value, scope: Scope, config: DecoderConfig, bias: bool) -> Value:
    return scope.addend(mixed, heads(scope, config)[0] * config.head_size, "o_proj", config.hidden_size, bias)


def rotate(
    query: Value, key: Value, scope: Scope, config: DecoderConfig, interleaved: bool = False
) -> tuple[Value, Value]:
    table = RopeTable(config.rope_parameters, config.rotated_size, scope.step.max_context)
    return ops.rotary_embedding(query, key, scope.step.positions, table, config.head_size, interleaved)


def gated_mlp(
    x: Value,
    scope: Scope,
    width: int,
    bias: bool = False,
    activation: ops.Op = ops.silu_and_mul,
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
) -> Value:
    """The last of the `names` projects down, and `activation` takes the others side by side."""
    *ups, down = names
    inner = scope.share(width, Projection(scope.prefix + down, x.width, width))
    gate_up = scope.linear(x, bias=bias, **dict.fromkeys(ups, inner))
    return scope.addend(activation(gate_up), inner, down, x.width, bias)
