"""The kernels that need no vendor's library: PyTorch's products, and ours in Triton."""

from dataclasses import replace
from functools import partial

from fuseplane.backend import Default, Device, LinearWeight, QuantScheme, Setup
from fuseplane_gpu.declare import (
    FP8_VARIANTS,
    PASSES,
    Check,
    Declarations,
    attention,
    kernel,
    linear,
    norms_alike,
    quantises,
    whole_row,
)


def declare(device: Device, nvfp4: bool = False, mla_writes: tuple[str, ...] = ()) -> Declarations:
    """What every GPU gets. `nvfp4` says that it has that arithmetic."""
    fp8, fp4 = FP8_VARIANTS if device.fp8 else (), ("nvfp4",) if nvfp4 else ()
    own, consumes = Declarations(), partial(calibrated, device)
    attention(own, "TRITON_ATTN", writes=fp8[:1])
    attention(own, "TRITON_MLA", is_mla=True, writes=mla_writes)
    own.linear += [
        linear("torch_linear", dense, serves_embeddings=True, priority=1),
        linear("torch_scaled_mm", activations(device, "fp8_static", "fp8_token"), whole_row_scales, consumes=consumes),
        linear("triton_fp8_block_linear", activations(device, *FP8_VARIANTS), consumes=consumes, priority=-1),
        linear("triton_int8_linear", activations(device, "int8_static", "int8_token"), consumes=consumes),
        linear("triton_experts", experts, consumes=consumes, serves_experts=True),
        linear("triton_weight_only_linear", serves_embeddings=True, priority=-2),
    ]
    own.kernels += [
        kernel("triton_rms_norm", "rms_norm", norms_alike),
        kernel("triton_silu_and_mul", "silu_and_mul"),
        kernel("triton_rotary_embedding", "rotary_embedding"),
        kernel("triton_quantize", "quantize", quantises(*fp8, *fp4, "int8_static", "int8_token")),
        kernel("triton_rms_norm_quant", "rms_norm_quant", quantises(*fp8), whole_row, norms_alike),
        kernel("triton_rms_norm_quant", "add_rms_norm_quant", quantises(*fp8), whole_row, norms_alike),
        kernel("triton_silu_and_mul_quant", "silu_and_mul_quant", quantises(*fp8, *fp4)),
    ]
    # Where neither op runs a kernel, Inductor fuses their plain forms itself.
    own.defaults += [
        Default(PASSES + "fuse_norm_quant", True, "rms_norm or quant_fp8 runs a kernel", 1, _norm_or_quant),
        Default(
            PASSES + "fuse_act_quant",
            True,
            "silu_and_mul or quant_fp8 runs a kernel, or the model is NVFP4",
            1,
            _act_or_quant,
        ),
    ]
    return own


def calibrated(device: Device, weight: LinearWeight) -> QuantScheme | None:
    """The checkpoint's FP8 or INT8 scheme for activations, in this device's FP8 type, if it has the arithmetic."""
    scheme = weight.scheme.activations if weight.scheme else None
    if scheme is None or weight.scheme is None or weight.scheme.element != scheme.element or scheme.element == "nvfp4":
        return None
    if scheme.element == "fp8":
        return replace(scheme, fnuz=device.fp8 == "e4m3fnuz") if device.fp8 else None
    return scheme


def activations(device: Device, *variants: str) -> Check:
    def check(weight: LinearWeight) -> str | None:
        scheme = weight.scheme.activations if weight.scheme else None
        if scheme is None or scheme.variant not in variants:
            return f"it is for {' or '.join(variants)} activations"
        return None if calibrated(device, weight) else f"{device.architecture} has no arithmetic for {weight.scheme}"

    return check


def dense(weight: LinearWeight) -> str | None:
    return "the weight is quantised" if weight.scheme else None


def experts(weight: LinearWeight) -> str | None:
    return None if weight.num_experts else "it is for experts"


def whole_row_scales(weight: LinearWeight) -> str | None:
    return "the weight is scaled in blocks" if weight.scheme and weight.scheme.group_size else None


def square_blocks(weight: LinearWeight) -> str | None:
    scheme = weight.scheme
    assert scheme is not None and scheme.activations is not None
    if (scheme.scale_rows, scheme.group_size, scheme.activations.group_size) != (128, 128, 128):
        return "it takes blocks of 128 by 128"
    return None


def _norm_or_quant(setup: Setup) -> bool:
    return any(map(setup.settings.compilation_config.runs_kernel, ("rms_norm", "quant_fp8")))


def _act_or_quant(setup: Setup) -> bool:
    is_nvfp4 = any(scheme.element == "nvfp4" for scheme in setup.schemes)
    return is_nvfp4 or any(map(setup.settings.compilation_config.runs_kernel, ("silu_and_mul", "quant_fp8")))
