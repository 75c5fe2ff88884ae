"""Routing and experts (experts.cpp). The experts' own GEMMs are grouped runs of the linear kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import Site
from fuseplane_cpu.instruction import FORMATS, Instruction, floats, matrix
from fuseplane_cpu.linear import Panels, unless_gate_fits, unless_ours
from fuseplane_cpu.native import native_kernel, unless_one_format

_BLOCK_WORDS = 3  # `Block` in experts.h


def _route(
    num_rows: Tensor, weights: Tensor, chosen: Tensor, logits: Tensor, routing: ops.Routing, bias: Tensor | None
) -> Instruction:
    tensors = (matrix(logits), matrix(weights), matrix(chosen), floats(bias))
    choice = (logits.shape[1], routing.top_k, routing.scoring == "sigmoid", routing.normalize)
    groups = (routing.num_groups, routing.top_groups, routing.group_leaders)
    return Instruction("route", num_rows, tensors, choice, groups, float(routing.factor))


def _scale_by_expert(num_rows: Tensor, out: Tensor, weights: Tensor, chosen: Tensor, factors: Tensor) -> Instruction:
    return Instruction("scale_by_expert", num_rows, *map(matrix, (weights, chosen, out)), floats(factors), out.shape[1])


def _experts(
    num_rows: Tensor,
    out: Tensor,
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: Panels,
    down: Panels,
    gate: ops.Activation,
) -> list[Instruction]:
    take, pairs = gate_up.runtime.workspace, chosen.numel()
    inner = take("inner", x.dtype, pairs, down.spec.in_features)
    results = take("results", x.dtype, pairs, out.shape[1])
    num_blocks, blocks = take("num_blocks", torch.int32, 1), take("blocks", torch.int32, pairs, _BLOCK_WORDS)
    tokens, places = take("tokens", torch.int32, pairs), take("places", torch.int32, pairs)
    sizes = (down.spec.first_expert, down.spec.num_experts, chosen.shape[1], out.shape[1], FORMATS[x.dtype])
    mixing = (num_rows, *map(matrix, (weights, chosen, results, out)), num_blocks, blocks, tokens, places, sizes)
    return [
        Instruction("sort_by_expert", mixing),
        gate_up.multiply(num_rows, inner, x, activation=gate or "silu_and_mul", grouping=(num_blocks, blocks, tokens)),
        down.multiply(num_rows, results, inner, grouping=(num_blocks, blocks, None)),
        Instruction("sum_experts", mixing),
    ]


def _unless_float32(name: str) -> Callable[[Site], str | None]:
    return lambda site: None if site.args[name].dtype == torch.float32 else f"it takes float32 {name}"


def _declines_experts(site: Site) -> str | None:
    gate_up, activation = site.args["gate_up"], site.args["gate"] or "silu_and_mul"
    return unless_ours(site) or unless_gate_fits(gate_up, activation) or unless_one_format(site.args["x"], gate_up)


KERNELS = (
    native_kernel("cpu_route", ops.route, _route, _unless_float32("logits")),
    native_kernel("cpu_scale_by_expert", ops.scale_by_expert, _scale_by_expert, _unless_float32("weights")),
    native_kernel("cpu_experts", ops.experts, _experts, _declines_experts),
)
