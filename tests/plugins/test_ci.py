"""The CI matrix leaves nothing out."""

import os
import re
import subprocess
from importlib.metadata import distribution
from importlib.util import find_spec

import pytest
import yaml

from support.jobs import JOBS, TESTS, job_of

ROOT = TESTS.parent


def test_the_script_and_the_workflow_have_a_job_for_each_backend_and_example():
    backends = distribution("fuseplane").entry_points.select(group="fuseplane.backends").names
    assert backends <= set(JOBS)
    wanted = sorted(["lint", *JOBS, *(folder.name for folder in (ROOT / "examples").iterdir())])
    refused = subprocess.run([ROOT / "scripts" / "test", "no_such"], capture_output=True, text=True)
    assert refused.returncode == 2
    assert sorted(refused.stderr.partition("choose from")[2].split()) == wanted
    workflow = yaml.safe_load((ROOT / ".github" / "workflows" / "ci.yml").read_text())
    assert sorted(workflow["jobs"]["hosted"]["strategy"]["matrix"]["job"]) == wanted
    assert set(wanted) <= set(re.findall(r"`(\w+)`", (ROOT / "docs" / "ci.md").read_text()))


@pytest.mark.parametrize(
    ("file", "name", "job"),
    [
        ("gpu/test_builds.py", "test_builds[sm89]", "cuda_sm80"),
        ("gpu/test_builds.py", "test_builds[gfx950]", "rocm_aiter"),
        ("gpu/test_rowwise.py", "test_norm[float16]", "gpu_common"),
        ("kit/test_backends.py", "test_cuda_sm100[level/2]", "cuda_sm100"),
        ("kit/test_faults.py", "test_it_is_caught", "cpu"),
        ("fusions/test_sites.py", "test_sites[cuda_sm90]", "core"),
    ],
)
def test_a_test_goes_to_the_backend_that_it_names(file, name, job):
    assert job_of(TESTS / file, name) == job


@pytest.mark.skipif(
    not os.environ.get("FUSEPLANE_TEST_NO_LIBRARIES"), reason="only `scripts/test core` takes them away"
)
def test_the_cores_job_has_no_backends_library():
    assert not list(filter(find_spec, ("triton", "flashinfer", "aiter", "numba")))
