"""One engine's graphs. All are recorded at the start, so no request waits for one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from fuseplane.backend import Program, Replay, Step
from fuseplane_gpu.capture.padding import Padding, pad, recorded_paddings, stage_dummy, token_range, warm_up_sizes
from fuseplane_gpu.capture.pieces import Pieces
from fuseplane_gpu.capture.recorder import Recorder


class Graphs:
    def __init__(self) -> None:
        self.recorded: dict[Padding, Pieces] = {}
        self._choices: dict[tuple[int, bool], Padding] = {}  # by the tokens, and whether each sequence has one
        self._rehearsed: Padding | None = None

    def padding(self, step: Step) -> Padding:
        found = self._rehearsed or self._choices.get((step.num_tokens, step.num_tokens == step.num_seqs))
        return found or Padding(step.num_tokens)

    def warm_up(self, program: Program, most_tokens: int) -> None:
        """Compiles each kernel in every form that a step can launch."""
        counts = token_range(program, program.cache.spec)
        for size in warm_up_sizes(counts[: max(1, most_tokens - counts.start + 1)], program.cache.spec):
            # Libraries have other kernels for decode than for a prompt.
            for is_decode in (False, True) if 1 < size <= len(program.step.context_lens) else (False,):
                with self._rehearsing(program, Padding(size), is_decode):
                    program.run_eagerly()

    def record(self, program: Program, recorder: Recorder, most_tokens: int) -> Replay:
        counts = token_range(program, program.cache.spec)
        for padding in recorded_paddings(program, counts, most_tokens, program.cache.capture_support):
            with self._rehearsing(program, padding, padding.is_decode):
                program.run_eagerly()  # what kernels set up on their first call cannot be recorded
                self.recorded[padding] = Pieces(program, padding, recorder)
        for padding in sorted(self.recorded, key=lambda one: (one.is_decode, -one.num_tokens)):
            for count in range(counts.start, padding.num_tokens + 1) if padding.num_tokens in counts else ():
                self._choices[count, True] = padding
                if not padding.is_decode:
                    self._choices[count, False] = padding
        return partial(self._replay, program)

    def _replay(self, program: Program) -> tuple[Tensor, ...]:
        padding = self.padding(program.step)
        if (pieces := self.recorded.get(padding)) is None:
            return program.run_eagerly()
        pad(program.step, padding)
        if program.group:
            program.group.num_tokens = padding.num_tokens
        return pieces()

    @contextmanager
    def _rehearsing(self, program: Program, padding: Padding, is_decode: bool) -> Iterator[None]:
        step, host = program.step, program.step.host
        try:
            self._rehearsed = padding
            stage_dummy(step, program.cache.spec, padding.num_tokens, is_decode)
            if program.group:
                program.group.num_tokens = padding.num_tokens
            program.cache.plan(step)
            yield
        finally:
            self._rehearsed, step.host = None, host
