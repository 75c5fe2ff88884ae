"""The build and the probe where they cannot run for real: on macOS, on other processors, and with other compilers."""

import ctypes
import mmap
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import get_args
from unittest.mock import patch

import psutil
import pytest

from fuseplane_cpu import CpuSettings, build, darwin, library, limits
from support import qemu
from support.logits import assert_logits_close, engine_logits, random_ids, transformers_logits

M1 = {"hw.physicalcpu": 8, "hw.perflevel0.physicalcpu": 3, "hw.optional.arm.FEAT_DotProd": 1}
M1 |= {"hw.optional.arm.FEAT_BF16": 0, "machdep.cpu.brand_string": "Apple M1"}
M2 = M1 | {"hw.optional.arm.FEAT_BF16": 1, "hw.optional.arm.FEAT_I8MM": 1}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is for x86-64")


@pytest.fixture
def macos(monkeypatch):
    """Takes away what only Linux has. Fill the result with sysctl's values."""
    values = {}

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t)
    def sysctlbyname(name, value, size, new_value, new_size):
        if (found := values.get(name.decode())) is None or new_value or new_size:
            return -1
        data = f"{found}\0".encode() if isinstance(found, str) else bytes(ctypes.c_int32(found))
        ctypes.memmove(value, data, len(data))
        ctypes.c_size_t.from_address(size).value = len(data)
        return 0

    libc = SimpleNamespace(sysctlbyname=sysctlbyname)
    monkeypatch.setattr(darwin, "sys", SimpleNamespace(platform="darwin", byteorder=sys.byteorder))
    monkeypatch.setattr(darwin, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: libc}))
    monkeypatch.setattr(limits, "_read", lambda _: "")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name in ("sched_getaffinity", "sched_setaffinity", "memfd_create"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    return values


@pytest.mark.parametrize(("values", "isas"), [({}, []), (M1, ["neon_dotprod"]), (M2, ["neon_bf16", "neon_dotprod"])])
def test_apples_processors_prefer_float32_to_their_slow_bfloat16(macos, monkeypatch, values, isas):
    macos.update(values)
    monkeypatch.setattr(library, "open_library", lambda _: SimpleNamespace(can_run=b"portable".__eq__))
    assert library.runnable_isas() == ["portable", *isas]


def test_on_macos_a_model_runs_on_the_performance_cores_within_the_free_memory(
    macos, make_llm, tiny_reference, monkeypatch
):
    macos.update({name: value for name, value in M1.items() if "FEAT" not in name})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 30))
    llm, ids = make_llm(), random_ids(30)
    runtime = llm.engine.core.runner.runtime
    assert (runtime.device.name, runtime.device.memory_bytes) == ("Apple M1, 3 threads", 1 << 30)
    assert_logits_close(engine_logits(llm, ids, num_decoded=5), transformers_logits(tiny_reference, ids))
    assert runtime._spin_limiter is None


@on_x86
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_runnable_sets_are_those_that_linux_lists():
    listed = {flag.replace("_", "") for flag in Path("/proc/cpuinfo").read_text().split()}
    expected = [isa for isa, flags in build.X86_FLAGS.items() if {one[2:].replace("-", "") for one in flags} <= listed]
    assert library.runnable_isas() == ["portable", *expected]


def test_every_set_can_be_asked_for():
    assert get_args(CpuSettings.model_fields["isa"].annotation) == ("auto", *build.ISA_FLAGS)


def test_a_compiler_that_lacks_one_set_builds_the_others_and_what_they_share_once(tmp_path, monkeypatch):
    compiled = []

    def compile_(command, check):
        if "-mavxvnni" in command:
            raise subprocess.CalledProcessError(1, command)
        compiled.extend(Path(word).stem for word in command if word.endswith(".cpp"))
        Path(command[-1]).touch()

    monkeypatch.setattr(subprocess, "run", compile_)
    builder = build.Builder(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        for isa in build.X86_FLAGS:
            pool.submit(builder.build, isa, tmp_path / f"{isa}.so")
    assert {path.stem for path in tmp_path.glob("*.so")} == set(build.X86_FLAGS) - {"avx_vnni"}
    assert (compiled.count("linear"), compiled.count("attention")) == (5, 3)


@on_x86
@pytest.mark.slow
def test_the_probe_on_arm_linux(tmp_path):
    qemu.require(qemu.COMPILER, "qemu-aarch64")
    with patch.dict(os.environ, CXX=qemu.COMPILER):
        build.compile_library("portable", target := tmp_path / "probe.so", [str(build.SOURCES / "processor.cpp")])
    for count, processor in enumerate(["cortex-a72", "neoverse-n1", "max"]):
        remote = qemu.ArmLibrary(target, processor)
        with patch.object(library, "open_library", return_value=remote):
            assert library.runnable_isas() == ["portable", *list(build.ARM_FLAGS)[:count]]
        remote.close()


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("isa", ["portable", *build.ARM_FLAGS])
def test_clang_accepts_the_sources_for_arm64_with_apples_integer_types(tmp_path, monkeypatch, isa):
    qemu.require(qemu.COMPILER, "clang++")  # the first brings the headers
    whole = tmp_path / "whole.cpp"
    # There int64_t is not long, so the two cannot be mixed in std::min.
    lines = ["#include <algorithm>", "#include <atomic>", "#include <vector>", "#include <unistd.h>"]
    lines += ["typedef long long apple_int64_t;", "#define int64_t apple_int64_t"]
    whole.write_text("\n".join([*lines, *(f'#include "{one}"' for one in sorted(build.SOURCES.glob("*.cpp")))]))
    monkeypatch.setenv("CXX", "clang++ --target=aarch64-linux-gnu -fsyntax-only -w")
    build.compile_library(isa, tmp_path / "nothing", [*build.ISA_FLAGS[isa], str(whole)])
