"""Describing this machine as a `Device`."""

import os
from collections.abc import Mapping
from typing import Literal, cast

from pydantic import Field

from fuseplane.backend import Device, Placement, Settings, SettingsError
from fuseplane_cpu.library import LibraryError, open_library, runnable_isas
from fuseplane_cpu.limits import Limits

NAME = "cpu"
_NO_KERNELS = "no native kernels"
_REMEDY = "install a C++17 compiler (GCC 12 or Clang 14, or later), then install Fuseplane again"
_Isa = Literal[
    "auto", "portable", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx", "neon_dotprod", "neon_bf16"
]


class CpuSettings(Settings):
    isa: _Isa = Field("auto", description="the kernels' instruction set; auto is the fastest that this processor runs")
    num_threads: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="by default one for each core that affinity, cgroups and OMP_NUM_THREADS allow, "
        "and fewer while other processes use those cores",
    )
    fixed_point: bool = Field(
        False, description="multiply bfloat16 in fixed point where that is faster; its error bound has a gap"
    )
    twelve_bits: bool = Field(
        False, description="hold bfloat16 weights in 12 bits, with the same results; faster for one request only"
    )


def probe(options: Mapping[str, Settings]) -> Device:
    limits = Limits()
    architecture, warnings = _choose_isa(cast(CpuSettings, options[NAME]).isa)
    name = f"{limits.processor_name()}, {num_threads(options)} threads"
    return Device(NAME, name, architecture, "cpu", limits.memory_bytes(), warnings=warnings, shares_host_memory=True)


def settings_of(device: Device) -> CpuSettings:
    return cast(CpuSettings, device.options[NAME])


def has_kernels(device: Device) -> bool:
    return device.platform == NAME and device.architecture != _NO_KERNELS


def num_threads(options: Mapping[str, Settings], placement: Placement | None = None) -> int:
    """Of one rank."""
    limits, asked, where = Limits(), os.environ.get("OMP_NUM_THREADS", ""), placement or Placement()
    own = limits.cores_of_rank(where.local_rank, where.local_size)
    allowed = max(1, len(own) * limits.threads() // len(limits.cores()))  # its cores, scaled down to any quota
    return cast(CpuSettings, options[NAME]).num_threads or min(allowed, (asked.isdecimal() and int(asked)) or allowed)


def is_count_given(options: Mapping[str, Settings]) -> bool:
    return cast(CpuSettings, options[NAME]).num_threads is not None


def _choose_isa(wanted: str) -> tuple[str, tuple[str, ...]]:
    problems: list[LibraryError] = []
    try:
        runnable = runnable_isas()
    except LibraryError as error:
        runnable, problems = [], [error]
    if runnable and wanted not in ("auto", *runnable):
        raise SettingsError(f"this processor cannot run isa={wanted}; choose from {', '.join(runnable)}")
    for isa in reversed(runnable):
        if wanted in ("auto", isa):
            try:
                open_library(isa)
                return isa, tuple(f"{problem}, so the slower {isa} ones run; {_REMEDY}" for problem in problems[:1])
            except LibraryError as error:
                problems.append(error)
    if wanted != "auto":
        raise SettingsError(f"{problems[0]}; {_REMEDY}")
    return _NO_KERNELS, (f"{problems[0]}, so every op runs on PyTorch, several times slower; {_REMEDY}",)
