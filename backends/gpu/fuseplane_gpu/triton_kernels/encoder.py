"""An encoder's attention and activation, and pooling. Only the device knows the sequences' lengths."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fuseplane.backend import Sequences, StateLayer, States
from fuseplane_gpu.triton_kernels.device.encoder import activate_kernel, encoder_attention_kernel, pool_kernel
from fuseplane_gpu.triton_kernels.operands import ceil_div, power_of_two, rows_of
from fuseplane_gpu.triton_kernels.recurrent import slots_of

_TILE_BYTES = 8192  # of queries, of keys or of values. Three stages of the last two fit any GPU's shared memory
_ROW_TILE, _POOL_TILE = 1024, 128  # values in a program


class Spans(NamedTuple):
    query_starts: Tensor
    seq_count: Tensor


@dataclass(frozen=True)
class Form:
    height: int  # queries in a tile
    keys: int
    size: int  # of a head
    width: int
    scale: float
    most_seqs: int


def encoder_attention(query: Tensor, key: Tensor, value: Tensor, head_size: int, sequences: Sequences) -> Tensor:
    out, width, most_seqs = (
        query.new_empty(query.shape),
        max(power_of_two(head_size), 16),
        len(sequences.query_starts) - 1,
    )
    height = min(max(_TILE_BYTES // (width * query.itemsize), 16), 64)
    form = Form(height, height, head_size, width, head_size**-0.5, power_of_two(most_seqs))
    grid = len(query) // height + min(len(query), most_seqs), query.shape[1] // head_size
    encoder_attention_kernel[grid](*map(rows_of, (query, key, value, out)), Spans(**vars(sequences)), form)
    return out


def activate(x: Tensor, function: str, out_dtype: torch.dtype | None) -> Tensor:
    out, size = x.new_empty(x.shape, dtype=out_dtype), x.shape[1]
    width = min(power_of_two(size), _ROW_TILE)
    activate_kernel[len(x), ceil_div(size, width)](rows_of(x), out, function, size, width)
    return out


def pool(
    x: Tensor, positions: Tensor, mode: str, sequences: Sequences, states: States | None, layer: StateLayer | None
) -> Tensor:
    out, size, slots = x.new_empty(x.shape), x.shape[1], slots_of(states, layer) if states and layer else None
    grid = min(len(x), len(sequences.query_starts) - 1), ceil_div(size, _POOL_TILE)
    pool_kernel[grid](rows_of(x), positions, out, Spans(**vars(sequences)), slots, mode, size, _POOL_TILE)
    return out
