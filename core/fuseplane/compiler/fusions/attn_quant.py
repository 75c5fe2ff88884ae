"""Attention, plain or MLA, then quantisation: attention writes the codes itself."""

from fuseplane import ops
from fuseplane.backend import Fusion

FLAG = "fuse_attn_quant"
FUSIONS = (
    Fusion(FLAG, ops.attention_quant.reference, ops.attention_quant),
    Fusion(
        FLAG,
        before=ops.latent_attention_quant.reference,
        after=ops.latent_attention_quant,
        variant=lambda site: f"mla_{site['scheme'].variant}",
    ),
)
