"""One engine's graphs. All are captured at the start."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

from torch import Tensor

from fuseplane.backend import Program, Replay, Step
from fuseplane_gpu.capture.capturer import Capturer, Work
from fuseplane_gpu.capture.padding import Padding, captured_paddings, stage_dummy, token_range, warm_up_sizes
from fuseplane_gpu.capture.pieces import Pieces
from fuseplane_gpu.capture.transport import PackedTransport


class Graphs:
    def __init__(self) -> None:
        self.captured: dict[Padding, Pieces] = {}
        self._choices: dict[tuple[int, bool], Padding] = {}  # by the tokens, and whether each sequence has one
        self._rehearsed: Padding | None = None
        self._opening: list[Work] = []  # of the step that is rehearsed

    @property
    def captures_decode(self) -> bool:
        """Whether what is launched now will serve only steps with one token for each sequence."""
        return bool(self._rehearsed and self._rehearsed.is_decode)

    def padding(self, step: Step) -> Padding:
        return self._rehearsed or self._choice(step) or Padding(step.num_tokens)

    def open_with(self, step: Step, work: Work) -> None:
        if self._rehearsed:
            self._opening.append(work)
        if self._rehearsed or not self._choice(step):
            work()

    def warm_up(self, program: Program, most_tokens: int) -> None:
        """Compiles each kernel in every form that a step can launch."""
        counts, transport = token_range(program, program.cache.spec), _transport(program)
        transport.send([])
        for size in warm_up_sizes(counts[: max(1, most_tokens - counts.start + 1)], program.cache.spec):
            # Libraries have other kernels for decode than for a prompt.
            for is_decode in (False, True) if 1 < size <= len(program.step.context_lens) else (False,):
                with self._rehearsing(program, Padding(size), is_decode):
                    outputs = program.run_eagerly()
                    if program.samples:
                        transport.keep_tokens(*outputs[:2])

    def capture(self, program: Program, capturer: Capturer, most_tokens: int) -> Replay:
        counts, transport = token_range(program, program.cache.spec), _transport(program)
        paddings = captured_paddings(program, counts, most_tokens, program.cache.capture_support)
        unpacking = [transport.unpack] if program.cache.plans_on_host else []
        with capturer.preparing():
            for padding in paddings:
                with self._rehearsing(program, padding, padding.is_decode):
                    self.captured[padding] = Pieces(program, padding, capturer, [*unpacking, *self._opening])
        for padding in sorted(paddings, key=lambda one: (one.is_decode, -one.num_tokens)):
            for count in range(counts.start, padding.num_tokens + 1):
                self._choices[count, True] = padding
                if not padding.is_decode:
                    self._choices[count, False] = padding
        transport.graph = partial(self._graph, program.step)
        return partial(self._replay, program)

    def _choice(self, step: Step) -> Padding | None:
        is_decode = step.num_tokens == step.num_seqs and step.all_decode
        return self._choices.get((step.most_tokens or step.num_tokens, is_decode))

    def _graph(self, step: Step) -> Pieces | None:
        return self.captured[padding] if (padding := self._choice(step)) else None

    def _replay(self, program: Program) -> tuple[Tensor, ...]:
        if (graph := self._graph(program.step)) is None:
            return program.run_eagerly()
        if program.group:
            program.group.num_tokens = graph.padding.num_tokens
        return graph()

    @contextmanager
    def _rehearsing(self, program: Program, padding: Padding, is_decode: bool) -> Iterator[None]:
        try:
            self._rehearsed = padding
            stage_dummy(program.step, program.cache.spec, padding.num_tokens, is_decode)
            if program.group:
                program.group.num_tokens = padding.num_tokens
            program.cache.plan(program.step)
            yield
        finally:
            self._rehearsed, self._opening = None, []


def _transport(program: Program) -> PackedTransport:
    return cast(PackedTransport, program.step.transport)
