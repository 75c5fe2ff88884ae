"""TRITON_MLA, and MLA's two forms on any latent cache in our layout.

Expanded, each cached latent becomes every head's key and value. Absorbed, the heads' matrices go onto the queries and
the mixtures instead, and attention runs on the latents. The first costs much for each token of the context, and the
second for each pair of a query and a key, so each sequence of a step takes the form with less arithmetic.

For DeepSeek-V3, expanding pays from chunks of about 171 tokens. Each chunk expands its whole context again, which adds
a fifth to attention's arithmetic for chunks of 2,048 tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fuseplane.backend import AttentionLayer, QuantScheme, Runtime, Site, Step, token_bucket
from fuseplane_gpu.runtime import GpuRuntime
from fuseplane_gpu.triton_kernels import attention, rowwise
from fuseplane_gpu.triton_kernels.attention import Expanded, Queries
from fuseplane_gpu.triton_kernels.attention_tiles import HeadShape, MatmulTile, Resources, matmul_tiles, resources_of
from fuseplane_gpu.triton_kernels.device.latent import expand_kernel, head_matmul_kernel
from fuseplane_gpu.triton_kernels.operands import (
    Output,
    ceil_div,
    is_batch_invariant,
    output_like,
    power_of_two,
    rows_of,
)
from fuseplane_gpu.triton_kernels.pages import Sequences

EXPANDED_BYTES = 256 << 20  # of keys and values at a time, unless one head's for the longest context take more
_ALIGNMENT = 16  # Triton compiles a kernel again for a size or an address that is no multiple of it


class _Chunk(NamedTuple):
    """One sequence's part of the step."""

    seq: int
    first_row: int
    num_tokens: int
    context_len: int


@dataclass(frozen=True)
class Part:
    """Sequences of the step that take one form."""

    queries: Queries  # their tokens are numbered without gaps
    rows: Tensor  # each token's row in the step
    is_leading: bool  # those are the step's first rows
    slot_starts: Tensor  # where each context begins, once expanded
    num_slots: int


class Cache(attention.Cache):
    """A library's cache extends it, and defines `attend`, which serves the steps that expand nothing."""

    capture_support = "decode"  # which sequences are expanded, and in how many launches, is decided on the host

    @property
    def scratch_bytes(self) -> int:
        return self.latent_bytes

    @property
    def latent_bytes(self) -> int:
        """What `attend_expanded` needs while it runs. The two forms take turns."""

        def needed(layer: AttentionLayer) -> int:
            spec, heads = self.spec, layer.num_heads
            absorbed = spec.max_tokens * heads * (layer.head_size + layer.value_size) * spec.dtype.itemsize
            expanded = self._capacity(layer) * _expanded_width(layer) * spec.dtype.itemsize
            return max(absorbed, expanded) + self.partial_bytes(self.shape_of(layer), heads)

        return max(map(needed, {replace(layer, index=0, module="") for layer in self.spec.layers}))

    def attach(self, blocks: Tensor) -> None:
        super().attach(blocks)
        self._all_rows = torch.arange(self.spec.max_tokens, dtype=torch.int32, device=blocks.device)

    def plan(self, step: Step) -> None:
        """The layers of a cache are alike, so the first decides for all."""
        super().plan(step)
        self.absorbed: Part | None = None
        self.expanded: list[Part] = []
        if is_batch_invariant(self.runtime) or (self.is_decode and not self.is_warming_up):
            return
        host, layer = step.on_host, self.spec.layers[0]
        spans = pairwise(host.query_starts[: step.num_seqs + 1].tolist())
        lengths = host.context_lens[: step.num_seqs].tolist()
        chunks = [
            _Chunk(seq, first, end - first, lengths[seq]) for seq, (first, end) in enumerate(spans) if end > first
        ]
        forms: dict[bool, list[_Chunk]] = {False: [], True: []}
        for chunk in chunks:
            forms[is_worth_expanding(layer, chunk.num_tokens, chunk.context_len)].append(chunk)
        self.expanded = [self._part(some) for some in _filling(forms[True], self._capacity(layer))]
        if self.is_warming_up:  # its steps never mix the two forms
            self.absorbed = self._part(chunks)
        elif forms[True] and forms[False]:
            self.absorbed = self._part(forms[False])

    def attend_part(self, layer: AttentionLayer, query: Tensor, part: Part) -> Tensor:
        """As `attend`, for the absorbed sequences of a step that also has expanded ones. `query` has only theirs."""
        out = output_like(query, layer.num_heads * layer.value_size)
        self.launch(layer, self.shape_of(layer), part.queries, query, self.pages(layer), out)
        return out.data

    def attend_expanded(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key_weight: Tensor,
        value_weight: Tensor,
        scheme: QuantScheme | None = None,
        scale: Tensor | None = None,
        attend: Callable[[Tensor], Tensor] | None = None,
    ) -> Output:
        """`ops.expanded_attention`, quantised if there is a scheme. `attend` takes the place of the method."""
        num_heads, value_size, _ = value_weight.shape
        if scheme and value_size % (scheme.group_size or 1):  # a group spans heads, which are in different programs
            values = self.attend_expanded(layer, query, key_weight, value_weight, attend=attend).data
            return rowwise.transform(values, scheme, scale)
        out = output_like(query, num_heads * value_size, scheme, scale)

        def absorb(rows: Tensor, mix: Callable[[Tensor], Tensor]) -> None:
            joined = query.new_empty(len(rows), num_heads * layer.head_size)
            head_matmul(self.runtime, query, key_weight, Output(joined, joined.shape[1]), sources=rows)
            head_matmul(self.runtime, mix(joined), value_weight, out, scheme, targets=rows)

        if self.is_warming_up or not self.expanded:
            absorb(self._all_rows[: len(query)], attend or partial(self.attend, layer, sinks=None))
        if self.absorbed:
            absorb(self.absorbed.rows, partial(self.attend_part, layer, part=self.absorbed))
        for part in self.expanded:
            # Some heads at a time, each with its whole contexts, so that no launch leaves sums for the next.
            count = ceil_div(num_heads, ceil_div(num_heads, self._capacity(layer) // part.num_slots))
            for first in range(0, num_heads, count):
                heads = range(first, min(first + count, num_heads))
                self._attend_heads(layer, part, heads, query, key_weight, value_weight, out, scheme)
        return out

    def _attend_heads(
        self,
        layer: AttentionLayer,
        part: Part,
        heads: range,
        query: Tensor,
        key_weight: Tensor,
        value_weight: Tensor,
        out: Output,
        scheme: QuantScheme | None,
    ) -> None:
        queries, rotated_size = part.queries, layer.head_size - layer.value_size
        shape = HeadShape(key_weight.shape[2], rotated_size, value_weight.shape[1], False, query.itemsize)
        sizes = shape.main_size + rotated_size, shape.value_size
        keys, values = (query.new_empty(len(heads), part.num_slots, size) for size in sizes)
        expanded = Expanded(keys, values, part.num_slots)

        form, problem, tiles = _expansion(
            resources_of(self.runtime.device), shape, layer.value_size, self.spec.block_size, self.spec.fp8
        )
        tile = self.runtime.tilings.choose(problem, tiles)
        contexts = queries.sequences._replace(query_starts=part.slot_starts)
        expand_kernel[((part.num_slots // tile.rows + queries.most_seqs) * len(heads),)](
            *(self.pages(layer), contexts, key_weight, value_weight, expanded, heads.start, len(heads), form, tile),
            **tile.options,
        )
        runs = Sequences(*queries.sequences[:3], part.slot_starts, 1, self.sequences.table_rows)
        queries = replace(queries, sequences=runs, rows=part.rows)
        self.launch(layer, shape, queries, query, expanded, out, scheme, first_head=heads.start)

    def _capacity(self, layer: AttentionLayer) -> int:
        """How many tokens' keys and values may be expanded at a time, counting each head's."""
        if not layer.expanded_size:
            return 0
        spec, longest = self.spec, _aligned(max(self.spec.max_context, self.spec.max_tokens))
        affordable = EXPANDED_BYTES // (_expanded_width(layer) * spec.dtype.itemsize)
        return max(longest, min(affordable // _ALIGNMENT * _ALIGNMENT, layer.num_heads * spec.max_seqs * longest))

    def _part(self, chunks: Sequence[_Chunk]) -> Part:
        seqs, first_rows, counts, lengths = zip(*chunks, strict=True)
        starts, slot_starts = ([0, *accumulate(sizes)] for sizes in (counts, lengths))
        rows = np.repeat(np.subtract(first_rows, starts[:-1]), counts) + np.arange(starts[-1])
        count, *tables = self._uploaded(
            [len(seqs)], starts, lengths, seqs, rows, np.minimum(slot_starts, (1 << 31) - 1)
        )
        step = self.sequences
        sequences = Sequences(count, tables[0], tables[1], step.block_tables, step.table_stride, tables[2])
        queries = Queries(sequences, starts[-1], len(seqs), max(lengths), is_decode=starts[-1] == len(seqs))
        return Part(queries, tables[3], bool(rows[-1] == len(rows) - 1), tables[4], _aligned(slot_starts[-1]))

    def _uploaded(self, *columns: Sequence[int] | np.ndarray) -> list[Tensor]:
        """In one copy, which does not wait for the step that is running."""
        starts = [0, *accumulate(_aligned(len(column)) for column in columns)]
        host = torch.zeros(starts[-1], dtype=torch.int32, device="cpu", pin_memory=self.runtime.pins_memory)
        for start, column in zip(starts, columns, strict=False):
            host.numpy()[start : start + len(column)] = column
        whole = host.to(self._all_rows.device.type, non_blocking=True)
        return [whole[start : start + len(column)] for start, column in zip(starts, columns, strict=False)]


def is_worth_expanding(layer: AttentionLayer, num_tokens: int, context_len: int) -> bool:
    """By the multiply-adds of one head. A single token stays absorbed, as it is in a decode step's CUDA graph."""
    if not layer.expanded_size or num_tokens <= 1:
        return False
    pairs = num_tokens * context_len - num_tokens * (num_tokens - 1) // 2
    matrices = layer.value_size * layer.expanded_size
    absorbed = num_tokens * matrices + pairs * (layer.head_size + layer.value_size)
    return context_len * matrices + pairs * _expanded_width(layer) < absorbed


def _expanded_width(layer: AttentionLayer) -> int:
    return (layer.expanded_size or 0) + layer.head_size - layer.value_size


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _filling(chunks: Sequence[_Chunk], capacity: int) -> Iterator[list[_Chunk]]:
    """In runs whose contexts fit together."""
    run: list[_Chunk] = []
    room = capacity
    for chunk in chunks:
        if chunk.context_len > room:
            yield run
            run, room = [], capacity
        run.append(chunk)
        room -= chunk.context_len
    if run:
        yield run


@dataclass(frozen=True)
class ExpansionForm:
    latent_size: int
    key_size: int  # without the rotated part
    rotated_size: int
    rotated_width: int
    value_size: int
    block_size: int


@cache
def _expansion(
    device: Resources, shape: HeadShape, latent_size: int, block_size: int, fp8: bool
) -> tuple[ExpansionForm, str, tuple[MatmulTile, ...]]:
    """Its rows are the contexts' tokens, which a step's own count says little about, so all steps share a problem."""
    rotated = shape.rest_size, power_of_two(shape.rest_size)
    form = ExpansionForm(latent_size, shape.main_size, *rotated, shape.value_size, block_size)
    sizes = f"{latent_size} to {shape.main_size} + {shape.value_size}"
    tiles = matmul_tiles(device, 1024, max(shape.main_size, shape.value_size), shape.itemsize)
    return form, f"expansion of latents: {sizes}, {8 * shape.itemsize} bits{', FP8 cache' * fp8}", tiles


@dataclass(frozen=True)
class MatmulForm:
    depth: int
    size: int
    kept: int  # of a head's inputs, after those that are multiplied
    kept_width: int
    scheme: QuantScheme | None


def head_matmul(
    runtime: GpuRuntime,
    x: Tensor,
    weight: Tensor,
    out: Output,
    scheme: QuantScheme | None = None,
    sources: Tensor | None = None,
    targets: Tensor | None = None,
) -> None:
    """From the rows `sources` of `x` to the rows `targets` of `out`, where those are given."""
    num_heads, size, depth = weight.shape
    num_rows, kept = len(x if sources is None else sources), x.shape[1] // num_heads - depth
    bucket = 1 if (is_invariant := is_batch_invariant(runtime)) else token_bucket(num_rows)
    form, problem, tiles = _matmul(
        resources_of(runtime.device), num_heads, depth, size, kept, scheme, x.itemsize, bucket
    )
    tile = tiles[0] if is_invariant else runtime.tilings.choose(problem, tiles)
    head_matmul_kernel[ceil_div(num_rows, tile.rows), num_heads, ceil_div(size, tile.columns)](
        rows_of(x), sources, weight, out._replace(width=size), targets, num_rows, form, tile, **tile.options
    )


@cache
def _matmul(
    device: Resources,
    num_heads: int,
    depth: int,
    size: int,
    kept: int,
    scheme: QuantScheme | None,
    itemsize: int,
    bucket: int,
) -> tuple[MatmulForm, str, tuple[MatmulTile, ...]]:
    assert scheme is None or scheme.granularity != "token"
    written = f" to {scheme.variant}" if scheme else ""
    problem = f"head matmul: {num_heads} heads of {depth} to {size}, {8 * itemsize} bits{written}, {bucket} tokens"
    tiles = matmul_tiles(device, bucket, size, itemsize, (scheme and scheme.group_size) or 1)
    return MatmulForm(depth, size, kept, power_of_two(kept), scheme), problem, tiles


def expanded_attention(
    query: Tensor, written: Tensor, cache: Cache, layer: AttentionLayer, key_weight: Tensor, value_weight: Tensor
) -> Tensor:
    return cache.attend_expanded(layer, query, key_weight, value_weight).data


def expanded_attention_quant(
    query: Tensor,
    written: Tensor,
    cache: Cache,
    layer: AttentionLayer,
    key_weight: Tensor,
    value_weight: Tensor,
    scheme: QuantScheme,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The kernels that make the values write their codes, so the values never exist in 16 bits."""
    return cache.attend_expanded(layer, query, key_weight, value_weight, scheme, scale).quantized


def load_head_linear(site: Site, runtime: Runtime) -> Callable[[Tensor, Tensor], Tensor]:
    """For the plans of attention backends that do not expand latents."""
    assert isinstance(runtime, GpuRuntime)

    def head_linear(x: Tensor, weight: Tensor) -> Tensor:
        out = output_like(x, weight.shape[0] * weight.shape[1])
        head_matmul(runtime, x, weight, out)
        return out.data

    return head_linear
