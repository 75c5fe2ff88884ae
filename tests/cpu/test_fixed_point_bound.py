"""A bfloat16 product's error stays under bfloat16's own rounding: by default, and within limits in fixed point."""

import random

import pytest
import torch

from fuseplane import ops
from fuseplane.backend import LinearWeight
from fuseplane_cpu.linear import FIXED_NAME, NAME, fused_linear
from support.fixed_point import BF16, needs_fixed_point, packed, products  # noqa: F401
from support.logits import engine_logits, random_ids, transformers_logits
from support.models import lively_model, llama_config
from support.native import Kernels
from support.tokenizer import save_tokenizer

pytestmark = pytest.mark.usefixtures("needs_fixed_point")

ROWS = 24
# Rounding to bfloat16 moves a number by up to 2^-8 of it, and many numbers by 1.66e-3 of their length.
WORST_ROUNDING, USUAL_ROUNDING = 2**-8, 1.66e-3


def errors(kernels, x, weight, bias=None):
    """Of each output, as a share of its size over the rows. A result that fell back counts as right."""
    fixed, floating = products(kernels, x, weight, bias=bias)
    exact = x.to(BF16).double() @ weight.to(BF16).double().T + (0 if bias is None else bias.to(BF16).double())
    assert torch.equal(fixed.isfinite(), floating.isfinite())
    error = torch.where((fixed == floating) | ~floating.isfinite(), 0, fixed - exact).norm(dim=0)
    return torch.where(error > 0, error / exact.norm(dim=0), 0)


def assert_bounded(found, case=None):
    assert found.max() < WORST_ROUNDING, case
    assert found.square().mean().sqrt() < USUAL_ROUNDING, case


def some(rng, count, share):
    """A mask: one run, or scattered."""
    chosen = torch.arange(count) < max(1, round(count * share))
    return chosen.roll(rng.randrange(count)) if rng.random() < 0.5 else chosen[torch.randperm(count)]


def size(rng, low, high):
    return 10 ** rng.uniform(low, high)


def outliers_that_some_outputs_ignore(rng, x, weight):
    inputs = some(rng, x.shape[1], rng.choice([0, 0, 0.003, 0.02, 0.1, 0.3, 0.6, 0.9]))
    deaf = some(rng, len(weight), rng.choice([0, 0.3, 0.5, 0.97]))
    large = size(rng, 1, rng.choice([3, 7]))
    x[:, inputs] = large * (1 if inputs.sum() < 10 and rng.random() < 0.5 else x[:, inputs])
    weight[deaf[:, None] & inputs] *= rng.choice([0, 1 / large, size(rng, -3, -1)])


def outliers_that_cancel(rng, x, weight):
    count = max(1, int(x.shape[1] * rng.choice([0, 0, 0.01, 0.1, 0.25, 0.45])))
    first, second = torch.randperm(x.shape[1])[: 2 * count].view(2, -1)
    x[:, first] *= size(rng, 1, 5)
    x[:, second] = -x[:, first]
    # Among a great many large terms, only whole panels of outputs can be told from those that are small by chance.
    blocks, is_few = -(-len(weight) // 16), count <= x.shape[1] / 10
    outputs = some(rng, len(weight), rng.random()) if is_few else some(rng, blocks, 0.5).repeat_interleave(16)
    weight[:, second] = torch.where(outputs[: len(weight), None], weight[:, first], weight[:, second])


def pruned_inputs(rng, x, weight):
    weight[:, some(rng, x.shape[1], rng.choice([0.02, 0.1, 0.4, 0.6, 0.95]))] *= rng.choice([0, 1e-6])


def pruned_weights(rng, x, weight):
    weight *= torch.rand_like(weight) > rng.choice([0.03, 0.1, 0.5, 0.99])


def scales_with_weights_to_match(rng, x, weight):
    scales = size(rng, 0, 4) ** (2 * torch.rand(x.shape[1]) - 1)
    x *= scales
    weight[some(rng, len(weight), rng.choice([0.1, 0.5, 1, 1]))] /= scales


def heavy_tails(rng, x, weight):
    for one in rng.choice([[x], [weight], [x, weight]]):
        one *= (torch.randn(one.shape[1]) * rng.uniform(0.3, 2)).exp() * torch.randn_like(one).mul(0.3).exp()


def large_weights(rng, x, weight):
    inputs = some(rng, x.shape[1], rng.choice([0, 0.01]))
    weight[some(rng, len(weight), rng.random())[:, None] & inputs] *= size(rng, 1, 5)
    x[:, inputs] *= rng.choice([0, 1e-4, 1])


def errors_that_lean_one_way(rng, x, weight):
    x[:, some(rng, x.shape[1], 0.5)] = size(rng, -4, -1)
    weight += rng.choice([1, 10])


def extreme_sizes(rng, x, weight):
    for one in rng.choice([[x], [weight], [x, weight]]):
        one *= size(rng, -40, 25)


KINDS = [
    outliers_that_some_outputs_ignore,
    pruned_inputs,
    pruned_weights,
    scales_with_weights_to_match,
    heavy_tails,
    large_weights,
    errors_that_lean_one_way,
    outliers_that_cancel,
    extreme_sizes,
]


def random_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    depth = rng.choice([64, 300, 576, 1024])
    x, weight = torch.randn(ROWS, depth), torch.randn(rng.choice([32, 64, 77]), depth)
    kinds = sorted(rng.sample(KINDS, rng.choice([1, 1, 2])), key=KINDS.index)
    for kind in kinds:
        kind(rng, x, weight)
    return x, weight, [kind.__name__ for kind in kinds]


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)], ids=str)
def test_random_outliers_pruning_and_cancellation(kernels, seeds):
    in_fixed_point = 0
    for seed in seeds:
        x, weight, kinds = random_case(seed)
        found = errors(kernels, x, weight)
        assert_bounded(found, (seed, kinds))
        in_fixed_point += bool(found.any())
    assert in_fixed_point > len(seeds) / 5


def test_the_default_product_is_also_right_where_much_of_a_row_cancels_in_scattered_outputs(kernels, make_llm):
    """Fixed point cannot tell those outputs from ones that are small by chance, which is why it is not the default."""
    plan = make_llm(dtype=BF16).engine.core.plan
    chosen = {plan.selector.linear(one).chosen.name for one in plan.weights if isinstance(one, LinearWeight)}
    assert chosen == {NAME}
    for seed in range(40):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        x, weight = torch.randn(ROWS, 1024), torch.randn(64, 1024)
        rng.choice([outliers_that_some_outputs_ignore, pruned_inputs, scales_with_weights_to_match])(rng, x, weight)
        first, second = torch.randperm(1024)[: 2 * rng.choice([1, 100, 400])].view(2, -1)
        x[:, first] = torch.randn(ROWS, len(first)) * size(rng, 1, 3)
        x[:, second] = -x[:, first]
        weight[:, second] = torch.where(some(rng, 64, 0.1)[:, None], weight[:, first], weight[:, second])
        exact = x.to(BF16).double() @ weight.to(BF16).double().T
        error = (products(kernels, x, weight)[1] - exact).norm(dim=0)
        assert (error <= WORST_ROUNDING * exact.norm(dim=0)).all(), seed


@pytest.mark.parametrize("readers", [4, 32], ids=["four outputs", "Q and not V"])
@pytest.mark.parametrize("others", [0, 1e-4])
def test_an_outlier_of_any_size_that_few_outputs_read(kernels, readers, others):
    x, weight = torch.randn(ROWS, 1024), torch.randn(64, 1024)
    weight[readers:, 5] *= others
    for large in (30, 100, 150, 200, 300, 1e3, 1e4, 1e30):
        x[:, 5] = large
        assert_bounded(errors(kernels, x, weight), large)


@pytest.mark.parametrize("pairs", [1, 256])
def test_activations_that_cancel(kernels, pairs):
    x, weight = torch.randn(ROWS, 1024), torch.randn(64, 1024)
    x[:, 0 : 4 * pairs : 4], x[:, 1 : 4 * pairs : 4] = 1e4, -1e4
    weight[:, 1 : 4 * pairs : 4] = weight[:, 0 : 4 * pairs : 4]
    assert_bounded(errors(kernels, x, weight))


def test_a_bias_that_cancels_the_product(kernels):
    x, weight = torch.randn(ROWS, 1024), torch.randn(64, 1024).to(BF16).float()
    x[:, ::2] = 1024
    weight[:, 2::4] = -weight[:, 0::4]
    weight[:, 0], weight[:, 2] = 8, 8
    assert_bounded(errors(kernels, x, weight, bias=torch.full((64,), -16.0 * 1024)))


def test_pruned_inputs_beside_others_of_many_sizes(kernels):
    scales = torch.logspace(-2, 2, 1024)[torch.randperm(1024)]
    weight = torch.randn(64, 1024) / scales * (torch.rand(1024) > 0.6)
    assert_bounded(errors(kernels, torch.randn(ROWS, 1024) * scales, weight))


@pytest.mark.parametrize("scale", [1e-39, 1e-30, 1e-20, 1e-15, 1e-10, 1e10, 1e17, 1e20, 1e35])
def test_tiny_and_huge_numbers(kernels, scale):
    x, weight = torch.randn(6, 300), torch.randn(32, 300)
    for scaled in ((x * scale, weight), (x, weight * scale), (x * scale, weight / max(scale, 1e-37))):
        fixed, floating = (one.double() for one in products(kernels, *scaled))
        assert floating.any() and (fixed - floating).norm() < USUAL_ROUNDING * floating.norm()


def test_what_falls_back_has_the_bits_of_floating_point(kernels):
    """A row with one value reads one weight of each output, so this also shows that every weight is kept exactly."""
    weight = torch.randn(64, 290)
    weight[:, 100:200] += 4 * weight[:, 100:200].sign()  # a long way between two weights that codes cannot hold
    weight[::3, 7], weight[::5, 250], weight[3, 3] = 1e-30, 1e-39, 0
    fixed, floating = products(kernels, torch.cat((torch.eye(290), torch.randn(1, 290))), weight)
    assert torch.equal(fixed[:-1], weight.to(BF16).float().T)
    assert (fixed[-1] != floating[-1]).float().mean() > 0.9


def mixed_case(rows=50):
    """Some rows, some panels and some of the rest's results each fall back."""
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 290), torch.randn(288, 290)
    x[torch.rand(rows) < 0.3, 9], x[-4, 0], x[-9, 1] = 1e5, torch.nan, torch.inf
    weight[20, :150] = 0
    weight[64:80, 100:200] = weight[64:80, :100]
    x[::3, 10:100] *= 1e3
    x[::3, 110:200] = -x[::3, 10:100]
    return x, weight


def test_a_row_has_the_same_bits_whichever_rows_beside_it_fall_back(isa):
    x, weight = mixed_case(210)
    whole, floating = (one.nan_to_num() for one in products(Kernels(isa, 1), x, weight))
    assert 0.3 < (whole == floating).float().mean() < 0.7
    for num_threads in (2, 3):
        kernels = Kernels(isa, num_threads)
        native = packed(kernels, weight)
        for rows in [*(slice(-count, None) for count in range(2, 15)), *(slice(row, row + 1) for row in range(12))]:
            assert torch.equal(native(x[rows].to(BF16), torch.float32).nan_to_num(), whole[rows])


@pytest.mark.parametrize("gated", [False, True])
def test_a_fused_layer_falls_back_too(kernels, gated):
    x, weight = torch.randn(14, 290).to(BF16), torch.randn(2, 32, 290)
    x[::2, 5], weight[1, :, 5] = 1e4, 0
    args = {
        "x": x,
        "norm_weight": (torch.rand(290) + 1).to(BF16),
        "eps": 0.1,
        "activation": "silu_and_mul" if gated else None,
    }
    args["residual"] = None if gated else torch.randn(14, 64).to(BF16)
    fixed, floating = (
        kernels.run(fused_linear, weight=packed(kernels, *weight, name=name), **args) for name in (FIXED_NAME, NAME)
    )
    assert torch.equal(fixed[::2], floating[::2]) and not torch.equal(fixed, floating)


def test_experts_fall_back_too(kernels):
    x, gate_up, down = torch.randn(70, 128).to(BF16), torch.randn(6, 64, 128), torch.randn(3, 128, 64)
    x[::2, 5], gate_up[:, 4:, 5] = 1e4, 0
    gate_up[2:4] *= torch.logspace(-1, 1, 128)
    weights, chosen = ops.route(torch.randn(70, 3), ops.Routing(2))
    fixed, floating = (
        kernels.run(
            ops.experts,
            **{"x": x, "weights": weights, "chosen": chosen},
            gate_up=packed(kernels, *gate_up, name=name, num_experts=3),
            down=packed(kernels, *down * (torch.arange(64) >= 4), name=name, num_experts=3),
        ).float()
        for name in (FIXED_NAME, NAME)
    )
    assert not torch.equal(fixed, floating)
    assert ((fixed - floating).norm(dim=1) < WORST_ROUNDING * floating.norm(dim=1)).all()


def test_a_llama_whose_mlp_inputs_are_pruned_and_scaled(make_llm, tmp_path, isa):
    model = lively_model(llama_config(hidden_size=256, intermediate_size=128))
    torch.manual_seed(0)
    for layer in model.model.layers:
        scales, kept = 100 ** (2 * torch.rand(256) - 1), torch.rand(256) > 0.6
        layer.post_attention_layernorm.weight.data *= scales
        for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
            projection.weight.data *= kept / scales
    model.to(BF16).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    ids, settings = random_ids(100), {"additional_config": {"cpu": {"isa": isa, "fixed_point": True}}}
    truth = transformers_logits(tmp_path, ids).log_softmax(-1)
    fixed, floating = (
        (engine_logits(make_llm(tmp_path, disabled_kernels=off, **settings), ids).log_softmax(-1) - truth).abs().mean()
        for off in ([], [FIXED_NAME])
    )
    assert floating < 0.02 and fixed < 1.2 * floating
