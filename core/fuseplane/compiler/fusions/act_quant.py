"""SiLU-multiply, then quantisation."""

from fuseplane import ops
from fuseplane.backend import Fusion

FUSIONS = (Fusion("fuse_act_quant", ops.silu_and_mul_quant.reference, ops.silu_and_mul_quant),)
