"""FP8 quantisation, alone and after SiLU-multiply. On gfx942 AITER's codes reach 240, where ours stop at 224."""

import torch
from torch import Tensor

from fuseplane.backend import QuantScheme
from fuseplane_gpu.triton_kernels.operands import output_like
from fuseplane_rocm_aiter.adapters.library import Aiter, adapter


def code_type(scheme: QuantScheme) -> torch.dtype:
    return torch.float8_e4m3fnuz if scheme.fnuz else torch.float8_e4m3fn


def no_scales(x: Tensor) -> Tensor:
    """What a static scheme has for each row."""
    return x.new_empty(len(x), 0, dtype=torch.float32)


@adapter
def load_quantize(aiter: Aiter, x: Tensor, scheme: QuantScheme, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    if scheme.granularity == "group":
        return aiter.per_group_quant_hip(x, quant_dtype=code_type(scheme), group_size=scheme.group_size)
    codes, scales = output_like(x, x.shape[1], scheme).quantized
    if scheme.granularity == "static":
        aiter.static_per_tensor_quant(codes, x, scale)
    else:
        aiter.dynamic_per_token_scaled_quant(codes, x, scales)
    return codes, scales


@adapter
def load_silu_and_mul_quant(aiter: Aiter, x: Tensor, scheme: QuantScheme, scale: None) -> tuple[Tensor, Tensor]:
    return aiter.act_mul_and_fp8_group_quant(x, "silu", scheme.group_size, dtype_quant=code_type(scheme))
