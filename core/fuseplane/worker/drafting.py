"""Running a drafter on the device, beside the model. Hidden states never leave the device."""

from collections import deque
from collections.abc import Mapping, Sequence

import torch

from fuseplane.backend import Program, Replay
from fuseplane.models.draft_head import DRAFT_HIDDEN
from fuseplane.worker.messages import Results, StepData
from fuseplane.worker.runner import Runner
from fuseplane.worker.staging import Staging


class DraftingRunner(Runner):
    def __init__(
        self,
        program: Program,
        staging: Staging,
        replays: Mapping[int, Replay],
        drafter: Runner,
        hidden: torch.Tensor | None,
        num_stages: int,
    ) -> None:
        """`hidden` is a head's input."""
        super().__init__(program, staging, replays)
        self.drafter, self._hidden = drafter, hidden
        self._head_tokens: Results[int] = []
        # In a pipeline, other batches run before a sequence returns, so the results of the head's last steps are kept.
        self._kept: deque[tuple[list[int], torch.Tensor]] | None = deque(maxlen=num_stages) if num_stages > 1 else None

    def execute(self, data: StepData) -> Results[int]:
        tokens = super().execute(data)
        if data.head and self._hidden is not None:
            with self.runtime.active():
                hidden = self.output(DRAFT_HIDDEN)[: self.step.num_tokens]
                self._hidden[: len(hidden)].zero_()[:, : hidden.shape[1]] = hidden
                if (ours := self.step.transport) and (theirs := self.drafter.step.transport):
                    theirs.sampled.copy_(ours.sampled)
            self._head_tokens = self.drafter.execute(_filled(data.head, tokens))
            if self._kept is not None:
                with self.runtime.active():
                    rows = self.drafter.output(DRAFT_HIDDEN)[: data.head.num_sampled].clone()
                self._kept.append((list(self._head_tokens), rows))
        return tokens

    def draft(self, steps: Sequence[StepData]) -> list[list[int]]:
        """The tokens of the head's last step, and then those of each of these. The host waits only at the end."""
        kept = self._kept or ()
        results = [[token for tokens, _ in kept for token in tokens] if kept else self._head_tokens]
        self._head_tokens = []
        for data in steps:
            if self._hidden is not None:  # each token is a placeholder, and its hidden state comes from the same row
                with self.runtime.active():
                    rows = [-1 - token for token in data.columns["token_ids"]]
                    if kept and len(results) == 1:
                        hidden = torch.cat([own for _, own in kept])[rows]
                    else:
                        hidden = self.drafter.rows_of(DRAFT_HIDDEN, rows)
                    self._hidden[: len(hidden)].zero_()[:, -hidden.shape[1] :] = hidden
            results.append(self.drafter.execute(_filled(data, results[-1])))
        return [list(tokens) for tokens in results]

    def close(self) -> None:
        self.drafter.close()
        super().close()


def _filled(data: StepData, before: Results[int]) -> StepData:
    """With its placeholders filled in, if the tokens are on the host. If not, the device does that."""
    if isinstance(before, list):
        ids = data.columns["token_ids"]
        data.columns["token_ids"] = [token if token >= 0 else max(before[-1 - token], 0) for token in ids]
    return data
