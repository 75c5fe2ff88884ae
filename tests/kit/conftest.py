import pytest

from fuseplane.testing.settings import CheckSettings
from fuseplane.testing.subject import Subject
from fuseplane.testing.suite import all_checks
from fuseplane.testing.worker import run_check


@pytest.fixture
def flawed(install_backend):
    install_backend("flawed", "from kit.flawed import *")


@pytest.fixture
def run_here(tmp_path):
    """Runs one check in this process, which saves starting a worker."""

    def run(name, **settings):
        return run_check(all_checks(Subject(CheckSettings(**settings), tmp_path))[name])

    return run
