"""The core's fusions, in the order in which they run. A backend's cells say which of them a device gets.

A fused op's reference is the composition of its parts, so it usually serves as the pattern.
"""

from fuseplane.compiler.fusions import (
    act_padding,
    act_quant,
    allreduce_rms,
    attn_quant,
    gemm_comms,
    mla_dual_rms_norm,
    norm_quant,
    qk_norm_rope,
    qk_norm_rope_kvcache,
    rope_kvcache,
    rope_kvcache_cat_mla,
    sequence_parallel,
)

CORE_FUSIONS = (
    *sequence_parallel.FUSIONS,  # where both could apply, it takes the all-reduce fusion's sites
    *gemm_comms.FUSIONS,
    *allreduce_rms.FUSIONS,
    *attn_quant.FUSIONS,
    *qk_norm_rope_kvcache.FUSIONS,  # before the two that it contains
    *qk_norm_rope.FUSIONS,
    *rope_kvcache.FUSIONS,
    *rope_kvcache_cat_mla.FUSIONS,
    *act_padding.FUSIONS,
    *norm_quant.FUSIONS,
    *act_quant.FUSIONS,
    *mla_dual_rms_norm.FUSIONS,  # after norm_quant, whose result it may take in
)
