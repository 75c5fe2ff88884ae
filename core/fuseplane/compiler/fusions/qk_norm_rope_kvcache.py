"""RMSNorm of each head of Q and K, rotary embedding, then the KV cache write."""

from fuseplane import ops
from fuseplane.backend import Fusion
from fuseplane.compiler.fusions.qk_norm_rope import unless_per_head
from fuseplane.compiler.fusions.rope_kvcache import short_steps

FUSIONS = (
    Fusion(
        "fuse_qk_norm_rope_kvcache",
        before=ops.qk_norm_rope_write_kv.reference,
        after=ops.qk_norm_rope_write_kv,
        declines=unless_per_head,
        tokens=short_steps,
    ),
)
