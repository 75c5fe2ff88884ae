"""What the NVIDIA backends share: finding the card, and the kernels and cells that all of them have."""

import subprocess
from shutil import which

from fuseplane.backend import Device, Unavailable
from fuseplane_gpu import own
from fuseplane_gpu.backend import GIB, Card
from fuseplane_gpu.declare import FP8_VARIANTS, Declarations, attention, cells, kernel, needs, norms_alike, sixteen_bit

FLASHINFER = "flashinfer"
_QUERY = ("--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader,nounits")


def example(architecture: str, name: str, memory_gib: int, fp8: str | None = "e4m3fn") -> Device:
    libraries = frozenset({FLASHINFER})
    return Device(f"cuda_{architecture}", name, architecture, "cuda", memory_gib * GIB, fp8=fp8, libraries=libraries)


def find_card() -> Card | Unavailable:
    """The first card that the driver lists. Asking it does not start CUDA."""
    if (program := which("nvidia-smi")) is None:
        return Unavailable("no NVIDIA driver is installed")
    try:
        listing = subprocess.run([program, *_QUERY], capture_output=True, text=True, check=True, timeout=20).stdout
        name, capability, memory_mib = (word.strip() for word in listing.splitlines()[0].rsplit(",", 2))
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return Unavailable("nvidia-smi finds no card")
    return Card(name, f"sm{capability.replace('.', '')}", int(memory_mib) << 20 if memory_mib.isdecimal() else 0)


def declare(device: Device, nvfp4: bool = False, flashinfer_writes: tuple[str, ...] = ()) -> Declarations:
    mla_writes = ("fp8_static", "fp8_group") * bool(device.fp8) + ("nvfp4",) * nvfp4
    declared = own.declare(device, nvfp4, mla_writes)
    flashinfer = (needs(device, FLASHINFER), sixteen_bit)
    attention(declared, "FLASHINFER", *flashinfer, writes=flashinfer_writes, priority=10)
    attention(declared, "FLASHINFER_MLA", *flashinfer, is_mla=True, priority=10)
    declared.kernels.append(kernel("triton_qk_norm_rope", "qk_norm_rope", norms_alike))
    declared.cells += cells("enable_qk_norm_rope_fusion", {"16": "triton_qk_norm_rope"})
    if device.fp8:
        writers = dict.fromkeys(flashinfer_writes, "FLASHINFER") or {"fp8_static": "TRITON_ATTN"}
        declared.cells += cells("fuse_attn_quant", writers | {f"mla_{one}": "TRITON_MLA" for one in mla_writes})
        declared.cells += cells("fuse_norm_quant", dict.fromkeys(FP8_VARIANTS, "triton_rms_norm_quant"))
    return declared
