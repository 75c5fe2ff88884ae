"""The grids and builds of GEMMs and experts, at real models' shapes. `pytest --full -rP` shows the counts.

NVIDIA's builds are also launched, into a mock driver.

Experts are chosen at random. If a step's tokens all chose the same ones, fewer programs would have work.
"""

import re
from dataclasses import replace
from functools import cache, partial
from math import ceil
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from gpu.fake_gpu import fake_gpu
from gpu.rig import ARCHITECTURES, Gpu, random_part

from fuseplane import LLM, ops
from fuseplane.backend import LinearWeight, QuantScheme, WeightScheme
from fuseplane.loading.gguf.blocks import TYPES
from fuseplane.reference.linear import ReferenceLinear
from fuseplane_gpu.runtime import GpuRuntime
from fuseplane_gpu.triton_kernels import linear
from fuseplane_gpu.triton_kernels.device import gemm
from fuseplane_gpu.triton_kernels.experts import group
from fuseplane_gpu.triton_kernels.tiles import Tiling
from support.building import (
    SHARED_KIB,
    Launch,
    building_and_launching,
    dumped,
    noting_launches,
)
from support.native import activations, assert_rounding_apart
from support.plans import write_config
from support.tilings import every_tiling

SCHEMES = {
    "BF16": None,
    "int4": WeightScheme("int4", 128, scale_dtype="float16"),
    "block FP8": WeightScheme("fp8", 128, 128, activations=QuantScheme("fp8", "group", 128)),
    "MXFP4": WeightScheme("mxfp4", 32, scale_dtype="bfloat16"),
}


class Model(NamedTuple):
    schemes: tuple[str, ...]  # in which it is published
    hidden: int
    vocabulary: int
    linears: list[tuple[int, int]]  # inputs and outputs
    experts: tuple[int, int, int] | None = None  # their number, how many a token chooses, and their inner size


MODELS = {
    "Llama 8B": Model(("int4", "block FP8"), 4096, 128256, [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]),
    "Llama 70B": Model(
        ("int4", "block FP8"), 8192, 128256, [(8192, 10240), (8192, 8192), (8192, 57344), (28672, 8192)]
    ),
    "Qwen3-30B-A3B": Model(("BF16", "int4", "block FP8"), 2048, 151936, [(2048, 5120), (4096, 2048)], (128, 8, 768)),
    "DeepSeek-V3": Model(
        ("block FP8",),
        7168,
        129280,
        [(7168, 2112), (1536, 24576), (16384, 7168), (7168, 36864), (18432, 7168), (7168, 4096), (2048, 7168)],
        (256, 8, 2048),
    ),
    "GPT-OSS": Model(("MXFP4",), 2880, 201088, [], (32, 4, 2880)),  # its other layers are in BF16, on the BLAS
}
TOKENS = (1, 16, 64, 256, 2048)
WIDEST = {"sm80": "mma.sync", "sm89": "mma.sync", "sm90": "wgmma.mma_async", "sm100": "tcgen05.mma"}
empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")


class Case(NamedTuple):
    model: str
    scheme: str
    role: str
    tokens: int
    launch: Launch


def spec_of(scheme, depth, width, role="linear", num_experts=0):
    has_bias = scheme == SCHEMES["MXFP4"]  # as in GPT-OSS
    return LinearWeight(
        ("w",), (width,), depth, torch.bfloat16, has_bias=has_bias, scheme=scheme, role=role, num_experts=num_experts
    )


def packed(gpu, spec):
    with torch.device("meta"):
        part = random_part(spec.scheme, spec.out_features, spec.in_features, spec.dtype, spec.has_bias)
    return gpu.pack(spec, [part] * max(spec.num_experts, 1))


def weights_of(model):
    """Those that run on our GEMMs, each with its scheme's name and the rows that it gets for a token."""
    if model.experts:
        count, top_k, inner = model.experts
        for name in model.schemes:
            for shape in ((model.hidden, 2 * inner), (inner, model.hidden)):
                yield name, spec_of(SCHEMES[name], *shape, "expert", count), top_k
        yield "BF16", spec_of(None, model.hidden, count, "router"), 1
    yield "BF16", spec_of(None, model.hidden, model.vocabulary, "head"), 1
    for name in model.schemes:
        if SCHEMES[name]:
            yield from ((name, spec_of(SCHEMES[name], *shape), 1) for shape in model.linears)


def gemm_on(weight, x, chosen):
    """The GEMM as a function of nothing."""
    spec = weight.spec
    if spec.num_experts:
        return partial(weight.matmul, x, group(chosen, spec.num_experts), chosen.shape[1])
    if scheme := weight.activations:
        scales = x.new_empty(len(x), spec.in_features // scheme.group_size, dtype=torch.float32)
        return partial(
            weight.on_quantized, x.new_empty(x.shape, dtype=weight.weights.codes.dtype), scales, None, x.dtype
        )
    return partial(weight, x, x.dtype if spec.scheme else torch.float32)


@cache
def cases_of(architecture, is_invariant=False):
    """The launches of every candidate. Experts come first, for their kernel takes more registers."""
    gpu, cases = Gpu(architecture, "meta", []), []
    gpu.runtime.settings = SimpleNamespace(batch_invariant=is_invariant)
    for model_name, model in MODELS.items():
        for name, spec, top_k in weights_of(model):
            weight = packed(gpu, spec)
            for tokens in TOKENS:
                with noting_launches() as launches:
                    run = gemm_on(weight, empty(tokens, spec.in_features), empty(tokens, top_k, dtype=torch.int32))
                    for _ in every_tiling(gpu.runtime):
                        run()
                ours = (one for one in launches if hasattr(gemm, one.kernel))
                cases += [Case(model_name, name, spec.role, tokens, one) for one in ours]
    return sorted(cases, key=lambda case: case.role != "expert")


@cache
def rows_by_expert(model, tokens):
    """Each token chooses at random."""
    count, top_k, _ = MODELS[model].experts
    scores = torch.rand(tokens, count, generator=torch.Generator().manual_seed(0))
    return scores.topk(top_k).indices.flatten().bincount().tolist()


def working_programs(case):
    """Only tiles that have rows count, and splits that have a step."""
    args, tile = case.launch.args, case.launch.args["FORM"].tile
    rows = rows_by_expert(case.model, case.tokens) if case.role == "expert" else [case.tokens]
    tiles = sum(ceil(count / tile.rows) for count in rows) * ceil(args["out"].width / tile.columns)
    assert tiles <= case.launch.grid[0]
    return tiles * min(case.launch.grid[1], ceil(args["weight"].depth / tile.depth))


@pytest.mark.parametrize(
    "architecture",
    [one if one in ("sm90", "gfx942") else pytest.param(one, marks=pytest.mark.slow) for one in ARCHITECTURES],
)
def test_every_candidate_fills_the_gpu_within_the_scratch_memory(architecture):
    """A router's weight is too small for that in decode, and is spread as far as its depth allows."""
    num_processors, counts, scratch = Gpu(architecture, "meta", []).device.num_processors, {}, []
    for case in cases_of(architecture):
        args = case.launch.args
        if case.launch.kernel == "dequantize_kernel":
            scratch.append(args["out"].data.untyped_storage().nbytes())
            count = case.launch.num_programs
        else:
            scratch.append(args["splits"].sums.nbytes)
            count = working_programs(case)
            assert case.launch.grid[1] == 1 or case.launch.grid[0] <= len(args["splits"].counters), case
        assert count >= (16 if case.role == "router" else num_processors), case
        counts[case.role] = min(count, counts.get(case.role, count))
    print(f"{architecture} has {num_processors} multiprocessors; the fewest working programs: {counts}")
    assert max(scratch) <= GpuRuntime.scratch_bytes
    assert len({(case.model, case.tokens) for case in cases_of(architecture)}) == len(MODELS) * len(TOKENS)


@pytest.mark.slow
def test_the_memory_plan_has_the_scratch_of_eager_steps_and_of_graphs(tmp_path, monkeypatch):
    model, scratch, steps = write_config(tmp_path, "Llama", "16", num_hidden_layers=1), GpuRuntime.scratch_bytes, []
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "without": ["flashinfer"], "swap_space": 0}
    for size in (scratch, 2 * scratch):
        monkeypatch.setattr(GpuRuntime, "scratch_bytes", size)
        with fake_gpu():
            llm = LLM(model, platform="cuda", max_num_seqs=2, max_num_batched_tokens=2, **settings)
            steps.append(llm.engine.core.memory.step_bytes)
            llm.close()
    assert steps[1] - steps[0] == 2 * scratch


def test_the_tiles_of_experts_follow_their_rows():
    """The tuner is offered shorter ones too. At 2,048 tokens, an expert of these models has 64 to 256 rows."""
    tallest = {}
    for case in cases_of("sm90"):
        if case.role == "expert":
            tallest.setdefault((case.model, case.scheme, case.tokens), case.launch.args["FORM"].tile.rows)
    for (model, _, tokens), height in tallest.items():
        rows = [count for count in rows_by_expert(model, tokens) if count]
        mean = sum(rows) / len(rows)
        assert min(mean, 64) <= height <= max(16, 2 * mean), (model, tokens)


def distinct(cases, *more):
    """The first case of each scheme and tiling, and of each value of the launch's attributes `more`."""
    found = {}
    for case in cases:
        key = case.scheme, case.launch.args["FORM"], *(getattr(case.launch, name) for name in more)
        found.setdefault(key, case)
    return found.values()


def built(architecture, launch):
    kernel = getattr(gemm, launch.kernel)
    options = {name: value for name, value in launch.args.items() if name not in kernel.arg_names}
    with building_and_launching(architecture) as builds:
        kernel[launch.grid](*(launch.args[name] for name in kernel.arg_names), **options)
    return builds[0]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_candidate_builds_on_the_widest_instruction_without_spills(architecture):
    """A tiling that both kernels offer is built for both on SM90, and elsewhere for the experts.

    One that only `batch_invariant` takes may spill, for that setting has no target for speed.
    """
    cases = distinct(cases_of(architecture) + cases_of(architecture, True), *["kernel"] * (architecture == "sm90"))
    faults, candidates = [], {(case.scheme, case.launch.args["FORM"]) for case in cases_of(architecture)}
    for case in cases:
        if architecture == "sm89" and case.scheme != "block FP8":  # the others have SM80's tilings and instructions
            continue
        build, form = built(architecture, case.launch), case.launch.args["FORM"]
        print(
            f"{architecture} {build.kernel} {case.scheme} {form.tile} in {form.num_stages} stages: "
            f"{build.shared_bytes} B shared, {build.registers} registers, {build.spilled_bytes} B spilled"
        )
        widest = set() if build.kernel == "dequantize_kernel" else {WIDEST.get(architecture, "v_mfma")}
        fits = build.shared_bytes <= SHARED_KIB[architecture] << 10
        spills = build.spilled_bytes and (case.scheme, form) in candidates
        if not fits or spills or build.matrix_instructions != widest:
            faults.append((case.scheme, form.tile, build))
    assert not faults


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "name", "tokens"),
    [("sm90", "Q4_K", 1), ("sm90", "Q6_K", 256), ("sm80", "Q5_K", 16), ("gfx942", "IQ4_XS", 1)],
)
def test_gguf_types_build_without_spills(architecture, name, tokens):
    weight = packed(Gpu(architecture, "meta", []), spec_of(TYPES[name].scheme, 4096, 6144))
    with noting_launches() as launches:
        weight(empty(tokens, 4096), torch.bfloat16)
    build = built(architecture, launches[0])
    print(f"{build.shared_bytes} B shared, {build.registers} registers")
    assert build.shared_bytes <= SHARED_KIB[architecture] << 10 and not build.spilled_bytes
    assert build.matrix_instructions == {WIDEST.get(architecture, "v_mfma")}


@pytest.mark.slow
def test_every_candidate_tile_agrees_with_the_reference(gpu_of, monkeypatch):
    """On a weight that is a little larger than the tile, in one split and in two. Stages mean nothing here."""
    forms = {}
    for architecture in ARCHITECTURES:
        for case in distinct(cases_of(architecture), "kernel"):
            if case.launch.kernel != "dequantize_kernel":  # test_linear.py has it
                form = replace(case.launch.args["FORM"], num_stages=2)
                forms.setdefault((form, case.launch.kernel), (architecture, case))
    for (form, _), (architecture, case) in forms.items():
        gpu, is_expert = gpu_of(architecture), case.role == "expert"
        tilings = tuple(Tiling(form.tile, form.num_stages, count) for count in (1, 2))
        monkeypatch.setattr(linear, "gemm_tilings", lambda *_, tilings=tilings: tilings)
        spec = spec_of(SCHEMES[case.scheme], 288, form.tile.columns + 4, case.role, int(is_expert))
        parts = [random_part(spec.scheme, spec.out_features, 288, spec.dtype, spec.has_bias)]
        ours, x = gpu.pack(spec, parts), activations(min(form.tile.rows + 3, 128), 288, spec.dtype)
        weights = ours, ReferenceLinear(spec, parts, gpu.runtime, ours.activations)
        if is_expert:
            run, reference = (partial(one.expert, 0, x) for one in weights)
        elif ours.activations:
            quantized = ops.quantize(x, ours.activations)
            run, reference = (partial(one.on_quantized, *quantized, None, x.dtype) for one in weights)
        else:
            run, reference = (partial(one, x, x.dtype if spec.scheme else torch.float32) for one in weights)
        for _ in every_tiling(gpu.runtime):
            assert_rounding_apart(run(), reference())


def main_loop(cubin):
    """The instructions of the shortest loop that has a matrix instruction."""
    code = re.findall(r"^\s+/\*(\w+)\*/\s+(.*?);", dumped(cubin, "-sass"), re.MULTILINE)
    places = {int(address, 16): index for index, (address, _) in enumerate(code)}
    jumps = ((index, re.search(r"\bBRA\b.*(0x\w+)", text)) for index, (_, text) in enumerate(code))
    loops = ([text for _, text in code[places[int(jump[1], 16)] : end + 1]] for end, jump in jumps if jump)
    return min((loop for loop in loops if any("MMA" in text for text in loop)), key=len)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scheme", "most"),
    [
        ("int4", SCHEMES["int4"], 130),
        ("int4 with zero points", replace(SCHEMES["int4"], has_zeros=True), 130),
        ("MXFP4", SCHEMES["MXFP4"], 140),
    ],
)
def test_instructions_that_decode_2_kib_on_sm90(name, scheme, most):
    """All that a thread runs in the main loop, in a program of four warps, for each 2 KiB of codes that it reads."""
    weight = packed(Gpu("sm90", "meta", []), spec_of(scheme, 4096, 6144))
    with noting_launches() as launches:
        weight(empty(1, 4096), torch.bfloat16)
    (launch,) = launches
    tile = launch.args["FORM"].tile
    assert launch.args["num_warps"] == 4
    count = len(main_loop(built("sm90", launch).binary)) * 2048 / (tile.columns * tile.depth / 2)
    print(f"{name}: {count:.0f} instructions for 2 KiB")
    assert 32 <= count <= most  # a thread has 16 pairs of codes, and each takes at least a mask and a float operation
