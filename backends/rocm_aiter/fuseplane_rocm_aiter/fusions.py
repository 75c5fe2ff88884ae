"""ROCm's cells of the support matrix, and the levels that turn them on."""

from fuseplane.backend import Default, Device, Setup
from fuseplane_gpu.declare import FP8_VARIANTS, PASSES, cells
from fuseplane_rocm_aiter.functions import AITER
from fuseplane_rocm_aiter.probe import uses_triton_gemm

_PADDED_HIDDEN_SIZE = 2880  # GPT-OSS's

CELLS = (
    *cells("fuse_attn_quant", {"fp8_static": "ROCM_AITER_UNIFIED_ATTN", "mla_fp8_static": "aiter_mla_decode"}),
    *cells("fuse_rope_kvcache", {"16": "aiter_rope_write_kv"}),
    *cells("fuse_qk_norm_rope_kvcache", {"16": "aiter_qk_norm_rope_write_kv"}),
    *cells("fuse_rope_kvcache_cat_mla", {"16": "aiter_rope_concat_write_latent"}),
    *cells("fuse_norm_quant", dict.fromkeys(FP8_VARIANTS, "aiter_rms_norm_quant")),
    *cells("fuse_act_quant", {"fp8_group": "aiter_silu_and_mul_quant"}, group_sizes=(128,)),
    *cells("fuse_act_padding", {"16": "aiter_add_rms_norm_pad"}),
    *cells("fuse_mla_dual_rms_norm", {"16": "aiter_dual_rms_norm"}, dtypes=("bfloat16",)),
)


def defaults(device: Device) -> list[Default]:
    def has_aiter(_: Setup) -> bool:
        return AITER in device.libraries

    def pads(setup: Setup) -> bool:
        return has_aiter(setup) and setup.hidden_size == _PADDED_HIDDEN_SIZE and not uses_triton_gemm(device)

    levels = {
        "fuse_mla_dual_rms_norm": 1,
        "fuse_rope_kvcache": 2,
        "fuse_qk_norm_rope_kvcache": 2,
        "fuse_rope_kvcache_cat_mla": 2,
    }
    padding = f"AITER is installed, its Triton GEMM is not in use, and the hidden size is {_PADDED_HIDDEN_SIZE}"
    found = [
        *(Default(PASSES + flag, True, "AITER is installed", level, has_aiter) for flag, level in levels.items()),
        Default(PASSES + "fuse_act_padding", True, padding, 1, pads),
    ]
    if AITER in device.libraries:
        ops = ["+rms_norm", "+silu_and_mul", "+quant_fp8", "+rotary_embedding"]
        found.append(Default("compilation_config.custom_ops", ops, "with AITER, these four run kernels"))
    return found
