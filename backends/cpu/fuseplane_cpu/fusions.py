"""The CPU's own fusions. Each folds a neighbour into a linear layer, saving a barrier and a trip to memory."""

from fuseplane import ops
from fuseplane.backend import Cell, Fusion
from fuseplane_cpu.linear import fused_linear

FUSIONS = (
    Fusion(
        "fuse_linear_act",
        before=lambda x, weight: ops.silu_and_mul(ops.linear(x, weight)),
        after=lambda x, weight: fused_linear(x, weight, gated=True),
    ),
    Fusion(
        "fuse_linear_residual",
        before=lambda x, weight, residual: residual + ops.linear(x, weight),
        after=lambda x, weight, residual: fused_linear(x, weight, residual=residual),
    ),
    Fusion(
        "fuse_norm_linear",
        before=lambda x, norm, eps, weight, out_dtype: ops.linear(ops.rms_norm(x, norm, eps), weight, out_dtype),
        after=lambda x, norm, eps, weight, out_dtype: fused_linear(x, weight, out_dtype, norm, eps),
    ),
    Fusion(
        "fuse_norm_linear",
        before=lambda x, norm, eps, weight: fused_linear(ops.rms_norm(x, norm, eps), weight, gated=True),
        after=lambda x, norm, eps, weight: fused_linear(x, weight, norm_weight=norm, eps=eps, gated=True),
    ),
)

CELLS = tuple(Cell(flag) for flag in ("fuse_rope_kvcache", *dict.fromkeys(fusion.flag for fusion in FUSIONS)))
