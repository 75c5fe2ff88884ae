"""The ops that models are written in, and that kernels implement. Activations are [rows, width]."""

from fuseplane.ops.basic import add, concat, embedding, linear, pad, rms_norm, silu_and_mul, split, take_rows
from fuseplane.ops.define import Op, op
from fuseplane.ops.latent import head_linear, latent_attention, split_heads
from fuseplane.ops.moe import ClampedGate, Routing, experts, route
from fuseplane.ops.paged import attention, rope_write_kv, rotary_embedding, write_kv
from fuseplane.ops.quantization import dequantize, dequantize_weight, quantize, quantized_linear
from fuseplane.ops.sampling import sample

__all__ = [
    "ClampedGate",
    "Op",
    "Routing",
    "add",
    "attention",
    "concat",
    "dequantize",
    "dequantize_weight",
    "embedding",
    "experts",
    "head_linear",
    "latent_attention",
    "linear",
    "op",
    "pad",
    "quantize",
    "quantized_linear",
    "rms_norm",
    "rope_write_kv",
    "rotary_embedding",
    "route",
    "sample",
    "silu_and_mul",
    "split",
    "split_heads",
    "take_rows",
    "write_kv",
]
