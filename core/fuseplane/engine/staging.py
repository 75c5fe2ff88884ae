"""Writing a batch into the step's tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fuseplane.backend import CacheSpec, Sampling, Step
from fuseplane.engine.sampler import SequenceSampler
from fuseplane.engine.scheduler import MAX_SCORED_TOKENS, Batch


def max_logit_rows(cache: CacheSpec) -> int:
    return min(cache.max_tokens, cache.max_seqs + MAX_SCORED_TOKENS)


def _layout(cache: CacheSpec, vocab_size: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    tokens, seqs, rows = cache.max_tokens, min(cache.max_seqs, cache.max_tokens), max_logit_rows(cache)
    edits = seqs * vocab_size
    return {
        "token_ids": ((tokens,), torch.int32),
        "positions": ((tokens,), torch.int32),
        "slots": ((tokens,), torch.int32),
        "query_starts": ((seqs + 1,), torch.int32),
        "context_lens": ((seqs,), torch.int32),
        "block_tables": ((seqs, -(-cache.max_context // cache.block_size)), torch.int32),
        "logit_rows": ((rows,), torch.int32),
        "temperature": ((rows,), torch.float32),
        "top_k": ((rows,), torch.int32),
        "top_p": ((rows,), torch.float32),
        "min_p": ((rows,), torch.float32),
        "keys": ((rows,), torch.int64),
        "edit_starts": ((rows + 1,), torch.int32),
        "edit_tokens": ((edits,), torch.int32),
        "edit_values": ((edits, 3), torch.float32),
    }


def staging_bytes(cache: CacheSpec, vocab_size: int) -> int:
    return sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in _layout(cache, vocab_size).values())


class Staging:
    """Owns the `Step`. Its rows of logits are the sampled ones, in the batch's order, then the scored ones."""

    def __init__(self, cache: CacheSpec, vocab_size: int, device: str) -> None:
        layout = _layout(cache, vocab_size)
        self._block_size = cache.block_size
        self._host = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in layout.items()}
        self._arrays: dict[str, NDArray[Any]] = {name: tensor.numpy() for name, tensor in self._host.items()}
        self._tensors = self._host if device == "cpu" else {name: one.to(device) for name, one in self._host.items()}
        tensors: dict[str, Any] = dict(self._tensors)
        sampling = Sampling(**{name: tensors.pop(name) for name in Sampling.__dataclass_fields__})
        self.step = Step(**tensors, sampling=sampling)

    def fill(self, batch: Batch, samplers: Sequence[SequenceSampler]) -> None:
        """`samplers` has one entry for each chunk that samples."""
        size, tables = self._block_size, self._arrays["block_tables"]
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        starts, lengths, sampled_rows = [0], [], []
        scored_rows: list[int] = []
        for row, (sequence, start, end, scored, samples) in enumerate(batch.chunks):
            table, shift = sequence.block_table, len(token_ids) - start
            token_ids += sequence.token_ids[start:end]
            positions += range(start, end)
            slots += [table[position // size] * size + position % size for position in range(start, end)]
            tables[row, : len(table)] = table
            starts.append(end + shift)
            lengths.append(end)
            if scored:
                scored_rows += range(scored.start + shift, scored.stop + shift)
            if samples:
                sampled_rows.append(end - 1 + shift)

        rows = sampled_rows + scored_rows
        self._put(token_ids=token_ids, positions=positions, slots=slots, logit_rows=rows)
        self._put(query_starts=starts, context_lens=lengths)
        self._upload("block_tables", len(lengths))
        self._fill_sampling(samplers, len(scored_rows))
        self.step.num_tokens, self.step.num_seqs, self.step.num_logit_rows = len(token_ids), len(lengths), len(rows)

    def _fill_sampling(self, samplers: Sequence[SequenceSampler], num_scored: int) -> None:
        temperatures = [sampler.temperature for sampler in samplers]
        self._put(temperature=temperatures + [0.0] * num_scored)
        if any(temperatures):
            self._put(
                top_k=[sampler.top_k for sampler in samplers],
                top_p=[sampler.top_p for sampler in samplers],
                min_p=[sampler.min_p for sampler in samplers],
                keys=[sampler.key for sampler in samplers],
            )
        starts, tokens, values = [0], [], []
        for sampler in samplers:
            if edits := sampler.edits:
                tokens.append(edits[0])
                values.append(edits[1])
            starts.append(starts[-1] + (len(edits[0]) if edits else 0))
        self._put(edit_starts=starts + starts[-1:] * num_scored)
        if tokens:
            self._put(edit_tokens=np.concatenate(tokens), edit_values=np.concatenate(values))

    def _put(self, **columns: Any) -> None:
        for name, values in columns.items():
            self._arrays[name][: len(values)] = values
            self._upload(name, len(values))

    def _upload(self, name: str, count: int) -> None:
        if self._tensors is not self._host:
            self._tensors[name][:count] = self._host[name][:count]
