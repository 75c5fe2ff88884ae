"""Collectives, alone and fused. A value on `TOKEN_SHARD` rows is one rank's share of the tokens, padded with zeros."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuseplane.backend import (
    DISPATCHED,
    TOKEN_SHARD,
    TOKENS,
    Group,
    LinearWeight,
    PackedLinear,
    QuantScheme,
    TensorSpec,
)
from fuseplane.ops.basic import pad, rms_norm
from fuseplane.ops.define import add, op
from fuseplane.ops.quantization import quantize, quantized_specs

_MOST_PADDED_TOKENS = 512  # a longer step gains more by sending few rows than it loses by reading their number


@op(shape=lambda x, group: x)
def all_reduce(x: Tensor, group: Group) -> Tensor:
    return group.all_reduce(x)


@op(shape=lambda x, group, widths: x.with_width(sum(widths)))
def gather_columns(x: Tensor, group: Group, widths: tuple[int, ...]) -> Tensor:
    """Every rank's columns, side by side. Narrower ones travel padded to the widest."""
    parts = group.all_gather(pad(x, max(widths)))
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


@op(shape=lambda x, group: replace(x, rows=TOKEN_SHARD))
def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    return group.reduce_scatter(_shards(x, group))


@op(shape=lambda x, group: replace(x, rows=TOKENS))
def all_gather(x: Tensor, group: Group) -> Tensor:
    return group.all_gather(x).flatten(0, 1)[: group.num_tokens]


@op(shape=lambda x, group: replace(x, rows=TOKEN_SHARD))
def own_tokens(x: Tensor, group: Group) -> Tensor:
    return _shards(x, group)[group.rank]


@op(shape=lambda x, weights, chosen, **_: tuple(replace(one, rows=DISPATCHED) for one in (x, weights, chosen)))
def dispatch(
    x: Tensor, weights: Tensor, chosen: Tensor, group: Group, experts: tuple[range, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """Send tokens, with `route`'s results, to the ranks of the data axis, of which each holds its entry of `experts`.

    The results have a block of rows from each rank, as long as the longest step, in which a token keeps its place.
    A row is either such a token, or zeros with -1 for its experts. It must be the token if that chose an expert here.
    """
    parts, size = (x, weights, chosen + 1), max(len(x), group.num_tokens)
    rows = _with_rows(torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1), size)

    def are_needed() -> Tensor:
        padded = _with_rows(chosen + 1, size) - 1
        return torch.stack([((padded >= own.start) & (padded < own.stop)).any(1) for own in experts])

    arrived = _exchange(rows.expand(group.size, -1, -1), are_needed, group)
    columns = arrived.split([part.shape[1] * part.itemsize for part in parts], 1)
    x, weights, chosen = (one.contiguous().view(part.dtype) for one, part in zip(columns, parts, strict=True))
    return x, weights, chosen - 1


@op(shape=lambda x, **_: replace(x, rows=TOKENS))
def combine(x: Tensor, chosen: Tensor, group: Group) -> Tensor:
    """Send the results for `dispatch`'s rows back, and sum each token's. `chosen` is what `dispatch` was given."""
    blocks = x.unflatten(0, (group.size, -1))
    arrived = _exchange(blocks, lambda: (blocks != 0).any(2), group).view(blocks.shape)
    return arrived[:, : len(chosen)].sum(0, dtype=torch.float32).to(x.dtype)


def _exchange(blocks: Tensor, are_needed: Callable[[], Tensor], group: Group) -> Tensor:
    """An all-to-all of one block of rows for each rank. A short step's shapes are fixed, so that it can be captured.

    A long one sends only the rows that are needed, and the others arrive as zeros.
    """
    if group.num_tokens <= _MOST_PADDED_TOKENS:
        return group.all_to_all(blocks.flatten(0, 1))
    sent = are_needed()
    received = group.all_to_all(sent)
    arrived = blocks.new_zeros(blocks.shape)
    arrived[received] = group.all_to_all(blocks[sent], sent.sum(1).tolist(), received.sum(1).tolist())
    return arrived.flatten(0, 1)


@op(shape=lambda x, **_: (x, x), fused=True)
def all_reduce_rms_norm(
    x: Tensor, group: Group, residual: Tensor | None, weight: Tensor, eps: float, round_first: bool
) -> tuple[Tensor, Tensor]:
    """The sum, with the residual if there is one, and its norm."""
    total = all_reduce(x, group) if residual is None else add(residual, all_reduce(x, group))
    return total, rms_norm(total, weight, eps, round_first)


@op(shape=lambda x, scheme, **_: (x, *quantized_specs(x, scheme)), fused=True)
def all_reduce_rms_norm_quant(
    x: Tensor,
    group: Group,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    round_first: bool,
    scheme: QuantScheme,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    total, normed = all_reduce_rms_norm.reference(x, group, residual, weight, eps, round_first)
    return total, *quantize(normed, scheme, scale)


def _matmul_shape(rows: str, weight: LinearWeight, out_dtype: torch.dtype | None, **_: Any) -> TensorSpec:
    return TensorSpec(rows, (weight.out_features,), out_dtype or weight.dtype)


@op(shape=partial(_matmul_shape, TOKEN_SHARD), fused=True)
def linear_reduce_scatter(x: Tensor, weight: PackedLinear, out_dtype: torch.dtype | None, group: Group) -> Tensor:
    return _multiply_and_scatter(lambda rows: weight(x[rows], out_dtype or x.dtype), group)


@op(shape=partial(_matmul_shape, TOKEN_SHARD), fused=True)
def quantized_linear_reduce_scatter(
    codes: Tensor,
    scales: Tensor,
    weight: PackedLinear,
    scheme: QuantScheme,
    scale: Tensor | None,
    out_dtype: torch.dtype,
    group: Group,
) -> Tensor:
    return _multiply_and_scatter(lambda rows: weight.on_quantized(codes[rows], scales[rows], scale, out_dtype), group)


@op(shape=partial(_matmul_shape, TOKENS), fused=True)
def all_gather_linear(x: Tensor, weight: PackedLinear, out_dtype: torch.dtype | None, group: Group) -> Tensor:
    return _gather_and_multiply([x], lambda part: weight(part, out_dtype or x.dtype), group)


@op(shape=partial(_matmul_shape, TOKENS), fused=True)
def all_gather_quantized_linear(
    codes: Tensor,
    scales: Tensor,
    weight: PackedLinear,
    scheme: QuantScheme,
    scale: Tensor | None,
    out_dtype: torch.dtype,
    group: Group,
) -> Tensor:
    return _gather_and_multiply(
        [codes, scales], lambda *part: weight.on_quantized(part[0], part[1], scale, out_dtype), group
    )


def _multiply_and_scatter(matmul: Callable[[slice], Tensor], group: Group) -> Tensor:
    """Each rank's tokens travel while the next rank's are multiplied."""
    size = -(-group.num_tokens // group.size)
    pending = [
        group.start_reduce(_with_rows(matmul(slice(target * size, (target + 1) * size)), size), target)
        for target in range(group.size)
    ]
    return [wait() for wait in pending][group.rank]


def _gather_and_multiply(inputs: Sequence[Tensor], matmul: Callable[..., Tensor], group: Group) -> Tensor:
    """This rank's tokens are multiplied while the others' travel, and each other rank's as soon as they arrive."""
    pending = [[group.start_broadcast(x, source) for x in inputs] for source in range(group.size)]
    own = matmul(*inputs)
    parts = []
    for source, waits in enumerate(pending):
        arrived = [wait() for wait in waits]
        parts.append(own if source == group.rank else matmul(*arrived))
    return torch.cat(parts)[: group.num_tokens]


def _shards(x: Tensor, group: Group) -> Tensor:
    size = -(-len(x) // group.size)
    return _with_rows(x, size * group.size).unflatten(0, (group.size, size))


def _with_rows(x: Tensor, count: int) -> Tensor:
    return x if len(x) == count else torch.cat((x, x.new_zeros(count - len(x), *x.shape[1:])))
