"""The ops that models are written in, and that kernels implement. Activations are [rows, width]."""

from fuseplane.ops.basic import add, concat, embedding, linear, pad, rms_norm, silu_and_mul, split, take_rows
from fuseplane.ops.define import Op, op
from fuseplane.ops.fused import (
    add_rms_norm_pad,
    add_rms_norm_quant,
    attention_quant,
    dual_rms_norm,
    dual_rms_norm_quant,
    latent_attention_quant,
    qk_norm_rope,
    qk_norm_rope_write_kv,
    rms_norm_quant,
    rope_concat_write_latent,
    silu_and_mul_quant,
)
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
    "add_rms_norm_pad",
    "add_rms_norm_quant",
    "attention",
    "attention_quant",
    "concat",
    "dequantize",
    "dequantize_weight",
    "dual_rms_norm",
    "dual_rms_norm_quant",
    "embedding",
    "experts",
    "head_linear",
    "latent_attention",
    "latent_attention_quant",
    "linear",
    "op",
    "pad",
    "qk_norm_rope",
    "qk_norm_rope_write_kv",
    "quantize",
    "quantized_linear",
    "rms_norm",
    "rms_norm_quant",
    "rope_concat_write_latent",
    "rope_write_kv",
    "rotary_embedding",
    "route",
    "sample",
    "silu_and_mul",
    "silu_and_mul_quant",
    "split",
    "split_heads",
    "take_rows",
    "write_kv",
]
