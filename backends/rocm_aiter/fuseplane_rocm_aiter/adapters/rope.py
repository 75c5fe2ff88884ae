"""Rotary embedding with the cache write.

AITER's function for MLA is not used: it wants an absorbed query, and our prompts are expanded.
"""

import torch
from torch import Tensor

from fuseplane.backend import AttentionLayer
from fuseplane_rocm_aiter.adapters.cache import HeadCache
from fuseplane_rocm_aiter.adapters.library import Aiter, adapter, share_memory


@adapter
def load_rope_write_kv(
    aiter: Aiter,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    head_size: int,
    interleaved: bool,
    cache: HeadCache,
    layer: AttentionLayer,
) -> tuple[Tensor, Tensor]:
    pages = cache.pages(layer)
    out, *_ = aiter.fused_qk_rope_reshape_and_cache(
        *(x.unflatten(1, (-1, head_size)) for x in (query, key, value)),
        *(pages.key_data, pages.value_data, pages.slots[: len(query)], positions),
        *cos_sin.chunk(2, dim=1),
        *cache.device_scales[layer.index],
        is_neox=not interleaved,
        flash_layout=True,
        apply_scale=cache.spec.fp8,
        output_zeros=False,
    )
    return _with_receipt(out)


@adapter
def load_qk_norm_rope_write_kv(
    aiter: Aiter,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    query_eps: float,
    key_eps: float,
    round_first: bool,
    positions: Tensor,
    cos_sin: Tensor,
    head_size: int,
    interleaved: bool,
    cache: HeadCache,
    layer: AttentionLayer,
) -> tuple[Tensor, Tensor]:
    pages, out = cache.pages(layer), query.new_empty(len(query), layer.num_heads, head_size)
    # It reads the table in the activations' type. Keeping the original keeps its identity from being reused.
    _, table = aiter.runtime.shared((id(cos_sin), query.dtype), lambda: (cos_sin, cos_sin.to(query.dtype)))
    wide_positions, wide_slots = cache.wide_indices(positions)
    key_scale, value_scale = cache.host_scales[layer.index]
    aiter.fused_qk_norm_rope_cache_pts_quant_shuffle(
        *(_side_by_side(query, key, value), query_weight, key_weight, table, wide_positions),
        num_tokens=len(query),
        num_heads_q=layer.num_heads,
        num_heads_k=layer.num_kv_heads,
        num_heads_v=layer.num_kv_heads,
        head_size=head_size,
        is_neox_style=not interleaved,
        eps=query_eps,
        q_out=out,
        k_cache=pages.key_data,
        v_cache=pages.value_data,
        slot_mapping=wide_slots,
        per_tensor_k_scale=key_scale,
        per_tensor_v_scale=value_scale,
        k_out=None,
        v_out=None,
        return_kv=False,
        use_shuffle_layout=False,
        block_size=pages.block_size,
        x=16 // pages.key_data.itemsize,
    )
    return _with_receipt(out)


def _with_receipt(heads: Tensor) -> tuple[Tensor, Tensor]:
    return heads.flatten(1), heads.new_empty(len(heads), 0)


def _side_by_side(*parts: Tensor) -> Tensor:
    """As one contiguous matrix. As a rule they were split from one, and nothing is copied."""
    width, place = sum(part.shape[1] for part in parts), int(parts[0].storage_offset())
    for part in parts:
        if not share_memory(parts[0], part) or (part.storage_offset(), *part.stride()) != (place, width, 1):
            return torch.cat(parts, dim=1)
        place += part.shape[1]
    return parts[0].as_strided((len(parts[0]), width), (width, 1))
