"""The ops that contain an RMSNorm and no rotary embedding. AITER's norms round once, whatever `round_first` says."""

from typing import Any

from torch import Tensor

from fuseplane.backend import QuantScheme
from fuseplane_gpu.triton_kernels.operands import output_like
from fuseplane_rocm_aiter.adapters.library import Aiter, adapter
from fuseplane_rocm_aiter.adapters.quantization import code_type, no_scales


@adapter
def load_rms_norm(aiter: Aiter, x: Tensor, weight: Tensor, eps: float, round_first: bool) -> Tensor:
    return aiter.rms_norm(x, weight, eps)


@adapter
def load_rms_norm_quant(aiter: Aiter, **args: Any) -> tuple[Tensor, Tensor]:
    return _quantized_norm(aiter, y=None, **args)[1:]


@adapter
def load_add_rms_norm_quant(aiter: Aiter, **args: Any) -> tuple[Tensor | None, Tensor, Tensor]:
    return _quantized_norm(aiter, **args)


@adapter
def load_add_rms_norm_pad(
    aiter: Aiter, x: Tensor, y: Tensor, weight: Tensor, eps: float, round_first: bool, width: int
) -> tuple[Tensor, Tensor]:
    padded, total = aiter.fused_add_rmsnorm_pad(x, weight, eps, res=y, x_pad_to_multiple=width)
    return total, padded


@adapter
def load_dual_rms_norm(
    aiter: Aiter, query: Tensor, query_weight: Tensor, query_eps: float, round_first: bool, **of_key: Any
) -> tuple[Tensor, Tensor]:
    out, key = query.new_empty(query.shape), _key_norm(**of_key)
    aiter.fused_qk_rmsnorm(q_out_quantized=out, q=query, q_weight=query_weight, q_epsilon=query_eps, **key)
    return out, key["k_out"]


@adapter
def load_dual_rms_norm_quant(
    aiter: Aiter,
    query: Tensor,
    query_weight: Tensor,
    query_eps: float,
    round_first: bool,
    scheme: QuantScheme,
    **of_key: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    (codes, scales), key = output_like(query, query.shape[1], scheme).quantized, _key_norm(**of_key)
    aiter.fused_qk_rmsnorm_per_token_quant(codes, scales, query, query_weight, query_eps, **key)
    return codes, scales, key["k_out"]


def _key_norm(key: Tensor, key_weight: Tensor, key_eps: float) -> dict[str, Any]:
    return {"k_out": key.new_empty(key.shape), "k": key, "k_weight": key_weight, "k_epsilon": key_eps}


def _quantized_norm(
    aiter: Aiter,
    x: Tensor,
    y: Tensor | None,
    weight: Tensor,
    eps: float,
    round_first: bool,
    scheme: QuantScheme,
    scale: Tensor | None,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The sum, if there is a `y`, then the codes and the scales."""
    common = {"dtype_quant": code_type(scheme), "res1": y}
    if scheme.granularity == "static":
        codes, _, _, total = aiter.fused_rms_fp8_per_tensor_static_quant(x, weight, eps, scale, **common)
        return total, codes, no_scales(x)
    if scheme.granularity == "group":
        both, _, _, total = aiter.fused_rms_fp8_group_quant(x, weight, eps, group_size=scheme.group_size, **common)
        return total, both[0], both[1]
    codes, scales = output_like(x, x.shape[1], scheme).quantized
    if y is None:
        aiter.rmsnorm2d_fwd_with_dynamicquant(codes, x, scales, weight, eps)
        return None, codes, scales
    total = x.new_empty(x.shape)
    aiter.rmsnorm2d_fwd_with_add_dynamicquant(codes, x, y, total, scales, weight, eps)
    return total, codes, scales
