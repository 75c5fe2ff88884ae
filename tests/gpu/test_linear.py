"""Linear layers and experts, interpreted, against the reference on the same tensors."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from gpu.rig import Gpu, assert_same_bits, random_part

from fuseplane import ops
from fuseplane.backend import LinearWeight, QuantScheme, WeightScheme
from fuseplane.loading.gguf.blocks import TYPES
from fuseplane.reference.linear import ReferenceLinear
from fuseplane_gpu.runtime import GpuRuntime
from fuseplane_gpu.triton_kernels.experts import group
from fuseplane_gpu.triton_kernels.linear import Dequantized
from support.native import activations, assert_rounding_apart
from support.tilings import every_tiling

WEIGHT_ONLY = {
    "int4": WeightScheme("int4", 32, scale_dtype="bfloat16"),
    "int4 rows with zeros": WeightScheme("int4", has_zeros=True),
    "int4 with a short last group": WeightScheme("int4", 128, scale_dtype="float16", has_zeros=True),
    "int4 groups of 40": WeightScheme("int4", 40, has_zeros=True),
    "int4 act-order": WeightScheme("int4", 32, has_zeros=True, act_order=True),
    "int8 rows": WeightScheme("int8"),
    "int8 groups with zeros": WeightScheme("int8", 64, scale_dtype="float16", has_zeros=True),
    "fp8 projections": WeightScheme("fp8", scale_rows=None),
    "fp8 blocks": WeightScheme("fp8", 128, 128),
    "nvfp4": WeightScheme("nvfp4", 16, scale_dtype="bfloat16"),
    "mxfp4": WeightScheme("mxfp4", 32, scale_dtype="bfloat16"),
    **{name: TYPES[name].scheme for name in ("Q4_1", "Q5_0", "Q5_K", "Q6_K", "IQ4_XS")},
    "uint5 rows with subgroups": WeightScheme("uint5", subgroup_size=32),
    "uint6 with column scales": WeightScheme("uint6", 32, has_column_scales=True),
}
BOTH_SIDES = {
    "fp8 static": WeightScheme("fp8", scale_rows=None, activations=QuantScheme("fp8", "static")),
    "fp8 token": WeightScheme("fp8", activations=QuantScheme("fp8", "token")),
    "fp8 blocks of 128": WeightScheme("fp8", 128, 128, activations=QuantScheme("fp8", "group", 128)),
    "fp8 blocks of 64": WeightScheme("fp8", 64, 64, activations=QuantScheme("fp8", "group", 64)),
    "int8 static": WeightScheme("int8", activations=QuantScheme("int8", "static")),
    "int8 token": WeightScheme("int8", activations=QuantScheme("int8", "token")),
    "int8 token on groups": WeightScheme("int8", 96, activations=QuantScheme("int8", "token")),
}
SCHEMES = {"dense": None} | WEIGHT_ONLY | BOTH_SIDES
DECODED_IN_FLOAT16 = ("int4", "int4 with a short last group", "nvfp4", "mxfp4")
SHAPES = [(3, 288, (17, 3, 45)), (70, 160, (132,)), (0, 64, (5,))]  # rows, depth and widths


def on_gpus(names):
    """FP8 is held in three ways: as bytes, as e4m3fn and as e4m3fnuz. gfx942 also has no BF16 pairs."""
    for name in names:
        fp8_gpus = ("sm90", "gfx942") if name in BOTH_SIDES else ("sm80", "sm90", "gfx942")
        others = ("sm80", "gfx942") if name in DECODED_IN_FLOAT16 else ("sm80",)
        yield from ((architecture, name) for architecture in (fp8_gpus if "fp8" in name else others))


def spec_for(scheme, dtype, depth, widths, **more):
    widths = (sum(widths),) if scheme and scheme.act_order else widths
    return LinearWeight(tuple(map(str, range(len(widths)))), widths, depth, dtype, scheme=scheme, **more)


def both(gpu, spec, name):
    kernel = gpu.linear_for(spec)
    assert kernel.name == name
    parts = [
        random_part(spec.scheme, width, spec.in_features, spec.dtype, spec.has_bias) for _, width in spec.modules()
    ]
    count = len(spec.names)  # merged projections share their column scales
    parts = [replace(one, column_scales=parts[index // count * count].column_scales) for index, one in enumerate(parts)]
    return gpu.pack(spec, iter(parts)), ReferenceLinear(spec, parts, gpu.runtime, kernel.consumes(spec))


def assert_same_quantized_gemm(gpu, spec, name, rows):
    (ours, reference), scheme = both(gpu, spec, name), gpu.linear_for(spec).consumes(spec)
    scale = gpu.static_scale(scheme, 0.03)
    codes, scales = ops.quantize(activations(rows, spec.in_features, spec.dtype), scheme, scale)
    assert_rounding_apart(*(one.on_quantized(codes, scales, scale, spec.dtype) for one in (ours, reference)))


@pytest.mark.parametrize(("architecture", "name"), list(on_gpus(WEIGHT_ONLY)))
def test_weight_only(gpu_of, dtype, architecture, name):
    for rows, depth, widths in SHAPES:
        spec = spec_for(SCHEMES[name], dtype, depth, widths, has_bias=len(widths) > 1)
        x, weights = activations(rows, depth, dtype), both(gpu_of(architecture), spec, "triton_weight_only_linear")
        assert_rounding_apart(*(ops.linear(x, weight) for weight in weights))


@pytest.mark.parametrize(("architecture", "name"), list(on_gpus(["dense", *WEIGHT_ONLY])))
def test_every_code_of_an_embedding_decodes_to_its_value(gpu_of, dtype, architecture, name):
    spec = spec_for(SCHEMES[name], dtype, 544, (9,), role="embedding")
    weights = both(gpu_of(architecture), spec, "triton_weight_only_linear" if spec.scheme else "torch_linear")
    for ids in ([8, 0, 3, 3, 7], []):
        actual, expected = (ops.embedding(torch.tensor(ids, dtype=torch.int32), weight) for weight in weights)
        assert_rounding_apart(actual, expected)
        assert (actual != expected).sum() <= 0.002 * actual.numel()


def test_dense_weights_and_float32_logits(gpu_of, launched, dtype):
    for rows, depth, widths in [*SHAPES, (2, 77, (9,))]:
        x = activations(rows, depth, dtype)
        weights = both(gpu_of("sm80"), spec_for(None, dtype, depth, widths, has_bias=True), "torch_linear")
        for out_dtype in (dtype, torch.float32):
            assert_rounding_apart(*(ops.linear(x, weight, out_dtype) for weight in weights))
    assert launched == ["linear_kernel"] * 4


@pytest.mark.parametrize(("architecture", "name"), list(on_gpus(BOTH_SIDES)))
def test_codes_on_both_sides(gpu_of, dtype, architecture, name):
    kernel = "triton_fp8_block_linear" if "fp8" in name else "triton_int8_linear"
    for rows, depth, widths in [*SHAPES, (2, 77, (9,))]:
        spec = spec_for(SCHEMES[name], dtype, depth, widths, has_bias=len(widths) > 1)
        assert_same_quantized_gemm(gpu_of(architecture), spec, kernel, rows)


@pytest.mark.parametrize(("architecture", "name"), list(on_gpus(["fp8 static", "fp8 token"])))
@pytest.mark.parametrize("widths", [(48,), (32, 16, 16)], ids=["alone", "merged"])
def test_scaled_mm(gpu_of, launched, architecture, name, widths):
    for rows in (5, 1, 0):
        spec = spec_for(SCHEMES[name], torch.bfloat16, 64, widths, has_bias=True)
        assert_same_quantized_gemm(gpu_of(architecture), spec, "torch_scaled_mm", rows)
    assert not launched


@pytest.mark.parametrize("name", ["fp8 static", "fp8 token"])
@pytest.mark.parametrize("widths", [(48,), (32, 16, 16)], ids=["alone", "merged"])
def test_scaled_mm_gets_the_layouts_that_a_gpu_demands(name, widths):
    """On `meta`, PyTorch applies its rules for CUDA, which are stricter than the CPU's."""
    gpu, spec = Gpu("sm90", "meta", []), spec_for(SCHEMES[name], torch.bfloat16, 64, widths, has_bias=True)
    (weight, _), scheme = both(gpu, spec, "torch_scaled_mm"), spec.scheme.activations
    scale = gpu.static_scale(scheme, 1.0)
    codes, scales = ops.quantize(torch.empty(5, 64, device="meta"), scheme, scale)
    assert weight.on_quantized(codes, scales, scale, spec.dtype).shape == (5, sum(widths))
    weight.weights = weight.weights._replace(codes=weight.weights.codes.T.contiguous().T)
    with pytest.raises(RuntimeError, match="col_major"):
        weight.on_quantized(codes, scales, scale, spec.dtype)


@pytest.mark.parametrize(
    "scheme",
    [
        replace(BOTH_SIDES["int8 token"], has_zeros=True),
        replace(BOTH_SIDES["int8 token"], group_size=32, act_order=True),
        replace(BOTH_SIDES["int8 token"], group_size=48),
        replace(BOTH_SIDES["fp8 token"], group_size=40),
    ],
    ids=["zeros", "act-order", "int8 groups of 48", "fp8 groups of 40"],
)
def test_what_bytes_cannot_multiply_runs_weight_only(gpu_of, scheme):
    spec, x = spec_for(scheme, torch.bfloat16, 96, (20,)), activations(3, 96, torch.bfloat16)
    assert_rounding_apart(*(ops.linear(x, one) for one in both(gpu_of("sm90"), spec, "triton_weight_only_linear")))


EXPERTS = ["dense", "int4 with a short last group", "nvfp4", "mxfp4", "fp8 static", "fp8 blocks of 64", "int8 token"]
EXPERTS += ["int4 act-order", "Q5_K", "uint6 with column scales"]


def expert_weights(gpu, scheme, dtype, num_experts, hidden, inner):
    specs = (spec_for(scheme, dtype, hidden, (inner, inner)), spec_for(scheme, dtype, inner, (hidden,)))
    specs = (replace(spec, role="expert", num_experts=num_experts, has_bias=True) for spec in specs)
    return zip(*(both(gpu, spec, "triton_experts") for spec in specs), strict=True)


@pytest.mark.parametrize(("architecture", "name"), list(on_gpus(EXPERTS)))
def test_experts(gpu_of, dtype, architecture, name):
    """Expert 1 has two tiles of tokens, and experts 0 and 4 have none. The input is padded."""
    gpu = gpu_of(architecture)
    ours, reference = expert_weights(gpu, SCHEMES[name], dtype, 5, 160, 32)
    chosen = torch.tensor([[1, 2 + row % 2] if row % 3 else [3, 1] for row in range(19)], dtype=torch.int32)
    x, gate = ops.pad(activations(19, 160, dtype), 192), ops.ClampedGate(1.702, 1.5) if name == "mxfp4" else None
    args = {"x": x, "weights": torch.rand(19, 2), "chosen": chosen, "gate": gate}
    actual = gpu.run(ops.experts, gate_up=ours[0], down=ours[1], **args)
    assert_rounding_apart(actual, ops.experts(gate_up=reference[0], down=reference[1], **args))


@pytest.mark.parametrize(("gate", "widths"), [("gelu_and_mul", (32, 32)), ("relu_squared", (32,))])
@pytest.mark.parametrize("name", [None, pytest.param("fp8 token", marks=pytest.mark.slow)])
def test_experts_with_other_activations(gpu_of, name, gate, widths):
    gpu, scheme = gpu_of("sm90"), name and SCHEMES[name]
    specs = (spec_for(scheme, torch.bfloat16, 64, widths), spec_for(scheme, torch.bfloat16, 32, (64,)))
    specs = (replace(spec, role="expert", num_experts=3, activation=gate) for spec in specs)
    ours, reference = zip(*(both(gpu, spec, "triton_experts") for spec in specs), strict=True)
    weights, chosen = ops.route(torch.randn(5, 3), ops.Routing(2))
    args = {"x": activations(5, 64, torch.bfloat16), "weights": weights, "chosen": chosen, "gate": gate}
    actual = gpu.run(ops.experts, gate_up=ours[0], down=ours[1], **args)
    assert_rounding_apart(actual, ops.experts(gate_up=reference[0], down=reference[1], **args))


def test_experts_with_many_tokens_one_and_none(gpu_of):
    gpu = gpu_of("sm90")
    ours, reference = expert_weights(gpu, None, torch.bfloat16, 3, 24, 20)
    for rows in (130, 1, 0):
        weights, chosen = ops.route(torch.randn(rows, 3), ops.Routing(2))
        args = {"x": activations(rows, 24, torch.bfloat16), "weights": weights, "chosen": chosen}
        actual = gpu.run(ops.experts, gate_up=ours[0], down=ours[1], **args)
        assert_rounding_apart(actual, ops.experts(gate_up=reference[0], down=reference[1], **args))
    x = activations(4, 24, torch.bfloat16)
    assert_rounding_apart(ours[0].expert(2, x), reference[0].expert(2, x))


def with_processors(gpu, count):
    """So few that a small weight can fill them, with any tile."""
    gpu.device = gpu.runtime.device = replace(gpu.device, num_processors=count)
    return gpu


def gemm_on(name, rows, spec, gpu):
    """A GEMM as a function of the weight, and the weights."""
    weights, x = both(gpu, spec, gpu.linear_for(spec).name), activations(rows, spec.in_features, spec.dtype)
    if scheme := weights[0].activations:
        quantized = ops.quantize(x, scheme)
        return lambda weight: weight.on_quantized(*quantized, None, spec.dtype), weights
    return lambda weight: weight(x, torch.float32 if name == "dense" else spec.dtype), weights


def offered(gpu):
    return [one for ones in gpu.runtime.tilings.offered.values() for one in ones]


@pytest.mark.parametrize("name", ["int4 with a short last group", "fp8 blocks of 128"])
def test_splits_of_the_depth_give_the_same_bits_in_any_order(gpu_of, monkeypatch, name):
    """Nine steps go to five splits, and the last step is short. The counters must be ready for each next launch."""
    gpu = with_processors(gpu_of("sm90"), 10)
    run, (ours, reference) = gemm_on(name, 3, spec_for(SCHEMES[name], torch.bfloat16, 1056, (68,), has_bias=True), gpu)
    forwards = run(ours)
    assert offered(gpu)[0].num_splits > 4
    assert_rounding_apart(forwards, run(reference))
    monkeypatch.setattr("fuseplane_emulator.interpreter.product", lambda *axes: reversed(list(product(*axes))))
    assert_same_bits(run(ours), forwards)


@pytest.mark.parametrize("rows", [3, 257], ids=["split", "dequantised"])
def test_a_graph_of_a_gemm_keeps_nothing_from_one_replay_to_the_next(gpu_of, rows):
    from fuseplane_emulator.capture import HostCapturer

    gpu, capturer, results = with_processors(gpu_of("sm90"), 4), HostCapturer(), []
    weight, _ = both(gpu, spec_for(SCHEMES["int4"], torch.bfloat16, 1056, (64,)), "triton_weight_only_linear")
    x = activations(rows, 1056, torch.bfloat16)
    with capturer.preparing():
        replay = capturer.capture(lambda: results.append(weight(x, x.dtype)))
    assert offered(gpu)[0] == Dequantized() if rows > 256 else offered(gpu)[0].num_splits > 1
    for _ in range(2):
        x.copy_(activations(*x.shape, x.dtype))
        replay()
        assert_same_bits(results[0], weight(x, x.dtype))


@pytest.mark.parametrize("name", ["int4 with a short last group", "fp8 blocks of 128"])
def test_batch_invariance_holds_whatever_was_tuned(gpu_of, name):
    """The table is from an engine that is not invariant, and names each problem's last candidate."""
    tuned, gpu = (with_processors(gpu_of("sm90"), 10) for _ in range(2))
    spec, x = spec_for(SCHEMES[name], torch.bfloat16, 544, (128,)), activations(40, 544, torch.bfloat16)
    gpu.runtime.settings = SimpleNamespace(batch_invariant=True)

    def first_rows(gpu):
        weight, _ = both(gpu, spec, gpu.linear_for(spec).name)
        if scheme := weight.activations:
            return [weight.on_quantized(*ops.quantize(rows, scheme), None, torch.float32)[0] for rows in (x[:1], x)]
        return [weight(rows, torch.float32)[0] for rows in (x[:1], x)]

    first_rows(tuned)
    gpu.runtime.tilings.table = {problem: repr(ones[-1]) for problem, ones in tuned.runtime.tilings.offered.items()}
    assert_same_bits(*first_rows(gpu))
    assert gpu.runtime.tilings.offered.keys() == gpu.runtime.tilings.table.keys()
    assert len(set(offered(gpu))) == 1 < len(set(offered(tuned)))


def test_a_nan_stays_in_its_row_of_a_split_gemm(gpu_of):
    gpu, x = with_processors(gpu_of("sm90"), 4), activations(3, 1056, torch.bfloat16)
    weight, _ = both(gpu, spec_for(None, torch.bfloat16, 1056, (64,), role="router"), "torch_linear")
    expected = weight(x, torch.float32)
    x[1, 700], expected[1] = torch.nan, torch.nan
    torch.testing.assert_close(weight(x, torch.float32), expected, rtol=0, atol=0, equal_nan=True)
    assert offered(gpu)[0].num_splits > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["dense", "int4 with a short last group", "nvfp4", "int8 groups with zeros", "fp8 blocks of 128", "int8 token"],
)
def test_every_tiling_of_a_gemm(gpu_of, name):
    gpu, tiles = with_processors(gpu_of("sm90"), 3), set()
    for rows in (2, 33, 130):
        run, (ours, reference) = gemm_on(name, rows, spec_for(SCHEMES[name], torch.bfloat16, 2080, (68,)), gpu)
        expected = run(reference)
        for _ in every_tiling(gpu.runtime):
            assert_rounding_apart(run(ours), expected)
        tiles |= {one.tile for one in offered(gpu) if not isinstance(one, Dequantized)}
    assert len(tiles) == 5


def test_rows_past_one_band_of_tiles(gpu_of):
    run, weights = gemm_on("dense", 17 * 128 + 3, spec_for(None, torch.bfloat16, 16, (130,)), gpu_of("sm90"))
    assert_rounding_apart(*map(run, weights))


@pytest.mark.parametrize("name", ["int4 act-order", "nvfp4", "fp8 projections"])
def test_many_rows_go_to_the_blas_a_slice_at_a_time(gpu_of, launched, monkeypatch, dtype, name):
    monkeypatch.setattr(GpuRuntime, "scratch_bytes", 64 * 96 * dtype.itemsize)
    spec = spec_for(SCHEMES[name], dtype, 96, (100, 40), has_bias=name != "nvfp4")
    run, weights = gemm_on(name, 257, spec, gpu_of("sm90"))
    assert_rounding_apart(*map(run, weights))
    assert launched == ["dequantize_kernel"] * 3


def test_4_bit_rows_that_are_not_whole_blocks_keep_the_checkpoints_order(gpu_of):
    for name in ("int4 groups of 40", "nvfp4"):
        run, weights = gemm_on(name, 3, spec_for(SCHEMES[name], torch.bfloat16, 176, (20,)), gpu_of("sm90"))
        assert weights[0].weights.codes.dtype == torch.uint8
        assert_rounding_apart(*map(run, weights))


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("mxfp4", 2),
        *(pytest.param(name, rows, marks=pytest.mark.slow) for name in ("mxfp4", "dense") for rows in (20, 140)),
    ],
)
def test_every_tiling_of_experts(gpu_of, name, rows):
    """The first expert has no rows, and the last has most of them."""
    gpu = with_processors(gpu_of("sm90"), 4)
    spec = spec_for(SCHEMES[name], torch.bfloat16, 1056, (64,), role="expert", num_experts=3, has_bias=True)
    (ours, reference), x = both(gpu, spec, "triton_experts"), activations(rows, 1056, torch.bfloat16)
    chosen = torch.arange(rows, dtype=torch.int32).remainder(5).clamp(max=1) + 1
    expected = torch.where(chosen[:, None] == 1, reference.expert(1, x), reference.expert(2, x))
    for _ in every_tiling(gpu.runtime):
        assert_rounding_apart(ours.matmul(x, group(chosen, 3)), expected)
    assert any(one.num_splits > 1 for one in offered(gpu))


def test_the_sort_by_expert_is_stable_over_several_tiles(launched):
    chosen = torch.randint(1, 6, (700, 3), dtype=torch.int32)
    groups = group(chosen, 7)
    assert torch.equal(groups.pairs.long(), chosen.flatten().sort(stable=True).indices)
    assert groups.starts.tolist() == [int((chosen < expert).sum()) for expert in range(8)]


def test_head_linear(gpu_of, dtype):
    args = {"x": activations(35, 3 * 24, dtype), "weight": (torch.randn(3, 40, 24) / 5).to(dtype)}
    assert_rounding_apart(gpu_of("sm90").run(ops.head_linear, **args), ops.head_linear(**args))


def test_fp8_weights_keep_their_bits_on_fnuz(gpu_of):
    spec = spec_for(BOTH_SIDES["fp8 token"], torch.bfloat16, 256, (16,))
    part = random_part(spec.scheme, 16, 256, spec.dtype)
    weights, bits = gpu_of("gfx942").pack(spec, [part]).weights, part.weight.view(torch.uint8)
    assert (bits == 128).any()
    assert_same_bits(weights.codes, torch.where(bits == 128, 0, bits).view(torch.float8_e4m3fnuz))
    assert_same_bits(weights.row_scales, 2 * part.scales[:, 0])
