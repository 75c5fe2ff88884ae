"""Continuous batching: which tokens of which sequences make up each step."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter
from typing import NamedTuple

from fuseplane.config import EngineSettings
from fuseplane.engine.blocks import BlockManager
from fuseplane.engine.sequence import BlockTable, Sequence
from fuseplane.engine.state_manager import max_running
from fuseplane.engine.stats import EngineStats
from fuseplane.engine.waiting import WaitingQueue
from fuseplane.worker.messages import MAX_EDITS, MAX_SCORED_TOKENS, Transfers


class Chunk(NamedTuple):
    """Positions `start` to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int
    scored: range  # the prompt positions among them whose logits are wanted
    samples: int  # at this many of its last positions: 1 if it reaches the last token, and 1 for each draft token


@dataclass
class Batch:
    chunks: list[Chunk]
    transfers: Transfers
    num_tokens: int
    # The sequences whose last token the step before is still sampling, each with its row there.
    carried: Mapping[Sequence, int] = field(default_factory=dict)
    is_deferred: bool = False  # it is sampled only once that step has been read


class Scheduler:
    """The most urgent first, and among equals first come, first served.

    Under pressure the least urgent gives way, and among equals the latest to start, so the first always finishes.
    Every sequence must fit in the empty cache. A batch must be run and passed to `complete` before any other call.
    """

    def __init__(
        self,
        settings: EngineSettings,
        num_blocks: int,
        num_swap_blocks: int,
        windows: Iterable[int | None] = (None,),
        stats: EngineStats | None = None,
        clock: Callable[[], float] = time.monotonic,
        num_state_slots: int = 0,
    ) -> None:
        self.settings = settings
        self.blocks = BlockManager(settings, num_blocks, num_swap_blocks, windows, num_state_slots)
        self.max_running = min(settings.max_num_seqs, max_running(num_state_slots) or settings.max_num_seqs)
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, None] = {}  # by priority, then in the order of their starts
        self.stats = stats or EngineStats()
        self._idle_holders: dict[Sequence, None] = {}  # forks that wait, and parked sequences: first to lose blocks
        self._clock = clock
        self._prompt_step_start: float | None = None
        self._prompt_step_seconds = 0.0
        self._chunks: list[Chunk] = []
        self._max_scored, self._max_edits = MAX_SCORED_TOKENS, MAX_EDITS
        self._tokens_left = self._scores_left = self._edits_left = self._seats_left = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence, parent: Sequence | None = None) -> None:
        """A fork goes before its equals, and starts from whatever blocks its parent still has."""
        self.waiting.add(sequence, to_front=parent is not None)
        if parent is not None:
            self.blocks.fork(parent, sequence)
            self._idle_holders[sequence] = None

    def park(self, sequence: Sequence) -> None:
        """Stop a running sequence, but keep its blocks for later forks unless they are needed. `remove` it at last."""
        del self.running[sequence]
        self._idle_holders[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.waiting.discard(sequence)
        for group in (self.running, self._idle_holders):
            group.pop(sequence, None)
        self.blocks.free(sequence)

    def isolate(self, sequence: Sequence) -> None:
        """Distrust the sequence's blocks, and compute it again from its first token, in blocks of its own."""
        sequence.take_unverified()
        self.blocks.unpublish(sequence)
        self.remove(sequence)
        sequence.is_isolated = True
        self.waiting.add(sequence, to_front=True)

    def schedule(self) -> Batch:
        self._chunks = []
        self._tokens_left, self._scores_left = self.settings.max_num_batched_tokens, self._max_scored
        self._edits_left = self._max_edits
        # A pipeline has one batch in each stage, and the batches share the sequences evenly.
        num_seqs = min(len(self.running) + len(self.waiting), self.max_running)
        self._seats_left = -(-num_seqs // self.settings.pipeline_parallel_size)
        for sequence in self.running if self.blocks.has_windows else ():
            self.blocks.slide(sequence)
        self._make_way()
        preemptions = self.stats.preemptions
        self._continue_running()
        if self.waiting and (not self._chunks or (preemptions == self.stats.preemptions and self._has_waited())):
            self._admit_waiting()
        transfers = self.blocks.take_transfers() if self._chunks else Transfers()  # an empty batch is never run
        return Batch(self._chunks, transfers, self.settings.max_num_batched_tokens - self._tokens_left)

    def add_drafts(self, batch: Batch, drafts: Mapping[Sequence, list[int]]) -> None:
        """Lengthen the chunks of the batch just scheduled, as far as there is room. No sequence gives way for that."""
        for index, (sequence, start, end, scored, _) in enumerate(batch.chunks):
            room = min(self._tokens_left, self._scores_left, max(self._edits_left, 0) // max(sequence.num_edits, 1))
            if self.blocks.states:
                room = min(room, self.blocks.states.pool.num_free)
            if tokens := drafts.get(sequence, [])[:room]:
                sequence.add_unverified(tokens)
                if not self.blocks.extend(sequence, end + len(tokens)):
                    sequence.take_unverified()
                    continue
                batch.chunks[index] = Chunk(sequence, start, end + len(tokens), scored, 1 + len(tokens))
                batch.num_tokens += len(tokens)
                self._tokens_left -= len(tokens)
                self._scores_left -= len(tokens)
                self._edits_left -= len(tokens) * sequence.num_edits

    def complete(self, batch: Batch) -> None:
        """Record that the batch has run. The caller then appends each sampled token, or removes its sequence."""
        for sequence, _, end, scored, _ in batch.chunks:
            sequence.num_computed_tokens = end
            sequence.num_scored_tokens += len(scored)
        if self.blocks.states:
            self.blocks.states.complete()
        if self._prompt_step_start is not None:
            self._prompt_step_seconds = self._clock() - self._prompt_step_start
            self._prompt_step_start = None

    @property
    def _has_room(self) -> bool:
        return bool(self._tokens_left and self._seats_left)

    def _make_way(self) -> None:
        """Preempt those that are less urgent than the first in the queue, until it can start."""
        while self.waiting and self._outranks_running(head := self.waiting.head) and self._has_waited():
            has_seat = len(self.running) < min(self.max_running, self.settings.max_num_batched_tokens)
            if has_seat and self.blocks.can_resume(head, self.blocks.cached_prefix(head)):
                return
            if next(reversed(self.running)).is_sampling:
                return
            self._preempt_last()

    def _outranks_running(self, sequence: Sequence) -> bool:
        return bool(self.running) and sequence.priority < next(reversed(self.running)).priority

    def _continue_running(self) -> None:
        most_urgent_waiting = self.waiting.head.priority if self.waiting else inf
        for sequence in list(self.running):
            if not self._has_room or sequence not in self.running:
                return
            start = sequence.num_computed_tokens
            # A long prompt leaves the step's tokens to a more urgent one.
            chunk = self._next_chunk(sequence, start, start + 1 if sequence.priority > most_urgent_waiting else None)
            if chunk.start == chunk.end:
                continue
            while not self.blocks.extend(sequence, chunk.end):
                if self._reclaim_idle():
                    continue
                if (room := self.blocks.room_for(sequence)) > chunk.start:
                    chunk = self._next_chunk(sequence, chunk.start, room)
                elif next(reversed(self.running)).is_sampling:  # it gives way once its token has come
                    self._seats_left = 0
                    return
                elif self._preempt_last() is sequence:
                    return
            self._take(chunk)

    def _admit_waiting(self) -> None:
        postponed: list[Sequence] = []  # each starts in the next step, from a snapshot that this one takes
        states, block_size = self.blocks.states, self.blocks.block_size
        while self.waiting and self._has_room and len(self.running) + len(postponed) < self.max_running:
            sequence = self.waiting.head
            prefix = self.blocks.cached_prefix(sequence)
            if not self.blocks.can_resume(sequence, prefix):
                if self.running or not (self._reclaim_idle() or self._reclaim_swapped()):
                    break
                continue
            start = prefix[0].end * block_size if prefix else sequence.num_computed_tokens
            block_hit = self.blocks.cached_prefix(sequence, needs_state=False) if states else []
            branch_point = block_hit[0].end * block_size if block_hit else 0
            if states and states.provide(sequence, start, branch_point):
                self.waiting.discard(sequence)
                postponed.append(sequence)
                continue
            chunk = self._next_chunk(sequence, start)
            is_split = len(sequence.token_ids) - start > self._tokens_left
            if chunk.start == chunk.end or (is_split and not self.settings.enable_chunked_prefill):
                break
            self._start(sequence, prefix)
            if states:
                states.plan(sequence, branch_point, next(iter(self.waiting), None))
            # A sliding window needs less than a long prompt's blocks, which then go in shorter chunks.
            chunk = self._next_chunk(sequence, start, self.blocks.room_for(sequence))
            self.blocks.extend(sequence, chunk.end)
            self._take(chunk)
        for sequence in reversed(postponed):
            self.waiting.add(sequence, to_front=True)

    def _start(self, sequence: Sequence, prefix: list[BlockTable]) -> None:
        self._prompt_step_start = self._clock()
        if sequence.num_cached_tokens is None:
            sequence.scheduled_time = self._prompt_step_start
            sequence.num_cached_tokens = prefix[0].end * self.blocks.block_size if prefix else 0
            if self.blocks.prefix_caching and sequence not in self._idle_holders:
                self.stats.prefix_queried_tokens += len(sequence.token_ids)
                self.stats.prefix_hit_tokens += sequence.num_cached_tokens
        self.blocks.resume(sequence, prefix)
        self.waiting.discard(sequence)
        self._idle_holders.pop(sequence, None)
        if self._outranks_running(sequence):
            self.running = dict.fromkeys(sorted([*self.running, sequence], key=attrgetter("priority")))
        self.running[sequence] = None

    def _next_chunk(self, sequence: Sequence, start: int, limit: int | None = None) -> Chunk:
        length = len(sequence.token_ids)
        may_sample = min(sequence.num_edits, self._max_edits) <= self._edits_left
        end = min(length if may_sample else max(length - 1, start), start + self._tokens_left, limit or length)
        if sequence.num_tokens_to_score - sequence.num_scored_tokens > self._scores_left:
            end = min(end, sequence.num_scored_tokens + self._scores_left)
        scored = range(sequence.num_scored_tokens, min(end, sequence.num_tokens_to_score))
        return Chunk(sequence, start, end, scored, end == length)

    def _take(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._seats_left -= 1
        self._tokens_left -= chunk.end - chunk.start
        self._scores_left -= len(chunk.scored)
        self._edits_left -= chunk.samples * chunk.sequence.num_edits

    def _reclaim_idle(self) -> bool:
        if not self._idle_holders:
            return False
        self.blocks.free(self._idle_holders.popitem()[0])
        return True

    def _reclaim_swapped(self) -> bool:
        """Swapped sequences keep their state slots, which a fork that has gone before them may need."""
        if holder := next((one for one in reversed(self.waiting) if one.state_table.slots), None):
            self.blocks.free(holder)
        return holder is not None

    def _preempt_last(self) -> Sequence:
        victim, _ = self.running.popitem()
        self.stats.preemptions += 1
        self.stats.swaps += self.blocks.evict(victim)
        self.waiting.add(victim, to_front=True)
        return victim

    def _has_waited(self) -> bool:
        delay = self.settings.scheduler_delay_factor * self._prompt_step_seconds
        return not delay or self._clock() - self.waiting.head.arrival_time >= delay
