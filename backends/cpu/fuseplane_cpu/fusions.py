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
        before=lambda x, norm, eps, rounds, weight, dtype: ops.linear(
            ops.rms_norm(x, norm, eps, rounds), weight, dtype
        ),
        after=lambda x, norm, eps, rounds, weight, dtype: fused_linear(x, weight, dtype, norm, eps, rounds),
    ),
    Fusion(
        "fuse_norm_linear",
        before=lambda x, norm, eps, rounds, weight: fused_linear(
            ops.rms_norm(x, norm, eps, rounds), weight, gated=True
        ),
        after=lambda x, norm, eps, rounds, weight: fused_linear(x, weight, None, norm, eps, rounds, gated=True),
    ),
)

CELLS = tuple(Cell(flag) for flag in ("fuse_rope_kvcache", *dict.fromkeys(fusion.flag for fusion in FUSIONS)))
