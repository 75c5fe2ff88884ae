"""Whether the installed PyTorch and Triton can drive a card. Neither is imported."""

import os
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from shutil import which

_BUILDS = {"cuda": "CUDA", "rocm": "ROCm", None: "the CPU alone"}
# Where PyTorch looks for the vendor's toolkit: two variables, a compiler on the path, and a folder.
_TOOLKITS = {
    "cuda": (("CUDA_HOME", "CUDA_PATH"), "nvcc", "/usr/local/cuda"),
    "rocm": (("ROCM_HOME", "ROCM_PATH"), "hipcc", "/opt/rocm"),
}


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def torch_build() -> str | None:
    """`cuda`, `rocm`, or None for any other. Both call their device "cuda", so only the version file tells."""
    spec = find_spec("torch")
    version = run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}
    return "rocm" if version.get("hip") else "cuda" if version.get("cuda") else None


def lacks_toolkit() -> bool:
    """Whether PyTorch is a GPU build, and the headers that Inductor's packages are built against are missing."""
    if (build := torch_build()) is None:
        return False
    variables, compiler, folder = _TOOLKITS[build]
    return not (any(map(os.environ.get, variables)) or which(compiler) or Path(folder, "include").is_dir())


def why_unusable(wanted: str) -> str | None:
    """The cause and the remedy, unless PyTorch is that build and Triton is here."""
    if (build := torch_build()) != wanted:
        return f"this PyTorch is built for {_BUILDS[build]}; install its build for {_BUILDS[wanted]}"
    return None if is_installed("triton") else f"Triton is not installed; install fuseplane[{wanted}]"
