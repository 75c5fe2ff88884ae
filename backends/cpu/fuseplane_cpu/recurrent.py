"""The ops that carry a state from token to token (convolution.cpp, scan.cpp)."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import Site, StateLayer, States
from fuseplane_cpu.instruction import FORMATS, Instruction, floats, matrix
from fuseplane_cpu.native import native_kernel, unless_one_format

_MAX_TAPS = 16  # kMaxTaps in convolution.cpp


def state_fields(states: States, layer: StateLayer) -> tuple[Any, ...]:
    """The fields of `States` in states.h."""
    slots = matrix(states.pool[:, layer.offset :])
    return slots, states.sources, states.targets, states.query_starts, states.seq_count


def _causal_conv(
    num_rows: Tensor,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activates: bool,
    states: States,
    layer: StateLayer,
) -> Instruction:
    parameters = floats(weight[:, 0].T), floats(bias)
    form = (x.shape[1], weight.shape[2], activates, FORMATS[x.dtype])
    return Instruction("causal_conv", state_fields(states, layer), matrix(x), matrix(out), parameters, form)


def _scan(
    activations: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor],
    parameters: tuple[Tensor, Tensor, Tensor | None],
    dt_limits: tuple[float, float],
    states: States,
    layer: StateLayer,
) -> Instruction:
    reads, (num_heads, depth, width) = activations[0], layer.shape
    sizes = (num_heads, num_heads * depth // reads.shape[1], depth, width, FORMATS[reads.dtype])
    fields = (*map(matrix, activations), *map(floats, parameters), *map(float, dt_limits))
    return Instruction("scan", state_fields(states, layer), fields, sizes)


def _gated_delta_rule(
    num_rows: Tensor,
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dt: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    **state: Any,
) -> Instruction:
    return _scan((query, key, value, dt, beta, out), (a_log, dt_bias, None), (0, inf), **state)


def _mamba2_scan(
    num_rows: Tensor,
    out: Tensor,
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    d: Tensor,
    **others: Any,
) -> Instruction:
    return _scan((c, b, x, dt, None, out), (a_log, dt_bias, d), **others)


def _declines_conv(site: Site) -> str | None:
    if site.args["weight"].shape[2] > _MAX_TAPS:
        return f"it takes up to {_MAX_TAPS} taps"
    return unless_one_format(site.args["x"], site.args["layer"])


def _declines_scan(*names: str) -> Callable[[Site], str | None]:
    def declines(site: Site) -> str | None:
        reads, writes, *others = (site.args[name] for name in names)
        if site.args["layer"].dtype != torch.float32:
            return "it keeps the state in float32"
        if reads.width != writes.width:
            return f"{names[0]} and {names[1]} differ in width"
        return unless_one_format(reads, writes, *others)

    return declines


KERNELS = (
    native_kernel("cpu_causal_conv", ops.causal_conv, _causal_conv, _declines_conv),
    native_kernel(
        "cpu_gated_delta_rule",
        ops.gated_delta_rule,
        _gated_delta_rule,
        _declines_scan("query", "key", "value", "dt", "beta"),
    ),
    native_kernel("cpu_mamba2_scan", ops.mamba2_scan, _mamba2_scan, _declines_scan("c", "b", "x", "dt")),
)
