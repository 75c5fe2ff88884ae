"""The CPU's bfloat16 product in fixed point, and the one in floating point beside it."""

import pytest
import torch

from fuseplane import ops
from fuseplane.backend import LinearTensors, LinearWeight
from fuseplane_cpu.linear import FIXED_NAME, FIXED_POINT_ISAS, NAME

BF16 = torch.bfloat16


@pytest.fixture
def needs_fixed_point(isa):
    if isa not in FIXED_POINT_ISAS:
        pytest.skip("this set multiplies bfloat16 in floating point")


def packed(kernels, *weights, name=FIXED_NAME, bias=None, num_experts=0):
    widths = tuple(map(len, weights[: len(weights) // max(num_experts, 1)]))
    names, role = tuple(map(str, range(len(widths)))), "expert" if num_experts else "linear"
    spec = LinearWeight(names, widths, weights[0].shape[1], BF16, bias is not None, role, num_experts=num_experts)
    biases = [None] * len(weights) if bias is None else bias.to(BF16).split(widths)
    return kernels.pack(
        spec, [LinearTensors(one.to(BF16), own) for one, own in zip(weights, biases, strict=True)], name
    )


def products(kernels, x, *weights, bias=None):
    """In fixed point and in floating point, before any rounding to bfloat16."""
    both = (packed(kernels, *weights, name=name, bias=bias) for name in (FIXED_NAME, NAME))
    return [kernels.run(ops.linear, x=x.to(BF16), weight=one, out_dtype=torch.float32) for one in both]
