"""RMSNorm of each head of Q and K, then rotary embedding. The split of QKV before them is a view, and free."""

from fuseplane import ops
from fuseplane.backend import Fusion
from fuseplane.backend.fusion import Parameters


def unless_per_head(site: Parameters) -> str | None:
    is_per_head = site["query_weight"].shape == site["key_weight"].shape == (site["head_size"],)
    return None if is_per_head else "the norms do not span one head each"


FUSIONS = (Fusion("enable_qk_norm_rope_fusion", ops.qk_norm_rope.reference, ops.qk_norm_rope, unless_per_head),)
