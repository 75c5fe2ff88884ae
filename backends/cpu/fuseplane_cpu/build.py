"""Compiling the kernels: a shared library for each instruction set. `setup.py` runs this before any install."""

import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from threading import Lock

SOURCES = Path(__file__).parent / "csrc"

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_AVX512_BF16 = [*_AVX512, "-mavx512vnni", "-mavx512bf16"]
# The fastest last. `can_run` in processor.cpp knows each by name.
X86_FLAGS = {
    "avx2": _AVX2,
    "avx_vnni": [*_AVX2, "-mavxvnni"],
    "avx512": _AVX512,
    "avx512_vnni": [*_AVX512, "-mavx512vnni"],
    "avx512_bf16": _AVX512_BF16,
    "amx": [*_AVX512_BF16, "-mamx-tile", "-mamx-bf16", "-mamx-int8"],
}
ARM_FLAGS = {"neon_dotprod": ["-march=armv8.2-a+dotprod"], "neon_bf16": ["-march=armv8.2-a+dotprod+i8mm+bf16"]}
ISA_FLAGS: dict[str, list[str]] = {"portable": [], **X86_FLAGS, **ARM_FLAGS}
# These sets add only to the linear layers of another, and take its objects for the sources that have no part in those.
_BASES = {"avx_vnni": "avx2", "avx512_vnni": "avx512", "amx": "avx512_bf16"}
_COMMON = "activations attention collectives convolution indexer lora rope_write rowwise sample scan team"


def buildable_isas() -> list[str]:
    by_machine = {"x86_64": X86_FLAGS, "amd64": X86_FLAGS, "aarch64": ARM_FLAGS, "arm64": ARM_FLAGS}
    return sorted(["portable", *by_machine.get(platform.machine().lower(), ())], key=_BASES.__contains__)


def library_name(isa: str) -> str:
    return f"kernels_{isa}.so"


def source_digest() -> str:
    """Stamped into each library, so that one left over from other sources is never called."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]*")))).hexdigest()


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def compile_library(isa: str, target: Path, inputs: Sequence[str] = ()) -> None:
    """`inputs` replace the set's flags and sources. Raises OSError without a compiler, or CalledProcessError."""
    _compile(isa, target, "-shared", *(inputs or [*ISA_FLAGS[isa], *map(str, sorted(SOURCES.glob("*.cpp")))]))


class Builder:
    """Builds several sets, from any number of threads, and compiles what they share once, into the empty `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._locks: dict[Path, Lock] = {}

    def build(self, isa: str, target: Path) -> None:
        compile_library(isa, target, [str(self._object(isa, source)) for source in sorted(SOURCES.glob("*.cpp"))])

    def _object(self, isa: str, source: Path) -> Path:
        owner = _BASES.get(isa, isa) if source.stem in _COMMON.split() else isa
        target = self._folder / f"{owner}.{source.stem}.o"
        with self._locks.setdefault(target, Lock()):
            if not target.exists():
                _compile(owner, target, "-c", *ISA_FLAGS[owner], str(source))
        return target


def _compile(isa: str, target: Path, *arguments: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    command = [
        *compiler(),
        *("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fno-strict-aliasing"),
        # Portable code has no intrinsic for a fused multiply-add, and leaves it to the compiler.
        f"-ffp-contract={'fast' if isa == 'portable' else 'off'}",
        f"-DISA_{isa.upper()}",
        f'-DSOURCE_DIGEST="{source_digest()}"',
        *arguments,
        *("-o", str(target)),
    ]
    subprocess.run(command, check=True)
