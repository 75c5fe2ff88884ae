"""Rotary embedding, then the KV cache write."""

from fuseplane import ops
from fuseplane.backend import Fusion, Setup, TokenRange


def short_steps(setup: Setup) -> TokenRange:
    return TokenRange(last=setup.settings.compilation_config.pass_config.rope_kvcache_fusion_max_token_num)


FUSIONS = (Fusion("fuse_rope_kvcache", ops.rope_write_kv.reference, ops.rope_write_kv, tokens=short_steps),)
