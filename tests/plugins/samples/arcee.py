"""A plugin that adds an architecture: Llama's attention, with an MLP that squares a ReLU and has no gate."""

from typing import Literal

from torch import Tensor

from fuseplane import ops
from fuseplane.architecture import Architecture, DecoderConfig, Scope, Value, decoder, project_out, project_qkv, rotate
from fuseplane.backend import Projection, hookimpl

FUSEPLANE_INTERFACE = 1


class ArceeConfig(DecoderConfig):
    hidden_act: Literal["relu2"] = "relu2"
    attention_bias: bool = False
    mlp_bias: bool = False


@ops.op(shape=lambda x: x)
def relu_squared(x: Tensor) -> Tensor:
    return x.float().relu().square().to(x.dtype)


def attention(x: Value, scope: Scope, config: ArceeConfig, index: int) -> Value:
    query, key, value = project_qkv(x, scope, config, bias=config.attention_bias)
    query, key = rotate(query, key, scope, config)
    return project_out(scope.attention(query, key, value, config.head_size), scope, config, bias=config.attention_bias)


def mlp(x: Value, scope: Scope, config: ArceeConfig, index: int) -> Value:
    width = config.intermediate_size
    inner = scope.share(width, Projection(f"{scope.prefix}down_proj", x.width, width))  # this rank's part
    up = scope.linear(x, up_proj=inner, bias=config.mlp_bias)
    return scope.addend(relu_squared(up), inner, "down_proj", x.width, config.mlp_bias)


@hookimpl
def fuseplane_architecture(name: str) -> Architecture | None:
    if name != "ArceeForCausalLM":
        return None
    return Architecture(ArceeConfig, lambda scope, config: decoder(scope, config, attention, mlp))
