"""Our own kernels. `device` holds the Triton code, and the modules here launch it. This one imports neither.

No launch depends on a value in a tensor: grids and tiles follow from shapes, so that a step can be captured.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from fuseplane.backend import PlatformError

# The module that launches each kernel. A kernel for an op is the function of that op's name.
MODULES = {
    "triton_rms_norm": "norms",
    "triton_rms_norm_quant": "norms",
    "triton_add_rms_norm_pad": "norms",
    "triton_dual_rms_norm": "norms",
    "triton_quantize": "rowwise",
    "triton_silu_and_mul": "rowwise",
    "triton_silu_and_mul_quant": "rowwise",
    "triton_rotary_embedding": "rope",
    "triton_qk_norm_rope": "rope",
    "triton_rope_write_kv": "rope",
    "triton_qk_norm_rope_write_kv": "rope",
    "triton_rope_concat_write_latent": "rope",
    "TRITON_ATTN": "attention",
    "TRITON_MLA": "attention",
    "torch_linear": "torch_linear",
    "torch_scaled_mm": "torch_linear",
    "triton_fp8_block_linear": "linear",
    "triton_int8_linear": "linear",
    "triton_weight_only_linear": "linear",
    "triton_experts": "experts",
}


def body(kernel: str, name: str) -> Callable[..., Any]:
    """A function or class of the kernel's module, which is imported now, and Triton with it."""
    if find_spec("triton") is None:
        raise PlatformError(f"{kernel} needs Triton; install fuseplane[cuda] or fuseplane[rocm]")
    return getattr(import_module(f"{__name__}.{MODULES[kernel]}"), name)
