"""The kit inside a stranger's own run of pytest."""

import os
import subprocess
import sys
from importlib.metadata import distribution

import pytest


def pytest_in(folder, *words):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *words]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900).stdout


def test_a_run_that_does_not_ask_for_it_never_loads_it():
    assert not distribution("fuseplane").entry_points.select(group="pytest11")


@pytest.mark.slow
def test_conformance_makes_a_test_of_each_check(flawed, tmp_path):
    (tmp_path / "test_flawed.py").write_text(
        "from fuseplane.testing import conformance\n"
        "config = {'flawed': {'fault': 'lost swap'}}\n"
        "test_it = conformance(platform='flawed', additional_config=config, only=['*/copies', '*/swaps'])\n"
    )
    out = pytest_in(tmp_path)
    assert "1 failed, 1 passed" in out
    assert "test_it[attention/flawed_cache/swaps]" in out
    assert "repeat it with: fuseplane check --platform flawed" in out


@pytest.mark.slow
def test_the_option_needs_no_file(flawed, tmp_path):
    assert "1 passed" in pytest_in(tmp_path, "-p", "fuseplane.testing", "--fuseplane-platform=flawed", "-k", "swaps")
