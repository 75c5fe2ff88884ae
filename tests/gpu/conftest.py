import os

import pytest
import torch
from gpu.cards import Card

from fuseplane_gpu import evidence
from fuseplane_gpu.distributed import DISTRIBUTED
from fuseplane_gpu.triton_kernels import TRITON

_CHECKED = pytest.StashKey()


def pytest_sessionfinish(session, exitstatus):
    if os.environ.get("FUSEPLANE_UPDATE_EVIDENCE") and exitstatus == pytest.ExitCode.OK:
        passed = session.config.stash.get(_CHECKED, {})
        for package in (TRITON, DISTRIBUTED):
            if any(kernel in package.modules for checks in passed.values() for kernel, _, _ in checks):
                evidence.write(package, passed)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def checked(request):
    """What the run's tests have checked, by level of evidence."""
    return request.config.stash.setdefault(_CHECKED, {evidence.INTERPRETED: [], evidence.COMPILED: []})


@pytest.fixture
def bound(checked):
    return checked.setdefault(evidence.BOUND, [])


@pytest.fixture
def launched():
    """The test's launches are interpreted. This is the list of their kernels' names."""
    from fuseplane_gpu.triton_kernels.interpreter import interpreting

    with interpreting() as names:
        yield names


@pytest.fixture
def card_of(launched, checked):
    return lambda architecture: Card(architecture, "cpu", checked[evidence.INTERPRETED])
