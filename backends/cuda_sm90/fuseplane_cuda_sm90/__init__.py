"""NVIDIA Hopper (SM90)."""

from functools import partial

from fuseplane.backend import Device
from fuseplane_gpu import collectives, nvidia, own
from fuseplane_gpu.backend import GpuBackend, Target
from fuseplane_gpu.declare import Declarations, cells, linear, needs, sixteen_bit
from fuseplane_gpu.flashinfer import ADAPTERS


def declare(device: Device) -> Declarations:
    declared = nvidia.declare(device)
    declared.linear.append(
        linear(
            "flashinfer_fp8_block_linear",
            own.activations(device, "fp8_group"),
            own.square_blocks,
            needs(device, nvidia.FLASHINFER),
            sixteen_bit,
            consumes=partial(own.calibrated, device),
            priority=10,
        )
    )
    declared.cells += cells("fuse_act_quant", dict.fromkeys(("fp8_static", "fp8_group"), "triton_silu_and_mul_quant"))
    collectives.all_reduce_fusion(declared, device, nvidia.FLASHINFER, ("fp8_static",), {2: 64, 4: 2, 8: 0.5})
    collectives.sequence_parallelism(declared, fp8=True)
    declared.defaults.append(collectives.automatic_threshold())
    return declared


TARGET = Target(nvidia.example("sm90", "NVIDIA H100", 80), aliases=("cuda",), stands_for=("cuda",))
BACKEND = GpuBackend([TARGET], nvidia.find_card, declare, ADAPTERS)
