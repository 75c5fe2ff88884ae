"""The recurrent layers' grids and builds at real models' shapes. `pytest --full -rP` shows each build's resources.

These builds are in BF16. With Triton 3.9.0, the FP16 chunk kernel for sm80 spills up to 32 bytes a thread.
"""

from functools import partial

import pytest
import torch
from gpu.rig import Gpu

from fuseplane import ops
from fuseplane.backend import StateLayer, States
from support.building import SHARED_KIB, building, building_and_launching, noting_launches
from support.evidence import COMPILED

ARCHITECTURES = ("sm80", "sm90", "sm100", "gfx942")
MATRIX_KERNELS = {"scan_prepare_kernel", "scan_chunks_kernel"}
floats, integers = (partial(torch.empty, dtype=one, device="meta") for one in (torch.float32, torch.int32))


def state(shape, dtype):
    layer = StateLayer(0, shape, dtype)
    pool = torch.empty(1056, 24 * layer.end, dtype=torch.uint8, device="meta")
    return {"layer": layer, "states": States(pool, integers(256), integers(2048), integers(257), integers(1))}


def convolve(gpu, x, taps, bias=None, activates=True):
    weight, kept = x.new_empty(x.shape[1], 1, taps), state((taps - 1, x.shape[1]), x.dtype)
    return gpu.run(ops.causal_conv, x=x, weight=weight, bias=bias, activates=activates, **kept)


def qwen3_5(gpu, empty, tokens, heads=32):
    """The 9B and 35B-A3B models. The 0.8B one has 16 heads."""
    qkv, gate, beta, dt = empty(tokens, 4096 + 258 * heads).split([4096 + 128 * heads, 128 * heads, heads, heads], 1)
    query, key, value = convolve(gpu, qkv, 4).split([2048, 2048, 128 * heads], 1)
    args = {"dt": dt, "beta": beta, "a_log": floats(heads), "dt_bias": floats(heads)}
    x = gpu.run(
        ops.gated_delta_rule, query=query, key=key, value=value, **args, **state((heads, 128, 128), torch.float32)
    )
    gpu.run(ops.gated_rms_norm, x=x, gate=gate, weight=empty(128), eps=1e-6, size=128, gates_first=False)
    gpu.run(ops.sigmoid_gate, x=x, gate=gate)


def nemotron_h(gpu, empty, tokens):
    """Nemotron 3 Nano."""
    gate, xbc, dt = empty(tokens, 10304).split([4096, 6144, 64], 1)
    x, b, c = convolve(gpu, xbc, 4, empty(6144)).split([4096, 1024, 1024], 1)
    args = {name: floats(64) for name in ("a_log", "dt_bias", "d")} | state((64, 128, 64), torch.float32)
    x = gpu.run(ops.mamba2_scan, x=x, b=b, c=c, dt=dt, dt_limits=(0.0, 1e308), **args)
    gpu.run(ops.gated_rms_norm, x=x, gate=gate, weight=empty(4096), eps=1e-5, size=512, gates_first=True)
    gpu.run(ops.relu_squared, x=empty(tokens, 3712))


def lfm2(gpu, empty, tokens):
    b, _, x = empty(tokens, 3 * 2048).chunk(3, 1)
    convolve(gpu, gpu.run(ops.multiply, x=b, y=x), 3, activates=False)


def others(gpu, empty, tokens):
    """Gemma's and Ministral 3's."""
    gpu.run(ops.gelu_and_mul, x=empty(tokens, 2 * 21504))
    gpu.run(ops.scale, x=floats(tokens, 262144), factor=1.0, cap=30.0)
    gpu.run(ops.scale_by_expert, weights=floats(tokens, 8), chosen=integers(tokens, 8), factors=floats(128))
    gpu.run(ops.scale_by_position, x=empty(tokens, 4096), positions=integers(tokens), beta=0.1, period=16384)


def in_type(dtype):
    return partial(torch.empty, dtype=dtype, device="meta")


@pytest.mark.parametrize("model", [qwen3_5, partial(qwen3_5, heads=16), nemotron_h])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_one_sequence_spreads_over_the_gpu(architecture, model):
    """A program has at least 16 columns of a head, so the smallest model has 128 programs."""
    gpu = Gpu(architecture, "meta", [])
    for tokens, kernels in ((1, {"scan_step_kernel"}), (2048, {"scan_step_kernel", *MATRIX_KERNELS})):
        with noting_launches() as launches:
            model(gpu, in_type(torch.bfloat16), tokens)
        scans = {one.kernel: one for one in launches if one.kernel.startswith("scan")}
        assert scans.keys() == kernels
        for launch in scans.values():
            programs = launch.num_programs if launch.kernel == "scan_prepare_kernel" else launch.grid[0]
            assert programs >= min(gpu.device.num_processors, 128)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_build_without_spills(architecture, checked):
    with building_and_launching(architecture) as builds:
        for model in (qwen3_5, nemotron_h, lfm2, others):
            model(Gpu(architecture, "meta", checked[COMPILED]), in_type(torch.bfloat16), 2048)
    for build in builds:
        print(
            f"{architecture} {build.kernel}: {build.shared_bytes} B shared, {build.registers} registers, "
            f"{build.spilled_bytes} B spilled, {' '.join(sorted(build.matrix_instructions)) or 'no matrix unit'}"
        )
    assert {build.kernel for build in builds if build.matrix_instructions} == MATRIX_KERNELS
    for build in builds:
        assert build.shared_bytes <= SHARED_KIB[architecture] << 10 and not build.spilled_bytes, build


@pytest.mark.slow
def test_float16_builds_within_the_least_shared_memory():
    with building("gfx942") as builds:
        qwen3_5(Gpu("gfx942", "meta", []), in_type(torch.float16), 2048)
    assert {build.kernel for build in builds if build.matrix_instructions} == MATRIX_KERNELS
    assert max(build.shared_bytes for build in builds) <= SHARED_KIB["gfx942"] << 10
