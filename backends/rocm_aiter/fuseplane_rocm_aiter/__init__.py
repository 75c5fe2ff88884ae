"""All that AMD Instinct MI300 (gfx942) and MI350 (gfx950) get: AITER where it is installed, over our Triton kernels."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from fuseplane.backend import (
    AttentionBackend,
    Cell,
    Communicator,
    Default,
    Device,
    Inductor,
    Kernel,
    LinearKernel,
    LinearWeight,
    Platform,
    Settings,
    Setup,
    hookimpl,
)
from fuseplane_gpu import GpuDevice, attention_backend, cells, kernel, linear_kernel, triton_defaults, with_evidence
from fuseplane_gpu.collectives import all_reduce_defaults, all_reduce_limits
from fuseplane_gpu.declare import PASSES, quantized_output
from fuseplane_gpu.limits import (
    FP8_VARIANTS,
    Check,
    activations,
    cache_of,
    calibrated,
    dense,
    experts,
    in_order,
    norms_alike,
    packed_by,
    quantises,
    square_blocks,
    whole_query,
    whole_row,
    whole_row_scales,
)
from fuseplane_rocm_aiter import limits
from fuseplane_rocm_aiter.functions import AITER
from fuseplane_rocm_aiter.gpus import models_like
from fuseplane_rocm_aiter.limits import calls, calls_for, rows
from fuseplane_rocm_aiter.probe import NAMESPACE, ROCM, RocmSettings, find_device, uses_triton_gemm

FUSEPLANE_PLATFORMS = ["rocm_gfx942", "rocm_gfx950"]

# A ROCm build of PyTorch calls its device "cuda".
_TILINGS = Path(__file__).with_name("tilings")
_example = partial(
    GpuDevice,
    torch_device="cuda",
    libraries=frozenset({AITER}),
    warp_size=64,
    has_bf16_pairs=False,
    tilings_dir=_TILINGS,
)
MI300X = _example(
    "rocm_gfx942", "AMD Instinct MI300X", "gfx942", memory_bytes=192 << 30, num_processors=304, fp8="e4m3fnuz"
)
MI350X = _example(
    "rocm_gfx950",
    "AMD Instinct MI350X",
    "gfx950",
    memory_bytes=288 << 30,
    num_processors=256,
    shared_bytes=160 << 10,
    fp8="e4m3fn",
)

_UNIFIED, _PAGED, _MLA = "ROCM_AITER_UNIFIED_ATTN", "ROCM_ATTN", "ROCM_AITER_MLA"
_STATIC = ("fp8_static",)
_ALL_REDUCE_MIB = dict.fromkeys((2, 4, 8), 64)  # AITER takes 6 ranks too, but itself never fuses the norm there
_PADDED_HIDDEN_SIZE = 2880  # GPT-OSS's
_IN, _IN_TRITON = "fuseplane_rocm_aiter.adapters.", "fuseplane_gpu.triton_kernels."


@hookimpl
def fuseplane_platforms() -> list[Platform]:
    def platform(example: GpuDevice, typical: str, is_usual: bool) -> Platform:
        both, models = ("rocm", "rocm_aiter"), models_like(example)
        return Platform(
            example.platform,
            partial(find_device, example),
            interface_version=1,
            aliases=(*both, *models),
            example=models[typical],
            stands_for=both if is_usual else (),
            models=models,
        )

    return [platform(MI300X, "mi300x", is_usual=True), platform(MI350X, "mi350x", is_usual=False)]


@hookimpl
def fuseplane_settings() -> Mapping[str, type[Settings]]:
    return {NAMESPACE: RocmSettings}


@hookimpl
def fuseplane_attention_backends(device: GpuDevice) -> list[AttentionBackend]:
    """The last two run our kernel on their caches, but for the decode steps of sites that AITER takes."""
    aiter = partial(attention_backend, writes=_STATIC, priority=10)
    unified = calls(device, "unified_attention"), limits.paged_cache(16), limits.unified_heads
    latent = {"is_mla": True, "shares_pool": False, "expands_latents": True}
    return [
        *triton_defaults.attention_backends(device, mla_writes=_STATIC),
        aiter(_UNIFIED, _IN + "unified:Cache", *unified, priority=20),
        aiter(_PAGED, _IN + "paged:Cache", calls(device), limits.paged_cache(16, 32)),
        aiter(_MLA, _IN + "latent:Cache", calls(device), limits.latent_cache, **latent),
    ]


@hookimpl
def fuseplane_linear_kernels(device: GpuDevice) -> list[LinearKernel]:
    def asked_for(_: LinearWeight) -> str | None:
        return None if uses_triton_gemm(device) else "additional_config.rocm.use_triton_gemm is off"

    def added_bytes(grown: Callable[[Device, LinearWeight], LinearWeight], weight: LinearWeight) -> int:
        return grown(device, weight).num_bytes - weight.num_bytes

    gemm = partial(linear_kernel, consumes=partial(calibrated, device), priority=10)
    scheme, width = partial(triton_defaults.experts_scheme, device), partial(limits.padded_hidden, device)
    padded = partial(linear_kernel, consumes=scheme, serves_experts=True, input_width=width)
    return [
        *triton_defaults.linear_kernels(device),
        gemm("aiter_triton_gemm", _IN + "dense:Linear", dense, asked_for, calls(device, "gemm_a16w16")),
        gemm(
            "aiter_fp8_linear",
            _IN + "fp8:Linear",
            activations(device, "fp8_static", "fp8_token"),
            whole_row_scales,
            calls(device, "gemm_a8w8_CK", "gemm_a8w8_bpreshuffle", "shuffle_weight"),
            limits.fp8_gemm,
        ),
        gemm(
            "aiter_fp8_block_linear",
            _IN + "fp8:Linear",
            activations(device, "fp8_group"),
            square_blocks,
            calls(device, "gemm_a8w8_blockscale_bpreshuffle", "shuffle_weight"),
            limits.fp8_gemm,
            limits.block_gemm,
        ),
        padded(
            "aiter_experts",
            _IN + "experts:Linear",
            experts,
            calls(device, "fused_moe", "shuffle_weight", "e8m0_shuffle", "ActivationType", "QuantType"),
            limits.experts(device),
            limits.addressable_experts(device),
            priority=10,
            padded_bytes=partial(added_bytes, limits.padded_sides),
        ),
        padded(
            "triton_padded_experts",
            _IN + "padded_experts:Linear",
            experts,
            in_order,
            limits.has_biases,
            priority=5,
            skips_absent_experts=True,
            padded_bytes=partial(added_bytes, limits.padded_inputs),
        ),
    ]


@hookimpl
def fuseplane_kernels(device: GpuDevice) -> list[Kernel]:
    backends = {one.name: one for one in fuseplane_attention_backends(device)}
    ours = triton_defaults.kernels(device, list(backends.values()))
    either = packed_by("aiter_experts", "triton_padded_experts")
    all_reduce = all_reduce_limits(device, AITER, _ALL_REDUCE_MIB), calls(device, "CustomAllreduce"), rows(16384, 512)
    return [
        *(one for one in ours if one.op != "qk_norm_rope"),  # no cell makes that op here
        *_attention_kernels(device, backends),
        *_rowwise_kernels(device),
        _aiter("experts", "experts:load_experts", packed_by("aiter_experts"), limits.mixture),
        kernel("triton_padded_experts", "experts", _IN + "padded_experts:experts", either, priority=5),
        _aiter("all_reduce_rms_norm", "all_reduce:load_all_reduce_rms_norm", *all_reduce, priority=0),
    ]


@hookimpl
def fuseplane_fusion_support(device: GpuDevice) -> list[Cell]:
    column = [
        *cells("fuse_add_rms_norm", "triton_add_rms_norm"),
        *cells("fuse_rope_kvcache", "aiter_rope_write_kv"),
        *cells("fuse_qk_norm_rope_kvcache", "aiter_qk_norm_rope_write_kv"),
        *cells("fuse_rope_kvcache_cat_mla", "triton_rope_concat_write_latent"),
        *cells("fuse_act_padding", "aiter_add_rms_norm_pad"),
        *cells("fuse_mla_dual_rms_norm", "aiter_dual_rms_norm", dtypes=("bfloat16",)),
        *cells("fuse_norm_quant", "aiter_rms_norm_quant", FP8_VARIANTS),
        *cells("fuse_act_quant", "aiter_silu_and_mul_quant", ["fp8_group"], group_sizes=(128,)),
        *cells("fuse_attn_quant", _UNIFIED, ["fp8_static"]),
        *cells("fuse_attn_quant", "aiter_mla_decode", ["mla_fp8_static"]),
        *cells("fuse_allreduce_rms", "aiter_all_reduce_rms_norm"),
    ]
    declared: list[Kernel | AttentionBackend] = [*fuseplane_attention_backends(device), *fuseplane_kernels(device)]
    return with_evidence(column, device, declared, Path(__file__).with_name("reports"))


@hookimpl
def fuseplane_defaults(device: GpuDevice) -> list[Default]:
    def pads(setup: Setup) -> bool:
        return setup.hidden_size == _PADDED_HIDDEN_SIZE and not uses_triton_gemm(device)

    def names_paged(setup: Setup) -> bool:
        return (setup.settings.attention_backend or "").upper() == _PAGED

    found = [*triton_defaults.defaults(), *all_reduce_defaults(device, AITER, _ALL_REDUCE_MIB)]
    if AITER in device.libraries:
        installed, ops = "AITER is installed", ["+rms_norm", "+silu_and_mul", "+quant_fp8", "+rotary_embedding"]
        padding = f"{installed}, its Triton GEMM is not in use, and the hidden size is {_PADDED_HIDDEN_SIZE}"
        found += [
            Default(PASSES + "fuse_mla_dual_rms_norm", True, installed, from_level=1),
            Default(PASSES + "fuse_rope_kvcache", True, installed, from_level=2),
            Default(PASSES + "fuse_qk_norm_rope_kvcache", True, installed, from_level=2),
            Default(PASSES + "fuse_rope_kvcache_cat_mla", True, installed, from_level=2),
            Default(PASSES + "rope_kvcache_fusion_max_token_num", 256, "AITER's kernels are for short steps", 3),
            Default(PASSES + "fuse_attn_quant", False, f"{_PAGED} would lose AITER's decode kernel", 3, names_paged),
            Default(PASSES + "fuse_act_padding", True, padding, from_level=1, when=pads),
            Default("compilation_config.custom_ops", ops, "with AITER, these four run kernels"),
        ]
    return found


@hookimpl
def fuseplane_communicator(device: GpuDevice) -> Communicator:
    return Communicator("nccl", "GPU", ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"))  # PyTorch's name for RCCL too


@hookimpl
def fuseplane_compiler(device: GpuDevice) -> Inductor | None:
    return ROCM.inductor()


def _aiter(op: str, body: str, *checks: Check, name: str | None = None, priority: int = 10) -> Kernel:
    return kernel(f"aiter_{name or op}", op, _IN + body, *checks, priority=priority)


def _attention_kernels(device: GpuDevice, backends: Mapping[str, AttentionBackend]) -> list[Kernel]:
    paged, mla = cache_of(_UNIFIED, _PAGED), cache_of(_MLA)
    paged_decode = cache_of(_PAGED), calls(device, "paged_attention_v1"), limits.paged_decode
    decode, mla_decode = (
        (mla, calls(device, "mla_decode_fwd"), limits.latent_decode),
        partial(_aiter, name="mla_decode", priority=20),
    )
    rope = calls(device, "fused_qk_rope_reshape_and_cache"), paged, limits.rope
    norm_rope = calls(device, "fused_qk_norm_rope_cache_pts_quant_shuffle"), paged, norms_alike, limits.norm_and_rope
    return [
        quantized_output(backends[_UNIFIED], "attention_quant", _IN_TRITON + "attention:attention_quant"),
        quantized_output(backends[_PAGED], "attention_quant", _IN_TRITON + "attention:attention_quant"),
        quantized_output(backends[_MLA], "expanded_attention_quant", _IN_TRITON + "latent:expanded_attention_quant"),
        kernel(_MLA, "expanded_attention", _IN_TRITON + "latent:expanded_attention", mla, priority=10),
        _aiter("attention", "paged:attention", *paged_decode, name="paged_decode"),
        mla_decode("expanded_attention", "latent_decode:expanded_attention", *decode),
        mla_decode("expanded_attention_quant", "latent_decode:expanded_attention_quant", *decode, quantises(*_STATIC)),
        _aiter("rope_write_kv", "rope:load_rope_write_kv", *rope),
        _aiter("qk_norm_rope_write_kv", "rope:load_qk_norm_rope_write_kv", *norm_rope),
    ]


def _rowwise_kernels(device: GpuDevice) -> list[Kernel]:
    writes, norm = partial(quantises, power_of_two=False), (whole_row, norms_alike)
    fp8, dual = writes(*FP8_VARIANTS), (whole_query, norms_alike, rows(8192))

    def norm_quant(by_token: str) -> tuple[Check, ...]:
        others = {"fp8_static": "fused_rms_fp8_per_tensor_static_quant", "fp8_group": "fused_rms_fp8_group_quant"}
        return fp8, calls_for(device, fp8_token=by_token, **others), *norm, rows()

    alone, with_sum = norm_quant("rmsnorm2d_fwd_with_dynamicquant"), norm_quant("rmsnorm2d_fwd_with_add_dynamicquant")
    dual_quant = calls(device, "fused_qk_rmsnorm_per_token_quant"), writes("fp8_token"), *dual
    silu_quant = calls(device, "act_mul_and_fp8_group_quant"), writes("fp8_group")
    quantizers = calls_for(
        device,
        fp8_static="static_per_tensor_quant",
        fp8_token="dynamic_per_token_scaled_quant",
        fp8_group="per_group_quant_hip",
    )
    return [
        _aiter("rms_norm", "norms:load_rms_norm", calls(device, "rms_norm"), *norm, rows()),
        _aiter("rms_norm_quant", "norms:load_rms_norm_quant", *alone),
        _aiter("add_rms_norm_quant", "norms:load_add_rms_norm_quant", *with_sum, name="rms_norm_quant"),
        _aiter("add_rms_norm_pad", "norms:load_add_rms_norm_pad", calls(device, "fused_add_rmsnorm_pad"), *norm),
        _aiter("dual_rms_norm", "norms:load_dual_rms_norm", calls(device, "fused_qk_rmsnorm"), *dual),
        _aiter("dual_rms_norm_quant", "norms:load_dual_rms_norm_quant", *dual_quant, name="dual_rms_norm"),
        _aiter("quantize", "quantization:load_quantize", fp8, quantizers, rows(), limits.whole_groups),
        _aiter("silu_and_mul_quant", "quantization:load_silu_and_mul_quant", *silu_quant),
    ]
