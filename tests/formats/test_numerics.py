"""The arithmetic of quantised activations and weights, on values that were worked out beforehand."""

import pytest
import torch

from fuseplane.backend import LinearTensors, QuantScheme, TensorSpec, WeightScheme
from fuseplane.backend.quantization import NVFP4_ACTIVATIONS
from fuseplane.ops.quantization import (
    dequantize,
    dequantize_weight,
    from_e2m1,
    pack_nibbles,
    quantize,
    quantized_specs,
    to_e2m1,
    unpack_nibbles,
)

RANGES = [(False, 448, torch.float8_e4m3fn), (True, 224, torch.float8_e4m3fnuz)]
SCHEMES = [
    *(QuantScheme(element, granularity) for element in ("fp8", "int8") for granularity in ("static", "token")),
    QuantScheme("fp8", "group", 64),
    QuantScheme("fp8", "group", 128, power_of_two=True, fnuz=True),
    NVFP4_ACTIVATIONS,
]


def row(*values, width=None):
    return torch.tensor([[*values, *[0] * ((width or len(values)) - len(values))]], dtype=torch.float32)


@pytest.mark.parametrize(("fnuz", "limit", "dtype"), RANGES)
def test_fp8_clamps_and_then_casts(fnuz, limit, dtype):
    x = row(1e6, -torch.inf, 34, 38, 2**-8)  # 17 and 19 lie halfway between codes
    codes, _ = quantize(x, QuantScheme("fp8", "static", fnuz=fnuz), torch.tensor([2.0]))
    assert codes.dtype == dtype
    assert codes.float().tolist() == [[limit, -limit, 16, 20, 2**-9]]


@pytest.mark.parametrize(("fnuz", "limit", "dtype"), RANGES)
def test_fp8_scales_have_a_floor(fnuz, limit, dtype):
    x = torch.cat([row(1, -3 * limit), row(0, 0), row(1e-9, 0)])
    codes, scales = quantize(x, QuantScheme("fp8", "token", fnuz=fnuz))
    assert scales.equal(torch.tensor([[3], [1 / (512 * limit)], [1 / (512 * limit)]]))
    assert codes.float()[:2, 1].tolist() == [-limit, 0]


def test_each_group_has_its_own_scale_and_the_last_may_be_short():
    x = torch.cat([row(448, width=64), row(-896, width=64), row(112, width=8)], dim=1)
    codes, scales = quantize(x, QuantScheme("fp8", "group", 64))
    assert scales.tolist() == [[1, 2, 0.25]]
    assert codes.float()[0, ::64].tolist() == [448, -448, 448]


def test_ue8m0_rounds_scales_up():
    peaks = torch.tensor([[448], [448.0001], [447], [3 * 448], [0]])
    _, scales = quantize(peaks, QuantScheme("fp8", "group", 128, power_of_two=True))
    assert scales.flatten().tolist() == [1, 2, 1, 4, 2**-17]


def test_int8_rounds_to_even_and_saturates():
    codes, _ = quantize(row(0.5, 1.5, -2.5, 300, -300), QuantScheme("int8", "static"), torch.tensor([1.0]))
    assert codes.tolist() == [[0, 2, -2, 127, -127]]


def test_e2m1_values_and_ties():
    assert from_e2m1(torch.arange(16)).tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert to_e2m1(ties).tolist() == [0, 2, 2, 4, 4, 6, 6]
    assert to_e2m1(-ties).tolist() == [8, 10, 10, 12, 12, 14, 14]
    assert to_e2m1(ties - 1e-6).tolist() == list(range(7))
    assert to_e2m1(ties + 1e-6).tolist() == list(range(1, 8))
    assert to_e2m1(torch.tensor([100.0, -torch.inf])).tolist() == [7, 15]


def test_the_even_element_is_in_the_low_nibble():
    assert pack_nibbles(torch.tensor([[1, 2, 15, 0]])).tolist() == [[0x21, 0x0F]]
    assert unpack_nibbles(torch.tensor([[0x21, 0x0F]], dtype=torch.uint8)).tolist() == [[1, 2, 15, 0]]


def test_nvfp4_blocks_under_a_global_scale():
    """With G = 4. The first block's 4 * 6.3 / 6 rounds to 4; the second's saturates; the last two's are 0."""
    blocks = [row(6.3, -1.6, width=16), row(1e4, 112, width=16), row(width=16), row(1e-5, width=16)]
    scale = torch.tensor([1 / 4])
    codes, scales = quantize(torch.cat(blocks, dim=1), NVFP4_ACTIVATIONS, scale)
    assert scales.float().tolist() == [[4, 448, 0, 0]]
    assert codes[0, ::8].tolist() == [0xB7, 0x27, 0, 0]
    values = dequantize(codes, scales, NVFP4_ACTIVATIONS, scale).view(4, 16)
    assert values[:, :2].tolist() == [[6, -1.5], [672, 112], [0, 0], [0, 0]]


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.variant)
@pytest.mark.parametrize("num_rows", [0, 3])
def test_results_follow_the_shape_rule_and_are_worked_out_in_float32(scheme, num_rows):
    x = torch.randn(num_rows, 160, generator=torch.Generator().manual_seed(0)).bfloat16()
    scale = torch.tensor([0.037]) if scheme.has_static_scale else None
    results, widened = quantize(x, scheme, scale), quantize(x.float(), scheme, scale)
    for result, spec in zip(results, quantized_specs(TensorSpec("tokens", (160,), x.dtype), scheme), strict=True):
        assert (result.shape, result.dtype) == ((num_rows, spec.width), spec.dtype)
    values = dequantize(*results, scheme, scale)
    assert values.equal(dequantize(*widened, scheme, scale))
    assert (values - x).norm() <= (0.12 if scheme.element == "nvfp4" else 0.04) * x.float().norm()


def test_mxfp4_exponents_are_exact_over_their_range():
    exponents = torch.arange(255, dtype=torch.uint8)[:, None]
    ones = LinearTensors(torch.full((255, 16), 0x22, dtype=torch.uint8), scales=exponents)
    assert dequantize_weight(ones, WeightScheme("mxfp4", 32))[:, 0].tolist() == [2.0**n for n in range(-127, 128)]


def test_act_order_returns_the_inputs_to_their_places():
    tensors = LinearTensors(
        torch.tensor([[0, 0, 0, 0], [1, 2, 3, 4]], dtype=torch.int8),
        scales=torch.tensor([[1.0, 1.0], [1.0, 10.0]]),
        zeros=torch.tensor([[0, 0], [0, 1]], dtype=torch.int16),
        order=torch.tensor([1, 2, 3, 0], dtype=torch.int32),
    )
    scheme = WeightScheme("int8", 2, has_zeros=True, act_order=True)
    assert dequantize_weight(tensors, scheme, torch.tensor([1])).tolist() == [[30, 1, 2, 20]]


@pytest.mark.parametrize(
    ("scheme", "high_bits", "levels"),
    [
        (WeightScheme("uint4", table=tuple(range(-120, 120, 15))), None, [-105, -90, 105, -120]),
        (WeightScheme("uint5"), [0b0110], [-15, 2, 15, -16]),
        (WeightScheme("uint6"), [0b00_11_10_01, 0], [-15, 2, 31, -32]),
    ],
)
def test_what_uint_codes_stand_for(scheme, high_bits, levels):
    high = high_bits and torch.tensor([high_bits]).byte()
    tensors = LinearTensors(torch.tensor([[0x21, 0x0F, 0, 0]]).byte(), scales=row(-2.0), high_bits=high)
    assert dequantize_weight(tensors, scheme)[0, :4].tolist() == [-2 * level for level in levels]


def test_subgroups_multiply_scales_and_offsets_and_column_scales_multiply_both():
    scheme = WeightScheme("uint4", 4, has_offsets=True, subgroup_size=2, has_column_scales=True)
    tensors = LinearTensors(
        torch.tensor([[0x21, 0x43, 0x65]]).byte(),
        scales=row(0.5, 2.0),
        offsets=row(100.0, -1.0),
        sub_scales=row(2, -4, 3).char(),
        sub_offsets=row(1, 2, 7).char(),
        column_scales=torch.tensor([1, 1, 1, 1, 1, 10.0]),
    )
    assert dequantize_weight(tensors, scheme).tolist() == [[101, 102, 194, 192, 23, 290]]
