"""An encoder's attention and activation, and pooling. `sequences` has a step's `query_starts` and `seq_count`."""

import triton
import triton.language as tl

from fuseplane_gpu.triton_kernels.device.attention import LOG2_E, NOTHING, load_columns, softmax_step
from fuseplane_gpu.triton_kernels.device.numbers import sigmoid, tanh
from fuseplane_gpu.triton_kernels.device.states import count_tiles, find_tile, slot_start


@triton.jit
def encoder_attention_kernel(query, key, value, out, sequences, FORM: tl.constexpr):
    """A program takes one head, for a tile of one sequence's queries."""
    tile, column = tl.program_id(0), tl.program_id(1) * FORM.size
    counts = count_tiles(sequences, 1, FORM.height, FORM.most_seqs)
    if tile >= tl.max(counts, 0):
        return
    _, start, end, first = find_tile(sequences, counts, tile, FORM.height)
    rows = first + tl.arange(0, FORM.height)
    q = _head(query, rows, end, column, FORM)
    peak = tl.full((FORM.height,), NOTHING, tl.float32)
    total = tl.full((FORM.height,), 0, tl.float32)
    mixed = tl.full((FORM.height, FORM.width), 0, tl.float32)
    for top in range(start, end, FORM.keys):
        seen = top + tl.arange(0, FORM.keys)
        scores = tl.dot(q, tl.trans(_head(key, seen, end, column, FORM)), input_precision="ieee")
        scores = tl.where(seen[None, :] < end, scores * (FORM.scale * LOG2_E), NOTHING)
        peak, weights, decay = softmax_step(peak, tl.max(scores, 1), scores)
        total = total * decay + tl.sum(weights, 1)
        v = _head(value, seen, end, column, FORM)
        mixed = tl.dot(weights.to(q.dtype), v, mixed * decay[:, None], input_precision="ieee")
    columns = tl.arange(0, FORM.width)[None, :]
    places = rows[:, None].to(tl.int64) * out.stride + column + columns
    tl.store(out.data + places, mixed / total[:, None], (rows[:, None] < end) & (columns < FORM.size))


@triton.jit
def _head(matrix, rows, end, column, FORM: tl.constexpr):
    return load_columns(matrix.data + rows.to(tl.int64) * matrix.stride + column, rows < end, 0, FORM.size, FORM.width)


@triton.jit
def activate_kernel(x, out, FUNCTION: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(x.data + row * x.stride + columns, columns < SIZE, 0.0).to(tl.float32)
    if FUNCTION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif FUNCTION == "gelu_tanh":
        values *= sigmoid(values * (1.5957691216057308 + 0.07135481627260025 * values * values))
    elif FUNCTION == "relu":
        values = tl.where(values < 0, 0.0, values)
    elif FUNCTION == "tanh":
        values = tanh(values)
    tl.store(out + row * SIZE + columns, values, columns < SIZE)


@triton.jit
def pool_kernel(x, positions, out, sequences, states, MODE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """A program walks down some columns of one sequence, so a sum's order is the same in any chunks."""
    seq, columns = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    if seq >= tl.load(sequences.seq_count):
        return
    start, mask = tl.load(sequences.query_starts + seq), columns < SIZE
    total, source = tl.full((WIDTH,), 0, tl.float32), -1
    if states is not None:
        source = tl.load(states.sources + seq)
        total = tl.load(slot_start(states, source) + columns, mask & (source >= 0), 0.0)
        tl.debug_barrier()  # every thread has read the source, which may also be a target
    for row in range(start, tl.load(sequences.query_starts + seq + 1)):
        values = tl.load(x.data + tl.cast(row, tl.int64) * x.stride + columns, mask, 0.0).to(tl.float32)
        if MODE == "mean":
            total += values
        elif MODE == "max":
            total = tl.maximum(total, values, tl.PropagateNan.ALL)
        total = tl.where((row == start) & (source < 0), values, total)
        result = total
        if MODE == "mean":
            result = total / (tl.load(positions + row) + 1)
        tl.store(out + tl.cast(row, tl.int64) * SIZE + columns, result, mask)
        if states is not None:
            target = tl.load(states.targets + row)
            tl.store(slot_start(states, target) + columns, total, mask & (target >= 0))
