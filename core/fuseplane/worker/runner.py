"""Running one step on the device."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fuseplane import ops
from fuseplane.backend import Program, Replay
from fuseplane.outputs import Logprobs
from fuseplane.worker.messages import OtherTokens, Results, StepData
from fuseplane.worker.scoring import read_scores, score_tokens
from fuseplane.worker.staging import Staging

ROWS_AT_ONCE = 16  # of logits, when scoring. It bounds the temporaries, which are as wide as the vocabulary


class Runner:
    def __init__(self, program: Program, staging: Staging, replays: Mapping[int, Replay]) -> None:
        """`replays` has one for each token range, by its longest step. `program` is that of any range."""
        self.cache, self.runtime = program.cache, program.cache.runtime
        self._staging, self.step = staging, staging.step
        self._group = program.group
        self._sample = _sampler(program)
        self._output_names = program.output_names
        self._outputs: tuple[torch.Tensor, ...] = ()
        self._limits = sorted(replays)
        self._replays = [replays[limit] for limit in self._limits]

    @property
    def replay(self) -> Replay:
        """The one for the step that is staged."""
        return self._replays[bisect_left(self._limits, self.step.most_tokens or self.step.num_tokens)]

    def execute(self, data: StepData) -> Results[int]:
        """The step's other outputs stay on the device until the next step, for `resample`, `score` and `read`."""
        transfers, self._outputs = data.transfers, ()
        with self.runtime.active():
            if transfers.swap_out:
                self.cache.swap_out(transfers.swap_out)
            if transfers.copies:
                self.cache.copy_blocks(transfers.copies)
            if transfers.swap_in:
                self.cache.swap_in(transfers.swap_in)
            self._staging.fill(data)
            if self._group:
                self._group.num_tokens = self.step.num_tokens
                if self._group.data:
                    self._group.data.num_tokens = self.step.most_tokens
            self.cache.plan(self._staging.step)
            logits, tokens, *_ = self._outputs = self.replay()
            return self._staging.receive(tokens, logits, data.num_sampled)

    def resample(self, columns: Mapping[str, Any], count: int) -> Results[int]:
        """On an asynchronous runtime: sample the last step's logits again, and give the first `count` tokens."""
        logits, _, *others = self._outputs
        with self.runtime.active():
            tokens = self._staging.resample(columns, self._sample, logits[:count])
            self._outputs = logits, tokens, *others
            return self._staging.fetch(torch.Tensor.tolist, tokens[:count])

    def score(self, rows: Sequence[int], tokens: Sequence[int], others: Sequence[OtherTokens]) -> Results[Logprobs]:
        """For each row of the last step's logits: its token, then the others. -1 is the sampled token."""
        logits, sampled, *_ = self._outputs
        with self.runtime.active():
            indices, given = self._staging.upload([rows, tokens])
            chosen = given.where(given >= 0, sampled[indices].clamp(0, logits.shape[1] - 1))
            found: list[torch.Tensor] = []
            for start in range(0, len(rows), ROWS_AT_ONCE):
                part = slice(start, start + ROWS_AT_ONCE)
                logprobs, own = logits[indices[part]].log_softmax(-1), chosen[part, None]
                count = max((one for one in others[part] if isinstance(one, int)), default=0)
                listed = [[] if isinstance(one, int) else one for one in others[part]]
                if width := max(map(len, listed)):
                    own = torch.cat((own, self._staging.upload([one + [0] * (width - len(one)) for one in listed])), 1)
                found += score_tokens(logprobs, own, count)
            return self._staging.fetch(partial(read_scores, others), *found)

    def read(self, name: str, rows: Sequence[int]) -> Results[NDArray[np.float32]]:
        """Rows of one of the last step's outputs."""
        with self.runtime.active():
            return self._staging.fetch(torch.Tensor.numpy, self.rows_of(name, rows).float())

    def output(self, name: str) -> torch.Tensor:
        """One of the last step's, on the device. It may have spare rows."""
        return self._outputs[self._output_names.index(name)]

    def rows_of(self, name: str, rows: Sequence[int]) -> torch.Tensor:
        return self.output(name)[self._staging.upload([*rows]).long()]

    def check_health(self) -> None:
        """Nothing here can die while this process lives."""

    def close(self) -> None:
        self.runtime.close()


def _sampler(program: Program) -> Callable[[torch.Tensor], torch.Tensor]:
    """The program's own kernel, unless a plugin has fused that with something else."""
    if call := next((one for one in program.calls if one.site.op == ops.sample.name), None):
        return lambda logits: call({call.inputs["logits"]: logits})[0]
    return partial(ops.sample, sampling=program.step.sampling, masks=program.step.masks)
