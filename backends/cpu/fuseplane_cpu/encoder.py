"""An encoder's attention and activation, and pooling (encoder.cpp)."""

from typing import Any

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import Sequences, Site, StateLayer, States
from fuseplane_cpu.instruction import FORMATS, Instruction, matrix
from fuseplane_cpu.native import native_kernel, unless_one_format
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


KERNELS = tuple(
    native_kernel(f"cpu_{op.name}", op, encode, _declines)
    for op, encode in ((ops.encoder_attention, _encoder_attention), (ops.activate, _activate), (ops.pool, _pool))
)
