"""An encoder's attention and activation, and pooling (encoder.cpp)."""

from typing import Any

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import Kernel, Runtime, Sequences, Site, StateLayer, States
from fuseplane_cpu.instruction import FORMATS, Instruction, matrix
from fuseplane_cpu.native import NativeCall, native_kernel, unless_one_format
from fuseplane_cpu.recurrent import state_fields

_FUNCTIONS = ("identity", "gelu", "gelu_tanh", "relu", "tanh")
_MODES = ("first", "mean", "max")


def _encoder_attention(
    num_rows: Tensor, out: Tensor, query: Tensor, key: Tensor, value: Tensor, head_size: int, sequences: Sequences
) -> Instruction:
    form = (query.shape[1] // head_size, head_size, FORMATS[query.dtype])
    rows = tuple(map(matrix, (query, key, value, out)))
    return Instruction("encoder_attention", sequences.query_starts, sequences.seq_count, rows, form)


def _activate(num_rows: Tensor, out: Tensor, x: Tensor, function: str, **_: Any) -> Instruction:
    form = (x.shape[1], FORMATS[x.dtype], FORMATS[out.dtype], _FUNCTIONS.index(function))
    return Instruction("activate", num_rows, matrix(x), matrix(out), form)


def _pool(
    num_rows: Tensor,
    out: Tensor,
    x: Tensor,
    positions: Tensor,
    mode: str,
    sequences: Sequences,
    states: States | None,
    layer: StateLayer | None,
) -> Instruction:
    kept = state_fields(states, layer) if states and layer else (None,) * 6
    form = (x.shape[1], FORMATS[x.dtype], _MODES.index(mode))
    return Instruction(
        "pool", sequences.query_starts, sequences.seq_count, kept, matrix(x), matrix(out), positions, form
    )


def _declines(site: Site) -> str | None:
    args = site.args
    if (wanted := args.get("out_dtype")) not in (None, torch.float32):
        return f"it does not write {wanted}"
    return unless_one_format(*map(args.get, ("x", "query", "key", "value")))


def _load_activate(site: Site, runtime: Runtime) -> NativeCall:
    return NativeCall(_activate, site, runtime, overwrites="x" if site.outputs[0] == site.args["x"] else None)


KERNELS = (
    native_kernel("cpu_encoder_attention", ops.encoder_attention, _encoder_attention, _declines),
    Kernel("cpu_activate", ops.activate.name, _load_activate, _declines, is_invariant=True),
    native_kernel("cpu_pool", ops.pool, _pool, _declines),
)
