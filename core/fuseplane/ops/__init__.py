"""The ops that models are written in, and that kernels implement. Activations are [rows, width]."""

from fuseplane.ops.basic import add, embedding, linear, rms_norm, silu_and_mul, split, take_rows
from fuseplane.ops.define import Op, op
from fuseplane.ops.paged import attention, rope_write_kv, rotary_embedding, write_kv
from fuseplane.ops.sampling import sample

__all__ = [
    "Op",
    "add",
    "attention",
    "embedding",
    "linear",
    "op",
    "rms_norm",
    "rope_write_kv",
    "rotary_embedding",
    "sample",
    "silu_and_mul",
    "split",
    "take_rows",
    "write_kv",
]
