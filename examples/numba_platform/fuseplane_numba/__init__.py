"""A platform on Numba. Every start of Fuseplane imports this file, so Numba waits until a hook needs it."""

from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from pydantic import Field

from fuseplane.backend import Default, Device, Platform, Runtime, Settings, Unavailable, hookimpl

NAME = "numba"


class NumbaSettings(Settings):
    memory_gib: float = Field(4, gt=0, le=1 << 20, description="how much of the host's memory an engine may use")
    num_threads: int | None = Field(None, ge=1, description="for each rank; by default its share of Numba's")


def probe(options: Mapping[str, Any]) -> Device | Unavailable:
    if find_spec("numba") is None:
        return Unavailable("Numba is not installed")
    memory = int(options[NAME].memory_gib * (1 << 30))
    return Device(NAME, "the host, through Numba", architecture="llvm", torch_device="cpu", memory_bytes=memory)


@hookimpl
def fuseplane_platforms() -> list[Platform]:
    return [Platform(NAME, probe, interface_version=1, priority=-1)]  # below the CPU backend: it must be asked for


@hookimpl
def fuseplane_settings() -> dict[str, type[Settings]]:
    return {NAME: NumbaSettings}


@hookimpl
def fuseplane_defaults(device: Device) -> list[Default] | None:
    if device.platform != NAME:
        return None
    return [Default("worker_timeout", 300, "a rank compiles each kernel when it first calls it")]


@hookimpl
def fuseplane_runtime(device: Device) -> Runtime | None:
    if device.platform != NAME:
        return None
    from fuseplane_numba.runtime import NumbaRuntime

    return NumbaRuntime(device)


def _listed_in(module: str, name: str) -> Callable[[Device], Any]:
    """A hook that answers with a list from one of our modules."""
    return hookimpl(
        lambda device: getattr(import_module(f"{__name__}.{module}"), name) if device.platform == NAME else None
    )


fuseplane_attention_backends = _listed_in("attention", "BACKENDS")
fuseplane_linear_kernels = _listed_in("linear", "KERNELS")
fuseplane_kernels = _listed_in("rowwise", "KERNELS")
fuseplane_passes = _listed_in("rowwise", "FUSIONS")
fuseplane_fusion_support = _listed_in("rowwise", "CELLS")
