"""A GEMM and the reduce-scatter after it, or an all-gather and the GEMM after it, overlapped."""

from typing import Any

from fuseplane import ops
from fuseplane.backend import Fusion
from fuseplane.compiler.fusions.sequence_parallel import tokens


def _scatter(x: Any, weight: Any, out_dtype: Any, group: Any) -> Any:
    return ops.reduce_scatter(ops.linear(x, weight, out_dtype), group)


def _gather(x: Any, weight: Any, out_dtype: Any, group: Any) -> Any:
    return ops.linear(ops.all_gather(x, group), weight, out_dtype)


def _scaled_scatter(codes: Any, scales: Any, weight: Any, scheme: Any, scale: Any, out_dtype: Any, group: Any) -> Any:
    return ops.reduce_scatter(ops.quantized_linear(codes, scales, weight, scheme, scale, out_dtype), group)


def _scaled_gather(codes: Any, scales: Any, weight: Any, scheme: Any, scale: Any, out_dtype: Any, group: Any) -> Any:
    gathered = ops.all_gather(codes, group), ops.all_gather(scales, group)
    return ops.quantized_linear(*gathered, weight, scheme, scale, out_dtype)


FUSIONS = tuple(
    Fusion("fuse_gemm_comms", before, after, tokens=tokens)
    for before, after in (
        (_scatter, ops.linear_reduce_scatter),
        (_gather, ops.all_gather_linear),
        (_scaled_scatter, ops.quantized_linear_reduce_scatter),
        (_scaled_gather, ops.all_gather_quantized_linear),
    )
)
