"""bfloat16 weights in 12 bits give the bits of the 16-bit kernel, whatever the weights are."""

import pytest
import torch

from fuseplane import ops
from fuseplane.backend import LinearTensors, LinearWeight
from fuseplane_cpu.linear import NAME, TWELVE_BIT_NAME
from support.fixed_point import BF16, packed
from support.logits import engine_logits, random_ids
from support.native import Kernels

ON = {"cpu": {"twelve_bits": True}}


@pytest.fixture
def kernels(isa):
    torch.manual_seed(0)
    return Kernels(isa, twelve_bits=True)


def weights_of(kind, width, depth):
    weight = torch.randn(width, depth) / 30
    if kind == "outliers":  # in the first and last places too, and side by side
        weight[0, :3], weight[-1, -1], weight[17, 33] = 1e-30, -3e30, torch.nan
        weight[torch.rand(width, depth) < 0.005] *= 1e-9
    elif kind == "pruned":
        weight[torch.rand(width, depth) < 0.5] = 0
    elif kind == "every size":
        weight *= torch.logspace(-15, 15, depth)
    return weight.to(BF16)


@pytest.mark.parametrize(("kind", "bits"), [("plain", 12), ("outliers", 12), ("pruned", 12), ("every size", 16)])
def test_products_and_rows_are_those_of_16_bits(kernels, kind, bits):
    weight = weights_of(kind, 191, 96)
    small, dense = (packed(kernels, *weight.split(100), name=name) for name in (TWELVE_BIT_NAME, NAME))
    assert small.fields[0].nbytes * 16 == dense.fields[0].nbytes * bits
    assert torch.equal(small.rows(torch.arange(191)).view(torch.int16), weight.view(torch.int16))
    for rows in (1, 2, 3, 40):
        x = torch.randn(rows, 96).to(BF16)
        actual, expected = (kernels.run(ops.linear, x=x, weight=one, out_dtype=torch.float32) for one in (small, dense))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_each_expert_has_its_own_weights_and_exceptions(kernels):
    spec = LinearWeight(("{}",), (64,), 64, BF16, role="expert", num_experts=3)
    parts = [LinearTensors(weights_of("outliers", 64, 64).nan_to_num()) for _ in range(3)]
    small, dense = (kernels.pack(spec, parts, name) for name in (TWELVE_BIT_NAME, NAME))
    for expert, rows in enumerate((1, 2, 9)):
        x = torch.randn(rows, 64).to(BF16)
        assert torch.equal(small.expert(expert, x), dense.expert(expert, x))


def test_the_setting_changes_the_kernel_and_no_logit(make_llm):
    plain, small = make_llm(dtype="bfloat16"), make_llm(dtype="bfloat16", additional_config=ON)
    for llm, name in ((plain, NAME), (small, TWELVE_BIT_NAME)):
        plan = llm.engine.local.plan
        assert {plan.linear_kernel(weight).name for weight in plan.linear_weights} == {name}
    assert torch.equal(*(engine_logits(llm, random_ids(30), num_decoded=5) for llm in (plain, small)))
