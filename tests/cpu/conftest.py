"""A test that takes `kernels` or `isa` runs on every instruction set, and one that takes `dtype` in every type."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from fuseplane_cpu.build import ARM_FLAGS, X86_FLAGS, buildable_isas
from fuseplane_cpu.library import runnable_isas
from support.native import Kernels, emulating

_REAL = runnable_isas()
_EMULATED = [isa for isa in X86_FLAGS if isa not in _REAL]
# Each emulated set is compiled first, so the sample has only the last, which includes the others' instructions.
_SETS = [
    *_REAL,
    *(pytest.param(isa, id=f"emulated_{isa}", marks=pytest.mark.slow) for isa in _EMULATED[:-1]),
    *(pytest.param(isa, id=f"emulated_{isa}") for isa in _EMULATED[-1:]),
    *(pytest.param(isa, id=f"qemu_{isa}", marks=pytest.mark.slow) for isa in ARM_FLAGS if "avx2" in buildable_isas()),
]


def _repeats_another_set(item, isa, dtype):
    """Emulation is slow, so code that two emulated sets share runs on one of them."""
    if isa in _REAL:
        return False
    if isa in ARM_FLAGS:  # they differ in bfloat16 and in integers
        if item.path.stem == "test_instruction_sets":
            return dtype != torch.bfloat16
        return dtype == (torch.float16 if isa == "neon_bf16" else torch.float32)
    # These differ from avx2 and amx only in their linear layers.
    return isa in ("avx_vnni", "avx512_bf16") and not re.search("linear|quantized|fixed_point$|finite", item.path.stem)


def pytest_collection_modifyitems(items):
    """The sample has every type on the fastest real set, and bfloat16 on the other sets."""
    for item in list(items):
        params = item.callspec.params if hasattr(item, "callspec") and item.path.parent == Path(__file__).parent else {}
        isa, dtype = params.get("isa", _REAL[-1]), params.get("dtype", torch.bfloat16)
        if _repeats_another_set(item, isa, dtype):
            items.remove(item)
        elif isa != _REAL[-1] and dtype != torch.bfloat16:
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
