"""Rotary embedding, then the KV cache write."""

from fuseplane import ops
from fuseplane.backend import Fusion

# A fused op's reference is the composition of its parts, so it is also the pattern.
FUSIONS = (Fusion("fuse_rope_kvcache", before=ops.rope_write_kv.reference, after=ops.rope_write_kv),)
