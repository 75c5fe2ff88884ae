"""AITER's kernels with the sites that each accepts, over the ones that every GPU has."""

from functools import partial

from fuseplane.backend import CacheSpec, Device, LinearWeight, Site
from fuseplane_gpu import own
from fuseplane_gpu.declare import (
    FP8_VARIANTS,
    Check,
    Declarations,
    attention,
    cache_of,
    kernel,
    linear,
    needs,
    norms_alike,
    quantises,
    sixteen_bit,
    type_name,
    whole_query,
    whole_row,
)
from fuseplane_rocm_aiter.probe import AITER, uses_triton_gemm

_EXPERT_MULTIPLES = {"gfx942": 128, "gfx950": 256}  # of the hidden size that AITER's experts read
_PAGED = ("ROCM_AITER_UNIFIED_ATTN", "ROCM_ATTN", "TRITON_ATTN")  # their caches are [blocks, tokens, heads, size]
_LATENT = ("ROCM_AITER_MLA", "TRITON_MLA")  # theirs are [blocks, tokens, size]


def declare(device: Device) -> Declarations:
    declared = own.declare(device, mla_writes=("fp8_static",))
    aiter = (needs(device, AITER), sixteen_bit)
    attention(declared, "ROCM_AITER_UNIFIED_ATTN", *aiter, writes=["fp8_static"], priority=20)
    attention(declared, "ROCM_ATTN", *aiter, _no_window, writes=["fp8_static"], priority=10)
    attention(declared, "ROCM_AITER_MLA", *aiter, is_mla=True, priority=10)

    def padded(weight: LinearWeight) -> int:
        return weight.in_features + -weight.in_features % _EXPERT_MULTIPLES[device.architecture]

    def asked_for(_: LinearWeight) -> str | None:
        return None if uses_triton_gemm(device) else "additional_config.rocm.use_triton_gemm is off"

    aiter_linear = partial(linear, consumes=partial(own.calibrated, device), priority=10)
    declared.linear += [
        aiter_linear("aiter_triton_gemm", own.dense, asked_for, *aiter),
        aiter_linear("aiter_fp8_linear", own.activations(device, *FP8_VARIANTS[:2]), own.whole_row_scales, *aiter),
        aiter_linear("aiter_fp8_block_linear", own.activations(device, "fp8_group"), own.square_blocks, *aiter),
        aiter_linear("aiter_experts", own.experts, _expert_scheme, *aiter, serves_experts=True, input_width=padded),
    ]

    def aiter_kernel(name: str, op: str, *checks: Check) -> None:
        declared.kernels.append(kernel(f"aiter_{name}", op, *aiter, *checks, priority=10))

    fp8, paged = quantises(*FP8_VARIANTS, power_of_two=False), cache_of(*_PAGED)
    aiter_kernel("rms_norm", "rms_norm", whole_row, norms_alike)
    aiter_kernel("quantize", "quantize", fp8)
    aiter_kernel("rms_norm_quant", "rms_norm_quant", fp8, whole_row, norms_alike)
    aiter_kernel("rms_norm_quant", "add_rms_norm_quant", fp8, whole_row, norms_alike)
    aiter_kernel("silu_and_mul_quant", "silu_and_mul_quant", quantises("fp8_group", power_of_two=False))
    aiter_kernel("rope_write_kv", "rope_write_kv", paged, _rope_limits)
    aiter_kernel("qk_norm_rope_write_kv", "qk_norm_rope_write_kv", paged, norms_alike)
    aiter_kernel("rope_concat_write_latent", "rope_concat_write_latent", cache_of(*_LATENT))
    aiter_kernel("add_rms_norm_pad", "add_rms_norm_pad", whole_row, norms_alike)
    aiter_kernel("dual_rms_norm", "dual_rms_norm", norms_alike)
    aiter_kernel("dual_rms_norm", "dual_rms_norm_quant", quantises("fp8_token", power_of_two=False), norms_alike)
    declared.kernels += [
        kernel("triton_rope_write_kv", "rope_write_kv", paged),
        kernel("triton_rope_concat_write_latent", "rope_concat_write_latent", cache_of(*_LATENT)),
        kernel("triton_add_rms_norm_pad", "add_rms_norm_pad", whole_row, norms_alike),
        kernel("triton_dual_rms_norm", "dual_rms_norm", norms_alike),
        kernel("triton_dual_rms_norm", "dual_rms_norm_quant", quantises("fp8_token"), whole_query, norms_alike),
    ]
    return declared


def _no_window(cache: CacheSpec) -> str | None:
    return "it has no sliding window" if any(layer.window for layer in cache.layers) else None


def _expert_scheme(weight: LinearWeight) -> str | None:
    scheme = weight.scheme
    return f"it does not take {scheme}" if scheme and scheme.element not in ("fp8", "mxfp4") else None


def _rope_limits(site: Site) -> str | None:
    size = site.args["head_size"]
    if type_name(site.args["key"]) == "float16":
        return "it refuses a float16 cache"
    if size & (size - 1):
        return f"it takes a head size that is a power of two, not {size}"
    return None if site.args["cos_sin"].size == size else "it rotates whole heads only"
