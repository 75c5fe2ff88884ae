"""Proposing with a draft head. Its cache lies under the model's block tables, so it has no blocks to manage.

The head runs after every step of the model, on the same rows. Its tokens are those that follow each row, and where the
model samples, they are the sampled ones. So whichever draft token proves the last to be accepted, the head's entries
are right up to there, and it has already given the next step's first draft token.
"""

from collections import deque
from collections.abc import Mapping
from itertools import chain
from math import inf
from typing import NamedTuple, cast

from fuseplane.engine.generation import Generation
from fuseplane.engine.scheduler import Batch
from fuseplane.engine.sequence import Sequence
from fuseplane.engine.speculation.proposer import DrafterProposer
from fuseplane.engine.step_data import sampling_columns
from fuseplane.engine.table_rows import TableRows
from fuseplane.worker.messages import StepData, Transfers


class _Span(NamedTuple):
    """A sequence's part of one of the head's steps."""

    sequence: Generation
    start: int
    next_tokens: list[int]  # for each position, the token after it
    samples: int  # at this many of its last positions


class HeadProposer(DrafterProposer):
    lookahead = 1

    def reset(self) -> None:
        super().reset()
        windows = self._memory.windows
        self._group = max(range(len(windows)), key=lambda group: windows[group] or inf)
        self._table_rows = TableRows(1)
        self._wanted: Mapping[Generation, int] = {}
        # In the head's last step: the row that drafts for a sequence, by the length that the sequence must now have.
        self._rows: dict[tuple[Sequence, int], int] = {}
        # A pipeline keeps the rows of one step for each stage, and numbers them through.
        self._steps: deque[list[tuple[Sequence, int]]] = deque(maxlen=self._plan.target.settings.pipeline_parallel_size)

    def draft(self, depths: Mapping[Generation, int]) -> dict[Sequence, list[int]]:
        """Zeros for now, because the head needs the blocks that the scheduler gives to draft tokens."""
        self._wanted = depths
        return {one: [0] * depth for one, depth in depths.items() if (one, len(one.token_ids)) in self._rows}

    def head_step(self, batch: Batch) -> StepData:
        transfers = self._fill_drafts(batch)
        spans, first_row = [], 0
        for sequence, start, end, _, samples in batch.chunks:
            one = cast(Generation, sequence)
            known = one.token_ids[start + 1 : end + 1 - samples].tolist()
            sampled = range(-1 - first_row, -1 - first_row - samples, -1)
            spans.append(_Span(one, start, [*known, *sampled], samples if samples and self._may_draft(one) else 0))
            first_row += samples
        self._wanted = {}
        self._steps.append([(span.sequence, position + 2) for span in spans for position in _sampled_positions(span)])
        self._rows = {key: row for row, key in enumerate(chain(*self._steps))}
        return self._step_data(spans, transfers)

    def _may_draft(self, one: Generation) -> bool:
        """In the next step. For any other sequence the head computes no logits, which are much of its cost."""
        return one in self._wanted or not (one.num_generated or one.sampler.is_stateful)

    def _fill_drafts(self, batch: Batch) -> Transfers:
        """Returns the transfers that the head's cache has yet to make."""
        drafting = {cast(Generation, chunk.sequence): chunk.samples - 1 for chunk in batch.chunks if chunk.samples > 1}
        if not drafting:
            return batch.transfers
        steps, transfers = [], batch.transfers
        rows = [{one: self._rows[one, one.num_verified_tokens] for one in drafting}]  # of each draft token
        for index in range(1, max(drafting.values())):
            going = [one for one, depth in drafting.items() if depth > index]
            spans = [_Span(one, one.num_verified_tokens + index - 2, [-1 - rows[-1][one]], 1) for one in going]
            steps.append(self._step_data(spans, transfers))
            rows.append({one: row for row, one in enumerate(going)})
            transfers = Transfers()
        for index, (places, tokens) in enumerate(zip(rows, self._runner.draft(steps), strict=True)):
            for one, row in places.items():
                one.token_ids[one.num_verified_tokens + index] = max(tokens[row], 0)  # any will do in place of none
        return transfers

    def _step_data(self, spans: list[_Span], transfers: Transfers) -> StepData:
        size, tables = self._settings.block_size, [span.sequence.block_tables[self._group] for span in spans]
        columns = sampling_columns(
            [(span.sequence.sampler, at + 2) for span in spans for at in _sampled_positions(span)], 0
        )
        tokens: list[int] = []
        positions, slots, logit_rows, starts, lengths = [], [], [], [0], []
        for span, table in zip(spans, tables, strict=True):
            own = range(span.start, span.start + len(span.next_tokens))
            tokens += span.next_tokens
            positions += [*own]
            slots += [table.blocks[at // size - table.first] * size + at % size for at in own]
            logit_rows += [*range(len(tokens) - span.samples, len(tokens))]
            starts.append(len(tokens))
            lengths.append(own.stop)
        columns.update(token_ids=tokens, positions=positions, logit_rows=logit_rows)
        columns.update({"slots 0": slots}, query_starts=starts, context_lens=lengths)
        return StepData(columns, self._table_rows.changes(0, tables), transfers, len(logit_rows))


def _sampled_positions(span: _Span) -> range:
    end = span.start + len(span.next_tokens)
    return range(end - span.samples, end)
