"""The CPU backend. Only the probe is imported until this platform is chosen."""

from collections.abc import Mapping, Sequence

from fuseplane.backend import (
    AttentionBackend,
    Capture,
    Cell,
    Default,
    Device,
    Fusion,
    Inductor,
    Kernel,
    LinearKernel,
    Platform,
    Quantizer,
    Runtime,
    Settings,
    hookimpl,
)
from fuseplane_cpu.probe import NAME, CpuSettings, has_kernels, probe


@hookimpl
def fuseplane_platforms() -> Sequence[Platform]:
    return [Platform(NAME, probe, interface_version=1, priority=0)]


@hookimpl
def fuseplane_settings() -> Mapping[str, type[Settings]]:
    return {NAME: CpuSettings}


@hookimpl
def fuseplane_defaults(device: Device) -> Sequence[Default] | None:
    if device.platform != NAME:
        return None
    return [
        Default("max_num_batched_tokens", 512, "a longer step is no faster, and holds up those that decode"),
        Default("compilation_config.custom_ops", ["all"], "the native kernels need no compiling at start-up"),
        Default(
            "compilation_config.pass_config.rope_kvcache_fusion_max_token_num",
            1 << 24,
            "the fused kernel suits a step of any length",
        ),
        Default("compilation_config.cudagraph_mode", "FULL", "one graph serves prompts too", from_level=2),
        Default("kernel_config.enable_flashinfer_autotune", False, "the CPU has nothing to tune", is_required=True),
    ]


@hookimpl
def fuseplane_runtime(device: Device) -> Runtime | None:
    if device.platform != NAME:
        return None
    from fuseplane_cpu.runtime import CpuRuntime

    return CpuRuntime(device)


@hookimpl
def fuseplane_attention_backends(device: Device) -> Sequence[AttentionBackend] | None:
    if not has_kernels(device):
        return None
    from fuseplane_cpu.attention import BACKEND

    return [BACKEND]


@hookimpl
def fuseplane_linear_kernels(device: Device) -> Sequence[LinearKernel] | None:
    if not has_kernels(device):
        return None
    from fuseplane_cpu.linear import linear_kernels

    return linear_kernels(device)


@hookimpl
def fuseplane_quantizer(device: Device) -> Quantizer | None:
    if not has_kernels(device):
        return None
    from fuseplane_cpu.rounding import NativeQuantizer

    return NativeQuantizer(device)


@hookimpl
def fuseplane_kernels(device: Device) -> Sequence[Kernel] | None:
    if not has_kernels(device):
        return None
    from fuseplane_cpu import (
        activations,
        attention,
        collectives,
        encoder,
        experts,
        latent,
        linear,
        lora,
        recurrent,
        rope,
        rowwise,
    )

    return [
        kernel
        for module in (
            activations,
            attention,
            collectives,
            encoder,
            experts,
            latent,
            linear,
            lora,
            recurrent,
            rope,
            rowwise,
        )
        for kernel in module.KERNELS
    ]


@hookimpl
def fuseplane_fusion_support(device: Device) -> Sequence[Cell] | None:
    if device.platform != NAME:
        return None
    from fuseplane_cpu.fusions import CELLS

    return CELLS


@hookimpl
def fuseplane_passes(device: Device) -> Sequence[Fusion] | None:
    if device.platform != NAME:
        return None
    from fuseplane_cpu.fusions import FUSIONS

    return FUSIONS


@hookimpl
def fuseplane_compiler(device: Device) -> Inductor | None:
    # An op without a native kernel is worth less than the seconds that compiling it would add to the first start.
    return Inductor(takes_leftovers=False) if device.platform == NAME else None


@hookimpl
def fuseplane_capture(device: Device) -> Capture | None:
    if not has_kernels(device):
        return None
    from fuseplane_cpu.replay import CapturedStep

    return CapturedStep
