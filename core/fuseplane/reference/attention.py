"""Paged attention in plain PyTorch, one sequence at a time."""

from itertools import accumulate
from typing import Any, get_args

import torch
from torch import Tensor

from fuseplane.backend import AttentionBackend, AttentionLayer, CacheSpec, KVCache, Runtime, Step
from fuseplane.config import EngineSettings

_QUERY_SLICE = 64  # tokens scored at a time, which bounds the workspace


class ReferenceCache(KVCache):
    """One tensor of [blocks, block_size, width]. A token's row holds each layer's key and value in turn."""

    def __init__(self, spec: CacheSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._columns = [0, *accumulate(layer.cached_width for layer in spec.layers)]
        self._dtype = torch.float8_e4m3fn if spec.fp8 else spec.dtype

    @property
    def bytes_per_block(self) -> int:
        return self.spec.block_size * self._columns[-1] * self._dtype.itemsize

    @property
    def workspace_bytes(self) -> int:
        # In float32: a context's keys and values with their copies, and a slice's scores with theirs.
        per_token = max(
            6 * one.num_kv_heads * one.head_size + 3 * one.num_heads * _QUERY_SLICE for one in self.spec.layers
        )
        gathered = max(3 * _QUERY_SLICE * (one.top_k or 0) * one.head_size for one in self.spec.layers)
        return 4 * (per_token * self.spec.max_context + gathered)

    def attach(self, blocks: Tensor) -> None:
        self.blocks = blocks.view(self._dtype).unflatten(1, (self.spec.block_size, -1))

    def plan(self, step: Step) -> None:
        self._slots = step.slots[: step.num_tokens]
        starts, size = step.query_starts[: step.num_seqs + 1].tolist(), self.spec.block_size
        offsets = torch.arange(size, device=step.slots.device)
        self._sequences: list[tuple[int, int, Tensor]] = []  # first token, last token + 1, the context's slots
        for seq, length in enumerate(step.context_lens[: step.num_seqs].tolist()):
            slots = step.block_tables[seq, : -(-length // size), None] * size + offsets
            self._sequences.append((starts[seq], starts[seq + 1], slots.flatten()[:length]))

    def write(self, layer: AttentionLayer, key: Tensor, value: Tensor | None) -> None:
        parts = [key] if value is None else [key, value]
        if self.spec.fp8:
            parts = [
                (part.float() / scale).clamp(-448, 448)
                for part, scale in zip(parts, self.scales[layer.index], strict=False)
            ]
        self._pages(layer)[self._places(self._slots)] = torch.cat(parts, dim=1).to(self._dtype)

    def attend(self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None) -> Tensor:
        out = query.new_empty(len(query), layer.num_heads * layer.value_size)
        key_scale, value_scale = self.scales[layer.index]
        for start, end, slots in self._sequences:
            stored = self._read(layer, slots).float().view(len(slots), -1, layer.num_kv_heads, layer.head_size)
            keys = stored[:, 0] * key_scale
            values = keys[..., : layer.latent_size] if layer.latent_size else stored[:, 1] * value_scale
            for rows in _slices(start, end):
                seen = len(slots) - (end - rows.stop)
                out[rows] = _attend(layer, query[rows], keys[:seen], values[:seen], sinks)
        return out

    def top_k(self, layer: AttentionLayer, query: Tensor, head_weights: Tensor) -> Tensor:
        assert layer.top_k
        out = query.new_full((len(query), layer.top_k), -1, dtype=torch.int32)
        for start, end, slots in self._sequences:
            keys = self._read(layer, slots).float()  # an FP8 cache's scale would change no ranking
            for rows in _slices(start, end):
                heads = query[rows].float().unflatten(1, (layer.num_heads, -1))
                scores = ((heads @ keys.T).relu_() * head_weights[rows, :, None]).sum(1)
                positions = torch.arange(rows.start, rows.stop, device=query.device)[:, None] + len(slots) - end
                is_later = torch.arange(len(keys), device=query.device) > positions
                scores = scores.masked_fill(scores.isnan(), torch.inf).masked_fill(is_later, -torch.inf)
                best = scores.argsort(dim=1, descending=True, stable=True)[:, : layer.top_k].sort().values
                out[rows, : best.shape[1]] = best.masked_fill(best > positions, -1)
        return out

    def attend_sparse(self, layer: AttentionLayer, query: Tensor, indices: Tensor) -> Tensor:
        out = query.new_empty(len(query), layer.num_heads * layer.value_size)
        for start, end, slots in self._sequences:
            for rows in _slices(start, end):
                chosen = indices[rows, : len(slots)]
                keys = self._read(layer, slots[chosen.maximum(chosen[:, :1])]).float() * self.scales[layer.index][0]
                scores = query[rows].float().unflatten(1, (layer.num_heads, -1)) @ keys.mT * layer.scale
                weights = scores.masked_fill_(chosen[:, None] < 0, -torch.inf).softmax(-1)
                out[rows] = (weights @ keys[..., : layer.value_size]).flatten(1)
        return out

    def _read(self, layer: AttentionLayer, slots: Tensor) -> Tensor:
        return self._pages(layer)[self._places(slots)]

    def _pages(self, layer: AttentionLayer) -> Tensor:
        return self.blocks[..., self._columns[layer.index] : self._columns[layer.index + 1]]

    def _places(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots // self.spec.block_size, slots % self.spec.block_size


class NoCache(KVCache):
    """An encoder's. Its blocks hold nothing, and no op reads it."""

    capture_support, plans_on_host, bytes_per_block = "always", True, 0

    def _ignore(self, *_: Any, **__: Any) -> Any:
        pass

    allocate = plan = write = attend = swap_in = swap_out = _ignore


def _load(spec: CacheSpec, runtime: Runtime) -> KVCache:
    return ReferenceCache(spec, runtime) if spec.layers else NoCache(spec, runtime)


def _slices(start: int, end: int) -> list[slice]:
    return [slice(first, min(first + _QUERY_SLICE, end)) for first in range(start, end, _QUERY_SLICE)]


def _attend(layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
    """The queries are those of the last tokens of `keys`, which like `values` is [context, KV heads, size]."""
    heads = query.float().view(len(query), layer.num_kv_heads, -1, layer.head_size)
    scores = torch.einsum("qhgd,khd->hgqk", heads, keys) * layer.scale
    if layer.softcap:
        scores = (scores / layer.softcap).tanh_().mul_(layer.softcap)
    positions = torch.arange(len(keys), device=query.device)
    age = positions[-len(query) :, None] - positions
    scores.masked_fill_((age < 0) | (age >= (layer.window or len(keys))), -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.float().view(*scores.shape[:2], 1, 1).expand(-1, -1, len(query), 1)), -1)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(keys)], values).flatten(1)


_ANY_SIZE = get_args(EngineSettings.model_fields["block_size"].annotation)
REFERENCE_ATTENTION = AttentionBackend("reference", _load, shares_pool=True, serves_sparse=True, block_sizes=_ANY_SIZE)
