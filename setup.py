"""Finds the packages under core/ and backends/, and builds the CPU kernels. The rest is in pyproject.toml."""

import os
import runpy
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOTS = [Path("core"), *sorted(Path("backends").iterdir())]
PACKAGES = {name: root for root in ROOTS for name in find_packages(str(root))}
cpu = runpy.run_path("backends/cpu/fuseplane_cpu/build.py")


def wanted_isas() -> list[str]:
    """FUSEPLANE_BUILD_ISAS=native leaves out the x86 instruction sets that this processor lacks."""
    isas, wanted = cpu["buildable_isas"](), os.environ.get("FUSEPLANE_BUILD_ISAS") or "all"
    if wanted not in ("all", "native"):
        raise SystemExit(f"FUSEPLANE_BUILD_ISAS is {wanted}; choose all or native")
    if wanted == "all" or "avx2" not in isas:
        return isas
    # -mavx2 defines __AVX2__, -mamx-tile defines __AMX_TILE__, and so on.
    macros = subprocess.check_output([*cpu["compiler"](), "-march=native", "-dM", "-E", "-xc++", os.devnull], text=True)
    defined = {word.strip("_").replace("_", "-").lower() for word in macros.split()}
    return [isa for isa in isas if all(flag[2:] in defined for flag in cpu["ISA_FLAGS"][isa])]


class BuildKernels(build_ext):  # type: ignore[misc]
    """The libraries are loaded with ctypes. They link to neither Python nor PyTorch."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = os.cpu_count()

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def build_extensions(self) -> None:
        with TemporaryDirectory() as folder:
            self._builder = cpu["Builder"](Path(folder))
            super().build_extensions()

    def build_extension(self, extension: Any) -> None:
        isa = extension.name.partition(".kernels_")[2]
        try:
            self._builder.build(isa, Path(self.get_ext_fullpath(extension.name)))
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from None


setup(
    packages=list(PACKAGES),
    package_dir={name: str(root / name) for name, root in PACKAGES.items() if "." not in name},
    # Each is optional. Without a set the engine says so, and takes the next; without any, it runs on PyTorch.
    ext_modules=[Extension(f"fuseplane_cpu.kernels_{isa}", [], optional=True) for isa in wanted_isas()],
    cmdclass={"build_ext": BuildKernels},
)
