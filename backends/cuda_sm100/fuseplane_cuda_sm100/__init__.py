"""NVIDIA Blackwell (SM100), which adds NVFP4 arithmetic."""

from functools import partial

from fuseplane.backend import NVFP4_ACTIVATIONS, Device, LinearWeight
from fuseplane_gpu import collectives, nvidia, own
from fuseplane_gpu.backend import GpuBackend, Target
from fuseplane_gpu.declare import Declarations, cells, kernel, linear, needs, quantises, sixteen_bit
from fuseplane_gpu.flashinfer import ADAPTERS


def _nvfp4(weight: LinearWeight) -> str | None:
    scheme = weight.scheme
    is_nvfp4 = scheme and scheme.element == "nvfp4" and scheme.activations == NVFP4_ACTIVATIONS
    return None if is_nvfp4 else "it is for nvfp4 activations"


def _one_scale(weight: LinearWeight) -> str | None:
    scheme = weight.scheme
    return None if scheme and not (scheme.scale_rows or scheme.group_size) else "it takes one scale for a projection"


def declare(device: Device) -> Declarations:
    declared = nvidia.declare(device, nvfp4=True, flashinfer_writes=("fp8_static", "nvfp4"))
    flashinfer = (needs(device, nvidia.FLASHINFER), sixteen_bit)
    fp8_linear = partial(linear, consumes=partial(own.calibrated, device), priority=10)
    declared.linear += [
        fp8_linear("flashinfer_fp8_linear", own.activations(device, "fp8_static"), _one_scale, *flashinfer),
        fp8_linear("flashinfer_fp8_block_linear", own.activations(device, "fp8_group"), own.square_blocks, *flashinfer),
        linear("flashinfer_nvfp4_linear", _nvfp4, *flashinfer, consumes=lambda _: NVFP4_ACTIVATIONS, priority=10),
    ]
    declared.kernels.append(
        kernel("flashinfer_silu_and_mul_nvfp4", "silu_and_mul_quant", quantises("nvfp4"), *flashinfer, priority=10)
    )
    declared.cells += cells(
        "fuse_act_quant", {"fp8_static": "triton_silu_and_mul_quant", "nvfp4": "flashinfer_silu_and_mul_nvfp4"}
    )
    collectives.all_reduce_fusion(declared, device, nvidia.FLASHINFER, ("fp8_static", "nvfp4"), {2: 64, 4: 32, 8: 1})
    collectives.sequence_parallelism(declared, fp8=True)
    return declared


BACKEND = GpuBackend(
    [Target(nvidia.example("sm100", "NVIDIA B200", 180), ("cuda",))], nvidia.find_card, declare, ADAPTERS
)
