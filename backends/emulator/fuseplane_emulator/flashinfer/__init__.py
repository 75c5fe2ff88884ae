"""A stand-in for the part of FlashInfer 0.7.8 that our adapters call.

Each function has the real one's name and some of its parameters. It raises `ContractError` where the real one would
refuse a call or misread it, and computes the result in PyTorch.

These have no sound reference in FlashInfer, and follow our reading of its source: sinks, the soft cap, attention's
quantised output, MLA prefill, `mm_fp4`, SM90's block GEMM, the quantising all-reduce, and the CUTLASS experts' scales,
biases and clamp. SM100's head and page sizes are those that its downloaded kernels are expected to cover.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch

from fuseplane.backend import Device
from fuseplane_emulator.flashinfer import comm, experts, gemm, nvfp4, trtllm, wrappers
from fuseplane_emulator.flashinfer.contract import require

_HOPPER, _BLACKWELL = ("sm90",), ("sm100",)


class StandIn:
    def __init__(self, device: Device) -> None:
        self.is_tuning = False
        self._skipped: str | None = None

        def on(architectures: tuple[str, ...], function: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(function)
            def call(*args: Any, **keywords: Any) -> Any:
                require(device.architecture in architectures, f"{function.__name__} is not for {device.architecture}")
                return function(*args, **keywords)

            return call

        @wraps(experts.cutlass_fused_moe)
        def cutlass_fused_moe(*args: Any, **keywords: Any) -> Any:
            lacks_blocks = keywords.get("use_deepseek_fp8_block_scale") and device.architecture not in _HOPPER
            lacks_nvfp4 = args[3].dtype == torch.int64 and device.architecture not in _BLACKWELL
            require(not (lacks_blocks or lacks_nvfp4), f"cutlass_fused_moe lacks this scheme on {device.architecture}")
            return experts.cutlass_fused_moe(*args, **keywords)

        @wraps(trtllm.trtllm_batch_decode_with_kv_cache_mla)
        def mla_decode(**keywords: Any) -> None:
            is_swept = self.is_tuning and self._skipped != "trtllm_batch_decode_mla"
            require(not is_swept, "the autotuner would make inputs for batches of up to 8,192")
            trtllm.trtllm_batch_decode_with_kv_cache_mla(**keywords)

        class LatentWrapper(wrappers.BatchMLAPagedAttentionWrapper):
            architecture = device.architecture

        self.BatchPrefillWithPagedKVCacheWrapper = wrappers.BatchPrefillWithPagedKVCacheWrapper
        self.BatchDecodeWithPagedKVCacheWrapper = wrappers.BatchDecodeWithPagedKVCacheWrapper
        self.mla = SimpleNamespace(
            BatchMLAPagedAttentionWrapper=LatentWrapper,
            MLAPlanMetadata=wrappers.MLAPlanMetadata,
            trtllm_batch_decode_with_kv_cache_mla=on(_BLACKWELL, mla_decode),
        )
        self.decode = SimpleNamespace(
            trtllm_batch_decode_with_kv_cache=on(_BLACKWELL, trtllm.trtllm_batch_decode_with_kv_cache)
        )
        self.prefill = SimpleNamespace(
            trtllm_batch_context_with_kv_cache=on(_BLACKWELL, trtllm.trtllm_batch_context_with_kv_cache)
        )
        self.utils = SimpleNamespace(FP4Tensor=trtllm.FP4Tensor)
        self.comm = SimpleNamespace(
            AllReduceFusionPattern=comm.AllReduceFusionPattern,
            QuantizationSFLayout=comm.QuantizationSFLayout,
            create_allreduce_fusion_workspace=comm.create_allreduce_fusion_workspace,
            allreduce_fusion=on(_HOPPER + _BLACKWELL, comm.allreduce_fusion),
        )
        self.gemm = SimpleNamespace(
            gemm_fp8_nt_groupwise=on(_BLACKWELL, gemm.gemm_fp8_nt_groupwise),
            fp8_blockscale_gemm_sm90=on(_HOPPER, gemm.fp8_blockscale_gemm_sm90),
        )
        self.cutlass_fused_moe = on(_HOPPER + _BLACKWELL, cutlass_fused_moe)
        self.trtllm_fp8_block_scale_routed_moe = on(_BLACKWELL, experts.trtllm_fp8_block_scale_routed_moe)
        self.bmm_fp8 = on(_BLACKWELL, gemm.bmm_fp8)
        self.mm_fp4 = on(_BLACKWELL, gemm.mm_fp4)
        self.block_scale_interleave = on(_BLACKWELL, nvfp4.block_scale_interleave)
        self.silu_and_mul_nvfp4_quantize = on(_BLACKWELL, nvfp4.silu_and_mul_nvfp4_quantize)

    @contextmanager
    def autotune(self, tune_mode: bool = True, *, skip_ops: str | None = None) -> Iterator[None]:
        """Each GEMM has one candidate here, so there is nothing to time."""
        self.is_tuning, self._skipped = tune_mode, skip_ops
        try:
            yield
        finally:
            self.is_tuning = False


def load(device: Device) -> StandIn:
    return StandIn(device)
