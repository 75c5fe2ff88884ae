"""NVIDIA Ampere (SM80, SM86), which runs FP8 checkpoints weight-only, and Ada (SM89), which has FP8 arithmetic."""

from fuseplane.backend import Device
from fuseplane_gpu import collectives, nvidia
from fuseplane_gpu.backend import GpuBackend, Target
from fuseplane_gpu.declare import Declarations, cells
from fuseplane_gpu.flashinfer import ADAPTERS
from fuseplane_gpu.nvidia_cards import find_card


def declare(device: Device) -> Declarations:
    declared = nvidia.declare(device)
    if device.fp8:
        variants = ("fp8_static", "fp8_group")
        declared.cells += cells("fuse_act_quant", dict.fromkeys(variants, "triton_silu_and_mul_quant"))
    collectives.sequence_parallelism(declared, fp8=False)
    return declared


_AMPERE = ("a100", "a800", "a10", "a10g", "a30", "a40")
TARGETS = (
    Target(nvidia.example("sm80", "NVIDIA A100", 80, fp8=None), aliases=("cuda", *_AMPERE), also_serves=("sm86",)),
    Target(nvidia.example("sm89", "NVIDIA L40S", 48), aliases=("cuda", "l4", "l40", "l40s", "rtx4090")),
)
BACKEND = GpuBackend(TARGETS, find_card, declare, ADAPTERS)
