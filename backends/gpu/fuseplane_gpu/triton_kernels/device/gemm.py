"""GEMMs on quantised or plain weights, for one weight or for the experts that tokens chose.

A tile's sums are [outputs, tokens]. The weights are then the left operand, which tensor cores take from the registers
where they were decoded, and a few tokens fill the instruction's short side. A grid is [tiles, splits of the depth].
"""

import triton
import triton.language as tl

from fuseplane_gpu.triton_kernels.device.output import store
from fuseplane_gpu.triton_kernels.device.weights import codes_of, decoded, scales_of

BAND = tl.constexpr(16)  # tiles of rows that go through the columns together, so that their inputs stay in the L2 cache


@triton.jit(do_not_specialize=["num_rows"])
def linear_kernel(x, weight, out, splits, num_rows, FORM: tl.constexpr):
    height, width = tl.cdiv(num_rows, FORM.tile.rows), tl.cdiv(out.width, FORM.tile.columns)
    top, place = tl.program_id(0) // (BAND * width) * BAND, tl.program_id(0) % (BAND * width)
    band = tl.minimum(height - top, BAND)
    rows = (top + place % band).to(tl.int64) * FORM.tile.rows + tl.arange(0, FORM.tile.rows)
    _gemm(x, weight, out, splits, rows, rows, rows < num_rows, place // band * FORM.tile.columns, 0, FORM)


@triton.jit
def grouped_kernel(
    x, weight, out, splits, pairs, starts, num_experts, repeats, EXPERTS: tl.constexpr, FORM: tl.constexpr
):
    """Expert `e` has the rows `pairs[starts[e]:starts[e + 1]]` of `out`. Row `r` is of row `r // repeats` of `x`."""
    width = tl.cdiv(out.width, FORM.tile.columns)
    row_tile, first = tl.program_id(0) // width, tl.program_id(0) % width * FORM.tile.columns
    experts = tl.arange(0, EXPERTS)
    is_expert = experts < num_experts
    counts = tl.load(starts + experts + 1, is_expert, 0) - tl.load(starts + experts, is_expert, 0)
    num_tiles = tl.cdiv(counts, FORM.tile.rows)
    is_earlier = is_expert & (tl.cumsum(num_tiles, 0) <= row_tile)
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= num_experts:
        return
    own_tile = row_tile - tl.sum(tl.where(is_earlier, num_tiles, 0), 0)
    places = tl.load(starts + expert) + own_tile * FORM.tile.rows + tl.arange(0, FORM.tile.rows)
    is_row = places < tl.load(starts + expert + 1)
    rows = tl.load(pairs + places, is_row, 0)
    sources, targets = (rows // repeats).to(tl.int64), rows.to(tl.int64)
    _gemm(x, weight, out, splits, sources, targets, is_row, first, expert.to(tl.int64) * out.width, FORM)


@triton.jit
def combine_kernel(results, weights, experts, num_experts, out, top_k, width, WIDTH: tl.constexpr):
    """The weighted sum of each token's rows of `results`, for the experts that are in range."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for choice in range(top_k):
        expert = tl.load(experts + token * top_k + choice)
        is_read = (columns < width) & (expert >= 0) & (expert < num_experts)
        result = tl.load(results + (token * top_k + choice) * width + columns, is_read, 0.0)
        total += result.to(tl.float32) * tl.load(weights.data + token * weights.stride + choice)
    tl.store(out + token * width + columns, total, columns < width)


@triton.jit(do_not_specialize=["first_output", "num_rows"])
def dequantize_kernel(ids, weight, out, first_output, num_rows, FORM: tl.constexpr):
    """The weight's rows `ids`, or without them, those from `first_output` on."""
    rows = tl.program_id(0).to(tl.int64) * FORM.tile.rows + tl.arange(0, FORM.tile.rows)
    is_row, first = rows < num_rows, tl.program_id(1) * FORM.tile.depth
    wanted = first_output + tl.where(is_row, rows, 0) if ids is None else tl.load(ids + rows, is_row, 0).to(tl.int64)
    values = decoded(weight, wanted, first, tl.float32, FORM.group_size is not None, FORM)
    if weight.row_scales is not None:
        values *= tl.load(weight.row_scales + wanted)[:, None]
    store(out, rows, is_row, first, values)


@triton.jit
def _gemm(x, weight, out, splits, sources, targets, is_row, first, first_output, FORM: tl.constexpr):
    # Columns past the last repeat it, which spares the loop a mask. They are not stored.
    outputs = first_output + tl.minimum(first + tl.arange(0, FORM.tile.columns), out.width - 1).to(tl.int64)
    split, num_splits, num_steps = tl.program_id(1), tl.num_programs(1), tl.cdiv(weight.depth, FORM.tile.depth)
    steps = split * num_steps // num_splits, (split + 1) * num_steps // num_splits
    if x.scales is None:
        sums = _in_floats(x, weight, sources, is_row, outputs, steps, FORM)
    else:
        sums = _in_bytes(x, weight, sources, is_row, outputs, steps, FORM)
    if num_splits == 1:
        _finish(weight, out, sums, targets, is_row, first, outputs)
    elif _hands_in_last(splits, sums, is_row):
        _finish(weight, out, _total(splits, is_row, FORM), targets, is_row, first, outputs)


@triton.jit
def _finish(weight, out, sums, rows, is_row, first, outputs):
    if weight.row_scales is not None:
        sums *= tl.load(weight.row_scales + outputs)[:, None]
    if weight.bias is not None:
        sums += tl.load(weight.bias + outputs).to(tl.float32)[:, None]
    store(out, rows, is_row, first, tl.trans(sums))


@triton.jit
def _hands_in_last(splits, sums, is_row):
    """Stores this split's sums, and tells whether the tile's other splits have all stored theirs. None ever waits."""
    tl.store(_part(splits, tl.program_id(1), sums.shape[0], sums.shape[1]), sums, is_row[None, :])
    tl.debug_barrier()  # one thread counts for all, so every thread's stores must come before
    is_last = tl.atomic_add(splits.counters + tl.program_id(0), 1, sem="acq_rel") == tl.num_programs(1) - 1
    tl.store(splits.counters + tl.program_id(0), 0, is_last)  # for the next launch
    return is_last


@triton.jit
def _total(splits, is_row, FORM: tl.constexpr):
    """The splits are added in their own order, whichever came last. Small ones are loaded several at a time."""
    AT_ONCE: tl.constexpr = max(1, 4096 // (FORM.tile.columns * FORM.tile.rows))
    total = tl.full((FORM.tile.columns, FORM.tile.rows), 0, tl.float32)
    for first in range(0, tl.num_programs(1), AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            part = _part(splits, first + offset, FORM.tile.columns, FORM.tile.rows)
            total += tl.load(part, is_row[None, :] & (first + offset < tl.num_programs(1)), 0.0, cache_modifier=".cg")
    return total


@triton.jit
def _part(splits, split, COLUMNS: tl.constexpr, ROWS: tl.constexpr):
    start = splits.sums + (tl.program_id(0) * tl.num_programs(1) + split) * (COLUMNS * ROWS)
    return start + (tl.arange(0, COLUMNS)[:, None] + tl.arange(0, ROWS)[None, :] * COLUMNS)


@triton.jit
def _in_floats(x, weight, rows, is_row, outputs, steps, FORM: tl.constexpr):
    """Where a tile's depth lies within one group, its sums are scaled, which is exact and cheaper than its weights."""
    SCALES_SUMS: tl.constexpr = FORM.group_size is not None and FORM.run == FORM.tile.depth and weight.unsigned is None
    SCALES_WEIGHTS: tl.constexpr = FORM.group_size is not None and not SCALES_SUMS
    sums = tl.full((FORM.tile.columns, FORM.tile.rows), 0, tl.float32)
    for step in tl.range(steps[0], steps[1], num_stages=FORM.num_stages):
        first = step * FORM.tile.depth
        values = decoded(weight, outputs, first, x.data.dtype.element_ty, SCALES_WEIGHTS, FORM)
        columns = tl.arange(0, FORM.tile.depth)
        if weight.codes.dtype.element_ty == tl.int32:
            values, columns = _by_shift(values, columns)
        inputs = _inputs(x, rows, is_row, first + columns, weight.depth)
        if SCALES_SUMS:
            scales = scales_of(weight, outputs, first, FORM)
            sums += tl.dot(values, tl.trans(inputs), input_precision="ieee") * scales[:, None]
        else:
            sums = tl.dot(values, tl.trans(inputs), sums, input_precision="ieee")
    return sums


@triton.jit
def _by_shift(values, places):
    """Repacked weights with their columns in another order, and the input that each column then takes.

    A sum may go in any order. In this one a word's four pairs lie a quarter of the tile apart, where every GPU's matrix
    instruction wants them from one thread, so the decoded weights stay in its registers.
    """
    HEIGHT: tl.constexpr = values.shape[0]
    BLOCKS: tl.constexpr = values.shape[1] // 32
    moved = tl.permute(tl.reshape(values, (HEIGHT, BLOCKS, 4, 8)), (0, 2, 1, 3))
    eights = places // 8
    return tl.reshape(moved, (HEIGHT, 32 * BLOCKS)), eights % BLOCKS * 32 + eights // BLOCKS * 8 + places % 8


@triton.jit
def _in_bytes(x, weight, rows, is_row, outputs, steps, FORM: tl.constexpr):
    """FP8 or INT8 on both sides. A tile's depth lies within one group of each."""
    IS_INTEGER: tl.constexpr = FORM.element == "int8"
    IS_GROUPED: tl.constexpr = FORM.group_size is not None or FORM.input_group_size is not None
    sums = tl.full((FORM.tile.columns, FORM.tile.rows), 0, tl.int32 if IS_INTEGER and not IS_GROUPED else tl.float32)
    input_scales = x.scales + rows * x.scale_stride
    for step in tl.range(steps[0], steps[1], num_stages=FORM.num_stages):
        first = step * FORM.tile.depth
        inputs = tl.trans(_inputs(x, rows, is_row, first + tl.arange(0, FORM.tile.depth), weight.depth))
        codes = codes_of(weight, outputs, weight.stride, first, FORM.tile.depth)
        if IS_GROUPED:
            part = tl.dot(codes, inputs).to(tl.float32)
            if FORM.input_group_size is not None:  # first, which frees the many registers that these scales take
                part *= tl.load(input_scales + first // FORM.input_group_size, is_row, 0.0)[None, :]
            if FORM.group_size is not None:
                part *= scales_of(weight, outputs, first, FORM)[:, None]
            sums += part
        elif IS_INTEGER:
            sums = tl.dot(codes, inputs, sums, out_dtype=tl.int32)
        elif FORM.carries:  # the argument keeps Triton from folding the sum back into the narrow accumulator
            sums += tl.dot(codes, inputs, max_num_imprecise_acc=FORM.tile.depth)
        else:  # where FP8 products are summed in fewer bits, this says how often to carry them into float32
            sums = tl.dot(codes, inputs, sums, max_num_imprecise_acc=FORM.tile.depth)
    result = sums.to(tl.float32)
    if FORM.input_group_size is None:
        result *= tl.load(input_scales, is_row, 0.0)[None, :]
    return result


@triton.jit
def _inputs(x, rows, is_row, columns, end):
    return tl.load(
        x.data + rows[:, None] * x.stride + columns[None, :], is_row[:, None] & (columns < end)[None, :], 0.0
    )
