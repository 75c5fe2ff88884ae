"""MLA's decode steps in AITER's assembly. Our kernels run other steps and larger caches, and the heads' matmuls.

It gets a list of exactly the context's slots. It has no source, so whether it reads past a list's end is unknown.
"""

from functools import partial

from torch import Tensor

from fuseplane.backend import AttentionLayer, QuantScheme
from fuseplane_rocm_aiter.adapters.latent import Cache


def expanded_attention(
    query: Tensor, written: Tensor, cache: Cache, layer: AttentionLayer, key_weight: Tensor, value_weight: Tensor
) -> Tensor:
    return cache.attend_expanded(layer, query, key_weight, value_weight, attend=partial(_mixed, cache, layer)).data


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
    attend = partial(_mixed, cache, layer)
    return cache.attend_expanded(layer, query, key_weight, value_weight, scheme, scale, attend).quantized


def _mixed(cache: Cache, layer: AttentionLayer, query: Tensor) -> Tensor:
    if cache.decode_splits is None:
        return cache.attend(layer, query, None)
    count, out = cache.bounds.num_seqs, query.new_empty(len(query), layer.num_heads, layer.value_size)
    cache.aiter.mla_decode_fwd(
        query[:count].contiguous().unflatten(1, (layer.num_heads, layer.head_size)),
        cache.pages(layer).key_data.view(-1, 1, 1, layer.head_size),
        out[:count],
        qo_indptr=cache.sequences.query_starts[: count + 1],
        kv_indptr=cache.list_starts[: count + 1],
        kv_indices=cache.listed_slots,
        kv_last_page_lens=cache.last_page_lens[:count],
        max_seqlen_q=1,
        page_size=1,
        sm_scale=layer.scale,
        num_kv_splits=cache.decode_splits,
        num_kv_splits_indptr=cache.split_starts[cache.decode_splits][: count + 1],
    )
    return out.flatten(1)
