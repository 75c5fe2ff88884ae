"""TRITON_ATTN: attention on the paged cache, and the op that quantises its output as it writes it.

A step with too few programs for the GPU splits its contexts into parts of about 256 keys or more. So one decode on a
rank with one KV head fills a large GPU only at a context of tens of thousands of tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fuseplane.backend import AttentionLayer, CacheSpec, QuantScheme, Runtime, Step, token_bucket
from fuseplane_gpu.triton_kernels.attention_tiles import HeadShape, Tiling, attention_tilings, covering, resources_of
from fuseplane_gpu.triton_kernels.device.attention import attention_kernel, merge_kernel
from fuseplane_gpu.triton_kernels.operands import (
    Output,
    ceil_div,
    is_batch_invariant,
    output_like,
    power_of_two,
    rows_of,
)
from fuseplane_gpu.triton_kernels.pages import PagedCache, Pages, Sequences

LEAST_SPLIT = 256  # keys
_USUAL_SPLITS = 32  # more cost time to merge, and are used only to give every multiprocessor a program
_MOST_WAVES = 8  # of any tiling
_MERGED_VALUES = 8192  # that a program loads at a time
TRITON_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Partial(NamedTuple):
    """The result of each split of each head of each token."""

    mixed: Tensor
    log_totals: Tensor  # of its softmax
    num_splits: Tensor  # that each head of each token has, for `merge_kernel`
    arrivals: Tensor  # of each tile's splits, where the last one merges. They are zero between launches


class Heads(NamedTuple):
    total: int  # of the layer's query heads
    group: int  # of those that share keys


class Expanded(NamedTuple):
    """MLA's keys and values for some heads, which attention reads in place of `Pages`."""

    key_data: Tensor  # [heads, slots, key size]
    value_data: Tensor  # [heads, slots, value size]
    num_slots: int
    key_scale: float = 1.0
    value_scale: float = 1.0


@dataclass(frozen=True)
class Queries:
    """The sequences that one launch attends for: the step's, or some of them."""

    sequences: Sequences
    num_tokens: int  # with any padding
    most_seqs: int
    most_keys: int  # in a context
    is_decode: bool  # each has one token
    rows: Tensor | None = None  # each token's row in the query and the output, unless they come in order


@dataclass(frozen=True)
class Merging:
    """How many rows' splits a program merges, and how many of those it loads at a time."""

    rows: int
    splits: int
    size: int  # of a head's values
    width: int


@dataclass(frozen=True)
class Form:
    """What the kernels are compiled for. Sizes are a head's, and widths are those of the tiles that cover them."""

    height: int
    keys: int
    main_size: int
    main_width: int
    rest_width: int
    head_size: int
    value_size: int
    value_width: int
    block_size: int | None  # None for `Expanded`
    window: int | None
    softcap: float | None
    is_decode: bool
    scheme: QuantScheme | None
    merging: Merging | None  # None if that is left to `merge_kernel`
    least_split: int = LEAST_SPLIT


class Cache(PagedCache):
    def __init__(self, spec: CacheSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self.is_warming_up = False

    @property
    def scratch_bytes(self) -> int:
        kinds = {(self.shape_of(layer), layer.num_heads) for layer in self.spec.layers}
        return max(self.partial_bytes(*kind) for kind in kinds)

    def partial_bytes(self, shape: HeadShape, num_heads: int) -> int:
        """A step is split only while it has few programs, so this does not grow with the step."""
        device, most_rows = resources_of(self.runtime.device), self.spec.max_tokens * num_heads
        heights = (1 << bit for bit in range(most_rows.bit_length() + 1))
        tilings = (
            one for rows in heights for kind in (False, True) for one in attention_tilings(device, shape, rows, kind)
        )
        rows = max(one.waves * one.height for one in tilings) * self.runtime.device.num_processors
        return 4 * min(rows, most_rows * ceil_div(self.spec.max_context, LEAST_SPLIT)) * (shape.value_size + 2)

    def attach(self, blocks: Tensor) -> None:
        super().attach(blocks)
        count = _MOST_WAVES * self.runtime.device.num_processors
        self._arrivals = torch.zeros(count, dtype=torch.int32, device=blocks.device)
        self.runtime.around_warm_up[self] = self._warming_up

    def plan(self, step: Step) -> None:
        super().plan(step)
        padding = self.runtime.padding(step)
        self.is_decode = padding.is_decode if padding.captures_attention else step.num_tokens == step.num_seqs

    def attend(self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None) -> Tensor:
        return self.attend_as(layer, query, sinks).data

    def attend_as(
        self,
        layer: AttentionLayer,
        query: Tensor,
        sinks: Tensor | None,
        scheme: QuantScheme | None = None,
        scale: Tensor | None = None,
    ) -> Output:
        """Rows past the step's last sequence are padding, and their results are not written."""
        assert scheme is None or scheme.granularity == "static"
        out = output_like(query, layer.num_heads * layer.value_size, scheme, scale)
        self.launch(layer, self.shape_of(layer), self.queries(len(query)), query, self.pages(layer), out, scheme, sinks)
        return out

    def queries(self, num_tokens: int) -> Queries:
        """The whole step's. Nothing here depends on its lengths, so a CUDA graph can hold the launch."""
        most_seqs = min(num_tokens, self.spec.max_seqs)
        return Queries(self.sequences, num_tokens, most_seqs, self.spec.max_context, self.is_decode)

    def shape_of(self, layer: AttentionLayer) -> HeadShape:
        size = layer.value_size
        return HeadShape(size, layer.head_size - size, size, bool(layer.latent_size), self.spec.dtype.itemsize)

    def launch(
        self,
        layer: AttentionLayer,
        shape: HeadShape,
        queries: Queries,
        query: Tensor,
        keys: Pages | Expanded,
        out: Output,
        scheme: QuantScheme | None = None,
        sinks: Tensor | None = None,
        first_head: int = 0,
    ) -> None:
        """Expanded keys may be those of only some heads, from `first_head`."""
        is_expanded, count = isinstance(keys, Expanded), queries.num_tokens
        num_kv_heads = len(keys.key_data) if is_expanded else layer.num_kv_heads
        heads = Heads(layer.num_heads, 1 if is_expanded else layer.num_heads // layer.num_kv_heads)
        tiling, is_decode = self._tiling(layer, shape, heads, queries)
        block_size, options = None if is_expanded else self.spec.block_size, (layer.window, layer.softcap or None)
        form = _form(tiling, shape, heads.group, block_size, *options, is_decode, scheme)

        if is_decode:
            num_tiles = least_tiles = count * ceil_div(heads.group, tiling.height)
        else:
            least_tiles = ceil_div(count * heads.group, tiling.height)
            num_tiles = count * heads.group // tiling.height + queries.most_seqs
        most_keys = min(layer.window or queries.most_keys, queries.most_keys)
        num_splits = self._num_splits(tiling, least_tiles * num_kv_heads, most_keys)
        num_rows = count * num_kv_heads * heads.group if num_splits > 1 else 0
        totals = query.new_empty(num_rows * num_splits, dtype=torch.float32)
        counts = query.new_empty(num_rows, dtype=torch.int32)
        partial = Partial(totals.new_empty(len(totals), shape.value_size), totals, counts, self._arrivals)
        out = out._replace(width=shape.value_size)
        attention_kernel[num_tiles, num_kv_heads, num_splits](
            *(rows_of(query), queries.rows, sinks, keys, queries.sequences, out, partial, heads, first_head),
            *(layer.scale, form),
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )
        if form.merging is None and (num_splits > 1 or self.is_warming_up):
            merging = merging_of(shape, max(1, 512 // form.value_width))
            merge_kernel[(ceil_div(num_rows, merging.rows),)](
                *(partial, queries.rows, queries.sequences, out, heads, first_head, num_kv_heads * heads.group),
                *(num_splits, TRITON_TYPES[query.dtype], scheme, merging),
            )

    def _tiling(self, layer: AttentionLayer, shape: HeadShape, heads: Heads, queries: Queries) -> tuple[Tiling, bool]:
        """And whether to take the form for decode."""
        device = resources_of(self.runtime.device)
        if is_batch_invariant(self.runtime):
            return attention_tilings(device, shape, heads.group, True)[0], False
        is_decode, bucket = queries.is_decode, token_bucket(queries.num_tokens)
        problem = _problem(shape, heads, self.spec.dtype, self.spec.fp8, layer.window, is_decode, bucket)
        candidates = attention_tilings(device, shape, heads.group * (1 if is_decode else bucket), is_decode)
        return self.runtime.tilings.choose(problem, candidates), is_decode

    def _num_splits(self, tiling: Tiling, programs: int, most_keys: int) -> int:
        """At most: a context too short for them all gets fewer, which is decided on the device."""
        if is_batch_invariant(self.runtime) or not programs:
            return 1
        processors = self.runtime.device.num_processors
        wanted = min(tiling.waves * processors // programs, max(_USUAL_SPLITS, ceil_div(processors, programs)))
        return max(1, min(wanted, ceil_div(most_keys, LEAST_SPLIT)))

    @contextmanager
    def _warming_up(self) -> Iterator[None]:
        """The warm-up's contexts are short, so meanwhile kernels that only longer ones need are launched too."""
        self.is_warming_up = True
        try:
            yield
        finally:
            self.is_warming_up = False


@cache
def _problem(
    shape: HeadShape, heads: Heads, dtype: torch.dtype, fp8: bool, window: int | None, is_decode: bool, bucket: int
) -> str:
    sizes = f"{heads.total} heads of {shape.main_size + shape.rest_size} on {heads.total // heads.group}"
    kind = f"values of {shape.value_size}, {str(dtype).removeprefix('torch.')}{', FP8 cache' * fp8}"
    step = f"{'decode' if is_decode else 'prefill'} of {bucket} tokens"
    return f"attention: {sizes}, {kind}{f', window {window}' if window else ''}, {step}"


@cache
def _form(
    tiling: Tiling,
    shape: HeadShape,
    group: int,
    block_size: int | None,
    window: int | None,
    softcap: float | None,
    is_decode: bool,
    scheme: QuantScheme | None,
) -> Form:
    # A decoding token's splits are few bytes, which one program can merge. A latent's or a prompt's are megabytes.
    merges = is_decode and not shape.is_latent
    return Form(
        height=tiling.height,
        keys=tiling.keys,
        main_size=shape.main_size,
        main_width=covering(shape.main_size),
        rest_width=shape.rest_size and covering(shape.rest_size),
        head_size=shape.main_size + shape.rest_size,
        value_size=shape.value_size,
        value_width=covering(shape.value_size),
        block_size=block_size,
        window=window,
        softcap=softcap,
        is_decode=is_decode,
        scheme=scheme,
        merging=merging_of(shape, min(power_of_two(group), tiling.height)) if merges else None,
    )


@cache
def merging_of(shape: HeadShape, rows: int) -> Merging:
    width = covering(shape.value_size)
    return Merging(rows, min(max(_MERGED_VALUES // (rows * width), 1), 16), shape.value_size, width)


def attention_quant(
    query: Tensor,
    written: Tensor,
    cache: Cache,
    layer: AttentionLayer,
    sinks: Tensor | None,
    scheme: QuantScheme,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return cache.attend_as(layer, query, sinks, scheme, scale).quantized
