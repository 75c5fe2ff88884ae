"""The backend's own settings, and finding the card in the kernel driver's files."""

import os
from pathlib import Path
from typing import cast

from pydantic import Field

from fuseplane.backend import Device, Settings, Unavailable
from fuseplane_gpu.backend import Card
from fuseplane_gpu.installed import is_installed
from fuseplane_rocm_aiter.functions import AITER, find_aiter, lacking

NAMESPACE = "rocm"
NODES = Path("/sys/class/kfd/kfd/topology/nodes")


class RocmSettings(Settings):
    use_triton_gemm: bool = Field(False, description="run unquantised linear layers on AITER's Triton GEMM")


def uses_triton_gemm(device: Device) -> bool:
    return cast(RocmSettings, device.options[NAMESPACE]).use_triton_gemm


def find_card() -> Card | Unavailable:
    """The first that this process would see. The driver's other nodes are processors, whose version is 0."""
    if not NODES.is_dir():
        return Unavailable("no AMD GPU driver is loaded")
    nodes = sorted(NODES.iterdir(), key=lambda node: (len(node.name), node.name))
    if not (nodes := [node for node in nodes if _number(node / "properties", "gfx_target_version")]):
        return Unavailable("the AMD driver lists no card")
    # HIP chooses among the cards that the layer below it leaves, and answers to CUDA's variable too.
    hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    for variable in ("ROCR_VISIBLE_DEVICES", hip):
        if variable in os.environ and not (nodes := _visible(nodes, os.environ[variable])):
            return Unavailable(f"{variable}={os.environ[variable]} hides every AMD card")
    version = _number(nodes[0] / "properties", "gfx_target_version")
    architecture = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    memory = _number(nodes[0] / "mem_banks/0/properties", "size_in_bytes")
    missing, warnings = _aiters_gaps()
    return Card(f"an AMD {architecture} card", architecture, memory, warnings=warnings, lacking=missing)


def _aiters_gaps() -> tuple[frozenset[str], tuple[str, ...]]:
    if (folder := find_aiter()) is None:
        stranger = "the package `aiter` here is not AMD's AITER, so our own kernels run; replace it with ROCm/aiter"
        return frozenset(), (stranger,) * is_installed(AITER)
    missing = lacking(folder)
    warning = f"the installed AITER is too old for {', '.join(sorted(missing))}, so other kernels run there; update it"
    return missing, (warning,) * bool(missing)


def _visible(nodes: list[Path], listing: str) -> list[Path]:
    """Each entry is an index or a UUID. As in ROCm, the first that names no new card ends the list."""
    names = {str(index): node for index, node in enumerate(nodes)}
    names |= {f"gpu-{_number(node / 'properties', 'unique_id'):016x}": node for node in nodes}
    visible: list[Path] = []
    for entry in listing.lower().split(","):
        if (node := names.get(entry.strip())) is None or node in visible:
            break
        visible.append(node)
    return visible


def _number(path: Path, name: str) -> int:
    try:
        lines = map(str.split, path.read_text().splitlines())
        return next((int(words[1]) for words in lines if words[:1] == [name]), 0)
    except (OSError, ValueError, IndexError):
        return 0
