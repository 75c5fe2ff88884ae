"""A mixture of experts: choosing each token's experts, and running them."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from fuseplane.backend import CheckpointError, PackedLinear, TensorSpec
from fuseplane.ops.activations import gelu_and_mul, relu_squared
from fuseplane.ops.basic import silu_and_mul
from fuseplane.ops.define import op


@dataclass(frozen=True)
class Routing:
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = False  # the chosen experts' weights sum to 1, before the factor
    factor: float = 1.0
    num_groups: int = 1  # experts are chosen only from the best `top_groups` of these
    top_groups: int = 1
    group_leaders: int = 1  # a group's score is the sum of this many of its best


@dataclass(frozen=True)
class ClampedGate:
    """GPT-OSS's activation: `gate * sigmoid(alpha * gate) * (up + 1)`, with both inputs within the limit."""

    alpha: float
    limit: float


# Between an expert's projections: an op by its name, or SiLU-multiply for None. `relu_squared` has no gate.
Activation: TypeAlias = ClampedGate | Literal["gelu_and_mul", "relu_squared"] | None


def _route_shape(logits: TensorSpec, routing: Routing, **_: Any) -> tuple[TensorSpec, TensorSpec]:
    per_group = logits.width // routing.num_groups
    fits = routing.top_groups <= routing.num_groups and routing.top_k <= per_group * routing.top_groups
    if logits.width % routing.num_groups or not fits or (routing.num_groups > 1 and per_group < routing.group_leaders):
        raise CheckpointError(
            f"{routing.top_k} of {logits.width} experts cannot be chosen from {routing.top_groups} of "
            f"{routing.num_groups} groups; correct config.json"
        )
    chosen = TensorSpec(logits.rows, (routing.top_k,), torch.int32)
    return TensorSpec(logits.rows, (routing.top_k,), torch.float32), chosen


@op(shape=_route_shape)
def route(logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each token's weights and expert numbers, best first. The bias sways the choice, and not the weights."""
    scores = logits.float().softmax(-1) if routing.scoring == "softmax" else logits.float().sigmoid()
    ranking = scores if bias is None else scores + bias
    if routing.top_groups < routing.num_groups:
        groups = ranking.unflatten(1, (routing.num_groups, -1))
        best = _best(groups.topk(routing.group_leaders).values.sum(-1), routing.top_groups)
        is_open = torch.zeros_like(groups[..., 0], dtype=torch.bool).scatter(1, best, True)
        ranking = groups.masked_fill(~is_open[..., None], -torch.inf).flatten(1)
    chosen = _best(ranking, routing.top_k)
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * routing.factor, chosen.int()


@op(shape=lambda weights, **_: weights)
def scale_by_expert(weights: Tensor, chosen: Tensor, factors: Tensor) -> Tensor:
    """`route`'s weights, each times its expert's float32 factor."""
    return weights * factors[chosen]


@op(shape=lambda x, down, **_: x.with_width(down.out_features))
def experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: PackedLinear,
    down: PackedLinear,
    gate: Activation = None,
) -> Tensor:
    """The weighted sum of each token's experts, each a gated MLP: SiLU-multiply, unless `gate` says otherwise.

    `x` may be padded on the right with zeros, to any width. `chosen` has the model's numbers. With expert parallelism
    the weights hold only some of those, and any other number adds nothing.
    """
    results, own = x.new_zeros(chosen.numel(), down.spec.out_features), chosen.flatten() - down.spec.first_expert
    for expert in own[(own >= 0) & (own < down.spec.num_experts)].unique().tolist():
        (places,) = (own == expert).nonzero(as_tuple=True)
        both = gate_up.expert(expert, x[places // chosen.shape[1], : gate_up.spec.in_features])
        results[places] = down.expert(expert, _activated(both, gate))
    return (results.unflatten(0, chosen.shape).float() * weights[..., None]).sum(1).to(x.dtype)


def _best(scores: Tensor, count: int) -> Tensor:
    """Of equal scores, the first."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[:, :count]


def _activated(both: Tensor, form: Activation) -> Tensor:
    if not isinstance(form, ClampedGate):
        return {None: silu_and_mul, "gelu_and_mul": gelu_and_mul, "relu_squared": relu_squared}[form](both)
    gate, up = both.float().chunk(2, dim=-1)
    gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    return (gate * (form.alpha * gate).sigmoid() * (up + 1)).to(both.dtype)
