"""Declaring FlashInfer's kernels. The modules here hold their adapters; this one and `limits` import none."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, cast

from pydantic import Field

from fuseplane.backend import (
    AttentionBackend,
    Device,
    Kernel,
    LinearKernel,
    LinearWeight,
    QuantScheme,
    Settings,
    hookimpl,
)
from fuseplane_gpu import GpuDevice, attention_backend, kernel, linear_kernel
from fuseplane_gpu.collectives import all_reduce_limits
from fuseplane_gpu.limits import (
    Check,
    activations,
    cache_of,
    first_reason,
    needs,
    packed_by,
    quantises,
    sixteen_bit,
    square_blocks,
)
from fuseplane_gpu.limits import experts as is_for_experts
from fuseplane_nvidia.flashinfer import limits

FLASHINFER = "flashinfer"
PREBUILT = "flashinfer_jit_cache"  # its package of built modules
PREFERRED = 10  # the priority of FlashInfer's kernels
WRAPPERS, MLA_WRAPPERS = f"{__name__}.wrappers:WrapperCache", f"{__name__}.latent:Cache"


class CudaSettings(Settings):
    flashinfer_experts: bool = Field(
        False, description="use FlashInfer's experts wherever they can run, even if the first start must build them"
    )


@hookimpl
def fuseplane_settings() -> Mapping[str, type[Settings]]:
    return {"cuda": CudaSettings}


def with_prebuilt(example: GpuDevice) -> GpuDevice:
    """Detection looks for each library that a platform's typical GPU has."""
    return replace(example, libraries=example.libraries | {PREBUILT})


def paged_attention(device: Device, body: str, *checks: Check, **fields: Any) -> AttentionBackend:
    checks = (needs(device, FLASHINFER), sixteen_bit, limits.head_sizes, *checks)
    return attention_backend("FLASHINFER", body, *checks, priority=PREFERRED, **fields)


def latent_attention(device: Device, body: str) -> AttentionBackend:
    checks = (needs(device, FLASHINFER), sixteen_bit, limits.latent(device))
    return attention_backend("FLASHINFER_MLA", body, *checks, is_mla=True, priority=PREFERRED, expands_latents=True)


def gemm(device: Device, name: str, body: str, scheme: Check, *sizes: Check) -> LinearKernel:
    checks = (scheme, needs(device, FLASHINFER), sixteen_bit, limits.sixteen_bit_output, *sizes)
    return linear_kernel(name, body, *checks, consumes=_calibrated, priority=PREFERRED)


def fp8_block_gemm(device: Device, body: str, *checks: Check) -> LinearKernel:
    scheme = first_reason(activations(device, "fp8_group"), square_blocks)
    return gemm(device, "flashinfer_fp8_block_linear", body, scheme, limits.whole_blocks, *checks)


def expert_weights(device: Device, body: str, variants: Collection[str], is_preferred: bool) -> LinearKernel:
    """Unquantised, or with these variants of activations. Its modules are huge, so no default builds them.

    They have about 250 source files where attention's have three. None is published built for SM80 to SM89, and an H20
    builds its own even with the package.
    """
    is_asked_for = cast(CudaSettings, device.options["cuda"]).flashinfer_experts

    def is_ready(weight: LinearWeight) -> str | None:
        if is_asked_for:
            return None
        reason = needs(device, PREBUILT)(weight) or limits.proven_width(weight)
        return reason and f"{reason}, and additional_config.cuda.flashinfer_experts is off"

    takes = sixteen_bit, limits.expert_scheme(variants), limits.expert_sizes
    return linear_kernel(
        "flashinfer_experts",
        body,
        *(is_for_experts, needs(device, FLASHINFER), *takes, is_ready),
        consumes=_calibrated,
        serves_experts=True,
        priority=PREFERRED if is_preferred or is_asked_for else -1,
    )


def experts_kernel() -> Kernel:
    body = f"{__name__}.experts:load_experts"
    return kernel("flashinfer_experts", "experts", body, packed_by("flashinfer_experts"), limits.mixture)


def mla_kernel(*more_backends: str) -> Kernel:
    """Attention on FlashInfer's latent caches. Our own kernels apply the heads' weights, and run prompts."""
    body = "fuseplane_gpu.triton_kernels.latent:expanded_attention"
    return kernel("FLASHINFER_MLA", "expanded_attention", body, cache_of("FLASHINFER_MLA", *more_backends))


def all_reduce_kernels(device: Device, limits_mib: Mapping[int, float], variants: tuple[str, ...]) -> list[Kernel]:
    takes = all_reduce_limits(device, FLASHINFER, limits_mib, limits.norm_weight), limits.whole_vectors
    return [
        kernel("flashinfer_all_reduce_rms_norm", op, f"{__name__}.all_reduce:load_{op}", *takes, *more)
        for op, more in (("all_reduce_rms_norm", ()), ("all_reduce_rms_norm_quant", (quantises(*variants),)))
    ]


def _calibrated(weight: LinearWeight) -> QuantScheme | None:
    return weight.scheme.activations if weight.scheme else None
