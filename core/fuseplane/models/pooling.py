"""A model that gives one vector for a sequence: an embedding, or the logits of its labels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import torch

from fuseplane import ops
from fuseplane.graph import Value
from fuseplane.models.scope import Scope


class Dense(NamedTuple):
    name: str
    width: int
    has_bias: bool = True
    function: str = "identity"  # of `ops.activate`


@dataclass(frozen=True, kw_only=True)
class Pooling:
    # In the graph.
    modes: tuple[str, ...]  # `ops.pool`'s, or "last". Their results lie side by side
    layers: tuple[Dense, ...] = ()
    # On the graph's result.
    labels: tuple[str, ...] = ()  # none if it is an embedding
    activation: Literal["normalize", "sigmoid", "softmax", "identity"] = "normalize"
    use_activation: bool = True
    width: int
    dimensions: int | None = None  # an embedding is cut to so many, unless a request says otherwise
    allowed_dimensions: tuple[int, ...] = ()  # any, if there are none
    # On the text.
    max_length: int | None = None
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    pools_prompt: bool = True

    @property
    def tasks(self) -> tuple[str, ...]:
        """A pair's score is its one label's, or the cosine of two embeddings."""
        return ("classify" if self.labels else "embed", *["score"] * (len(self.labels) < 2))

    def forward(self, body: Callable[..., Value], scope: Scope, config: Any) -> Value:
        """The vector takes the place of a sequence's logits, so the engine runs it as a prompt with no output."""
        pool = partial(_pool, scope, has_state=not config.is_encoder)
        if config.is_encoder and self.modes == ("first",) and not scope.step.group:
            x = body(scope, config, partial(pool, mode="first"))
        else:
            hidden = body(scope, config) if config.is_encoder else _without_head(body, scope, config)
            x = reduce(ops.concat, [pool(hidden, mode) for mode in self.modes])
        for layer in self.layers:
            weight = scope.weight(layer.name, layer.width, x.width, "router", layer.has_bias)  # never quantised
            x = ops.linear(x, weight, torch.float32 if layer is self.layers[-1] else None)
            x = x if layer.function == "identity" else ops.activate(x, layer.function)
        return x if x.spec.dtype == torch.float32 else ops.activate(x, "identity", torch.float32)


def _pool(scope: Scope, hidden: Value, mode: str, has_state: bool) -> Value:
    """A decoder's prompt may come in chunks, or from the prefix cache, so there the total so far is recurrent state."""
    step = scope.step
    if mode != "last":
        state = scope.state((hidden.width,)) if has_state else ()
        hidden = ops.pool(hidden, step.positions, mode, step.sequences, *state)
    return ops.take_rows(hidden, step.logit_rows)


def _without_head(decoder: Callable[..., Value], scope: Scope, config: Any) -> Value:
    """Every token's hidden state. The calls from the choice of rows onwards are dropped."""
    decoder(scope, config)
    chosen, recorder = scope.step.outputs.pop("hidden_states").node, scope.step.recorder
    hidden, nodes = chosen.all_input_nodes[0], list(recorder.graph.nodes)
    for node in reversed(nodes[nodes.index(chosen) :]):
        recorder.graph.erase_node(node)
    return Value(hidden, recorder)
