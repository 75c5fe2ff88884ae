"""AITER's kernels with the sites that each accepts, over the ones that every GPU has."""

from collections.abc import Callable
from functools import partial

from fuseplane.backend import Device, LinearWeight
from fuseplane_gpu import collectives, own
from fuseplane_gpu.declare import (
    FP8_VARIANTS,
    Check,
    Declarations,
    attention,
    cache_of,
    kernel,
    linear,
    norms_alike,
    packed_by,
    quantises,
    whole_query,
    whole_row,
)
from fuseplane_rocm_aiter import limits
from fuseplane_rocm_aiter.adapters import ADAPTERS
from fuseplane_rocm_aiter.functions import AITER
from fuseplane_rocm_aiter.limits import calls, calls_for, rows
from fuseplane_rocm_aiter.probe import uses_triton_gemm

_UNIFIED, _PAGED, _LATENT = "ROCM_AITER_UNIFIED_ATTN", "ROCM_ATTN", "ROCM_AITER_MLA"
_STATIC = ("fp8_static",)
_ALL_REDUCE_MIB = dict.fromkeys((2, 4, 8), 64)  # AITER takes 6 ranks too, but itself never fuses the norm there
_aiter = partial(kernel, priority=10, package=ADAPTERS)


def declare(device: Device) -> Declarations:
    declared = own.declare(device, mla_writes=_STATIC)
    own.fused_kernels(declared, device, paged=(_UNIFIED, _PAGED, "TRITON_ATTN"), latent=(_LATENT, "TRITON_MLA"))
    for part in (_attention, _rope, _norms, _products, _experts, _all_reduce):
        part(declared, device)
    return declared


def _attention(into: Declarations, device: Device) -> None:
    """The last two backends run our kernel on their caches, but for the decode steps of sites that AITER takes."""
    backend = partial(attention, into, writes=_STATIC, priority=10, package=ADAPTERS)
    backend(_UNIFIED, calls(device, "unified_attention"), limits.paged_cache(16), limits.unified_heads, priority=20)
    backend(_PAGED, calls(device), limits.paged_cache(16, 32))
    backend(_LATENT, calls(device), limits.latent_cache, is_mla=True)
    decode = (cache_of(_LATENT), calls(device, "mla_decode_fwd"), limits.latent_decode)
    paged = (cache_of(_PAGED), calls(device, "paged_attention_v1"), limits.paged_decode)
    into.kernels += [
        _aiter("aiter_paged_decode", "attention", *paged),
        _aiter("aiter_mla_decode", "latent_attention", *decode, priority=20),
        _aiter("aiter_mla_decode", "latent_attention_quant", *decode, quantises(*_STATIC), priority=20),
        _aiter(_LATENT, "latent_attention", cache_of(_LATENT)),
    ]


def _rope(into: Declarations, device: Device) -> None:
    def add(op: str, function: str, *checks: Check) -> None:
        into.kernels.append(_aiter(f"aiter_{op}", op, calls(device, function), *checks))

    paged = cache_of(_UNIFIED, _PAGED)
    add("rope_write_kv", "fused_qk_rope_reshape_and_cache", paged, limits.rope)
    add("qk_norm_rope_write_kv", "fused_qk_norm_rope_cache_pts_quant_shuffle", paged, norms_alike, limits.norm_and_rope)
    add("rope_concat_write_latent", "fused_qk_rope_cat_and_cache_mla", cache_of(_LATENT), limits.rope)


def _norms(into: Declarations, device: Device) -> None:
    def add(name: str, op: str, *checks: Check) -> None:
        into.kernels.append(_aiter(f"aiter_{name}", op, *checks))

    writes, norm = partial(quantises, power_of_two=False), (whole_row, norms_alike)
    fp8, dual = writes(*FP8_VARIANTS), (whole_query, norms_alike, rows(8192))
    quantizers = calls_for(
        device,
        fp8_static="static_per_tensor_quant",
        fp8_token="dynamic_per_token_scaled_quant",
        fp8_group="per_group_quant_hip",
    )
    triton = {"fp8_static": "fused_rms_fp8_per_tensor_static_quant", "fp8_group": "fused_rms_fp8_group_quant"}
    for op, by_token in {
        "rms_norm_quant": "rmsnorm2d_fwd_with_dynamicquant",
        "add_rms_norm_quant": "rmsnorm2d_fwd_with_add_dynamicquant",
    }.items():
        add("rms_norm_quant", op, fp8, calls_for(device, fp8_token=by_token, **triton), *norm, rows())
    add("rms_norm", "rms_norm", calls(device, "rms_norm"), *norm, rows())
    add("quantize", "quantize", fp8, quantizers, rows(), limits.whole_groups)
    add("silu_and_mul_quant", "silu_and_mul_quant", calls(device, "act_mul_and_fp8_group_quant"), writes("fp8_group"))
    add("add_rms_norm_pad", "add_rms_norm_pad", calls(device, "fused_add_rmsnorm_pad"), *norm)
    add("dual_rms_norm", "dual_rms_norm", calls(device, "fused_qk_rmsnorm"), *dual)
    by_token_too = (calls(device, "fused_qk_rmsnorm_per_token_quant"), writes("fp8_token"))
    add("dual_rms_norm", "dual_rms_norm_quant", *by_token_too, *dual)


def _products(into: Declarations, device: Device) -> None:
    def asked_for(_: LinearWeight) -> str | None:
        return None if uses_triton_gemm(device) else "additional_config.rocm.use_triton_gemm is off"

    product = partial(linear, consumes=partial(own.calibrated, device), priority=10, package=ADAPTERS)
    into.linear += [
        product("aiter_triton_gemm", own.dense, asked_for, calls(device, "gemm_a16w16")),
        product(
            "aiter_fp8_linear",
            own.activations(device, "fp8_static", "fp8_token"),
            own.whole_row_scales,
            calls(device, "gemm_a8w8_CK", "gemm_a8w8_bpreshuffle", "shuffle_weight"),
            limits.fp8_product,
        ),
        product(
            "aiter_fp8_block_linear",
            own.activations(device, "fp8_group"),
            own.square_blocks,
            calls(device, "gemm_a8w8_blockscale_bpreshuffle", "shuffle_weight"),
            limits.fp8_product,
            limits.block_product,
        ),
    ]


def _experts(into: Declarations, device: Device) -> None:
    def has_biases(weight: LinearWeight) -> str | None:
        return None if weight.has_bias else "it is for experts with biases, as GPT-OSS has"

    def added_bytes(grown: Callable[[Device, LinearWeight], LinearWeight], weight: LinearWeight) -> int:
        return grown(device, weight).num_bytes - weight.num_bytes

    plain = next(one for one in into.linear if one.name == "triton_experts")
    functions = calls(device, "fused_moe", "shuffle_weight", "e8m0_shuffle", "ActivationType", "QuantType")
    padded = partial(
        linear,
        consumes=plain.consumes,
        serves_experts=True,
        input_width=partial(limits.padded_hidden, device),
        package=ADAPTERS,
    )
    sides, inputs = (partial(added_bytes, grown) for grown in (limits.padded_sides, limits.padded_inputs))
    takes = (own.experts, functions, limits.experts(device), limits.addressable_experts(device))
    into.linear += [
        padded("aiter_experts", *takes, priority=10, padded_bytes=sides),
        padded("triton_padded_experts", own.experts, own.in_order, has_biases, priority=5, padded_bytes=inputs),
    ]
    into.kernels += [
        _aiter("aiter_experts", "experts", packed_by("aiter_experts"), limits.mixture),
        _aiter("triton_padded_experts", "experts", packed_by("aiter_experts", "triton_padded_experts"), priority=5),
    ]


def _all_reduce(into: Declarations, device: Device) -> None:
    checks = (calls(device, "CustomAllreduce"), rows(16384, least=512))
    collectives.all_reduce_fusion(into, device, AITER, (), _ALL_REDUCE_MIB, ADAPTERS, *checks)
