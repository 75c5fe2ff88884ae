import os
from collections import defaultdict
from unittest.mock import patch

import pytest
import torch

from fuseplane_gpu import evidence
from fuseplane_rocm_aiter.adapters import ADAPTERS

_CHECKED = pytest.StashKey()
_ARCHITECTURES = ("gfx942", "gfx950")


def pytest_sessionfinish(session, exitstatus):
    if os.environ.get("FUSEPLANE_UPDATE_EVIDENCE") and exitstatus == pytest.ExitCode.OK:
        evidence.write(ADAPTERS, session.config.stash.get(_CHECKED, {}))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def checked(request):
    """What the run's tests have checked, by level of evidence."""
    return request.config.stash.setdefault(_CHECKED, defaultdict(list))


@pytest.fixture(params=_ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture
def launched():
    """The test's launches are interpreted. This is the list of their kernels' names."""
    from triton.runtime.jit import JITFunction

    from fuseplane_gpu.triton_kernels.interpreter import interpreting

    def run(kernel, *args, grid, **options):  # some of AITER's grids are functions of the kernel's constants
        interpret(kernel, *args, grid=grid(options) if callable(grid) else grid, **options)

    with interpreting() as names:
        interpret = JITFunction.run
        with patch.object(JITFunction, "run", run):
            yield names


@pytest.fixture
def wheel(architecture):
    from rocm.libraries import Library, wheel_functions

    with wheel_functions(architecture) as real:
        yield Library(architecture, real)


@pytest.fixture
def card(architecture, checked, launched):
    """On the stand-in."""
    from rocm.cards import Card
    from rocm.libraries import Library

    return Card(Library(architecture), checked, evidence.BOUND)


@pytest.fixture(params=["stand-in", pytest.param("wheel", marks=pytest.mark.slow)])
def any_card(request, architecture, checked):
    """Also with the wheel's real kernels, for the calls that are Triton's."""
    from rocm.cards import Card

    if request.param == "stand-in":
        return request.getfixturevalue("card")
    library = request.getfixturevalue("wheel")
    request.getfixturevalue("launched")
    return Card(library, checked, evidence.INTERPRETED)
