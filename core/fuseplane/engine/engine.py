"""The engine's loop: add requests, then step until they finish. One thread at a time may call it."""

import time
from dataclasses import asdict, replace

import torch

from fuseplane.config import EngineSettings
from fuseplane.engine.intake import Intake
from fuseplane.engine.logprobs import Rows, score
from fuseplane.engine.request import Completion, Request
from fuseplane.engine.scheduler import Batch, Scheduler
from fuseplane.engine.sequence import Sequence
from fuseplane.engine.startup import start
from fuseplane.engine.stats import EngineStats, StatsLog


class Engine:
    def __init__(self, settings: EngineSettings) -> None:
        # Buffers made in a caller's inference mode could never be written outside it.
        with torch.inference_mode(False):
            started = start(settings)
        self.settings = started.settings
        self.model = started.model
        self.tokenizer = started.tokenizer
        self.plan = started.plan
        self.memory = started.memory
        self.runner = started.runner
        self.intake = Intake(self.settings, self.model, self.tokenizer, self.memory.num_blocks * settings.block_size)
        self.scheduler = Scheduler(self.settings, self.memory.num_blocks, self.memory.num_swap_blocks)
        self._completions: dict[Sequence, Completion] = {}
        self._totals = EngineStats(num_blocks=self.memory.num_blocks)
        self._log = None if settings.disable_log_stats else StatsLog()

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, request: Request, parent: Request | None = None) -> None:
        """Queue a request from `intake`. Its prompt may continue a finished `parent` that keeps its blocks."""
        self._launch(request, 0, parent.completions[0].sequence if parent else None)

    def abort(self, request: Request) -> None:
        """End a request at any stage, and free its blocks. A finished one keeps its outputs."""
        for completion in request.completions:
            if completion.finish_reason is None:
                completion.finish("abort")
            self._completions.pop(completion.sequence, None)
            self.scheduler.remove(completion.sequence)
        if not request.finished:
            request.metrics.finished_time = time.monotonic()

    def reset(self) -> None:
        """Drop every request and the prefix cache. This recovers from an exception at any point of any call."""
        counters = self.scheduler.counters
        self.scheduler = Scheduler(self.settings, self.memory.num_blocks, self.memory.num_swap_blocks)
        self.scheduler.counters = counters
        self._completions = {}

    def step(self) -> list[Request]:
        """Run one batch. Returns the requests that gained a token."""
        begin = time.monotonic()
        batch = self.scheduler.schedule()
        if not batch.chunks:
            assert not self.has_work, "the scheduler is stuck"
            return []
        sampled = [self._completions[chunk.sequence] for chunk in batch.chunks if chunk.samples]
        tokens, logits = self.runner.run(batch, [completion.sampler for completion in sampled])
        self.scheduler.complete(batch)
        self._score(batch, sampled, tokens, logits)
        now = time.monotonic()
        for completion, token in zip(sampled, tokens, strict=True):
            if completion.request.metrics.first_token_time is None:
                self._prompt_computed(completion, now)
            completion.append(token)
            if completion.finish_reason is not None:
                self._retire(completion, now)
        self._totals.num_steps += 1
        self._totals.generated_tokens += len(tokens)
        self._totals.busy_seconds += time.monotonic() - begin
        if self._log and self._log.is_due(now):
            self._log.write(self.stats(), now)
        return list(dict.fromkeys(completion.request for completion in sampled))

    def check_health(self) -> None:
        """Raises `EngineDeadError` if a worker has gone."""
        self.runner.check_health()

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        return replace(
            self._totals,
            **asdict(scheduler.counters),
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_held_blocks=scheduler.blocks.pool.num_held,
        )

    def close(self) -> None:
        """Give back the weights and the cache."""
        self.reset()
        self.runner.close()
        del self.runner

    def _launch(self, request: Request, index: int, parent: Sequence | None) -> None:
        completion = Completion(request, index, self.tokenizer, self.model.config.vocab_size)
        request.completions.append(completion)
        self._completions[completion.sequence] = completion
        self.scheduler.add(completion.sequence, parent)

    def _prompt_computed(self, first: Completion, now: float) -> None:
        request = first.request
        request.metrics.first_token_time = now
        self._totals.prompt_tokens += len(request.prompt_token_ids)
        self._totals.first_tokens += 1
        self._totals.first_token_seconds += now - request.metrics.arrival_time
        # Each fork computes the prompt's last token again, which gives it logits of its own to draw from.
        for index in range(1, request.params.n):
            self._launch(request, index, first.sequence)

    def _retire(self, completion: Completion, now: float) -> None:
        request = completion.request
        del self._completions[completion.sequence]
        if request.keeps_blocks:
            self.scheduler.park(completion.sequence)
        else:
            self.scheduler.remove(completion.sequence)
        self._totals.later_tokens += len(completion.token_ids) - 1
        self._totals.later_token_seconds += now - (request.metrics.first_token_time or now)
        if request.num_finished == request.params.n:
            request.metrics.finished_time = now

    def _score(self, batch: Batch, sampled: list[Completion], tokens: list[int], logits: Rows) -> None:
        rows = [row for row, completion in enumerate(sampled) if completion.request.params.logprobs is not None]
        if rows:
            counts = [sampled[row].request.params.logprobs or 0 for row in rows]
            found = score(logits, rows, [tokens[row] for row in rows], counts, self.tokenizer)
            for row, scores in zip(rows, found, strict=True):
                sampled[row].logprobs.append(scores)
        first_row = len(sampled)
        for sequence, _, _, scored, _ in batch.chunks:
            if scored:
                request = self._completions[sequence].request
                rows = list(range(first_row, first_row + len(scored)))
                next_tokens = request.prompt_token_ids[scored.start + 1 : scored.stop + 1]
                counts = [request.params.prompt_logprobs or 0] * len(rows)
                request.prompt_logprobs += score(logits, rows, next_tokens, counts, self.tokenizer)
                first_row += len(rows)
