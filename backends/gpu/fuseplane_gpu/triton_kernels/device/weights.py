"""Reading a tile of weights, and decoding it. `triton_kernels.weights` gives the layouts.

Triton decodes in the registers from which the tensor cores read only if all that goes into a weight is a load or a
constant. So nothing here shifts by a `tl.arange`, which would send each decoded tile through shared memory.
"""

import triton
import triton.language as tl

from fuseplane_gpu.triton_kernels.device.numbers import widened


@triton.jit
def codes_of(weight, outputs, stride, first, WIDTH: tl.constexpr):
    columns = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(weight.codes + outputs[:, None] * stride + columns, columns < stride, 0.0)


@triton.jit
def decoded(weight, outputs, first, TYPE: tl.constexpr, SCALED: tl.constexpr, FORM: tl.constexpr):
    """[outputs, a tile's depth]: the codes less their zero points, and if `SCALED`, times their groups' scales."""
    if weight.unsigned is None:
        values = _signed(weight, outputs, first, TYPE, SCALED, FORM)
    else:
        values = _unsigned(weight, outputs, first, FORM).to(TYPE)
    return values


@triton.jit
def _signed(weight, outputs, first, TYPE: tl.constexpr, SCALED: tl.constexpr, FORM: tl.constexpr):
    HEIGHT: tl.constexpr = outputs.shape[0]
    DEPTH: tl.constexpr = FORM.tile.depth
    if FORM.bits == 4:  # either 16-bit type holds every code, and one instruction then serves a pair
        HALF: tl.constexpr = TYPE if TYPE.is_bf16() and FORM.has_bf16_pairs else tl.float16
        values = _from_nibbles(weight, outputs, first, HALF, FORM)
    else:
        codes = codes_of(weight, outputs, weight.stride, first, DEPTH)
        values = codes.to(tl.float32) if FORM.element == "int8" else widened(codes, tl.float32 if SCALED else TYPE)
    if weight.zeros is not None or SCALED:
        starts = _run_starts(weight, first, FORM)
        runs = tl.reshape(values, (HEIGHT, DEPTH // FORM.run, FORM.run))
        if weight.zeros is not None:
            zeros = _of_groups(weight.zeros, weight, outputs[:, None], starts // FORM.group_size)
            runs -= zeros.to(tl.float32).to(runs.dtype)[:, :, None]
        if SCALED:
            scales = scales_of(weight, outputs[:, None], starts, FORM)[:, :, None]
            runs = _scaled(runs, scales, weight.scales.dtype.element_ty, TYPE, FORM)
        values = tl.reshape(runs, (HEIGHT, DEPTH))
    if FORM.bits == 4 and TYPE.is_bf16() and values.dtype != TYPE and not (SCALED and FORM.element == "int4"):
        # These fit, so dropping bits is exact. Rounding would take several instructions on such a GPU.
        values = (values.to(tl.float32).to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(TYPE, bitcast=True)
    return values.to(TYPE)


@triton.jit
def _unsigned(weight, outputs, first, FORM: tl.constexpr):
    """The whole value of a uint element, in float32."""
    HEIGHT: tl.constexpr = outputs.shape[0]
    DEPTH: tl.constexpr = FORM.tile.depth
    own, starts = weight.unsigned, _run_starts(weight, first, FORM)
    runs = tl.reshape(_levels(weight, outputs, first, FORM), (HEIGHT, DEPTH // FORM.run, FORM.run))
    runs *= _factors(weight.scales, own.sub_scales, weight, outputs[:, None], starts, FORM)[:, :, None]
    if own.offsets is not None:
        runs += _factors(own.offsets, own.sub_offsets, weight, outputs[:, None], starts, FORM)[:, :, None]
    values = tl.reshape(runs, (HEIGHT, DEPTH))
    if own.column_scales is not None:
        columns, expert = first + tl.arange(0, DEPTH)[None, :], tl.max(outputs, 0) // own.expert_outputs
        values *= tl.load(own.column_scales + expert * weight.depth + columns, columns < weight.depth, 0.0)
    return values


@triton.jit
def _levels(weight, outputs, first, FORM: tl.constexpr):
    """A code becomes the fraction of 1024 in a float16, or else picks a byte of the table."""
    stride, places = weight.depth // 32 * 4, first // 32 * 4
    words, high = codes_of(weight, outputs, stride, places, FORM.tile.depth // 8), None
    if FORM.bits > 4:
        HALF: tl.constexpr = 4 * (FORM.bits - 4)
        columns = places + tl.arange(0, FORM.tile.depth // 8)[None, :]
        high = tl.load(weight.unsigned.high_bits + outputs[:, None] * stride + columns, columns < stride, 0)
        high = high.to(tl.int32) & (1 << 2 * HALF) - 1
        high = high << 4 | high << 20 - HALF
    even = tl.join(_code_pair(words, high, 0, FORM), _code_pair(words, high, 2, FORM))
    codes = _in_order(even, tl.join(_code_pair(words, high, 1, FORM), _code_pair(words, high, 3, FORM)))
    if FORM.table is None:
        MIDDLE: tl.constexpr = 1 << FORM.bits - 1 if weight.unsigned.offsets is None else 0
        levels = (codes | 0x6400).to(tl.int16).to(tl.float16, bitcast=True) - (1024.0 + MIDDLE)
    else:
        low = tl.where((codes & 4) == 0, FORM.table[0], FORM.table[1])
        four = tl.where((codes & 8) == 0, low, tl.where((codes & 4) == 0, FORM.table[2], FORM.table[3]))
        levels = (four >> (codes.to(tl.int32) & 3) * 8).to(tl.int8)
    return levels.to(tl.float32)


@triton.jit
def _code_pair(words, high, PAIR: tl.constexpr, FORM: tl.constexpr):
    """`high` has the fields of each half of the word from that half's bit 4."""
    codes = words >> 4 * PAIR & 0x000F000F
    if FORM.bits > 4:
        codes |= high >> (FORM.bits - 4) * PAIR & ((1 << FORM.bits) - 16) * 0x10001
    return codes


@triton.jit
def _factors(of_groups, of_subgroups, weight, outputs, inputs, FORM: tl.constexpr):
    factors = _of_groups(of_groups, weight, outputs, inputs // FORM.group_size).to(tl.float32)
    if of_subgroups is not None:
        factors *= _of_groups(of_subgroups, weight, outputs, inputs // FORM.subgroup_size).to(tl.float32)
    return factors


@triton.jit
def _run_starts(weight, first, FORM: tl.constexpr):
    """The tile is cut into runs that no group's edge crosses, whatever the group size."""
    starts = first + tl.arange(0, FORM.tile.depth // FORM.run)[None, :] * FORM.run
    if FORM.run < FORM.tile.depth:
        starts = tl.minimum(starts, weight.depth - 1)
    return starts


@triton.jit
def _in_order(even, odd):
    """The halves of the even and the odd pairs of repacked words, in the order of their inputs."""
    HEIGHT: tl.constexpr = even.shape[0]
    BLOCKS: tl.constexpr = even.shape[1] // 4
    pairs = tl.join(even, odd)
    halves = tl.reshape(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), (HEIGHT, BLOCKS, 4, 4, 2))
    return tl.reshape(tl.permute(halves, (0, 1, 3, 2, 4)), (HEIGHT, 32 * BLOCKS))


@triton.jit
def scales_of(weight, outputs, inputs, FORM: tl.constexpr):
    """In float32."""
    stored = _of_groups(weight.scales, weight, outputs, inputs // FORM.group_size)
    if FORM.element == "mxfp4":
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        scales = widened(stored, tl.float32)
    return scales


@triton.jit
def _scaled(values, scales, STORED: tl.constexpr, TYPE: tl.constexpr, FORM: tl.constexpr):
    """A weight is rounded once. Where the activations' type holds the scales exactly, the product is taken in it."""
    HOLDS: tl.constexpr = STORED == TYPE or FORM.element == "nvfp4" or (FORM.element == "mxfp4" and TYPE.is_bf16())
    return values * scales.to(TYPE) if HOLDS and values.dtype == TYPE else values.to(tl.float32) * scales


@triton.jit
def _from_nibbles(weight, outputs, first, HALF: tl.constexpr, FORM: tl.constexpr):
    DEPTH: tl.constexpr = FORM.tile.depth
    if weight.codes.dtype.element_ty == tl.int32:
        # Written so, Triton knows that every row is aligned to 16 bytes.
        words = codes_of(weight, outputs, weight.depth // 32 * 4, first // 32 * 4, DEPTH // 8)
        even = tl.join(_float_bits(words, 0, 0x10001, HALF, FORM), _float_bits(words >> 8, 0, 0x10001, HALF, FORM))
        odd = tl.join(_float_bits(words, 4, 0x10001, HALF, FORM), _float_bits(words >> 8, 4, 0x10001, HALF, FORM))
        bits = _in_order(even, odd)
    else:
        packed = codes_of(weight, outputs, weight.stride, first // 2, DEPTH // 2)
        bits = _float_bits(tl.interleave(packed, packed >> 4).to(tl.int32), 0, 1, HALF, FORM).to(tl.int16)
    values = bits.to(HALF, bitcast=True)
    if FORM.element == "int4":
        values -= (128.0 if HALF.is_bf16() else 1024.0) + (8.0 if weight.zeros is None else 0.0)
    else:
        values *= 2.0**126 if HALF.is_bf16() else 2.0**14
    return values


@triton.jit
def _float_bits(words, BIT: tl.constexpr, HALVES: tl.constexpr, HALF: tl.constexpr, FORM: tl.constexpr):
    """From the nibble at `BIT`, which is 0 or 4, of each half that `HALVES` has a 1 in.

    An int4 code becomes the fraction of 128 or 1024, where a step is 1. E2M1's fields become the low end of a float's.
    """
    if FORM.element == "int4":
        bits = words >> BIT & 15 * HALVES | (0x4300 if HALF.is_bf16() else 0x6400) * HALVES
    elif HALF.is_bf16():  # one product copies the nibble to the sign's place and to the magnitude's
        copies = (words & 15 * HALVES << BIT) * (0x1040 >> BIT)
        bits = copies & ~(0x7E3F * HALVES)
    else:
        bits = (words & 7 * HALVES << BIT) << 9 - BIT | (words & 8 * HALVES << BIT) << 12 - BIT
    return bits


@triton.jit
def _of_groups(table, weight, outputs, groups):
    """Scales or zero points. Only loads of 32 bits are pipelined, so narrower values are cut from their words."""
    TYPE: tl.constexpr = table.dtype.element_ty
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    table += tl.cast(groups, tl.int64) * weight.num_outputs
    if weight.shifts is not None and BITS < 32:
        place = outputs & 32 // BITS - 1
        words = tl.load((table + (outputs - place)).to(tl.pointer_type(tl.int32)))
        words >>= tl.load(weight.shifts + place * (BITS // 8))
        stored = words.to(tl.int8 if BITS == 8 else tl.int16).to(TYPE, bitcast=True)
    else:
        stored = tl.load(table + outputs)
    return stored
