"""Generated steps. A token's inputs depend on its sequence and position alone, so a step can be cut down."""

import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fuseplane.backend import CacheSpec, Runtime, Step
from fuseplane.worker.messages import StepData, TableChange, Transfers
from fuseplane.worker.staging import Staging

VOCAB_SIZE = 96
_DISTINCT_ROWS = 251
_NUM_MASKS = 2  # staging has room for one with each sequence
_MAGNITUDES = (1, 2**-8, 1, 8, 1, 0, 1)  # the second is small enough for a norm's epsilon to matter
_EDITS = np.array([[4, 1.3, 0.5], [-3, 1.3, 0], [5, 1, 2]], np.float32)  # three tokens' logit bias and penalties


class Span(NamedTuple):
    """Positions `first` to `end` of a sequence. Those before are in the cache."""

    seq: int
    first: int
    end: int


Spans: TypeAlias = tuple[Span, ...]
Token: TypeAlias = tuple[int, ...]  # a sequence and a position


class Rows(NamedTuple):
    """A result on the host, and the token that each row belongs to."""

    values: Tensor
    tokens: Sequence[Token]


class StateColumns(NamedTuple):
    """`States.sources` and `States.targets`. Any entries past the step's own belong to a stale sequence."""

    sources: list[int]
    targets: list[int]


def spans_of(*pairs: tuple[int, int]) -> Spans:
    return tuple(Span(seq, *pair) for seq, pair in enumerate(pairs))


# From small to large: one token, decoding at the edges of pages, prompts beside decoding, and long ones.
ONE = spans_of((0, 1))
DECODING = spans_of((16, 17), (68, 69), (63, 64))
MIXED = spans_of((0, 7), (31, 32), (13, 18))
LONGER = spans_of((0, 37), (63, 64), (20, 33), (0, 1), (130, 131))
LONGEST = spans_of((0, 261), (1100, 1101), (190, 257))


def tokens_of(spans: Spans) -> list[Token]:
    return [(seq, position) for seq, first, end in spans for position in range(first, end)]


def scored_tokens(spans: Spans) -> list[Token]:
    """Those whose logits are wanted, last first. One token alone has none, for such steps must run too."""
    return [] if spans == ONE else [token for span in spans for token in tokens_of((span,))[-3:]][::-1]


def describe(spans: Spans) -> str:
    if not (count := len(tokens_of(spans))):
        return "no rows"
    parts = (f"position {first}" if end == first + 1 else f"positions {first} to {end - 1}" for _, first, end in spans)
    listed = ", ".join(f"{part} of sequence {span.seq}" for part, span in zip(parts, spans, strict=True))
    return f"a step of {count} token{'s' * (count != 1)}: {listed}"


def smaller(spans: Spans) -> Iterator[Spans]:
    """The boldest cuts first."""
    if len(spans) > 1:
        yield from ((span,) for span in spans)
        yield from (spans[:index] + spans[index + 1 :] for index in range(len(spans)))
    for index, (seq, first, end) in enumerate(spans):
        half = (end - first) // 2
        cuts = [(first, first + half), (first + half, end), (first, end - 1), (first + 1, end)]
        cuts += [(first - shift, end - shift) for shift in (first, first // 2, 1)]
        for cut in dict.fromkeys(cuts):
            if 0 <= cut[0] < cut[1] and cut != (first, end):
                yield (*spans[:index], Span(seq, *cut), *spans[index + 1 :])


def generator(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))


@lru_cache(maxsize=8)
def _noise(seed: int, name: str, width: int) -> Tensor:
    return torch.randn(_DISTINCT_ROWS, width, generator=generator(seed, name))


def random_rows(seed: int, name: str, tokens: Sequence[Token], width: int, largest: float | None = None) -> Tensor:
    """Float32 values near 1. With `largest`, some rows are tiny, some zero, and some up to that size."""
    numbers = [seq * 37 + position for seq, position in tokens]
    rows = _noise(seed, name, width)[[number % _DISTINCT_ROWS for number in numbers]]
    if largest is None:
        return rows
    return rows * torch.tensor([min(_MAGNITUDES[number % 7], largest) for number in numbers]).view(-1, 1)


def random_indices(tokens: Sequence[Token], top_k: int) -> Tensor:
    """Positions for each token to attend to, as an indexer lists them."""
    indices = torch.full((len(tokens), top_k), -1, dtype=torch.int32)
    for row, token in zip(indices, tokens, strict=True):
        chosen = torch.randperm(token[1] + 1, generator=generator(token))[:top_k]
        row[: len(chosen)] = chosen.sort().values
    return indices


def token_id(token: Token, vocab_size: int) -> int:
    return (token[0] * 37 + token[1] * 29 - 1) % vocab_size


def guarded(x: Tensor, device: str, margin: int = 16) -> Tensor:
    """A copy with NaN around each row, which shows a read past a row, or a stride that is ignored."""
    if x.dim() != 2 or x.itemsize < 2 or not x.is_floating_point() or not x.numel():
        return x.to(device, copy=True)
    return torch.nn.functional.pad(x, (margin, margin, 1, 1), value=torch.nan).to(device)[1:-1, margin:-margin]


def _in_own_slots(spans: Spans) -> StateColumns:
    targets = [seq if position == end - 1 else -1 for seq, first, end in spans for position in range(first, end)]
    return StateColumns([seq if first else -1 for seq, first, _ in spans], targets)


class StepWriter:
    """Writes generated steps through the engine's own staging. Unused entries of their tables name block 0."""

    def __init__(
        self, spec: CacheSpec, runtime: Runtime, vocab_size: int = VOCAB_SIZE, num_groups: int = 1, num_slots: int = 0
    ) -> None:
        """`num_slots` is of recurrent state."""
        seqs, tokens = max(spec.max_seqs, _NUM_MASKS), max(spec.max_tokens, _NUM_MASKS)
        self._spec = replace(spec, max_seqs=seqs, max_tokens=tokens, max_context=max(spec.max_context, tokens))
        self._vocab_size, self.num_groups = vocab_size, num_groups
        self._staging = Staging(self._spec, num_groups, vocab_size, runtime, num_slots)
        self.step = self._staging.step

    def in_each_group(self, blocks: Sequence[int]) -> list[list[int]]:
        """The cache groups' blocks are interleaved in the pool."""
        return [[block * self.num_groups + group for block in blocks] for group in range(self.num_groups)]

    def write(self, spans: Spans, tables: Mapping[int, Sequence[int]], states: StateColumns | None = None) -> Step:
        """Without `states`, each sequence keeps its recurrent state in the slot of its own number."""
        size, tokens, scored = self._spec.block_size, tokens_of(spans), scored_tokens(spans)
        places = {token: place for place, token in enumerate(tokens)}
        columns = self._sampling(scored) | {
            "token_ids": [token_id(token, self._vocab_size) for token in tokens],
            "positions": [position for _, position in tokens],
            "query_starts": [0, *accumulate(end - first for _, first, end in spans)],
            "context_lens": [span.end for span in spans],
            "logit_rows": [places[token] for token in scored],
        }
        if self.step.token_type_ids is not None:
            columns["token_type_ids"] = [0] * len(tokens)
        if self.step.states:
            sources, targets = states or _in_own_slots(spans)
            columns |= {"state_sources": sources, "state_targets": targets}
            columns["query_starts"] += [len(targets)] * (len(sources) - len(spans))
        changes, width = [], -(-self._spec.max_context // size)
        for group in range(self.num_groups):
            own = {seq: self.in_each_group(tables[seq][: -(-end // size)])[group] for seq, _, end in spans}
            slots = [own[seq][position // size] * size + position % size for seq, position in tokens]
            columns[f"slots {group}"] = slots + [-1] * (self._spec.max_tokens - len(slots))
            for row, table in enumerate(own.values()):
                changes.append(TableChange(group, row, 0, array("i", table + [0] * (width - len(table)))))
        self._staging.fill(StepData(columns, changes, Transfers(), len(scored)))
        return self.step

    def _sampling(self, scored: Sequence[Token]) -> dict[str, Any]:
        numbers = [seq * 37 + position for seq, position in scored]
        edited, num_words = [number for number in numbers if number % 2], -(-self._vocab_size // 32)
        return {
            "temperature": [(1.5, 0.0, 0.0, 0.7, 1.0, 2.0, 0.7)[number % 7] for number in numbers],
            # Each filter also comes alone, where no other can hide that it is missing.
            "top_k": [(5, 0, 0, 40, 0, 0, 0, 0, 1)[number % 9] for number in numbers],
            "top_p": [(1.0, 0.3, 1.0, 0.8, 1.0, 0.5, 1.0, 1.0, 1.0)[number % 9] for number in numbers],
            "min_p": [(0.0, 0.0, 0.6, 0.05, 0.0, 0.0, 0.4, 0.0, 0.0)[number % 9] for number in numbers],
            "keys": [(number + 1) * 0x9E3779B97F4A7C15 % (1 << 63) for number in numbers],
            "edit_starts": [0, *accumulate(len(_EDITS) * (number % 2) for number in numbers)],
            "edit_tokens": [(number + edit) % self._vocab_size for number in edited for edit in range(len(_EDITS))],
            "edit_values": np.tile(_EDITS, (len(edited), 1)),
            "mask_indices": [(-1, 1, -1, -1, 0, -1)[(seq + position) % 6] for seq, position in scored],
            "mask_bits": np.random.default_rng(0).integers(-(1 << 31), 1 << 31, (_NUM_MASKS, num_words), np.int32),
        }
