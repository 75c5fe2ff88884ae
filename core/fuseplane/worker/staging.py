"""Writing a batch into the step's tensors, and bringing its results back."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np
import torch

from fuseplane.backend import CacheSpec, Runtime, Sampling, Sequences, States, Step, TokenMasks, Transport, Write
from fuseplane.worker.messages import MAX_EDITS, MAX_SCORED_TOKENS, NO_TOKEN, Item, Results, StepData, TableChange

_ALIGNMENT = 64  # words of four bytes, as an allocator aligns a tensor
_Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


def max_logit_rows(cache: CacheSpec) -> int:
    return min(cache.max_tokens, cache.max_seqs + MAX_SCORED_TOKENS)


def _layout(cache: CacheSpec, num_groups: int, vocab_size: int) -> _Layout:
    tokens, seqs, rows = cache.max_tokens, min(cache.max_seqs, cache.max_tokens), max_logit_rows(cache)
    edits, table_width = min(rows * vocab_size, max(MAX_EDITS, vocab_size)), -(-cache.max_context // cache.block_size)
    states: _Layout = {"state_sources": ((seqs,), torch.int32), "state_targets": ((tokens,), torch.int32)}
    return {
        "token_ids": ((tokens,), torch.int32),
        "positions": ((tokens,), torch.int32),
        **({} if cache.layers else {"token_type_ids": ((tokens,), torch.int32)}),
        "seq_count": ((1,), torch.int32),
        "query_starts": ((seqs + 1,), torch.int32),
        "context_lens": ((seqs,), torch.int32),
        **{f"slots {group}": ((tokens,), torch.int32) for group in range(num_groups)},
        **{f"block_tables {group}": ((seqs, table_width), torch.int32) for group in range(num_groups)},
        **(states if cache.state_layers else {}),
        "logit_rows": ((rows,), torch.int32),
        "lora_slots": ((tokens,), torch.int32),
        "logit_lora_slots": ((rows,), torch.int32),
        "temperature": ((rows,), torch.float32),
        "top_k": ((rows,), torch.int32),
        "top_p": ((rows,), torch.float32),
        "min_p": ((rows,), torch.float32),
        "keys": ((rows,), torch.int64),
        "edit_starts": ((rows + 1,), torch.int32),
        "edit_tokens": ((edits,), torch.int32),
        "edit_values": ((edits, 3), torch.float32),
        "mask_indices": ((rows,), torch.int32),
        "mask_bits": ((seqs, -(-vocab_size // 32)), torch.int32),
    }


def _places(layout: _Layout) -> list[int]:
    """All tensors are parts of one array of words. This has where each begins, and then the array's length."""
    sizes = (prod(shape) * dtype.itemsize // 4 for shape, dtype in layout.values())
    return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]


def _tensors(layout: _Layout, words: torch.Tensor) -> dict[str, torch.Tensor]:
    parts = zip(layout.items(), _places(layout), strict=False)
    return {name: words[place:].view(dtype)[: prod(shape)].view(shape) for (name, (shape, dtype)), place in parts}


def staging_bytes(cache: CacheSpec, num_groups: int, vocab_size: int) -> int:
    return 4 * _places(_layout(cache, num_groups, vocab_size))[-1]


def _steps(
    tensors: dict[str, torch.Tensor], num_groups: int, num_ranks: int, state_pool: torch.Tensor | None
) -> list[Step]:
    """One for each cache group."""

    def fields(kind: Any) -> dict[str, Any]:
        return {name: tensors[name] for name in kind.__dataclass_fields__ if name in tensors}

    masks = TokenMasks(tensors["mask_indices"].fill_(-1), tensors["mask_bits"])
    shared = {**fields(Step), "sampling": Sampling(**fields(Sampling)), "masks": masks, "num_ranks": num_ranks}
    shared["sequences"] = Sequences(**fields(Sequences))
    if state_pool is not None:
        sources, targets = tensors["state_sources"].fill_(-1), tensors["state_targets"].fill_(-1)
        shared["states"] = States(state_pool, sources, targets, tensors["query_starts"], tensors["seq_count"])
    first, *others = (
        Step(**shared, slots=tensors[f"slots {group}"], block_tables=tensors[f"block_tables {group}"])
        for group in range(num_groups)
    )
    return [replace(first, other_groups=tuple(others)), *others]


def _flat(tensor: torch.Tensor) -> memoryview:
    return tensor.numpy().reshape(-1).data


class _HostOutputs(NamedTuple):
    tokens: torch.Tensor
    logits: torch.Tensor
    token_view: memoryview
    logit_view: Any  # a memoryview of two dimensions


class Staging:
    """Owns the `Step`, and brings results back. On an asynchronous runtime the host never waits here."""

    write_lora: Callable[[int, bytes], None]  # with enable_lora: puts an adapter into a slot

    def __init__(
        self, cache: CacheSpec, num_groups: int, vocab_size: int, runtime: Runtime, num_state_slots: int = 0
    ) -> None:
        self._runtime, device = runtime, runtime.device
        state_pool = runtime.reserve((num_state_slots, cache.bytes_per_state)) if num_state_slots else None
        layout = _layout(cache, num_groups, vocab_size)
        *places, num_words = _places(layout)
        self._places = dict(zip(layout, places, strict=True))
        host_words = torch.empty(num_words, dtype=torch.int32, device="cpu")
        host = _tensors(layout, host_words)
        # A step leaves the processor's caches cold, and a call into NumPy or PyTorch then takes tens of microseconds.
        self._views = {name: _flat(tensor) for name, tensor in host.items()}
        self._table_width = layout["block_tables 0"][0][1]
        self._outputs: _HostOutputs | None = None  # a replay returns the same tensors each time
        self._last_tokens: torch.Tensor | None = None
        self._transport: Transport | None = None
        steps = _steps(host, num_groups, device.placement.size, state_pool)
        if runtime.is_asynchronous or not device.has_host_tensors:
            words = torch.zeros(num_words, dtype=torch.int32, device=device.torch_device)
            self._transport = runtime.transport(
                words, host_words, words.new_zeros(max_logit_rows(cache)), cache.max_tokens
            )
            host_steps, steps = steps, _steps(_tensors(layout, words), num_groups, device.placement.size, state_pool)
            for step, host_step in zip(steps, host_steps, strict=True):
                step.host, step.transport = host_step, self._transport
        self.step = steps[0]
        self.step.num_replicas = device.placement.num_sharing_replicas

    def fill(self, data: StepData) -> None:
        step, columns = self.step, data.columns
        step.num_tokens, step.num_seqs = len(columns["token_ids"]), len(columns["context_lens"])
        step.num_logit_rows = len(columns["logit_rows"])
        step.most_tokens, step.all_decode = data.lockstep
        self._views["seq_count"][0] = step.num_seqs
        self._write_columns(columns)
        for slot, adapter in data.loras:
            self.write_lora(slot, adapter)
        for change in data.table_changes:
            self._write_table(change)
        if self._transport:
            writes = self._writes({"token_ids": (), "seq_count": [step.num_seqs]} | columns)  # the tokens go first
            for change in data.table_changes:
                writes += self._table_writes(change)
            self._transport.send_step(writes)

    def receive(self, tokens: torch.Tensor, logits: torch.Tensor, count: int) -> Results[int]:
        """The first `count` tokens of the step, with `NO_TOKEN` for each whose logit is not finite."""
        if not self._transport:
            return self._read(tokens, logits, count)
        self._transport.finish_step(logits[:count], tokens[:count])
        return self.fetch(torch.Tensor.tolist, self._transport.sampled[:count])

    def resample(
        self, columns: Mapping[str, Any], sample: Callable[[torch.Tensor], torch.Tensor], logits: torch.Tensor
    ) -> torch.Tensor:
        """New tokens for the step, by other sampling columns. The next step's placeholders then stand for these."""
        assert self._transport
        self._write_columns(columns)
        self._transport.send(self._writes(columns))
        self._transport.keep_tokens(logits, sample(logits))
        return self._transport.sampled

    def upload(self, values: list[Any]) -> torch.Tensor:
        staged = torch.tensor(values, device="cpu", pin_memory=self._runtime.pins_memory)
        return staged.to(self._runtime.device.torch_device, non_blocking=True)

    def fetch(self, read: Callable[..., Iterable[Item]], *tensors: torch.Tensor) -> Results[Item]:
        """What `read` makes of the tensors on the host. Later steps may overwrite them."""
        if not self._runtime.is_asynchronous:
            return list(read(*(one.cpu() for one in tensors)))
        pins = self._runtime.pins_memory
        copies = [torch.empty(one.shape, dtype=one.dtype, device="cpu", pin_memory=pins) for one in tensors]
        for copy, one in zip(copies, tensors, strict=True):
            copy.copy_(one, non_blocking=True)
        wait = self._runtime.fence()

        def pending() -> Iterator[Item]:
            wait()
            yield from read(*copies)

        return pending()

    def _write_columns(self, columns: Mapping[str, Any]) -> None:
        for name, values in columns.items():
            view = self._views[name]
            flat: Any = values.reshape(-1) if isinstance(values, np.ndarray) else array(view.format, values)
            view[: len(flat)] = flat

    def _write_table(self, change: TableChange) -> None:
        row = self._views[f"block_tables {change.group}"][change.row * self._table_width :]
        row[change.start : change.start + len(change.blocks)] = change.blocks
        if change.has_slid:
            row[: change.start] = change.blocks[:1] * change.start

    def _writes(self, columns: Mapping[str, Any]) -> list[Write]:
        lengths = {name: one.size if isinstance(one, np.ndarray) else len(one) for name, one in columns.items()}
        return [
            (self._places[name], one * self._views[name].itemsize // 4, None) for name, one in lengths.items() if one
        ]

    def _table_writes(self, change: TableChange) -> list[Write]:
        row = self._places[f"block_tables {change.group}"] + change.row * self._table_width
        own = row + change.start, len(change.blocks), None
        return [(row, change.start, change.blocks[0]), own] if change.has_slid else [own]

    def _read(self, tokens: torch.Tensor, logits: torch.Tensor, count: int) -> list[int]:
        """As `Transport.keep_tokens`, without a call into PyTorch."""
        outputs = self._outputs
        if outputs is None or outputs.tokens is not tokens or outputs.logits is not logits:
            wide = logits.float()
            outputs = _HostOutputs(tokens, wide, _flat(tokens), wide.numpy(force=True).data)
            # An eager step's logits are large, and must not be kept through the next step.
            self._outputs, self._last_tokens = outputs if tokens is self._last_tokens else None, tokens
        view = outputs.logit_view
        size = view.shape[1]
        return [
            token if 0 <= token < size and isfinite(view[row, token]) else NO_TOKEN
            for row, token in enumerate(outputs.token_view[:count])
        ]
