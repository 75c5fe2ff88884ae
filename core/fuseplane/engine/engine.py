"""The engine's loop: add requests, then step until they finish. One thread at a time may call it."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from math import isnan
from operator import attrgetter
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from fuseplane.compiler.lower import LoweringReport
from fuseplane.compiler.plan import Plan
from fuseplane.engine.generation import Generation, RequestState
from fuseplane.engine.lora_slots import LoraSlots
from fuseplane.engine.messages import EngineInfo, NewRequest, Prefill, Suppression, Update
from fuseplane.engine.scheduler import Batch, Scheduler
from fuseplane.engine.sequence import Sequence
from fuseplane.engine.speculation.proposer import Proposer
from fuseplane.engine.stats import EngineStats, StatsLog
from fuseplane.engine.step_data import sampling_columns, step_data
from fuseplane.engine.table_rows import TableRows
from fuseplane.errors import NonFiniteLogitsError
from fuseplane.loading.description import ModelDescription
from fuseplane.outputs import Logprobs
from fuseplane.sampling_params import SamplingParams
from fuseplane.worker.memory import MemoryPlan
from fuseplane.worker.messages import NO_TOKEN, OtherTokens, Results
from fuseplane.worker.runner import Runner

if TYPE_CHECKING:
    from fuseplane.worker.distributed.runner import ParallelRunner


_reads_outputs = attrgetter("reads_outputs")
_FILLER = NewRequest(-1, [0], SamplingParams(temperature=0), 1, 0, frozenset(), Suppression())


@dataclass
class _InFlightBatch:
    scheduled: Batch
    sampled: list[Generation | None]  # None where the sequence has been restarted since
    num_samples: list[int]  # for each of those
    scored: list[tuple[Generation | None, range]]  # prompt positions, whose rows of logits follow the sampled ones
    tokens: Results[int]
    pooled: Iterable[NDArray[np.float32]] = ()  # a pooling model's vector for each row
    # Each comes with its row.
    logprobs: Iterable[tuple[int, Logprobs]] = ()
    hidden_states: Iterable[tuple[int, NDArray[np.float32]]] = ()


@dataclass(eq=False, repr=False)
class Engine:
    model: ModelDescription
    plan: Plan
    memory: MemoryPlan
    runner: "Runner | ParallelRunner"
    lowering: LoweringReport
    proposer: Proposer | None

    def __post_init__(self) -> None:
        self._settings = settings = self.plan.settings
        self._stats = EngineStats(num_blocks=self.memory.num_blocks, num_state_slots=self.memory.num_state_slots)
        self._log = None if settings.disable_log_stats else StatsLog()
        self._is_asynchronous = False  # the last step's tokens were still to come when it had been started
        # Drafts are proposed from the last token, and the delay is measured on finished steps.
        self._may_run_ahead = settings.async_scheduling and not settings.scheduler_delay_factor and not self.proposer
        self._may_run_ahead &= settings.pipeline_parallel_size == 1  # a first stage cannot fill in a placeholder
        self.reset()
        longest = (self.plan.step_shapes or self.model).max_context
        cache_tokens = self.scheduler.blocks.longest_sequence(longest)
        max_context = cache_tokens if settings.fit_max_model_len else longest
        self.info = EngineInfo(settings, max_context, cache_tokens, [part.tokens[0] for part in self.plan.ranges])

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._loras.waiting)

    def add(self, request: NewRequest) -> None:
        parent = None if request.parent is None else self._requests[request.parent].generations[0]
        self._requests[request.number] = state = RequestState(request)
        if request.lora is None or self._loras.enter(request.lora, state):
            self._start_generation(state, parent)

    def stop(self, number: int, completion: int) -> None:
        """End one completion, as a stop string does. It may have ended already."""
        if (state := self._requests.get(number)) and (generation := state.generations.get(completion)):
            generation.finish_reason = "stop"
            self._retire(generation, time.monotonic())

    def abort(self, number: int) -> None:
        """End a request at any stage, and free its blocks. It may have ended already."""
        state = self._requests.pop(number, None)
        self._loras.leave(number)
        for generation in list(state.generations.values()) if state else ():
            generation.finish_reason = "abort"
            self._remove(generation)

    def reset(self) -> None:
        """Drop every request and the prefix cache. This recovers from an exception at any point of any call."""
        memory = self.memory
        sizes = memory.num_blocks, memory.num_swap_blocks, memory.windows
        new: Callable[..., Scheduler] = Scheduler
        if self.plan.step_shapes:
            from fuseplane.engine.limited_scheduler import LimitedScheduler

            new = partial(LimitedScheduler, self.plan.step_shapes)
        self.scheduler = new(self._settings, *sizes, self._stats, num_state_slots=memory.num_state_slots)
        self._table_rows = TableRows(len(memory.windows))
        self._requests: dict[int, RequestState] = {}
        self._loras = LoraSlots(self._settings.max_loras)
        self._in_flight: deque[_InFlightBatch] = deque()  # started ahead, and for later calls to finish
        if self.proposer:
            self.proposer.reset()

    def clear_prefix_cache(self) -> None:
        """Unfinished requests go on with what they hold."""
        self.scheduler.blocks.clear_prefix_cache()
        if self.proposer:
            self.proposer.clear_prefix_cache()

    def step(self) -> list[Update]:
        """Run one batch."""
        begin = time.monotonic()
        if self._loras.waiting and (failed := self._admit_loras()):
            return failed
        self._fill_stages()
        if not self._in_flight:
            assert not self.has_work, "the scheduler is stuck"
            return []
        batch = self._in_flight.popleft()
        self._is_asynchronous = not isinstance(batch.tokens, list)
        if self._is_asynchronous and self._may_run_ahead and (ahead := self._start_batch(_add_placeholders(batch))):
            self._in_flight.append(ahead)
        updates = self._update_from_output(batch)
        if self._in_flight and self._in_flight[0].scheduled.is_deferred:
            self._sample_deferred(self._in_flight[0])
        if self._settings.pipeline_parallel_size > 1:  # the first stage works while the caller takes the updates
            self._fill_stages()
        now = time.monotonic()
        self._stats.num_steps += 1
        self._stats.busy_seconds += now - begin
        if self._log and now >= self._log.due:
            self._log.write(self.stats(), now)
        return updates

    def keep_step(self) -> None:
        """With no work of its own, take part in a step of the replicas that share its experts. No figure shows it."""
        stats, log, self._log = dict(vars(self._stats)), self._log, None
        self.add(_FILLER)
        self._requests[_FILLER.number].generations[0].is_isolated = True  # so that not even NaN makes it run twice
        self.step()
        self.abort(_FILLER.number)
        vars(self._stats).update(stats)
        self._log = log

    def execute(self, batch: Batch, sampled: list[Generation]) -> Results[int]:
        samplers = [one.sampler for one in sampled]
        head = self.proposer.head_step(batch) if self.proposer else None
        data = step_data(batch, samplers, self._table_rows, self._settings.block_size)
        if self._settings.enable_lora:
            data = self._loras.add_to(data, batch)
        if self.model.config.is_encoder:  # every chunk is a whole prompt
            types = (one.request.token_type_ids or [0] * len(one.token_ids) for one in sampled)
            data.columns["token_type_ids"] = list(chain.from_iterable(types))
        return self.runner.execute(data._replace(head=head) if head else data)

    def wake(self) -> None:
        """A step here never waits for work, so there is nothing to interrupt."""

    def check_health(self) -> None:
        """Raises `EngineDeadError` if a worker has gone."""
        self.runner.check_health()

    def stats(self) -> EngineStats:
        """A server asks after every step, and `dataclasses.replace` would take several times as long."""
        scheduler, stats = self.scheduler, EngineStats.__new__(EngineStats)
        stats.__dict__ = self._stats.__dict__.copy()
        stats.num_running, stats.num_waiting = len(scheduler.running), len(scheduler.waiting) + len(self._loras.waiting)
        stats.num_held_blocks = -(-scheduler.blocks.pool.num_held // len(self.memory.windows))
        if scheduler.blocks.states:
            stats.num_held_state_slots = scheduler.blocks.states.pool.num_held
        return stats

    def close(self) -> None:
        """Give back the weights and the cache."""
        self.reset()
        self.runner.close()
        del self.runner
        if self.proposer:
            self.proposer.close()

    def _admit_loras(self) -> list[Update]:
        """Start the requests whose adapters have got a slot. Returns the updates of those that fail instead."""
        failed = []
        for state, error in self._loras.admit(chain(self.scheduler.running, self.scheduler.waiting)):
            if error:
                request = self._requests.pop(state.request.number).request
                failed += [Update(request.number, index, [], "error", error) for index in range(request.params.n)]
            else:
                self._start_generation(state, None)
        return failed

    def _fill_stages(self) -> None:
        while len(self._in_flight) < self._settings.pipeline_parallel_size and (batch := self._start_batch({})):
            self._in_flight.append(batch)

    def _start_batch(self, carried: dict[Sequence, int]) -> _InFlightBatch | None:
        batch = self.scheduler.schedule()
        if not batch.chunks:
            return None
        if self._is_asynchronous:
            self._table_rows.arrange(batch)
        sampled = cast(list[Generation], [chunk.sequence for chunk in batch.chunks if chunk.samples])
        if carried:
            batch.carried = carried
            batch.is_deferred = any(one in carried and one.sampler.awaits_token for one in sampled)
        if self.proposer and (drafts := self.proposer.propose(sampled, batch.num_tokens)):
            self.scheduler.add_drafts(batch, drafts)
        tokens = self.execute(batch, sampled)
        self.scheduler.complete(batch)
        counts = [chunk.samples for chunk in batch.chunks if chunk.samples]
        scored = [(cast(Generation, chunk.sequence), chunk.scored) for chunk in batch.chunks if chunk.scored]
        started = _InFlightBatch(batch, [*sampled], counts, [*scored], tokens)
        if self.model.pooling and sampled:
            started.pooled = self.runner.read("logits", range(len(sampled)))
        elif (scored or any(map(_reads_outputs, sampled))) and not batch.is_deferred:
            self._start_reading(started)
        return started

    def _sample_deferred(self, batch: _InFlightBatch) -> None:
        """Its forward pass keeps the device busy, while penalties and grammars take in the tokens before it."""
        chunks = batch.scheduled.chunks
        rows = [(cast(Generation, chunk.sequence).sampler, chunk.end) for chunk in chunks if chunk.samples]
        batch.tokens = self.runner.resample(sampling_columns(rows, 0), len(rows))
        self._start_reading(batch)

    def _start_reading(self, batch: _InFlightBatch) -> None:
        """Ask for logprobs and hidden states now, because the next step overwrites this one's outputs."""
        to_score: list[tuple[int, int, OtherTokens]] = []  # the row, its token or else -1, and the others
        to_read: list[int] = []
        for one, count, end in zip(batch.sampled, batch.num_samples, accumulate(batch.num_samples), strict=True):
            if one and (num_likeliest := one.request.params.logprobs) is not None:
                wanted = one.request.params.logprob_token_ids or num_likeliest
                to_score += [(row, -1, wanted) for row in range(end - count, end)]
            if one and one.request.params.return_hidden_states:
                to_read += range(end - count, end)
        for one, _, next_tokens in _scored_prompts(batch):
            to_score += [(row, token, one.request.params.prompt_logprobs or 0) for row, token in next_tokens]
        if to_score:
            rows, tokens, others = zip(*to_score, strict=True)
            batch.logprobs = zip(rows, self.runner.score(rows, tokens, others), strict=True)
        if to_read:
            batch.hidden_states = zip(to_read, self.runner.read("hidden_states", to_read), strict=True)

    def _update_from_output(self, batch: _InFlightBatch) -> list[Update]:
        updates: list[Update] = []
        tokens, logprobs, hidden_states = list(batch.tokens), dict(batch.logprobs), dict(batch.hidden_states)
        pooled, now, row = list(batch.pooled), time.monotonic(), 0
        if batch.scored or NO_TOKEN in tokens:
            for broken in _record_scores(batch, logprobs) | _without_tokens(batch, tokens):
                updates += self._contain(broken, batch, now)
        ended: list[Generation] = []
        for one, count in zip(batch.sampled, batch.num_samples, strict=True):
            if one and one.finish_reason is None:  # or else it ended while this step ran
                prefill = self._prefilled(one, now) if one.state.first_token_time is None else None
                accepted = self._append(one, tokens[row : row + count])
                self._stats.generated_tokens += len(accepted)
                update = Update(one.request.number, one.index, accepted, one.finish_reason, one.error, prefill)
                if one.reads_outputs and (rows := range(row, row + len(accepted))):
                    update = update._replace(
                        logprobs=[logprobs[own] for own in rows] if row in logprobs else None,
                        hidden_states=[hidden_states[own].tolist() for own in rows] if row in hidden_states else None,
                    )
                updates.append(update._replace(pooled=pooled[row]) if pooled else update)
                if one.finish_reason:
                    ended.append(one)
            row += count
        for one in ended:
            self._retire(one, now)
        return updates

    def _contain(self, generation: Generation, batch: _InFlightBatch, now: float) -> list[Update]:
        """Deal with a sequence whose logits are not finite.

        Attention weighs a later token's value by zero, and zero times NaN is NaN. So one bad token spoils every
        position of its chunk, and with them blocks that others have shared, perhaps in the same step. A rejected draft
        token does the same. Only a sequence that fails again when it shares and drafts nothing is itself the cause.
        """
        state, request = generation.state, generation.request
        if generation.finish_reason is not None:
            return []
        if not generation.is_isolated:
            self.scheduler.isolate(generation)
            generation.num_cached_tokens = 0
            for stale in (batch, *self._in_flight):
                stale.sampled[:] = [None if one is generation else one for one in stale.sampled]
                stale.scored[:] = [(None if one is generation else one, span) for one, span in stale.scored]
            return []
        error = _non_finite_error(str(self.plan.cache.dtype), generation.num_generated)
        generation.finish_reason, generation.error, failed = "error", error, [generation.index]
        if state.first_token_time is None:  # the prompt itself fails, for every completion
            failed, state.num_started = list(range(request.params.n)), request.params.n
        self._retire(generation, now)
        return [Update(request.number, index, [], "error", error) for index in failed]

    def _append(self, generation: Generation, tokens: list[int]) -> list[int]:
        """Those that are accepted. Each after the first was sampled as if the draft token before it were right."""
        drafts = generation.take_unverified() if generation.num_unverified_tokens else []
        generation.append(tokens[0])
        hits = 0
        if self.proposer and drafts:
            while hits < len(drafts) and drafts[hits] == tokens[hits] and generation.finish_reason is None:
                hits += 1
                generation.append(tokens[hits])
            self.scheduler.blocks.retract(generation, len(generation.token_ids) - 1)
            self.proposer.learn(generation, len(drafts), hits)
            self._stats.guessed_tokens += len(drafts)
            self._stats.accepted_tokens += hits
        return tokens[: hits + 1] if generation.num_generated else []

    def _start_generation(self, state: RequestState, parent: Sequence | None) -> None:
        generation = Generation(state, state.num_started, self.model.config.vocab_size)
        generation.lookahead = self.proposer.lookahead if self.proposer else 0
        state.generations[generation.index] = generation
        state.num_started += 1
        self.scheduler.add(generation, parent)

    def _prefilled(self, first: Generation, now: float) -> Prefill:
        state, request = first.state, first.request
        state.first_token_time = now
        self._stats.prompt_tokens += len(request.prompt_token_ids)
        self._stats.first_tokens += 1
        self._stats.first_token_seconds += now - request.arrival_time
        # Each fork computes the prompt's last token again, which gives it logits of its own to sample from.
        # Those that could not run yet are made as others end, which bounds the memory.
        for _ in range(1, min(request.params.n, self._settings.max_num_seqs)):
            self._start_generation(state, first)
        return Prefill(first.scheduled_time, first.num_cached_tokens or 0, state.prompt_logprobs)

    def _retire(self, generation: Generation, now: float) -> None:
        state, request = generation.state, generation.request
        self._loras.leave(request.number)
        if state.num_started < request.params.n:
            self._start_generation(state, None if generation.error else generation)
        if request.keeps_blocks and not generation.error:
            self.scheduler.park(generation)
        else:
            self._remove(generation)
        self._stats.later_tokens += max(generation.num_generated - 1, 0)
        self._stats.later_token_seconds += now - (state.first_token_time or now)
        if not state.generations:
            del self._requests[request.number]

    def _remove(self, generation: Generation) -> None:
        del generation.state.generations[generation.index]
        self.scheduler.remove(generation)
        if self.proposer:
            self.proposer.forget(generation)


def _scored_prompts(batch: _InFlightBatch) -> Iterator[tuple[Generation, int, list[tuple[int, int]]]]:
    """Each sequence, its first position here, and for each position the row of logits and the token that follows."""
    row = sum(batch.num_samples)
    for one, span in batch.scored:
        if one:
            yield one, span.start, list(enumerate(one.request.prompt_token_ids[span.start + 1 : span.stop + 1], row))
        row += len(span)


def _record_scores(batch: _InFlightBatch, logprobs: dict[int, Logprobs]) -> dict[Generation, None]:
    """Returns the sequences whose scores are NaN. Those are not recorded, and are wanted again."""
    broken = []
    for generation, first_position, next_tokens in _scored_prompts(batch):
        if any(isnan(logprobs[row][token].logprob) for row, token in next_tokens):
            generation.num_scored_tokens = first_position
            broken.append(generation)
        else:
            generation.state.prompt_logprobs += [logprobs[row] for row, _ in next_tokens]
    return dict.fromkeys(broken)


def _add_placeholders(batch: _InFlightBatch) -> dict[Sequence, int]:
    """Give each sequence that may go on a placeholder for its token, which the device fills in from this row."""
    rows: dict[Sequence, int] = {}
    for row, one in enumerate(batch.sampled):
        if one and one.finish_reason is None and one.num_generated + 1 < one.request.max_tokens:
            one.add_unverified([0])
            one.num_edits += one.sampler.most_new_edits
            rows[one] = row
    return rows


def _without_tokens(batch: _InFlightBatch, tokens: list[int]) -> dict[Generation, None]:
    spans = zip(batch.sampled, batch.num_samples, accumulate(batch.num_samples), strict=True)
    return {one: None for one, count, end in spans if one and NO_TOKEN in tokens[end - count : end]}


def _non_finite_error(dtype: str, num_tokens: int) -> NonFiniteLogitsError:
    place = f"after {num_tokens} output tokens" if num_tokens else "for this prompt"
    remedy = "check the checkpoint's weights and scales"
    if dtype == "torch.float16":
        remedy = "float16 overflows past 65,504, so run the model with dtype=bfloat16 or float32"
    return NonFiniteLogitsError(f"the model's logits are NaN or infinite {place}; {remedy}")
