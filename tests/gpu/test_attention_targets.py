"""Attention's grids and builds at real models' shapes. `pytest --full -rP` shows each build's resources.

NVIDIA's builds are also launched, into a mock driver.

On SM100 with Triton 3.9.0, absorbed MLA spills about 200 bytes a thread with an FP8 cache, and 40 with 32 keys a tile.
"""

import re
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import product
from math import ceil
from unittest.mock import patch

import pytest
import torch
from gpu.rig import ARCHITECTURES, Gpu, layer_of, spec_of, step_of

from fuseplane import ops
from fuseplane_gpu.triton_kernels.attention import LEAST_SPLIT
from support.building import (
    assert_builds_fit,
    building_and_launching,
    dumped,
    noting_launches,
)
from support.evidence import COMPILED
from support.tilings import every_tiling

LAYERS = {
    "Llama 8B": layer_of(32, 8, 128),
    "Llama 70B": layer_of(64, 8, 128),
    "Qwen3-30B-A3B": layer_of(32, 4, 128),
    "GPT-OSS": layer_of(64, 8, 64),
    "DeepSeek-V3": layer_of(128, 1, 576, latent_size=512, expanded_size=256),
}
LLAMA, GPT_OSS, DEEPSEEK = (LAYERS[name] for name in ("Llama 8B", "GPT-OSS", "DeepSeek-V3"))
CONTEXT = 40960  # the longest that all of them have
# As (sequences, tokens of each): decode steps, and chunks of a prompt.
STEPS = [(count, 1) for count in (1, 16, 64, 256)] + [(1, count) for count in (16, 64, 256, 2048)]
MATRIX_KERNELS = {"attention_kernel", "head_matmul_kernel", "expand_kernel"}
WIDEST = {"sm80": "mma.sync", "sm90": "wgmma.mma_async", "sm100": "tcgen05.mma", "gfx942": "v_mfma", "gfx950": "v_mfma"}
MFMA_SHAPES = {"gfx942": ("32x32x8", "16x16x16"), "gfx950": ("32x32x16", "16x16x32")}  # the two with the full rate
empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")


def planned(gpu, layer, num_seqs=1, num_tokens=1, dtype=torch.bfloat16, fp8=False):
    """A cache of 8 GiB, in a step whose contexts are all as long as they can be."""
    spec = spec_of([layer], dtype, max_seqs=256, max_context=CONTEXT, fp8=fp8)
    kv_cache = gpu.cache(spec)
    kv_cache.allocate(2**33 // kv_cache.bytes_per_block, 0)
    chunks, tables = [(0, num_tokens)] * num_seqs, [[0] * ceil(num_tokens / 16)] * num_seqs
    host = step_of(replace(spec, max_context=num_tokens, max_seqs=num_seqs), chunks, tables)
    host.context_lens[:] = CONTEXT
    tensors = {name: getattr(host, name).to("meta") for name in ("slots", "query_starts", "context_lens")}
    kv_cache.plan(replace(host, host=host, block_tables=empty(256, CONTEXT // 16, dtype=torch.int32), **tensors))
    return kv_cache


def attend(gpu, layer, num_seqs, num_tokens, variant=None, **settings):
    kv_cache, heads = planned(gpu, layer, num_seqs, num_tokens, **settings), layer.num_heads
    args = {"cache": kv_cache, "layer": layer, "written": empty(0, 0)}
    if variant:
        args |= {"scheme": (scheme := gpu.scheme(variant)), "scale": gpu.static_scale(scheme, 1.0)}
    width = heads * (192 if layer.latent_size else layer.head_size)
    query = empty(num_seqs * num_tokens, width, dtype=kv_cache.spec.dtype)
    sinks = empty(heads) if layer.head_size == GPT_OSS.head_size else None
    if layer.latent_size:
        args |= {"key_weight": empty(heads, 512, 128), "value_weight": empty(heads, 128, 512)}
        gpu.run(ops.expanded_attention_quant if variant else ops.expanded_attention, query=query, **args)
    elif variant:
        gpu.run(ops.attention_quant, query=query, sinks=sinks, **args)
    else:
        kv_cache.attend(layer, query, sinks)
    return kv_cache


@cache
def offered_tilings():
    """The problems of all these models on all GPUs, each with every candidate."""
    found = []
    for gpu in (Gpu(architecture, "meta", []) for architecture in WIDEST):
        with noting_launches():
            for layer, step in product(LAYERS.values(), STEPS):
                attend(gpu, layer, *step)
        found += [(problem, one) for problem, ones in gpu.runtime.tilings.offered.items() for one in ones]
    return found


def each_tiling(runtime, *kinds):
    """For the interpreter: a small shape's launches take, in turn, each tiling that real shapes of a kind are offered.

    A kind is a pattern for problems. Warps, stages and waves are left out, for only a GPU tells those apart.
    """
    for kind in kinds:
        problems = [(problem, one) for problem, one in offered_tilings() if re.search(kind, problem)]
        family, distinct = problems[0][0].partition(":")[0], {_sides(one): one for _, one in problems}
        assert len(distinct) > 1

        def choose(problem, candidates, tiling):
            return tiling if problem.startswith(family) else candidates[0]  # noqa: B023

        for tiling in distinct.values():
            with patch.object(runtime.tilings, "choose", partial(choose, tiling=tiling)):
                yield


def _sides(tiling):
    return tuple(size for name, size in vars(tiling).items() if name not in ("num_warps", "num_stages", "waves"))


def attention_launches(gpu, layer, num_seqs, num_tokens):
    """What they need must be in the memory plan."""
    with noting_launches() as launches:
        kv_cache = attend(gpu, layer, num_seqs, num_tokens)
    attending = [one for one in launches if one.kernel == "attention_kernel"]
    assert attending
    for launch in attending:
        (num_tiles, num_heads, num_splits), form, results = launch.grid, launch.args["FORM"], launch.args["partial"]
        scratch = [*results[:3], *(launch.args["pages"][:2] if form.block_size is None else ())]
        assert sum(one.nbytes for one in scratch) <= kv_cache.scratch_bytes
        assert num_splits == 1 or not form.merging or num_tiles * num_heads <= len(results.arrivals)
    return attending


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "architecture", [pytest.param(one, marks=pytest.mark.slow) if one != "sm90" else one for one in ARCHITECTURES]
)
def test_a_long_context_gives_every_multiprocessor_a_program(architecture, name):
    """On one GPU, and on one of eight. Only tiles that have rows count, and splits that have keys."""
    gpu, whole = Gpu(architecture, "meta", []), LAYERS[name]
    for num_ranks in (1, 8):
        layer = replace(
            whole, num_heads=whole.num_heads // num_ranks, num_kv_heads=ceil(whole.num_kv_heads / num_ranks)
        )
        counts = []
        for num_seqs, num_tokens in STEPS:
            programs = []
            for launch in attention_launches(gpu, layer, num_seqs, num_tokens):
                form, (_, num_heads, num_splits) = launch.args["FORM"], launch.grid
                rows = num_tokens * launch.args["heads"].group
                assert form.height >= min(rows, 64)  # so DeepSeek-V3's 128 heads read the cache twice
                splits = min(num_splits, (CONTEXT - num_tokens) // form.least_split + 1)
                programs.append(num_seqs * ceil(rows / form.height) * num_heads * splits)
            counts.append(min(programs))
        print(f"{architecture}, {name} on {num_ranks}: {counts} programs")
        # A rank with one KV head has 160 splits of this context, which is fewer than AMD's compute units.
        wanted = gpu.device.num_processors
        assert min(counts) >= (wanted if num_ranks == 1 else min(wanted, CONTEXT // LEAST_SPLIT))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", WIDEST)
def test_the_memory_plan_holds_every_tilings_splits(architecture):
    gpu = Gpu(architecture, "meta", [])
    for _ in every_tiling(gpu.runtime):
        for layer, step in product((LLAMA, DEEPSEEK), STEPS):
            attention_launches(gpu, layer, *step)


@contextmanager
def built(architecture, wide=()):
    """Every build inside must fit the GPU. The kernels in `wide` have at least 64 rows."""
    with building_and_launching(architecture) as builds:
        yield builds
    assert_builds_fit(builds, architecture, MATRIX_KERNELS)
    for build in builds:
        if build.kernel in wide:
            assert build.matrix_instructions == {WIDEST[architecture]}, build
            assert not build.spilled_bytes, build
            if shapes := MFMA_SHAPES.get(architecture):
                assert {shapes[0]} <= set(re.findall(r"v_mfma_f32_(\d+x\d+x\d+)", build.assembly)) <= {*shapes}, build


@pytest.mark.slow
@pytest.mark.parametrize("architecture", WIDEST)  # SM89 has SM80's tilings and instructions
def test_from_64_rows_the_widest_instruction_is_used_and_nothing_spills(architecture):
    """The rows of attention are the queries that share keys, and those of MLA's matmuls are tokens."""
    gpu = Gpu(architecture, "meta", [])
    with built(architecture, wide=MATRIX_KERNELS):
        for layer, (num_seqs, num_tokens) in product(LAYERS.values(), STEPS):
            if num_tokens * (num_seqs if layer.latent_size else layer.num_heads // layer.num_kv_heads) >= 64:
                attend(gpu, layer, num_seqs, num_tokens)
    with built(architecture, wide={"attention_kernel"}):  # one token has 128 rows
        for step in (one for one in STEPS if max(one) < 64):
            attend(gpu, DEEPSEEK, *step)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", WIDEST)
def test_every_tiling_builds(architecture):
    gpu = Gpu(architecture, "meta", [])
    with built(architecture):
        for _ in every_tiling(gpu.runtime):
            for layer, step in product((LLAMA, DEEPSEEK), STEPS):
                attend(gpu, layer, *step)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm80", "sm90", "gfx942"])
def test_gemmas_wide_heads_build(architecture):
    """Gemma 4's sliding layers in decode, and its global ones on a prompt."""
    gpu = Gpu(architecture, "meta", [])
    with built(architecture):
        for layer, num_tokens in ((layer_of(32, 16, 256, window=1024), 1), (layer_of(32, 4, 512), 2048)):
            attention_launches(gpu, layer, 1, num_tokens)
            attend(gpu, layer, 1, num_tokens)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_options_and_fusions_build(architecture, checked):
    gpu = Gpu(architecture, "meta", checked[COMPILED])
    static = ["fp8_static"] * bool(gpu.device.fp8)
    variants = static if "gfx" in architecture else static + ["fp8_group"] * len(static) + ["nvfp4"] * gpu.device.nvfp4
    widths = {"query_latent": 128 * 128, "query_rope": 128 * 64, "latent": 512, "key_rope": 64}
    rotation = {"positions": empty(1, dtype=torch.int32), "cos_sin": empty(8192, 64, dtype=torch.float32)}
    rotation |= {"head_size": 64, "interleaved": True, "num_heads": 128, "layer": DEEPSEEK}
    with built(architecture):
        layer = replace(GPT_OSS, window=128, softcap=30.0)  # every option at once, in the other 16-bit type
        attend(gpu, layer, 1, 1, *static, dtype=torch.float16, fp8=True)
        inputs = {name: empty(1, width) for name, width in widths.items()}
        gpu.run(ops.rope_concat_write_latent, cache=planned(gpu, DEEPSEEK), **inputs, **rotation)
        for variant in variants:
            attend(gpu, DEEPSEEK, 1, 1, variant)
        if variants:
            attend(gpu, DEEPSEEK, 1, 2048, variants[-1])


@pytest.mark.slow
def test_decode_keeps_two_tiles_in_flight_and_loads_fp8_16_bytes_at_a_time():
    gpu = Gpu("sm90", "meta", [])
    with built("sm90") as builds:
        for fp8 in (False, True):
            attend(gpu, LLAMA, 1, 1, fp8=fp8)
    assert builds[0].shared_bytes >= 2 * 64 * (128 + 128) * 2
    for build in builds:
        instructions = set(re.findall(r"\bLD[GS]\S*", dumped(build.binary, "-sass")))
        assert {one for one in instructions if one.startswith("LDGSTS")} == {"LDGSTS.E.BYPASS.128"}
        assert not any(one.endswith("U8") for one in instructions)
