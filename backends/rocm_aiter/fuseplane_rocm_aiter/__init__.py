"""AMD Instinct MI300 (gfx942) and MI350 (gfx950), on AITER where it is installed."""

from fuseplane.backend import Device
from fuseplane_gpu.backend import GIB, GpuBackend, Target
from fuseplane_gpu.declare import Declarations
from fuseplane_rocm_aiter import fusions, kernels
from fuseplane_rocm_aiter.adapters import ADAPTERS
from fuseplane_rocm_aiter.functions import AITER, find_aiter
from fuseplane_rocm_aiter.probe import NAMESPACE, RocmSettings, find_card

_ALIASES = ("rocm", "rocm_aiter")


def _example(architecture: str, name: str, memory_gib: int, fp8: str) -> Device:
    # A ROCm build of PyTorch calls its device "cuda".
    libraries = frozenset({AITER})
    return Device(f"rocm_{architecture}", name, architecture, "cuda", memory_gib * GIB, fp8=fp8, libraries=libraries)


def declare(device: Device) -> Declarations:
    declared = kernels.declare(device)
    declared.cells += fusions.CELLS
    declared.defaults += fusions.defaults(device)
    return declared


_MI300 = ("mi300x", "mi300a", "mi325x")
TARGETS = (
    Target(_example("gfx942", "AMD Instinct MI300X", 192, "e4m3fnuz"), (*_ALIASES, *_MI300), stands_for=_ALIASES),
    Target(_example("gfx950", "AMD Instinct MI350X", 288, "e4m3fn"), (*_ALIASES, "mi350x", "mi355x")),
)
BACKEND = GpuBackend(TARGETS, find_card, declare, ADAPTERS, {NAMESPACE: RocmSettings}, lambda _: bool(find_aiter()))
