"""NVIDIA Hopper (SM90)."""

from fuseplane.backend import Device
from fuseplane_gpu import collectives, nvidia
from fuseplane_gpu.backend import GpuBackend, Target
from fuseplane_gpu.declare import Declarations, cells
from fuseplane_gpu.flashinfer import ADAPTERS
from fuseplane_gpu.nvidia_cards import find_card


def declare(device: Device) -> Declarations:
    declared = nvidia.declare(device)
    declared.linear.append(nvidia.block_linear(device))
    declared.cells += cells("fuse_act_quant", dict.fromkeys(("fp8_static", "fp8_group"), "triton_silu_and_mul_quant"))
    nvidia.all_reduce_fusion(declared, device, ("fp8_static",), {2: 64, 4: 2, 8: 0.5})
    collectives.sequence_parallelism(declared, fp8=True)
    declared.defaults.append(collectives.automatic_threshold())
    return declared


_ALIASES = ("cuda", "h100", "h200", "h800", "h20", "gh200")
TARGET = Target(nvidia.example("sm90", "NVIDIA H100", 80), aliases=_ALIASES, stands_for=("cuda",))
BACKEND = GpuBackend([TARGET], find_card, declare, ADAPTERS)
