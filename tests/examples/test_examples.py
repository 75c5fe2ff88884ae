"""Each example's own tests, after pip installs it into an environment that borrows this one's packages."""

import shutil
import sys
from hashlib import sha256

import pytest

from support.checkout import ROOT, run
from support.jobs import EXAMPLES

# Digests of the examples' code as version 0.1.0 released it.
RELEASED = {"numba_platform": "9898ea41fd550441", "onednn_linear": "a141bbceae7b0151"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(name, tmp_path, pytestconfig):
    project, python = shutil.copytree(ROOT / "examples" / name, tmp_path / name), tmp_path / "env" / "bin" / "python"
    run(sys.executable, ROOT / "scripts" / "overlay.py", tmp_path / "env")
    options = "--no-compile", "--no-build-isolation", "--check-build-dependencies"
    run(python, "-m", "pip", "install", *options, "--constraint", ROOT / "constraints.txt", project)
    sample = [] if pytestconfig.getoption("--full") else ["-m", "not slow"]
    print(run(python, "-m", "pytest", "--disable-plugin-autoload", project, *sample, cwd=tmp_path).stdout)


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_example_is_unchanged(name):
    """So the test above shows that a plugin for that release still works. If it fails, mend the core."""
    project = ROOT / "examples" / name
    files = sorted([*project.glob("fuseplane_*.py"), *project.glob("fuseplane_*/*.py"), project / "pyproject.toml"])
    assert sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16] == RELEASED[name]
