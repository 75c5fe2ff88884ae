"""Adapters for AITER. This module imports neither them nor it."""

from pathlib import Path

from fuseplane_gpu.package import Package
from fuseplane_rocm_aiter.functions import AITER, FUNCTIONS

MODULES = {
    "aiter_rms_norm": "norms",
    "aiter_rms_norm_quant": "norms",
    "aiter_add_rms_norm_pad": "norms",
    "aiter_dual_rms_norm": "norms",
    "aiter_quantize": "quantization",
    "aiter_silu_and_mul_quant": "quantization",
    "aiter_rope_write_kv": "rope",
    "aiter_qk_norm_rope_write_kv": "rope",
    "aiter_rope_concat_write_latent": "rope",
    "ROCM_AITER_UNIFIED_ATTN": "unified",
    "ROCM_ATTN": "paged",
    "aiter_paged_decode": "paged",
    "ROCM_AITER_MLA": "latent",
    "aiter_mla_decode": "latent_decode",
    "aiter_triton_gemm": "dense",
    "aiter_fp8_linear": "fp8",
    "aiter_fp8_block_linear": "fp8",
    "aiter_experts": "experts",
    "triton_padded_experts": "padded_experts",
    "aiter_all_reduce_rms_norm": "all_reduce",
}
_IMPORTED = (AITER, *(function.module for function in FUNCTIONS.values()))
ADAPTERS = Package(__name__, Path(__file__).parent, MODULES, dict.fromkeys(_IMPORTED, "fuseplane_rocm_aiter.emulator"))
