"""Multi-head latent attention (MLA). The cache holds one compressed key for all heads, and no values."""

import torch
from torch import Tensor

from fuseplane.backend import AttentionLayer, KVCache
from fuseplane.ops.define import op


@op(shape=lambda x, sizes: tuple(x.with_width(x.width // sum(sizes) * size) for size in sizes))
def split_heads(x: Tensor, sizes: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Cut each head in two."""
    first, second = x.unflatten(1, (-1, sum(sizes))).split(list(sizes), dim=-1)
    return first.flatten(1), second.flatten(1)


@op(shape=lambda x, weight: x.with_width(weight.out_features))
def head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Each head times its own matrix: `weight` is [heads, outputs, inputs]."""
    return (
        torch.einsum("thi,hoi->tho", x.float().unflatten(1, (len(weight), -1)), weight.float()).flatten(1).to(x.dtype)
    )


@op(shape=lambda query, value_weight, **_: query.with_width(value_weight.out_features))
def latent_attention(
    query: Tensor, written: Tensor, cache: KVCache, layer: AttentionLayer, value_weight: Tensor
) -> Tensor:
    """Mix the latents, then expand each head's mixture to its values."""
    out: Tensor = head_linear(cache.attend(layer, query, None), value_weight)
    return out
