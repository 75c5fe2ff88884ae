"""A platform on Numba. Every start imports this file, so the rest is imported only once it is needed."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from fuseplane import backend
from fuseplane.backend import Device, Settings, hookimpl

FUSEPLANE_PLATFORMS = ["numba"]  # the hooks below are asked about no other device


class NumbaSettings(Settings):
    memory_gib: float = Field(4, gt=0, le=1 << 20, description="how much of the host's memory an engine may use")
    num_threads: int | None = Field(None, ge=1, description="most threads for each rank; by default its share of all")


def probe(options: Mapping[str, Any]) -> Device:
    return Device("numba", "the host", "llvm", "cpu", memory_bytes=int(options["numba"].memory_gib * 2**30))


@hookimpl
def fuseplane_platforms() -> list[backend.Platform]:
    return [backend.Platform("numba", probe, interface_version=1, priority=-1)]  # below 0, it must be asked for


@hookimpl
def fuseplane_settings() -> dict[str, type[Settings]]:
    return {"numba": NumbaSettings}


@hookimpl
def fuseplane_defaults() -> list[backend.Default]:
    return [backend.Default("worker_timeout", 300, "a rank compiles each kernel when it first calls it")]


@hookimpl
def fuseplane_runtime(device: Device) -> backend.Runtime:
    from .runtime import NumbaRuntime

    return NumbaRuntime(device)


@hookimpl
def fuseplane_linear_kernels() -> list[backend.LinearKernel]:
    from .linear import KERNELS

    return KERNELS


@hookimpl
def fuseplane_attention_backends() -> list[backend.AttentionBackend]:
    from .attention import BACKENDS

    return BACKENDS


@hookimpl
def fuseplane_kernels() -> list[backend.Kernel]:
    from .rowwise import KERNELS

    return KERNELS


@hookimpl
def fuseplane_passes() -> list[backend.Fusion]:
    from .rowwise import PASSES

    return PASSES


@hookimpl
def fuseplane_fusion_support() -> list[backend.Cell]:
    from .rowwise import CELLS

    return CELLS
