"""A test that takes `kernels` or `isa` runs on every instruction set, and one that takes `dtype` in every type."""

import pytest
import torch

from fuseplane_cpu.build import ISA_FLAGS
from fuseplane_cpu.library import runnable_isas
from support.native import Kernels, emulating

_REAL = runnable_isas()
_SETS = [
    *(pytest.param((isa, False), id=isa) for isa in _REAL),
    *(
        pytest.param((isa, True), id=f"emulated_{isa}", marks=[pytest.mark.slow] if isa in _REAL else [])
        for isa in ISA_FLAGS
        if isa != "portable"
    ),
]


@pytest.fixture(params=_SETS)
def isa(request):
    """A name for `additional_config={"cpu": {"isa": ...}}`. A set that this machine lacks is emulated."""
    name, is_emulated = request.param
    if is_emulated:
        with emulating(name, request.config.cache):
            yield name
    else:
        yield name


@pytest.fixture
def kernels(isa):
    torch.manual_seed(0)
    return Kernels(isa)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["float32", "bfloat16", "float16"])
def dtype(request):
    return request.param
