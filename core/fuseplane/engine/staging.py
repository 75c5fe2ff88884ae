"""Writing a batch into the step's tensors."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fuseplane.backend import CacheSpec, Device, Sampling, Step
from fuseplane.engine.blocks import Transfers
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


class StepData(NamedTuple):
    """A batch as plain numbers, which can travel to a worker.

    Its rows of logits are the sampled ones, in the batch's order, and then the scored ones.
    """

    columns: dict[str, Any]  # the leading values of the step's tensors, by name
    block_tables: list["array[int]"]
    transfers: Transfers
    num_sampled: int


def step_data(batch: Batch, samplers: Sequence[SequenceSampler], block_size: int) -> StepData:
    """`samplers` has one entry for each chunk that samples."""
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    scored_rows: list[int] = []
    starts, lengths, sampled_rows, tables = [0], [], [], []
    for sequence, start, end, scored, samples in batch.chunks:
        table, shift = sequence.block_table, len(token_ids) - start
        token_ids += sequence.token_ids[start:end]
        positions += range(start, end)
        slots += [table[position // block_size] * block_size + position % block_size for position in range(start, end)]
        tables.append(table)
        starts.append(end + shift)
        lengths.append(end)
        if scored:
            scored_rows += range(scored.start + shift, scored.stop + shift)
        if samples:
            sampled_rows.append(end - 1 + shift)
    columns = _sampling_columns(samplers, len(scored_rows))
    columns.update(token_ids=token_ids, positions=positions, slots=slots, logit_rows=sampled_rows + scored_rows)
    columns.update(query_starts=starts, context_lens=lengths)
    return StepData(columns, tables, batch.transfers, len(samplers))


def _sampling_columns(samplers: Sequence[SequenceSampler], num_scored: int) -> dict[str, Any]:
    columns: dict[str, Any] = {"temperature": [sampler.temperature for sampler in samplers] + [0.0] * num_scored}
    if any(columns["temperature"]):
        columns["top_k"] = [sampler.top_k for sampler in samplers]
        columns["top_p"] = [sampler.top_p for sampler in samplers]
        columns["min_p"] = [sampler.min_p for sampler in samplers]
        columns["keys"] = [sampler.key for sampler in samplers]
    starts, tokens, values = [0], [], []
    for sampler in samplers:
        if edits := sampler.edits:
            tokens.append(edits[0])
            values.append(edits[1])
        starts.append(starts[-1] + (len(edits[0]) if edits else 0))
    columns["edit_starts"] = starts + starts[-1:] * num_scored
    if tokens:
        columns.update(edit_tokens=np.concatenate(tokens), edit_values=np.concatenate(values))
    return columns


class Staging:
    """Owns the `Step`."""

    def __init__(self, cache: CacheSpec, vocab_size: int, device: Device) -> None:
        layout = _layout(cache, vocab_size)
        self._host = {name: torch.empty(shape, dtype=dtype, device="cpu") for name, (shape, dtype) in layout.items()}
        self._arrays: dict[str, NDArray[Any]] = {name: tensor.numpy() for name, tensor in self._host.items()}
        self._mirrors = (
            {} if device.uses_host_memory else {name: one.to(device.torch_device) for name, one in self._host.items()}
        )
        tensors: dict[str, Any] = self._host | self._mirrors
        sampling = Sampling(**{name: tensors.pop(name) for name in Sampling.__dataclass_fields__})
        self.step = Step(**tensors, sampling=sampling, num_ranks=device.placement.size)

    def fill(self, data: StepData) -> None:
        columns, tables = data.columns, self._arrays["block_tables"]
        for name, values in columns.items():
            self._arrays[name][: len(values)] = values
        for row, table in enumerate(data.block_tables):
            tables[row, : len(table)] = table
        if self._mirrors:
            for name, values in (*columns.items(), ("block_tables", data.block_tables)):
                self._mirrors[name][: len(values)] = self._host[name][: len(values)]
        self.step.num_tokens, self.step.num_seqs = len(columns["token_ids"]), len(data.block_tables)
        self.step.num_logit_rows = len(columns["logit_rows"])
