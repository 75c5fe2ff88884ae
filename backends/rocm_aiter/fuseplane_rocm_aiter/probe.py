"""The backend's own settings, and finding the card in the kernel driver's files."""

from pathlib import Path
from typing import cast

from pydantic import Field

from fuseplane.backend import Device, Settings, Unavailable
from fuseplane_gpu.backend import Card

AITER = "aiter"
NAMESPACE = "rocm"
NODES = Path("/sys/class/kfd/kfd/topology/nodes")


class RocmSettings(Settings):
    use_triton_gemm: bool = Field(False, description="run unquantised linear layers on AITER's Triton GEMM")


def uses_triton_gemm(device: Device) -> bool:
    return cast(RocmSettings, device.options[NAMESPACE]).use_triton_gemm


def find_card() -> Card | Unavailable:
    """The first node that is a GPU. The others are processors, whose version is 0."""
    if not NODES.is_dir():
        return Unavailable("no AMD GPU driver is loaded")
    for node in sorted(NODES.iterdir(), key=lambda node: (len(node.name), node.name)):
        if version := _number(node / "properties", "gfx_target_version"):
            architecture = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            memory = _number(node / "mem_banks/0/properties", "size_in_bytes")
            return Card(f"an AMD {architecture} card", architecture, memory)
    return Unavailable("the AMD driver lists no card")


def _number(path: Path, name: str) -> int:
    try:
        lines = map(str.split, path.read_text().splitlines())
        return next((int(words[1]) for words in lines if words[:1] == [name]), 0)
    except (OSError, ValueError, IndexError):
        return 0
