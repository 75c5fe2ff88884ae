"""NVIDIA Blackwell (SM100), which adds NVFP4 arithmetic."""

from fuseplane.backend import Device
from fuseplane_gpu import collectives, nvidia, own
from fuseplane_gpu.backend import GpuBackend, Target
from fuseplane_gpu.declare import Declarations, cells, kernel, needs, quantises, sixteen_bit
from fuseplane_gpu.flashinfer import ADAPTERS, FLASHINFER, limits
from fuseplane_gpu.nvidia_cards import find_card

_WRITES = ("fp8_static", "nvfp4")


def declare(device: Device) -> Declarations:
    declared = nvidia.declare(device, nvfp4=True, flashinfer_writes=_WRITES)
    static = own.activations(device, "fp8_static")
    declared.linear += [
        nvidia.flashinfer_linear(device, "flashinfer_fp8_linear", static, limits.one_scale, limits.multiples_of(16)),
        nvidia.block_linear(device),
        nvidia.flashinfer_linear(device, "flashinfer_nvfp4_linear", limits.nvfp4, limits.multiples_of(32)),
    ]
    silu, checks = "flashinfer_silu_and_mul_nvfp4", (quantises("nvfp4"), needs(device, FLASHINFER), sixteen_bit)
    declared.kernels.append(kernel(silu, "silu_and_mul_quant", *checks, priority=nvidia.PREFERRED, package=ADAPTERS))
    declared.cells += cells("fuse_act_quant", {"fp8_static": "triton_silu_and_mul_quant", "nvfp4": silu})
    nvidia.all_reduce_fusion(declared, device, _WRITES, {2: 64, 4: 32, 8: 1})
    collectives.sequence_parallelism(declared, fp8=True)
    return declared


TARGET = Target(nvidia.example("sm100", "NVIDIA B200", 180), aliases=("cuda", "b200", "b100", "gb200"))
BACKEND = GpuBackend([TARGET], find_card, declare, ADAPTERS)
