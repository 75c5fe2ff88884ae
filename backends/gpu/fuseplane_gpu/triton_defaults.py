"""The kernels that need no vendor's library: PyTorch's GEMMs, and ours in Triton. Each function answers one hook."""

from collections.abc import Collection, Sequence
from functools import partial

from fuseplane.backend import AttentionBackend, CacheSpec, Device, Kernel, LinearKernel, LinearWeight, QuantScheme, Site
from fuseplane_gpu.declare import attention_backend, kernel, linear_kernel, quantized_output
from fuseplane_gpu.device import GpuDevice
from fuseplane_gpu.levels import defaults
from fuseplane_gpu.limits import (
    FP8_VARIANTS,
    GROUP_SIZES,
    activations,
    cache_of,
    calibrated,
    dense,
    experts,
    in_order,
    packed_by,
    quantises,
    type_name,
    whole_query,
    whole_row,
    whole_row_scales,
)

__all__ = ["attention_backends", "defaults", "kernels", "linear_kernels"]

_IN = "fuseplane_gpu.triton_kernels."
_SPARSE = "TRITON_MLA_SPARSE"
_PRODUCTS = ("multiply", "scale", "scale_by_position", "scale_by_expert", "sigmoid_gate", "gated_rms_norm")
_RECURRENT = ("causal_conv", "gated_delta_rule", "mamba2_scan")
_WRITERS = {
    "TRITON_ATTN": "attention:attention_quant",
    "TRITON_MLA": "latent:expanded_attention_quant",
    _SPARSE: "sparse:sparse_attention_quant",
}


def attention_backends(device: GpuDevice, mla_writes: Collection[str] | None = None) -> list[AttentionBackend]:
    """TRITON_ATTN, TRITON_MLA and TRITON_MLA_SPARSE. By default the last two write each variant that they can."""
    static, group = (("fp8_static",), ("fp8_group",)) if device.fp8 else ((), ())
    if mla_writes is None:
        mla_writes = (*static, *group, *_fp4(device))
    ours = partial(attention_backend, is_invariant=True)
    latent = partial(ours, is_mla=True, writes=tuple(mla_writes))
    return [
        ours("TRITON_ATTN", _IN + "attention:Cache", writes=static),
        latent("TRITON_MLA", _IN + "latent:Cache", expands_latents=True),
        latent(_SPARSE, _IN + "sparse:Cache", _sparse_limits, serves_sparse=True, priority=-1),
    ]


def linear_kernels(device: GpuDevice) -> list[LinearKernel]:
    """For every scheme of weights. One whose activations the GPU has no arithmetic for runs weight-only."""
    gemm, blas, scheme = _IN + "linear:Linear", _IN + "torch_linear:Linear", partial(calibrated, device)
    ours = partial(linear_kernel, is_invariant=True)
    int8, fp8 = activations(device, "int8_static", "int8_token"), activations(device, *FP8_VARIANTS)
    found = [
        linear_kernel("torch_linear", blas, dense, serves_embeddings=True, priority=1),
        ours("triton_int8_linear", gemm, int8, _byte_limits, consumes=scheme),
        ours(
            "triton_experts",
            _IN + "experts:Linear",
            experts,
            _orders_alike,
            _whole_words,
            consumes=partial(experts_scheme, device),
            serves_experts=True,
            skips_absent_experts=True,
            serves_uint=True,
            aligned_width=_aligned,
        ),
        ours("triton_weight_only_linear", gemm, _whole_words, serves_embeddings=True, serves_uint=True, priority=-2),
    ]
    if device.fp8:
        by_row = activations(device, "fp8_static", "fp8_token")
        found += [
            linear_kernel("torch_scaled_mm", blas, by_row, whole_row_scales, _blas_limits, consumes=scheme),
            ours("triton_fp8_block_linear", gemm, fp8, _byte_limits, consumes=scheme, priority=-1),
        ]
    return found


def kernels(device: GpuDevice, attention: Sequence[AttentionBackend]) -> list[Kernel]:
    """For plain and fused ops. `attention` has ours, and any other backends whose caches extend our `PagedCache`."""
    ours, backends = partial(kernel, is_invariant=True), {one.name: one for one in attention}
    fp8, our_cache = FP8_VARIANTS if device.fp8 else (), cache_of(*backends)
    every_variant = quantises(*fp8, *_fp4(device), "int8_static", "int8_token")
    found = [
        ours("triton_rms_norm", "rms_norm", _IN + "norms:rms_norm"),
        ours("triton_add_rms_norm", "add_rms_norm", _IN + "norms:add_rms_norm", whole_row),
        ours("triton_add_rms_norm_pad", "add_rms_norm_pad", _IN + "norms:add_rms_norm_pad", whole_row),
        ours("triton_dual_rms_norm", "dual_rms_norm", _IN + "norms:dual_rms_norm"),
        ours("triton_silu_and_mul", "silu_and_mul", _IN + "rowwise:silu_and_mul"),
        *(ours(f"triton_{op}", op, f"{_IN}rowwise:{op}") for op in ("gelu_and_mul", "relu_squared")),
        *(ours(f"triton_{op}", op, f"{_IN}activations:{op}") for op in _PRODUCTS),
        *(ours(f"triton_{op}", op, f"{_IN}recurrent:load_{op}", _state_limits) for op in _RECURRENT),
        *(ours(f"triton_{op}", op, f"{_IN}encoder:{op}") for op in ("activate", "encoder_attention", "pool")),
        ours("triton_quantize", "quantize", _IN + "rowwise:quantize", every_variant),
        ours("triton_rotary_embedding", "rotary_embedding", _IN + "rope:rotary_embedding"),
        ours("triton_qk_norm_rope", "qk_norm_rope", _IN + "rope:qk_norm_rope"),
        ours("triton_rope_write_kv", "rope_write_kv", _IN + "rope:rope_write_kv", our_cache),
        ours("triton_qk_norm_rope_write_kv", "qk_norm_rope_write_kv", _IN + "rope:qk_norm_rope_write_kv", our_cache),
        ours(
            "triton_rope_concat_write_latent",
            "rope_concat_write_latent",
            _IN + "rope:rope_concat_write_latent",
            our_cache,
        ),
        ours("TRITON_MLA", "expanded_attention", _IN + "latent:expanded_attention", cache_of("TRITON_MLA")),
        ours(_SPARSE, "sparse_attention", _IN + "sparse:sparse_attention", cache_of(_SPARSE)),
        ours(_SPARSE, "attention_top_k", _IN + "sparse:attention_top_k", cache_of(_SPARSE)),
        ours("triton_layer_norm", "layer_norm", _IN + "indexer:layer_norm"),
        ours("triton_head_linear", "head_linear", _IN + "latent:load_head_linear"),
        ours("triton_experts", "experts", _IN + "experts:experts", packed_by("triton_experts")),
        ours("triton_lora", "lora", _IN + "lora:load_lora"),
        ours("triton_route", "route", _IN + "routing:route"),
        ours("triton_sample", "sample", _IN + "sampling:sample"),
    ]
    if device.fp8:
        fp8_norm, narrow = (quantises(*fp8), whole_row), quantises(*fp8, *_fp4(device))
        dual = quantises("fp8_token"), whole_query
        found += [
            ours("triton_rms_norm_quant", "rms_norm_quant", _IN + "norms:rms_norm_quant", *fp8_norm),
            ours("triton_rms_norm_quant", "add_rms_norm_quant", _IN + "norms:add_rms_norm_quant", *fp8_norm),
            ours("triton_dual_rms_norm", "dual_rms_norm_quant", _IN + "norms:dual_rms_norm_quant", *dual),
            ours("triton_silu_and_mul_quant", "silu_and_mul_quant", _IN + "rowwise:silu_and_mul_quant", narrow),
        ]
    for name, body in _WRITERS.items():
        if name in backends and backends[name].writes:
            found.append(quantized_output(backends[name], body.partition(":")[2], _IN + body))
    return found


def _state_limits(site: Site) -> str | None:
    wanted = type_name(site.args["x"]) if site.op == "causal_conv" else "float32"
    return None if type_name(site.args["layer"]) == wanted else f"it keeps the state in {wanted}"


def _sparse_limits(cache: CacheSpec) -> str | None:
    if not all(layer.top_k for layer in cache.layers):
        return "it is for sparse attention"
    is_large = any(layer.is_indexer and layer.num_heads * layer.head_size > 8192 for layer in cache.layers)
    return "it takes indexers whose query has up to 8192 values" if is_large else None


def _fp4(device: GpuDevice) -> tuple[str, ...]:
    return ("nvfp4",) if device.nvfp4 else ()


def _blas_limits(weight: LinearWeight) -> str | None:
    if weight.in_features % 16 or weight.out_features % 16:
        return "it takes sizes that are multiples of 16"
    output = "float32" if weight.role in ("head", "router") else type_name(weight)
    return None if output == "bfloat16" else f"with a scale for each row it writes bfloat16, not {output}"


def _byte_limits(weight: LinearWeight) -> str | None:
    """Of a GEMM with FP8 or INT8 on both sides, whose instructions take 32 inputs at a time."""
    scheme = weight.scheme
    assert scheme is not None and scheme.activations is not None
    if scheme.has_zeros:
        return "it takes no zero points"
    if any((size or 0) % 32 for size in (scheme.group_size, scheme.activations.group_size)):
        return "it takes groups that are multiples of 32"
    return in_order(weight)


def _whole_words(weight: LinearWeight) -> str | None:
    is_ragged = weight.scheme and weight.scheme.is_uint and weight.in_features % 32
    return "it takes uint weights whose inputs are a multiple of 32" if is_ragged else None


def _orders_alike(weight: LinearWeight) -> str | None:
    is_uneven = weight.scheme and weight.scheme.act_order and len(set(weight.widths)) > 1
    return "with act-order it takes projections of one width" if is_uneven else None


def experts_scheme(device: Device, weight: LinearWeight) -> QuantScheme | None:
    """Experts quantise their own inputs, or else run weight-only."""
    scheme = calibrated(device, weight)
    return None if scheme is None or _byte_limits(weight) or scheme.group_size not in (None, *GROUP_SIZES) else scheme


def _aligned(weight: LinearWeight) -> int:
    return weight.in_features + -weight.in_features % 128
