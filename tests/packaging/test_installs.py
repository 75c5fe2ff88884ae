"""What a user installs, in a clean environment outside the checkout."""

import json
import os
import re
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from fuseplane_cpu.build import buildable_isas, library_name
from support.checkout import ROOT, UV_INSTALL, run

pytestmark = pytest.mark.slow
GPU_PACKAGES = re.compile(r"triton|flashinfer|aiter|nvidia|cuda|rocm", re.I)
# Both installs compile the same sources. The flags hold a digest of those, so equal flags give an equal file.
COMPILER = """#!/bin/sh
for target; do :; done
kept=$0.$(basename "$target").$(printf '%s\\n' "$@" | grep '^-' | cksum | tr ' ' .)
[ -f "$kept" ] && exec cp "$kept" "$target"
{compiler} "$@" && cp "$target" "$kept"
"""


@pytest.fixture(scope="module")
def outside(work):
    """The options that run a command away from the checkout."""
    (compiler := work / "c++").write_text(COMPILER.format(compiler=os.environ.get("CXX", "c++")))
    compiler.chmod(0o755)
    kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "FUSEPLANE_BUILD_ISAS")}
    return {"cwd": work, "env": kept | {"CXX": str(compiler)}}


@pytest.fixture(scope="module")
def built(work, repository, outside):
    """The sdist, and the wheel that is built from it."""
    run(sys.executable, "-m", "build", "--outdir", work / "dist", repository, **outside)
    return next(work.glob("dist/*.tar.gz")), next(work.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def clean(work):
    venv.create(work / "clean", with_pip=True, symlinks=True)
    return work / "clean" / "bin"


def test_the_sdist_has_the_sources_and_the_wheel_has_every_file_of_the_packages(built, repository):
    with tarfile.open(built[0]) as sdist, zipfile.ZipFile(built[1]) as wheel:
        sources, files = sdist.getnames(), set(wheel.namelist())
    assert any(name.endswith("csrc/linear.cpp") for name in sources)
    assert not any(name.endswith(".so") for name in sources)
    tracked = run("git", "ls-files", "core", "backends", cwd=repository).stdout.splitlines()
    wanted = {found[1] for name in tracked if (found := re.fullmatch(r"(?:core|backends/\w+)/(fuseplane\w*/.+)", name))}
    wanted |= {f"fuseplane_cpu/{library_name(isa)}" for isa in buildable_isas()}
    assert not wanted - files


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_generates_on_the_native_kernels(source, request, repository, clean, outside, smollm2):
    if source == "wheel":  # this one brings the dependencies, which uv has in its cache
        install = UV_INSTALL, "--python", clean / "python", request.getfixturevalue("built")[1]
    else:
        install = clean / "pip", "install", "--no-compile", f"git+{repository.as_uri()}"
    run(clean / "pip", "uninstall", "--yes", "fuseplane", **outside)
    run(*install, "--constraint", ROOT / "constraints.txt", **outside)
    place = run(clean / "python", "-c", "import fuseplane_cpu; print(fuseplane_cpu.__file__)", **outside).stdout
    assert Path(place).is_relative_to(clean.parent)

    words = ["--prompt=What is the capital of France?", "--temperature=0", "--max-tokens=12", "--platform=cpu"]
    done = run(clean / "fuseplane", "generate", smollm2, *words, **outside)
    assert "Paris" in done.stdout
    (kernels,) = re.findall(r"kernels: (.*)", done.stderr)
    assert all(kernel.startswith("cpu_") for kernel in kernels.split(", "))

    run(clean / "fuseplane", "new-backend", f"from_{source}", **outside)
    assert (outside["cwd"] / f"from_{source}" / ".github" / "workflows" / "ci.yml").exists()
    run(clean / "fuseplane", "check", "--platform=cpu", "--only=level/2", **outside)

    # What PyTorch itself asks for depends on its build, which is the user's choice.
    installed = json.loads(run(clean / "pip", "inspect", **outside).stdout)["installed"]
    packages = {one["metadata"]["name"].lower(): one["metadata"] for one in installed}
    ours = [line for line in packages["fuseplane"]["requires_dist"] if "extra ==" not in line]
    assert not list(filter(GPU_PACKAGES.search, ours))
    if packages["torch"]["version"].endswith("+cpu"):
        assert not list(filter(GPU_PACKAGES.search, packages))
