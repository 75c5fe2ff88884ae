"""The native kernels on packed weights, against the value that `ops.dequantize_weight` gives those weights."""

from dataclasses import replace

import pytest
import torch

from fuseplane import ops
from fuseplane.backend import LinearTensors, LinearWeight, QuantScheme, WeightScheme
from fuseplane.reference.linear import REFERENCE_LINEAR
from fuseplane.testing.linear import SCHEMES, random_parts
from fuseplane_cpu.linear import fused_linear
from support.native import Kernels, activations, assert_rounding_apart

INTEGERS = {
    "int8 rows": WeightScheme("int8"),
    "int8 groups with zeros": WeightScheme("int8", 64, scale_dtype="float16", has_zeros=True),
    "int4": WeightScheme("int4", 32, scale_dtype="bfloat16"),
    "int4 with zeros, a short last group": WeightScheme("int4", 128, scale_dtype="float16", has_zeros=True),
    "int4 act-order": WeightScheme("int4", 32, has_zeros=True, act_order=True),
    "nvfp4": WeightScheme("nvfp4", 16, scale_dtype="bfloat16"),
    "mxfp4": WeightScheme("mxfp4", 32, scale_dtype="bfloat16"),
    "uint6 with offsets": WeightScheme("uint6", 64, has_offsets=True),
    **{f"{name} {index}": one for name in ("uint4", "uint5", "uint6") for index, one in enumerate(SCHEMES[name])},
}
OTHERS = {
    "int4 groups of 40": WeightScheme("int4", 40, has_zeros=True),
    "uint5 subgroups of 8": WeightScheme("uint5", 48, has_offsets=True, subgroup_size=8),
    "fp8 blocks": WeightScheme("fp8", 128, 128, "bfloat16"),
    "fp8 rows": WeightScheme("fp8"),
    "fp8 groups of 16": WeightScheme("fp8", 16),
}


def random_part(scheme, width, depth, dtype, bias):
    """Every code occurs, the extreme and the subnormal ones too."""
    groups = (width, scheme.num_groups(depth)) if scheme else None
    bias = torch.randn(width).to(dtype) if bias else None
    if scheme is None:
        return LinearTensors((torch.randn(width, depth) / depth**0.5).to(dtype), bias)
    codes = torch.randint(0, 256, (width, depth * scheme.bits // 8), dtype=torch.uint8)
    size = {"int8": 80, "fp8": 100}.get(scheme.element, 4) * depth**0.5
    scales = ((torch.rand(groups) + 0.5) / size).to(getattr(torch, scheme.scale_dtype)).float()
    part = LinearTensors(codes, bias, scales, order=torch.randperm(depth).int() if scheme.act_order else None)
    match scheme.element:
        case "int8":
            zeros = torch.randint(-128, 129, groups, dtype=torch.int16) if scheme.has_zeros else None
            return replace(part, weight=codes.view(torch.int8), zeros=zeros)
        case "int4":
            return replace(part, zeros=torch.randint(0, 17, groups, dtype=torch.int16) if scheme.has_zeros else None)
        case "fp8":
            return replace(part, weight=codes.masked_fill(codes % 128 == 127, 0).view(torch.float8_e4m3fn))
        case "nvfp4":
            return replace(part, scales=(scales * size * 8).to(torch.float8_e4m3fn), global_scale=width / size / 200)
    return replace(part, scales=(scales.log2().round() + 127).to(torch.uint8))


def both(kernels, name, scheme, dtype, depth, widths, **more):
    widths = (sum(widths),) if scheme and scheme.act_order else widths
    spec = LinearWeight(
        tuple(f"{{}}.{index}" for index in range(len(widths))), widths, depth, dtype, scheme=scheme, **more
    )
    if scheme and scheme.is_uint:
        parts = [in_powers_of_two(part) for part in random_parts(spec, 0)]
    else:
        parts = [random_part(scheme, width, depth, dtype, spec.has_bias) for _, width in spec.modules()]
    if name == "cpu_linear_int" and (reason := kernels.linear_kernel(name).declines(spec)):
        assert "portable" in reason or "float32" in reason
        name = "cpu_linear"
    native = kernels.pack(spec, parts, name)
    native.parts = parts
    return native, REFERENCE_LINEAR.pack(spec, parts, kernels.runtime)


def in_powers_of_two(part):
    """So that `already_int8` can undo the column scales exactly."""
    return part if part.column_scales is None else replace(part, column_scales=part.column_scales.log2().round().exp2())


def already_int8(rows, depth, dtype, part):
    """Activations that rounding each run of 32 to int8 leaves as they are, with a scale that varies by run."""
    runs = torch.randint(-127, 128, (rows, -(-depth // 32), 32)).float()
    runs[..., 1::2] //= 8  # a run of large codes alone may get a coarser scale
    runs[..., 0] = 127
    x = (runs * 2.0 ** -torch.randint(5, 8, (rows, runs.shape[1], 1))).flatten(1)[:, :depth].to(dtype)
    x = x if part.column_scales is None else (x / part.column_scales).to(dtype)
    return x if part.order is None else x[:, part.order.argsort()]


@pytest.mark.parametrize("scheme", INTEGERS | OTHERS)
def test_decoded_weights(kernels, dtype, scheme):
    scheme = (INTEGERS | OTHERS)[scheme]
    for depth, widths, rows in [(160, (17, 3, 45), 14), (288, (32,), 1), (80, (5,), 0)]:
        native, reference = both(kernels, "cpu_linear", scheme, dtype, depth, widths, has_bias=True)
        x = activations(rows, depth, dtype)
        assert_rounding_apart(kernels.run(ops.linear, x=x, weight=native), ops.linear(x, reference))


@pytest.mark.parametrize("scheme", INTEGERS)
def test_integer_products_are_exact(kernels, scheme):
    for depth, widths in [(608, (17, 3, 45)), (72, (32,))]:
        native, reference = both(
            kernels, "cpu_linear_int", INTEGERS[scheme], torch.float16, depth, widths, has_bias=True
        )
        x = already_int8(50, depth, torch.float16, native.parts[0])
        whole = kernels.run(ops.linear, x=x, weight=native, out_dtype=torch.float32)
        assert_rounding_apart(whole, ops.linear(x, reference, torch.float32), None if native.in_integers else x.dtype)
        for rows in [*range(14), 23, 32, 37]:
            assert torch.equal(native(x[:rows], torch.float32), whole[:rows])


@pytest.mark.parametrize("level", [0, -1])
@pytest.mark.parametrize(
    "scheme",
    [WeightScheme(f"uint{bits}", 32) for bits in (4, 5, 6)]
    + [WeightScheme("uint4", 32, table=(-reach, *[0] * 14, min(reach, 127))) for reach in (16, 17, 32, 33, 128)],
)
def test_the_largest_products_do_not_overflow(kernels, scheme, level):
    spec = LinearWeight(("",), (16,), 64, torch.float16, scheme=scheme)
    low, high = (torch.full((16, 8 * bits), 255 * -level, dtype=torch.uint8) for bits in (4, scheme.bits - 4))
    part = LinearTensors(low, scales=torch.ones(16, 2), high_bits=high if high.numel() else None)
    x = 127 * torch.cartesian_prod(*[torch.tensor([1.0, -1.0])] * 4).repeat(1, 16)
    expected = x.sum(1, keepdim=True).expand(-1, 16) * scheme.levels[level]
    is_coarser = 16 < max(map(abs, scheme.levels)) <= 32  # such runs then have codes of 63
    actual = kernels.pack(spec, [part])(x.half(), torch.float32)
    torch.testing.assert_close(actual, expected, rtol=is_coarser / 126, atol=0)


@pytest.mark.parametrize("name", ["cpu_linear", "cpu_linear_int"])
def test_each_expert_has_its_own_column_scales(kernels, name):
    native, reference = both(kernels, name, INTEGERS["uint4 3"], torch.float16, 96, (24, 24), num_experts=3)
    for index in range(3):
        x = already_int8(5, 96, torch.float16, native.parts[2 * index])
        assert_rounding_apart(native.expert(index, x), reference.expert(index, x))


@pytest.mark.parametrize(
    "scheme",
    [
        WeightScheme("uint6", 48, subgroup_size=16),
        WeightScheme("uint6", 16, has_offsets=True),
        WeightScheme("uint5", 16),
        WeightScheme("uint4", 16, table=(127, *[0] * 15)),
    ],
)
def test_groups_that_no_integer_tile_follows_are_decoded(kernels, scheme):
    spec = LinearWeight(("",), (16,), 96, torch.float16, scheme=scheme)
    assert not kernels.pack(spec, random_parts(spec, 0)).in_integers


def test_merged_projections_must_share_their_column_scales(kernels):
    spec = LinearWeight(("a", "b"), (8, 8), 32, torch.float16, scheme=WeightScheme("uint4", has_column_scales=True))
    first, second = random_parts(spec, 0)
    with pytest.raises(ValueError, match="same column scales"):
        kernels.pack(spec, [first, replace(second, column_scales=2 * second.column_scales)])


@pytest.mark.parametrize("scheme", [None, *INTEGERS, "fp8 blocks", "fp8 rows"])
def test_a_lone_row_has_its_bits_in_a_batch(isa, scheme):
    for num_threads, width in [(1, 96), (2, 32), (2, 288), (3, 352)][: 1 if scheme not in (None, "int4") else None]:
        kernels = Kernels(isa, num_threads)
        kernels.runtime.opens_pages = num_threads != 2
        name = "cpu_linear_int" if scheme in INTEGERS else "cpu_linear"
        native, _ = both(kernels, name, (INTEGERS | OTHERS).get(scheme), torch.bfloat16, 160, (width,), has_bias=True)
        x, norm = activations(3, 160, torch.bfloat16), {"norm_weight": torch.randn(160).bfloat16(), "eps": 0.1}
        for folded in ({}, norm | {"activation": "silu_and_mul"}):
            whole, *fewer = (kernels.run(fused_linear, x=x[:rows], weight=native, **folded) for rows in (3, 2, 1))
            assert all(torch.equal(some, whole[: len(some)]) for some in fewer)


@pytest.mark.parametrize("scheme", ["int4", "int8 rows", "int4 act-order"])
def test_rounded_activations_with_a_norm_and_a_gate_folded_in(kernels, scheme):
    native, reference = both(kernels, "cpu_linear_int", INTEGERS[scheme], torch.bfloat16, 128, (48, 48))
    args = {
        "x": activations(9, 128, torch.bfloat16),
        "norm_weight": torch.randn(128).bfloat16(),
        "eps": 0.1,
        "activation": "silu_and_mul",
    }
    actual, expected = (
        kernels.run(fused_linear, weight=native, **args).float(),
        fused_linear(weight=reference, **args).float(),
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("granularity", ["static", "token"])
def test_int8_activations_as_the_checkpoint_asks(kernels, dtype, granularity):
    scheme, x = QuantScheme("int8", granularity), activations(15, 77, dtype)
    x[3] = 0
    scale = torch.tensor([0.02]) if granularity == "static" else None
    codes, scales = kernels.run(ops.quantize, x=x, scheme=scheme, scale=scale)
    assert all(map(torch.equal, (codes, scales), ops.quantize(x, scheme, scale)))
    native, reference = both(kernels, "cpu_linear_int", WeightScheme("int8", activations=scheme), dtype, 77, (20, 9))
    assert native.in_integers == (kernels.device.architecture != "portable")
    if native.in_integers:
        args = {"codes": codes, "scales": scales, "scheme": scheme, "scale": scale, "out_dtype": dtype}
        expected = ops.quantized_linear(weight=reference, **args)
        assert_rounding_apart(kernels.run(ops.quantized_linear, weight=native, **args), expected)
        assert_rounding_apart(ops.quantized_linear(weight=native, **args), expected)


@pytest.mark.parametrize("scheme", ["int4", "int8 groups with zeros", "nvfp4", "uint6 1"])
def test_embedding(kernels, dtype, scheme):
    native, reference = both(kernels, "cpu_linear", (INTEGERS | OTHERS)[scheme], dtype, 80, (50,), role="embedding")
    ids = torch.tensor([0, 49, 17, 16, 17], dtype=torch.int32)
    assert_rounding_apart(kernels.run(ops.embedding, ids=ids, weight=native), ops.embedding(ids, reference))


@pytest.mark.parametrize("gate", [None, ops.ClampedGate(1.7, 1.2), "gelu_and_mul", "relu_squared"])
@pytest.mark.parametrize(
    ("name", "scheme"),
    [("cpu_linear", None), ("cpu_linear", "fp8 rows"), ("cpu_linear", "mxfp4"), ("cpu_linear_int", "int4")],
)
def test_experts(kernels, dtype, name, scheme, gate):
    scheme, each = (INTEGERS | OTHERS).get(scheme), {"num_experts": 5, "has_bias": True, "role": "expert"}
    widths = (64,) if gate == "relu_squared" else (64, 64)
    gate_up, reference_gate_up = both(kernels, name, scheme, dtype, 96, widths, **each)
    down, reference_down = both(kernels, name, scheme, dtype, 64, (96,), **each)
    for rows in (0, 1, 70):
        logits = torch.randn(rows, 5) + torch.tensor([9, 0, -9, 0, 0])  # one expert takes every token, and one none
        weights, chosen = ops.route(logits, ops.Routing(2, "sigmoid"))
        args = {"x": activations(rows, 96, dtype), "weights": weights, "chosen": chosen, "gate": gate}
        expected = ops.experts(gate_up=reference_gate_up, down=reference_down, **args).float()
        actual = kernels.run(ops.experts, gate_up=gate_up, down=down, **args)
        assert_rounding_apart(actual, ops.experts(gate_up=gate_up, down=down, **args), torch.bfloat16)
        tolerance = 0.03 if gate_up.in_integers else 3 * max(torch.finfo(dtype).eps, 1e-6)
        assert ((actual.float() - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    "routing",
    [
        ops.Routing(3),
        ops.Routing(2, normalize=True),
        ops.Routing(4, "softmax", False, 16.0, 4, 2),
        ops.Routing(5, "sigmoid", True, 2.5, 4, 2, 2),
    ],
)
def test_route(kernels, routing):
    logits, bias = activations(40, 20, torch.float32), torch.randn(20) / 4 if routing.scoring == "sigmoid" else None
    logits[0] = 1  # all tie
    weights, chosen = kernels.run(ops.route, logits=logits, routing=routing, bias=bias)
    expected_weights, expected_chosen = ops.route(logits, routing, bias)
    assert torch.equal(chosen, expected_chosen)
    assert_rounding_apart(weights, expected_weights)
    logits[1] = torch.nan
    assert set(kernels.run(ops.route, logits=logits, routing=routing, bias=bias)[1][1].tolist()) <= set(range(20))


def test_experts_without_a_gate_take_any_width(kernels, dtype):
    each = {"num_experts": 3, "role": "expert"}
    ups = both(kernels, "cpu_linear", None, dtype, 40, (37,), **each)
    downs = both(kernels, "cpu_linear", None, dtype, 37, (40,), **each)
    weights, chosen = ops.route(torch.randn(9, 3), ops.Routing(2, "sigmoid"))
    args = {"x": activations(9, 40, dtype), "weights": weights, "chosen": chosen, "gate": "relu_squared"}
    actual = kernels.run(ops.experts, gate_up=ups[0], down=downs[0], **args)
    assert_rounding_apart(actual, ops.experts(gate_up=ups[1], down=downs[1], **args))
