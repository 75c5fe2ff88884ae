"""Linear layers and embeddings on repacked weights (linear.cpp)."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import LinearKernel, LinearTensors, LinearWeight, PackedLinear, Runtime, Site, TensorSpec
from fuseplane_cpu.instruction import FORMATS, Instruction, matrix
from fuseplane_cpu.native import native_kernel, row_count, unless_one_format
from fuseplane_cpu.runtime import CpuRuntime

NAME = "cpu_linear"
PANEL = 16  # kPanel in tile.h


class Panels(PackedLinear):
    """The only copy of a weight, in the order in which it is read."""

    def __init__(self, spec: LinearWeight, parts: Iterable[LinearTensors], runtime: Runtime) -> None:
        super().__init__(spec)
        self._runtime = cast(CpuRuntime, runtime)
        columns, depth = _round_up(spec.out_features, 2 * PANEL), _round_up(spec.in_features, 2)
        panels = self._runtime.arena.take(columns * depth * spec.dtype.itemsize)
        self.fields = (panels, spec.in_features, spec.out_features, FORMATS[spec.dtype])
        self.bias = torch.zeros(columns, dtype=torch.float32) if spec.has_bias else None
        start = 0
        for part, width in zip(parts, spec.widths, strict=True):
            self._runtime.run(Instruction("pack_linear", matrix(part.weight.contiguous()), start, width, self.fields))
            if self.bias is not None and part.bias is not None:
                self.bias[start : start + width] = part.bias
            start += width

    def __call__(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        out = torch.empty(len(x), self.spec.out_features, dtype=x.dtype if out_dtype == x.dtype else torch.float32)
        self._runtime.run(_linear(row_count(len(x)), out, x.contiguous(), self))
        return out.to(out_dtype)

    def rows(self, ids: Tensor) -> Tensor:
        out = torch.empty(len(ids), self.spec.in_features, dtype=self.spec.dtype)
        self._runtime.run(_embedding(row_count(len(ids)), out, ids.int().contiguous(), self))
        return out


def _fused_shape(x: TensorSpec, weight: LinearWeight, out_dtype: Any, gated: bool, **_: Any) -> TensorSpec:
    return TensorSpec(x.rows, (weight.out_features // 2 if gated else weight.out_features,), out_dtype or weight.dtype)


@ops.op(shape=_fused_shape, fused=True)
def fused_linear(
    x: Tensor,
    weight: PackedLinear,
    out_dtype: torch.dtype | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """A linear layer with any of: RMSNorm before it, and SiLU-multiply or a residual after it."""
    out: Tensor = ops.linear(x if norm_weight is None else ops.rms_norm(x, norm_weight, eps), weight, out_dtype)
    out = ops.silu_and_mul(out) if gated else out
    return out if residual is None else ops.add(residual, out)


def _linear(
    num_rows: Tensor,
    out: Tensor,
    x: Tensor,
    weight: Panels,
    out_dtype: torch.dtype | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Instruction:
    activations = (matrix(x), matrix(out), matrix(residual))
    folded = (norm_weight, float(eps), gated, out.dtype == torch.float32)
    return Instruction("linear", num_rows, activations, weight.fields, weight.bias, folded)


def _embedding(num_rows: Tensor, out: Tensor, ids: Tensor, weight: Panels) -> Instruction:
    return Instruction("embedding", num_rows, ids, matrix(out), weight.fields)


def _unless_ours(site: Site) -> str | None:
    return None if site.linear_kernel == NAME else f"the weight is packed for {site.linear_kernel}"


def _declines_linear(site: Site) -> str | None:
    args, weight = site.args, site.args["weight"]
    norm = args.get("norm_weight")
    if args["out_dtype"] not in (None, weight.dtype, torch.float32):
        return f"it does not write {args['out_dtype']}"
    if norm is not None and norm.shape != (weight.in_features,):
        return "the norm does not span the whole row"
    if args.get("gated") and weight.out_features % (2 * PANEL):
        return f"the gate's width is not a multiple of {PANEL}"
    return _unless_ours(site) or unless_one_format(args["x"], weight, norm, args.get("residual"))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


LINEAR_KERNEL = LinearKernel(
    NAME,
    Panels,
    lambda weight: "it is quantised" if weight.scheme else unless_one_format(weight),
    serves_embeddings=True,
)
KERNELS = (
    native_kernel(NAME, ops.linear, _linear, _declines_linear),
    native_kernel(NAME, ops.embedding, _embedding, _unless_ours),
    native_kernel("cpu_fused_linear", fused_linear, _linear, _declines_linear),
)
