"""A program at one size: captured pieces, with the calls that cannot be captured between them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter

import torch
from torch import Tensor

from fuseplane.backend import LOGIT_ROWS, Call, CUDAGraphMode, Program, Slot, Write, row_counts
from fuseplane_gpu.capture.capturer import Capturer, Work
from fuseplane_gpu.capture.padding import Padding, attends, padding_writes

_READ_THE_HOST = ("sample", "experts")  # their references do, as do those of all ops that take one of these
_STEP_OBJECTS = {"states", "sequences"}
Values = dict[Slot, Tensor]


class _Between:
    """Calls that run in Python at each step."""

    def __init__(self, calls: Sequence[Call], fixed: Values) -> None:
        self.calls = calls
        self.fixed = fixed  # what it reads from the pieces before it
        self.releases = [slot for call in calls for slot in call.releases]
        self.results = [slot for call in calls for slot in call.outputs if slot not in self.releases]
        self.targets: Values = {}  # where the next piece reads the results


class Pieces:
    """Making one runs the step, and captures it. The step must be staged and planned, then and at each call."""

    def __init__(self, program: Program, padding: Padding, capturer: Capturer, opening: Sequence[Work]) -> None:
        """`opening` is captured before the program's first call."""
        self._program = program
        self.padding, self.opening = padding, opening
        self._capturer = capturer
        self.stages: list[Work | _Between] = []

        _run(program.calls, self._inputs(program.inputs))  # what kernels set up on a first call cannot be captured
        live = self._inputs(program.inputs)
        runs = [(key, [call for _, call in run]) for key, run in groupby(_marked(program, padding), itemgetter(0))]
        if opening and runs[0][0]:
            runs.insert(0, (False, []))
        # Whether its last graph ends with `Transport.keep_tokens`.
        self.keeps_tokens = program.samples and padding.is_decode and not runs[-1][0]
        for is_left_out, calls in runs:
            if is_left_out:
                self.stages.append(_Between(calls, self._unowned(live, _read_by(calls))))
            else:
                self.stages.append(capturer.capture(partial(self._capture, calls, live, calls is runs[-1][1])))
        self._outputs = self._unowned(live, program.outputs)

    def padding_writes(self) -> list[Write]:
        return padding_writes(self._program.step, self.padding)

    def __call__(self) -> tuple[Tensor, ...]:
        values: Values = {}
        for stage in self.stages:
            if isinstance(stage, _Between):
                values = self._inputs(_read_by(stage.calls)) | stage.fixed
                _run(stage.calls, values)
                for slot, target in stage.targets.items():
                    target.copy_(values[slot])
            else:
                stage()
        return tuple((values | self._outputs)[slot] for slot in self._program.outputs)

    def _capture(self, calls: Sequence[Call], live: Values, is_last: bool) -> None:
        if not self.stages:
            for work in self.opening:
                work()
        elif isinstance(before := self.stages[-1], _Between):
            device = self._program.step.token_ids.device
            for slot in before.results:
                live[slot] = torch.empty(slot.spec.shape(self._counts()), dtype=slot.spec.dtype, device=device)
            before.targets = self._unowned(live, before.results)
            for slot in before.releases:
                live.pop(slot, None)
        _run(calls, live)
        if is_last and self.keeps_tokens and (transport := self._program.step.transport):
            transport.keep_tokens(*(live[slot] for slot in self._program.outputs[:2]))

    def _counts(self) -> dict[str, int]:
        size, step = self.padding.num_tokens, self._program.step
        num_logit_rows = size if self.padding.is_decode else step.num_logit_rows
        return row_counts(size, num_logit_rows, step.num_ranks, step.num_replicas)

    def _inputs(self, slots: Iterable[Slot]) -> Values:
        tensors = self._program.inputs
        return {slot: tensors[slot][: self._counts()[slot.spec.rows]] for slot in slots if slot in tensors}

    def _unowned(self, live: Values, slots: Iterable[Slot]) -> Values:
        """Holding the tensors themselves would keep every layer's activations, at every size."""
        made = (slot for slot in slots if slot in live and slot not in self._program.inputs)
        return {slot: self._capturer.unowned(live[slot]) for slot in made}


def _read_by(calls: Iterable[Call]) -> Iterator[Slot]:
    return (slot for call in calls for slot in call.inputs.values())


def _run(calls: Iterable[Call], values: Values) -> None:
    for call in calls:
        values.update(zip(call.outputs, call(values), strict=True))
        for slot in call.releases:
            values.pop(slot, None)


def _marked(program: Program, padding: Padding) -> Iterator[tuple[bool, Call]]:
    """Each call, after whether it is left out. A view launches nothing, so it goes with the call before it."""
    splits = not padding.is_decode and not (padding.captures_attention and program.capture_mode == CUDAGraphMode.FULL)
    is_left_out = False
    for call in program.calls:
        if not call.is_view:
            is_left_out = bool(
                (not padding.captures_attention if attends(call.site.op) else splits and call.is_split)
                or (
                    call.kernel == "reference"
                    and (call.site.op in _READ_THE_HOST or _STEP_OBJECTS & call.site.args.keys())
                )
                # Outside decode, the tokens do not tell how many rows of logits there are.
                or (not padding.is_decode and any(slot.spec.rows == LOGIT_ROWS for slot in call.outputs))
            )
        yield is_left_out, call
