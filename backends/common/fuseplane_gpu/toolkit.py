"""What Inductor needs of the vendor's toolkit to build a piece's C++ wrapper. Looking for it imports no PyTorch.

It needs the runtime's headers and, for CUDA, a `libcuda.so` to link. It never runs the vendor's compiler. PyTorch takes
the folder above that compiler for the toolkit, which is wrong when the one on the path is a link or a script.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory


@dataclass(frozen=True)
class _Layout:
    variables: tuple[str, str]  # `torch.utils.cpp_extension` keeps its guess under the first name
    compiler: str
    usual_home: str
    headers: tuple[str, ...]


_LAYOUTS = {
    # PyTorch's own NVIDIA wheels have the first two headers, and not the third, which those include.
    "cuda": _Layout(
        ("CUDA_HOME", "CUDA_PATH"), "nvcc", "/usr/local/cuda", ("cuda.h", "cuda_fp8.h", "crt/host_config.h")
    ),
    "rocm": _Layout(("ROCM_HOME", "ROCM_PATH"), "hipcc", "/opt/rocm", ("hip/hip_runtime.h",)),
}


def find_toolkit(vendor: str) -> Path | None:
    """The first of the usual places whose `include` has the headers."""
    layout = _LAYOUTS[vendor]
    homes = (home for place in _places(layout) for home in (place, *sorted(place.glob("targets/*"))))
    return next((home for home in homes if all((home / "include" / name).is_file() for name in layout.headers)), None)


def _places(layout: _Layout) -> Iterator[Path]:
    yield from map(Path, filter(None, map(os.environ.get, layout.variables)))
    if compiler := which(layout.compiler):
        yield Path(compiler).resolve().parent.parent
    yield Path(layout.usual_home)
    if compiler and layout.compiler == "nvcc":  # only the real one knows where a script has led
        with suppress(OSError, subprocess.SubprocessError):
            plan = subprocess.run([compiler, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, timeout=10)
            yield from (Path(os.fsdecode(top)).resolve() for top in re.findall(rb"#\$ TOP=(.+)", plan.stderr))


@contextmanager
def building_with(vendor: str, home: Path) -> Iterator[None]:
    """Inside, Inductor builds against this toolkit, and links the driver that Triton uses."""
    from unittest.mock import patch

    with ExitStack() as stack:
        extensions = import_module("torch.utils.cpp_extension")
        stack.enter_context(patch.object(extensions, _LAYOUTS[vendor].variables[0], str(home)))
        if vendor == "cuda":
            # A driver may come as `libcuda.so.1` alone, or outside the linker's folders, and a toolkit without stubs.
            folders = import_module("triton.backends.nvidia.driver").libcuda_dirs()
            links = [stack.enter_context(TemporaryDirectory(prefix="fuseplane-")) for _ in folders]
            for link, folder in zip(links, folders, strict=True):  # the linker passes over a 32-bit one
                Path(link, "libcuda.so").symlink_to(Path(folder, "libcuda.so.1").absolute())
            searched = os.pathsep.join(filter(None, (os.environ.get("LIBRARY_PATH"), *links)))
            stack.enter_context(patch.dict(os.environ, LIBRARY_PATH=searched))
        yield
