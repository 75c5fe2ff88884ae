"""GGUF's quantised types. Their bits are moved into the common layout, and no weight's value changes."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from gguf.quants import IQ4_NL

from fuseplane.backend import LinearTensors, WeightScheme

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CHUNK_BYTES = 1 << 18  # at a time, so that the temporaries stay in the processor's cache


class BlockType(NamedTuple):
    scheme: WeightScheme
    fields: dict[str, int]  # a block's parts in order, with their bytes. `_decode` says what each holds
    run: int = 16  # so many bytes hold that many inputs in their low nibbles, and the next as many in their high ones


_SMALL = WeightScheme("uint4", 32, scale_dtype="float16")
_LARGE = replace(_SMALL, group_size=256, subgroup_size=32)
_TABLE = tuple(IQ4_NL.kvalues)
_K = {"scales": 2, "offsets": 2, "six_bit_pairs": 12}
TYPES = {
    "Q8_0": BlockType(replace(_SMALL, element="int8"), {"scales": 2, "weight": 32}),
    "Q4_0": BlockType(replace(_SMALL, element="int4"), {"scales": 2, "nibbles": 16}),
    "Q4_1": BlockType(replace(_SMALL, has_offsets=True), {"scales": 2, "offsets": 2, "nibbles": 16}),
    "Q5_0": BlockType(replace(_SMALL, element="uint5"), {"scales": 2, "high_bits": 4, "nibbles": 16}),
    "Q5_1": BlockType(
        replace(_SMALL, element="uint5", has_offsets=True), {"scales": 2, "offsets": 2, "high_bits": 4, "nibbles": 16}
    ),
    "Q4_K": BlockType(replace(_LARGE, has_offsets=True), _K | {"nibbles": 128}, 32),
    "Q5_K": BlockType(replace(_LARGE, element="uint5", has_offsets=True), _K | {"planes": 32, "nibbles": 128}, 32),
    "Q6_K": BlockType(
        replace(_LARGE, element="uint6", subgroup_size=16),
        {"nibbles": 128, "planes": 64, "sub_scales": 16, "scales": 2},
        64,
    ),
    "IQ4_NL": BlockType(replace(_SMALL, table=_TABLE), {"scales": 2, "nibbles": 16}),
    "IQ4_XS": BlockType(replace(_LARGE, table=_TABLE), {"scales": 2, "six_bit_scales": 6, "nibbles": 128}),
    "MXFP4": BlockType(WeightScheme("mxfp4", 32, scale_dtype="bfloat16"), {"exponents": 1, "nibbles": 16}),
}


def scheme_of(type_name: str, head_size: int | None = None) -> WeightScheme | None:
    """If the inputs are to be reordered in heads of `head_size`, no group may span two. None means dequantised."""
    if type_name in FLOATS or (head_size or 0) % 32:
        return None
    scheme = TYPES[type_name].scheme
    return replace(scheme, group_size=gcd(scheme.group_size or 0, head_size or 0))


def unpack(type_name: str, rows: np.ndarray, heads: np.ndarray | None, scheme: WeightScheme) -> LinearTensors:
    """`rows` is [outputs, bytes]. The inputs of head `h` are those stored at `heads[h]`."""
    kind = TYPES[type_name]
    blocks = rows.reshape(-1, sum(kind.fields.values()))
    step, whole = _CHUNK_BYTES // blocks.shape[1], dict[str, np.ndarray]()
    for start in range(0, len(blocks), step):
        for name, part in _decode(kind, blocks[start : start + step]):
            if name not in whole:
                whole[name] = np.empty((len(blocks), *part.shape[1:]), part.dtype)
            whole[name][start : start + step] = part
    tensors = {}
    for name, array in whole.items():
        tensor = torch.from_numpy(array.reshape(len(rows), -1))
        if tensor.is_floating_point():
            tensor = tensor.float()
        if heads is not None:
            if name in ("scales", "offsets"):
                tensor = tensor.repeat_interleave((kind.scheme.group_size or 1) // (scheme.group_size or 1), 1)
            tensor = tensor.unflatten(1, (len(heads), -1))[:, heads].flatten(1)
        tensors[name] = tensor
    return LinearTensors(**tensors)  # type: ignore[arg-type]


def _decode(kind: BlockType, blocks: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each part under its name in `LinearTensors`, with the blocks first."""
    start = 0
    for field, size in kind.fields.items():
        data, start = np.ascontiguousarray(blocks[:, start : start + size]), start + size
        match field:
            case "scales" | "offsets":  # a K type subtracts its offsets
                values = data.view(np.float16)
                yield field, -values if field == "offsets" and kind.scheme.subgroup_size else values
            case "weight" | "sub_scales":
                yield field, data.view(np.int8)
            case "high_bits":
                yield field, data
            case "exponents":
                yield "scales", data
            case "nibbles":
                yield "weight", _paired(data.reshape(len(data), -1, kind.run))
            case "planes":
                yield "high_bits", _from_planes(data.reshape(len(data), -1, 32), kind.scheme.bits - 4)
            case "six_bit_pairs":  # four scales and four offsets, whose spare bits complete the other eight
                first, last = data[:, :8], np.concatenate((data[:, 8:] & 15, data[:, 8:] >> 4), 1)
                first, last = first & 63, last | first >> 6 << 4
                yield "sub_scales", np.concatenate((first[:, :4], last[:, :4]), 1).view(np.int8)
                yield "sub_offsets", np.concatenate((first[:, 4:], last[:, 4:]), 1).view(np.int8)
            case "six_bit_scales":  # the high two bits of all eight, and then their low four
                high = np.stack([data[:, :2] >> shift & 3 for shift in range(0, 8, 2)], 2).reshape(-1, 8)
                low = np.stack((data[:, 2:] & 15, data[:, 2:] >> 4), 2).reshape(-1, 8)
                yield "sub_scales", (low | high << 4).view(np.int8) - 32


def _paired(runs: np.ndarray) -> np.ndarray:
    """Neighbours share a byte, where they were the same nibble of two bytes."""
    words = runs.view(np.uint16)
    halves = (words & 0x0F0F, words >> 4 & 0x0F0F)
    # Half a run is at least 8 bytes, and copying it as words is much the quicker.
    return np.stack([(half | half >> 4).astype(np.uint8).view(np.uint64) for half in halves], 2).view(np.uint8)


def _from_planes(runs: np.ndarray, bits: int) -> np.ndarray:
    """Input `32 * p + i` of a run is field `p` of byte `i`. One product gathers a field from each byte of a word."""
    count = 8 // bits
    words = runs.view(f"u{count}")
    mask = sum((1 << bits) - 1 << 8 * byte for byte in range(count))
    top = 8 * (count - 1)
    gather = sum(1 << top - (8 - bits) * byte for byte in range(count))
    return np.stack([((words >> shift & mask) * gather >> top).astype(np.uint8) for shift in range(0, 8, bits)], 2)
