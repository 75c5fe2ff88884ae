"""LoRA's two matmuls. Rows are not sorted: a tile of them meets each of its adapters, and keeps that one's rows."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows"])
def lora_shrink_kernel(x, slots, a, ranks, low, num_rows, FORM: tl.constexpr):
    """One split of the inputs, for one slot and projection. `low` is [rows, projections, splits, max rank]."""
    rows = tl.program_id(0).to(tl.int64) * FORM.rows + tl.arange(0, FORM.rows)
    slot, part, split = tl.program_id(1), tl.program_id(2) // FORM.num_splits, tl.program_id(2) % FORM.num_splits
    is_own = tl.load(slots + rows, rows < num_rows, -1) == slot
    index = slot.to(tl.int64) * FORM.num_parts + part
    rank = tl.load(ranks + index) * tl.max(is_own.to(tl.int32), 0)
    targets = low + (rows[:, None] * FORM.num_parts * FORM.num_splits + tl.program_id(2)) * FORM.max_rank
    for first in range(0, rank, FORM.ranks):
        ks = first + tl.arange(0, FORM.ranks)
        weights = a + (index * FORM.max_rank + ks[:, None]) * FORM.depth
        sums = tl.full((FORM.rows, FORM.ranks), 0, tl.float32)
        end = tl.minimum((split + 1) * FORM.split_depth, FORM.depth)
        for start in range(split * FORM.split_depth, end, FORM.columns):
            places = start + tl.arange(0, FORM.columns)[None, :]
            values = tl.load(x.data + rows[:, None] * x.stride + places, is_own[:, None] & (places < FORM.depth), 0.0)
            down = tl.load(weights + places, (ks[:, None] < rank) & (places < FORM.depth), 0.0)
            sums = tl.dot(values, tl.trans(down), sums, input_precision="ieee")
        tl.store(targets + ks[None, :], sums, is_own[:, None] & (ks[None, :] < rank))


@triton.jit(do_not_specialize=["num_rows", "first_id"])
def lora_expand_kernel(y, low, slots, a, b, ranks, edges, out, num_rows, first_id, FORM: tl.constexpr):
    """For an embedding, `low` has the token ids."""
    SPLITS: tl.constexpr = FORM.num_splits
    rows, part = tl.program_id(0).to(tl.int64) * FORM.rows + tl.arange(0, FORM.rows), tl.program_id(2)
    start, end = tl.load(edges + part) + tl.program_id(1) * FORM.columns, tl.load(edges + part + 1)
    if start >= end:
        return
    columns = start + tl.arange(0, FORM.columns)[None, :]
    own_slots = tl.load(slots + rows, rows < num_rows, -1)
    sums = tl.full((FORM.rows, FORM.columns), 0, tl.float32)
    slot = tl.max(own_slots, 0)
    while slot >= 0:
        is_own, index = (own_slots == slot)[:, None], slot.to(tl.int64) * FORM.num_parts + part
        rank = tl.load(ranks + index)
        for first in range(0, rank, FORM.ranks):
            ks = first + tl.arange(0, FORM.ranks)
            is_used = is_own & (ks[None, :] < rank)
            if FORM.is_lookup:
                ids = tl.load(low + rows[:, None], is_own, 0) - first_id
                places = a + (index * FORM.max_rank + ks[None, :]) * FORM.depth + ids
                values = tl.load(places, is_used & (ids >= 0) & (ids < FORM.depth), 0.0)
            else:
                places = low + (rows[:, None] * FORM.num_parts + part) * SPLITS * FORM.max_rank + ks[None, :]
                total = tl.load(places, is_used, 0.0)
                for split in tl.static_range(1, SPLITS):
                    total += tl.load(places + split * FORM.max_rank, is_used, 0.0)
                values = total.to(b.dtype.element_ty)
            weights = b + (slot.to(tl.int64) * FORM.max_rank + ks[:, None]) * FORM.width + columns
            up = tl.load(weights, (ks[:, None] < rank) & (columns < end), 0.0)
            sums = tl.where(is_own, tl.dot(values, up, sums, input_precision="ieee"), sums)
        slot = tl.max(tl.where(own_slots < slot, own_slots, -1), 0)
    mask = (rows[:, None] < num_rows) & (columns < end)
    sums += tl.load(y.data + rows[:, None] * y.stride + columns, mask, 0.0).to(tl.float32)
    tl.store(out + rows[:, None] * FORM.width + columns, sums, mask)
