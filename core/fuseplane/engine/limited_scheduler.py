"""Scheduling for a device that limits its steps, or pads them to buckets."""

from typing import Any

from fuseplane.backend.limits import BUCKET_EDITS, BUCKET_SCORED_TOKENS, StepShapes
from fuseplane.engine.scheduler import Batch, Chunk, Scheduler
from fuseplane.engine.sequence import Sequence


class LimitedScheduler(Scheduler):
    """Prefills and decodes that may not mix take turns. So do running sequences that are too large for one step.

    Of those that have been left out for their size, the one that has waited longest has its place kept.
    """

    def __init__(self, shapes: StepShapes, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shapes, self._limits = shapes, shapes.limits
        if shapes.buckets:
            self._max_scored, self._max_edits = BUCKET_SCORED_TOKENS, BUCKET_EDITS
        self._is_prefill_step: bool | None = None  # None if a step may mix
        self._left_out: dict[Sequence, None] = {}
        self._seats: dict[Sequence, bool] = {}  # taken or kept in this step, each with whether it prefills
        self._longest = 0  # of their contexts

    def schedule(self) -> Batch:
        prefills_first = not self._is_prefill_step and (not self.waiting or self._has_waited())
        for kind in [None] if self._limits.mixes_prefill else [prefills_first, not prefills_first]:
            self._is_prefill_step = kind
            self._left_out = {one: None for one in self._left_out if one in self.running}
            owed = [one for one in self._left_out if self._is_its_turn(one, one.num_computed_tokens)]
            for kept in [owed[:1], []] if owed else [[]]:  # it may be unable to run, and then holds up no other
                self._seats, self._longest = {}, 0
                for sequence in kept:
                    self._seat(sequence, sequence.num_computed_tokens)
                if (batch := super().schedule()).chunks:
                    return batch
        return batch

    def _next_chunk(self, sequence: Sequence, start: int, limit: int | None = None) -> Chunk:
        if self._is_its_turn(sequence, start) and (sequence in self._seats or self._fits(sequence, start)):
            return super()._next_chunk(sequence, start, limit)
        return Chunk(sequence, start, start, range(0), 0)

    def _take(self, chunk: Chunk) -> None:
        super()._take(chunk)
        self._seat(chunk.sequence, chunk.start)
        self._left_out.pop(chunk.sequence, None)

    def _is_its_turn(self, sequence: Sequence, start: int) -> bool:
        return self._is_prefill_step in (None, _prefills(sequence, start))

    def _fits(self, sequence: Sequence, start: int) -> bool:
        if _prefills(sequence, start) and sum(self._seats.values()) == self._limits.max_prefills:
            return False
        fits = self._shapes.allows(len(self._seats) + 1, max(self._longest, len(sequence.token_ids)))
        if not fits and sequence in self.running:
            self._left_out.setdefault(sequence)
        return fits

    def _seat(self, sequence: Sequence, start: int) -> None:
        self._seats[sequence] = _prefills(sequence, start)
        self._longest = max(self._longest, len(sequence.token_ids))


def _prefills(sequence: Sequence, start: int) -> bool:
    return len(sequence.token_ids) - start > 1
