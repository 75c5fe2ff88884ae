"""Dividing heads and widths among ranks, as evenly as their units allow."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from math import gcd, lcm


class SplitError(Exception):
    """The model cannot be divided among this many ranks. Carries the reason."""


@dataclass(frozen=True)
class Share:
    """Each rank's part of a whole. Parts of KV heads may coincide."""

    whole: int
    parts: tuple[range, ...]
    rank: int

    @property
    def own(self) -> range:
        return self.parts[self.rank]

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(map(len, self.parts))

    def __len__(self) -> int:
        return len(self.own)

    def __mul__(self, size: int) -> Share:
        return Share(
            self.whole * size, tuple(range(part.start * size, part.stop * size) for part in self.parts), self.rank
        )


def divide(whole: int, num_parts: int, unit: int, what: str) -> tuple[range, ...]:
    """Parts that begin at multiples of `unit`."""
    num_units = -(-whole // unit)
    if num_units < num_parts:
        raise SplitError(
            f"{whole} {what}"
            + (f" split only at multiples of {unit}, for the quantisation groups" if unit > 1 else " are too few")
        )
    edges = [min(whole, -(-num_units * part // num_parts) * unit) for part in range(num_parts + 1)]
    return tuple(range(start, stop) for start, stop in pairwise(edges))


def share_width(whole: int, rank: int, size: int, unit: int, what: str) -> Share:
    # Kernels prefer multiples of 32, where there are enough of them.
    rounder = lcm(unit, 32)
    return Share(whole, divide(whole, size, rounder if whole >= rounder * size else unit, what), rank)


def share_heads(
    num_heads: int, num_kv_heads: int, head_size: int, rank: int, size: int, unit: int
) -> tuple[Share, Share]:
    """Query heads and KV heads, such that the query heads' values begin at multiples of `unit`."""
    group, heads_unit = num_heads // num_kv_heads, unit // gcd(unit, head_size)
    if size <= num_kv_heads:
        kv = Share(num_kv_heads, divide(num_kv_heads, size, heads_unit // gcd(heads_unit, group), "KV heads"), rank)
        return kv * group, kv
    # Several ranks each keep a copy of one KV head, and divide its query heads.
    if num_kv_heads > 1 and group % heads_unit:
        raise SplitError(f"a quantisation group of {unit} spans the query heads of two KV heads")
    queries, copies = [], []
    for head, ranks in enumerate(divide(size, num_kv_heads, 1, "ranks")):
        for part in divide(group, len(ranks), heads_unit, "query heads of a KV head"):
            queries.append(range(head * group + part.start, head * group + part.stop))
            copies.append(range(head, head + 1))
    return Share(num_heads, tuple(queries), rank), Share(num_kv_heads, tuple(copies), rank)
