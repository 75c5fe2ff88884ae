"""The ops of encoders, and those that turn a sequence's tokens into one vector."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention

from fuseplane.backend import Sequences, StateLayer, States
from fuseplane.ops.define import op

Function = Literal["identity", "gelu", "gelu_tanh", "relu", "tanh"]
PoolMode = Literal["first", "mean", "max"]
_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "relu": torch.relu,
    "tanh": torch.tanh,
}


@op(shape=lambda x, function, out_dtype: replace(x, dtype=out_dtype or x.dtype))
def activate(x: Tensor, function: Function, out_dtype: torch.dtype | None = None) -> Tensor:
    """A function of each value. `gelu` is the exact form."""
    return _FUNCTIONS[function](x.float()).to(out_dtype or x.dtype)


@op(shape=lambda query, **_: query)
def encoder_attention(query: Tensor, key: Tensor, value: Tensor, head_size: int, sequences: Sequences) -> Tensor:
    """Each token attends to all of its sequence's tokens in the step. The scale is `head_size ** -0.5`."""
    out = torch.zeros_like(query)
    for start, end in _spans(sequences):
        heads = (one[None, start:end].float().unflatten(2, (-1, head_size)) for one in (query, key, value))
        out[start:end] = (
            scaled_dot_product_attention(*(one.transpose(1, 2) for one in heads))[0].transpose(0, 1).flatten(1)
        )
    return out


@op(shape=lambda x, **_: x)
def pool(
    x: Tensor,
    positions: Tensor,
    mode: PoolMode,
    sequences: Sequences,
    states: States | None = None,
    layer: StateLayer | None = None,
) -> Tensor:
    """For each token, its sequence's first row, or the mean or the maximum of the rows up to its own.

    A sequence that spans steps has a state: that row, the sum or the maximum, in float32. The mean is the sum over
    `position + 1`.
    """
    out, slots = torch.zeros_like(x), states.of(layer) if states and layer else None
    for seq, (start, end) in enumerate(_spans(sequences)):
        rows = x[start:end].float()
        if states and slots is not None and (source := int(states.sources[seq])) >= 0:
            rows = torch.cat((slots[source, None], rows))
        running = {"first": rows[:1].expand_as(rows), "mean": rows.cumsum(0), "max": rows.cummax(0).values}[mode]
        running = running[len(rows) - (end - start) :]
        out[start:end] = running / (positions[start:end, None] + 1) if mode == "mean" else running
        if states and slots is not None:
            targets = states.targets[start:end]
            slots[targets[targets >= 0]] = running[targets >= 0]
    return out


def _spans(sequences: Sequences) -> list[tuple[int, int]]:
    return list(pairwise(sequences.query_starts[: int(sequences.seq_count) + 1].tolist()))
