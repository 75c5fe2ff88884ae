"""bfloat16 products in 16-bit integers: their error, their range, and what must not leak between rows and columns."""

import pytest
import torch

from fuseplane import ops
from fuseplane.backend import LinearTensors, LinearWeight
from fuseplane.reference.linear import REFERENCE_LINEAR
from fuseplane_cpu.linear import FIXED_NAME, fused_linear
from support.fixed_point import BF16, needs_fixed_point  # noqa: F401
from support.logits import engine_logits, mean_kl, random_ids, transformers_logits
from support.native import Kernels, activations, assert_rounding_apart

pytestmark = pytest.mark.usefixtures("needs_fixed_point")

# Rounding a row of results to bfloat16 moves it by about 1.7e-3 of its length.
ERROR = 2e-4


def packed(kernels, *weights, bias=False, num_experts=0):
    """For the native kernel and for the reference."""
    widths = tuple(map(len, weights[: len(weights) // max(num_experts, 1)]))
    names, role = tuple(map(str, range(len(widths)))), "expert" if num_experts else "linear"
    spec = LinearWeight(names, widths, weights[0].shape[1], BF16, bias, role, num_experts=num_experts)
    parts = [LinearTensors(one.to(BF16), torch.randn(len(one)).to(BF16) if bias else None) for one in weights]
    return kernels.pack(spec, parts, FIXED_NAME), REFERENCE_LINEAR.pack(spec, parts, kernels.runtime)


def product(kernels, x, *weights):
    return kernels.run(ops.linear, x=x.to(BF16), weight=packed(kernels, *weights)[0], out_dtype=torch.float32)


def error(kernels, x, *weights, along=1):
    """The most by which any row, or any column, is off, as a share of its length."""
    exact = x.to(BF16).double() @ torch.cat(weights).to(BF16).double().T
    return float(((product(kernels, x, *weights) - exact).norm(dim=along) / exact.norm(dim=along)).max())


@pytest.mark.parametrize("depth", [1, 7, 33, 255, 256, 257, 577, 4100])
def test_the_error_is_far_below_that_of_rounding_the_result(kernels, depth):
    weights = [torch.randn(width, depth) for width in (17, 3, 45)]
    for rows in (1, 5, 13):
        assert error(kernels, activations(rows, depth, BF16), *weights) < ERROR


def test_numbers_near_their_groups_size_are_multiplied_exactly(kernels):
    x, weight = (torch.randint(-120, 121, (rows, 700)).float() for rows in (14, 40))
    assert torch.equal(product(kernels, x, weight), x @ weight.T)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 200, 256, 512])
def test_the_largest_sums_do_not_overflow(kernels, count):
    """Each row is parallel to each column, and their lengths sweep a whole power of two."""
    sweep = torch.arange(128, 256).float()[:, None] * torch.ones(count)
    sweep[::2] *= -1
    torch.testing.assert_close(product(kernels, sweep, sweep), sweep @ sweep.T, rtol=1e-6, atol=0)


def test_rows_and_columns_keep_their_accuracy_at_any_size(kernels):
    x, weight, sizes = torch.randn(41, 300), torch.randn(41, 300), torch.logspace(-9, 9, 41)[:, None]
    assert error(kernels, x * sizes, weight) < ERROR
    assert error(kernels, x, weight * sizes, along=0) < ERROR


def test_a_large_input_with_small_weights_does_not_drown_the_others(kernels):
    sizes = torch.logspace(-4, 4, 300)[torch.randperm(300)]
    x, weight = torch.randn(9, 300) * sizes, torch.randn(64, 300) / sizes
    x[:, 5], weight[:, 5] = 1e8, 0
    assert error(kernels, x, weight) < ERROR


def test_outliers(kernels):
    x, weight = torch.randn(9, 600), torch.randn(512, 600)
    x[::2, 7], weight[3, 7] = 3000, 100
    weight[1:, 11] = 0  # an input that one column alone reads
    assert error(kernels, x, weight) < 2 * ERROR
    assert error(kernels, x[1::2].repeat(8, 1), weight, along=0) < 2**-8


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 0])
def test_a_row_or_a_column_that_is_not_finite_or_is_zero_harms_no_other(kernels, bad):
    x, weight = torch.randn(5, 600), torch.randn(40, 600)
    x[2], weight[7] = x[2] * bool(bad), weight[7] * bool(bad)
    x[2, 20] = weight[7, 30] = bad
    actual, expected = product(kernels, x, weight), x.to(BF16).float() @ weight.to(BF16).float().T
    assert torch.equal(actual.isfinite(), expected.isfinite())
    assert_rounding_apart(actual[actual.isfinite()], expected[expected.isfinite()], torch.float16)


@pytest.mark.parametrize("folded", ["norm gate", "norm residual"])
def test_with_all_that_can_be_folded_in(kernels, folded):
    for rows, depth in [(0, 64), (1, 64), (14, 37), (29, 290)]:
        native, reference = packed(kernels, *torch.randn(2, 48, depth) / depth**0.5, bias=True)
        args = {"x": activations(rows, depth, BF16), "norm_weight": torch.randn(depth).to(BF16), "eps": 0.1}
        args |= {"activation": "silu_and_mul"} if "gate" in folded else {"residual": activations(rows, 96, BF16)}
        assert_rounding_apart(kernels.run(fused_linear, weight=native, **args), fused_linear(weight=reference, **args))


def test_each_expert_has_its_own_balance(kernels):
    sizes = 10 ** (4 * torch.rand(3, 1, 100) - 2)
    native, reference = packed(kernels, *torch.randn(3, 40, 100) / sizes, num_experts=3)
    for index in range(3):
        x = (torch.randn(37, 100) * sizes[index]).to(BF16)
        assert_rounding_apart(native.expert(index, x), reference.expert(index, x))


def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa):
    x, weight = activations(210, 290, BF16), torch.randn(288, 290)
    whole = product(Kernels(isa, 1), x, weight)
    for num_threads in (2, 3):
        kernels = Kernels(isa, num_threads)
        for rows in range(1, 15):
            assert torch.equal(product(kernels, x[-rows:], weight), whole[-rows:])


def test_a_model_takes_it_when_asked_and_is_as_near_to_float32_as_without(make_llm, tiny_reference, isa):
    ids, configs = random_ids(200), ({"cpu": {"isa": isa, "fixed_point": True}}, {"cpu": {"isa": isa}})
    fixed, floating = (engine_logits(make_llm(dtype=BF16, additional_config=one), ids) for one in configs)
    truth = transformers_logits(tiny_reference, ids)
    assert not torch.equal(fixed, floating)
    assert mean_kl(fixed, truth) < 1.2 * mean_kl(floating, truth)


@pytest.mark.parametrize("role", ["router", "head", "embedding"])
def test_it_leaves_alone_what_is_not_rounded_to_bfloat16(kernels, role):
    kernel = kernels.linear_kernel(FIXED_NAME)
    assert "float32" in kernel.declines(LinearWeight(("a",), (32,), 32, BF16, role=role))
    assert "not bfloat16" in kernel.declines(LinearWeight(("a",), (32,), 32, torch.float16))
