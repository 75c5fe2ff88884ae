"""Residual add and RMSNorm, then padding to the width that the next GEMM wants."""

from typing import Any

from fuseplane import ops
from fuseplane.backend import Fusion


def before(x: Any, y: Any, weight: Any, eps: float, round_first: bool, width: int) -> Any:
    total = x + y
    normed = ops.rms_norm(total, weight, eps, round_first)
    return total, normed, ops.pad(normed, width)


def after(x: Any, y: Any, weight: Any, eps: float, round_first: bool, width: int) -> Any:
    """The router reads the unpadded norm, as a view of the padded one."""
    total, padded = ops.add_rms_norm_pad(x, y, weight, eps, round_first, width)
    return total, ops.split(padded, (x.width, width - x.width))[0], padded


FUSIONS = (Fusion("fuse_act_padding", before, after),)
