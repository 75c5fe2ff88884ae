"""A test that takes `kernels` or `isa` runs on every instruction set, and one that takes `dtype` in every type."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from fuseplane_cpu.build import X86_FLAGS
from fuseplane_cpu.library import runnable_isas
from support.native import Kernels, emulating

_REAL = runnable_isas()
_EMULATED = [isa for isa in X86_FLAGS if isa not in _REAL]
# Each emulated set is compiled first, so the sample has only the last, which includes the others' instructions.
_SETS = [
    *_REAL,
    *(pytest.param(isa, id=f"emulated_{isa}", marks=pytest.mark.slow) for isa in _EMULATED[:-1]),
    *(pytest.param(isa, id=f"emulated_{isa}") for isa in _EMULATED[-1:]),
]


def pytest_collection_modifyitems(items):
    """The sample has every type on the fastest real set, and bfloat16 on the other sets."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") and item.path.parent == Path(__file__).parent else {}
        if params.get("isa", _REAL[-1]) != _REAL[-1] and params.get("dtype", torch.bfloat16) != torch.bfloat16:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=_SETS)
def isa(request):
    """A name for `additional_config={"cpu": {"isa": ...}}`. A set that this machine lacks is emulated."""
    with nullcontext() if request.param in _REAL else emulating(request.param, request.config.cache):
        yield request.param


@pytest.fixture
def kernels(isa):
    torch.manual_seed(0)
    return Kernels(isa)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["float32", "bfloat16", "float16"])
def dtype(request):
    return request.param
