"""The kernels build for each architecture, as models of real size launch them. `pytest -rP` shows the resources.

NVIDIA's builds are also launched, into a mock driver. test_attention_targets.py has attention, and test_gemm_targets.py
has the GEMMs in BF16, int4, MXFP4 and block FP8.
"""

from functools import partial

import pytest
import torch
from gpu.rig import ARCHITECTURES, Gpu, layer_of, random_part, sampling_of, spec_of, step_of

from fuseplane import ops
from fuseplane.backend import LinearWeight, QuantScheme, Sequences, StateLayer, States, TokenMasks, WeightScheme
from fuseplane_gpu.add_norm import add_rms_norm
from support.building import assert_builds_fit, building_and_launching
from support.evidence import COMPILED

HIDDEN, INNER, HEADS = 8192, 28672, 64  # Llama 3 70B's, with 8 KV heads of 128; test_launches.py has 8B's
DECODE, PREFILL = 1, 2048
MATRIX_KERNELS = {"head_matmul_kernel", "linear_kernel", "grouped_kernel", "lora_shrink_kernel", "lora_expand_kernel"}
MATRIX_KERNELS |= {"encoder_attention_kernel"}
NEWEST = {"sm90": "wgmma.mma_async", "sm100": "tcgen05.mma"}
FP8 = ("fp8_static", "fp8_token", "fp8_group")
WEIGHTS = {
    "act-order": WeightScheme("int4", 128, scale_dtype="float16", act_order=True),
    "int8": WeightScheme("int8", activations=QuantScheme("int8", "token")),
    "fp8 rows": WeightScheme("fp8", activations=QuantScheme("fp8", "token")),
    "nvfp4": WeightScheme("nvfp4", 16, scale_dtype="bfloat16"),
}
empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")


def quantizing(gpu, variant):
    scheme = gpu.scheme(variant)
    return {"scheme": scheme, "scale": gpu.static_scale(scheme, 1.0)}


def narrow_variants(gpu):
    """Those that the GPU has arithmetic for."""
    return FP8 * bool(gpu.device.fp8) + ("nvfp4",) * (gpu.device.architecture == "sm100")


def is_rocm(gpu):
    return gpu.device.platform.startswith("rocm")


def cache_for(gpu, layer, fp8=False):
    spec = spec_of([layer], torch.bfloat16, max_seqs=256, max_context=8192, fp8=fp8)
    cache = gpu.cache(spec)
    cache.allocate(2**33 // cache.bytes_per_block, 0)
    cache.plan(step_of(spec, [(0, 1)], [[0]], "meta"))
    return cache


def rotation(size):
    tensors = {"positions": empty(DECODE, dtype=torch.int32), "cos_sin": empty(8192, size, dtype=torch.float32)}
    return tensors | {"head_size": size, "interleaved": False}


def two_norms(query_size, key_size):
    weights = {"query_weight": empty(query_size), "key_weight": empty(key_size)}
    return weights | {"query_eps": 1e-6, "key_eps": 1e-6, "round_first": True}


def packed(gpu, scheme, depth, widths, **more):
    spec = LinearWeight(tuple(map(str, widths)), widths, depth, torch.bfloat16, scheme=scheme, **more)
    with torch.device("meta"):
        part = random_part(scheme, widths[0], depth, spec.dtype)
    return gpu.pack(spec, [part for _ in spec.modules()])


def norms(gpu):
    args = {"x": empty(PREFILL, HIDDEN), "weight": empty(HIDDEN), "eps": 1e-5, "round_first": True}
    gpu.run(ops.rms_norm, **args)
    gpu.run(add_rms_norm, y=args["x"], **args)
    for variant in FP8 * bool(gpu.device.fp8):
        gpu.run(ops.add_rms_norm_quant, y=args["x"], **args, **quantizing(gpu, variant))
    if gpu.device.fp8:
        gpu.run(ops.rms_norm_quant, **args, **quantizing(gpu, "fp8_static"))
    x = empty(PREFILL, 2880)  # GPT-OSS
    gpu.run(ops.add_rms_norm_pad, x=x, y=x, weight=empty(2880), eps=1e-5, round_first=False, width=3072)
    query, key, _ = empty(PREFILL, 2112).split([1536, 512, 64], 1)  # DeepSeek-V3
    gpu.run(ops.dual_rms_norm, query=query, key=key, **two_norms(1536, 512))
    if gpu.device.fp8:
        gpu.run(ops.dual_rms_norm_quant, query=query, key=key, scheme=gpu.scheme(FP8[1]), **two_norms(1536, 512))


def activations(gpu):
    gpu.run(ops.silu_and_mul, x=empty(PREFILL, 2 * INNER))
    for variant in narrow_variants(gpu):
        gpu.run(ops.silu_and_mul_quant, x=empty(PREFILL, 2 * INNER), **quantizing(gpu, variant))
    for variant in (*narrow_variants(gpu), "int8_token"):
        gpu.run(ops.quantize, x=empty(PREFILL, HIDDEN), **quantizing(gpu, variant))


def rotations(gpu):
    query, key, value = empty(DECODE, (HEADS + 16) * 128).split([HEADS * 128, 1024, 1024], 1)
    args, layer = {"query": query, "key": key} | rotation(128), layer_of(HEADS, 8, 128)
    gpu.run(ops.rotary_embedding, **args)
    if not is_rocm(gpu):
        gpu.run(ops.qk_norm_rope, **args, **two_norms(128, 128))
    for fp8 in (False, True):
        cache_for(gpu, layer, fp8).write(layer, key, value)
    gpu.run(ops.rope_write_kv, value=value, cache=cache_for(gpu, layer, True), layer=layer, **args)
    args |= two_norms(128, 128)
    gpu.run(ops.qk_norm_rope_write_kv, value=value, cache=cache_for(gpu, layer), layer=layer, **args)


def gemms(gpu):
    packed(gpu, WEIGHTS["act-order"], HIDDEN, (128256,), role="embedding").rows(empty(DECODE, dtype=torch.int32))
    for name in ("int8", "fp8 rows", "nvfp4"):
        role = "head" if name == "fp8 rows" else "linear"  # which `torch._scaled_mm` leaves to us
        weight = packed(gpu, WEIGHTS[name], HIDDEN, (INNER, INNER), role=role)
        for tokens in (DECODE, PREFILL):
            x = empty(tokens, HIDDEN)
            if scheme := weight.activations:
                weight.on_quantized(*ops.quantize(x, scheme), None, x.dtype)
            else:
                weight(x, x.dtype)
    gpu.run(ops.head_linear, x=empty(DECODE, 128 * 128), weight=empty(128, 512, 128))  # DeepSeek-V3


def experts(gpu):
    """A quarter of Qwen3-30B-A3B's, with GPT-OSS's activation. Act-order takes every kernel that experts have."""
    gate_up = packed(gpu, WEIGHTS["act-order"], 2048, (768, 768), num_experts=32)
    down = packed(gpu, WEIGHTS["act-order"], 768, (2048,), num_experts=32)
    choice = {"weights": empty(DECODE, 8, dtype=torch.float32), "chosen": empty(DECODE, 8, dtype=torch.int32)}
    gpu.run(ops.experts, x=empty(DECODE, 2048), gate_up=gate_up, down=down, gate=ops.ClampedGate(1.702, 7.0), **choice)


def choices(gpu):
    """Llama 3's vocabulary, and GPT-OSS's and DeepSeek-V3's routing."""
    args = {"logits": empty(DECODE, 128256, dtype=torch.float32), "sampling": sampling_of([{}], device="meta")}
    for masks in (TokenMasks(empty(DECODE, dtype=torch.int32), empty(256, 4008, dtype=torch.int32)), None):
        gpu.run(ops.sample, masks=masks, **args)
    gpu.run(ops.route, logits=empty(DECODE, 32, dtype=torch.float32), routing=ops.Routing(4, normalize=True))
    routing, logits = ops.Routing(8, "sigmoid", True, 2.5, 8, 4, 2), empty(DECODE, 256, dtype=torch.float32)
    gpu.run(ops.route, logits=logits, routing=routing, bias=logits[0])


def adapters(gpu):
    """Of rank 64, on the attention's inputs and on the embedding."""
    ids = empty(PREFILL, dtype=torch.int32)
    for x, depth, widths in ((empty(PREFILL, HIDDEN), HIDDEN, (HIDDEN, 1024, 1024)), (ids, 128256, (HIDDEN,))):
        args = {"a": empty(8, len(widths), 64, depth), "b": empty(8, 64, sum(widths)), "widths": widths}
        args |= {"ranks": empty(8, len(widths), dtype=torch.int32), "first_id": 0 if x is ids else None}
        gpu.run(ops.lora, y=empty(PREFILL, sum(widths)), x=x, slots=ids, **args)


def encoders(gpu):
    """XLM-R large, and a decoder's mean."""
    ids, x = empty(257, dtype=torch.int32), empty(PREFILL, 1024)
    sequences, layer = Sequences(ids, ids[:1]), StateLayer(0, (1024,), torch.float32)
    gpu.run(ops.encoder_attention, query=x, key=x, value=x, head_size=64, sequences=sequences)
    gpu.run(ops.activate, x=empty(PREFILL, 4096), function="gelu")
    states = States(empty(64, layer.end, dtype=torch.uint8), ids, ids, ids, ids[:1])
    for mode, kept in (("max", {}), ("mean", {"states": states, "layer": layer})):
        gpu.run(ops.pool, x=x, positions=ids, mode=mode, sequences=sequences, **kept)


@pytest.mark.slow
@pytest.mark.parametrize("launch", [norms, activations, rotations, gemms, experts, choices, adapters, encoders])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_build_within_the_gpus_limits(architecture, launch, checked):
    with building_and_launching(architecture) as builds:
        launch(Gpu(architecture, "meta", checked[COMPILED]))
    assert_builds_fit(builds, architecture, MATRIX_KERNELS)
    if architecture in NEWEST and launch in (gemms, experts):
        assert any(NEWEST[architecture] in build.matrix_instructions for build in builds)
