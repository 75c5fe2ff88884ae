"""MLA's rotary embedding, the joining of the rotated parts to the latents, then the cache write."""

from fuseplane import ops
from fuseplane.backend import Fusion

FUSIONS = (Fusion("fuse_rope_kvcache_cat_mla", ops.rope_concat_write_latent.reference, ops.rope_concat_write_latent),)
