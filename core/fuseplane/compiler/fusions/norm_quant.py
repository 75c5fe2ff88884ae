"""RMSNorm, with the residual add before it if there is one, then quantisation."""

from fuseplane import ops
from fuseplane.backend import Fusion

FUSIONS = tuple(Fusion("fuse_norm_quant", op.reference, op) for op in (ops.add_rms_norm_quant, ops.rms_norm_quant))
