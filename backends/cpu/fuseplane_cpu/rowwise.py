"""The ops of rowwise.cpp and sample.cpp."""

from collections.abc import Callable

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import Sampling, Site
from fuseplane_cpu.instruction import FORMATS, Instruction, matrix
from fuseplane_cpu.native import native_kernel, unless_one_format


def _rowwise(kernel: str, num_rows: Tensor, out: Tensor, x: Tensor, y: Tensor | None, eps: float = 0) -> Instruction:
    group = 0 if y is None else y.shape[-1]
    return Instruction(
        kernel, num_rows, matrix(x), matrix(y), matrix(out), out.shape[1], FORMATS[x.dtype], group, float(eps)
    )


def _add(num_rows: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Instruction:
    return _rowwise("add", num_rows, out, x, y)


def _rms_norm(num_rows: Tensor, out: Tensor, x: Tensor, weight: Tensor, eps: float, round_first: bool) -> Instruction:
    return _rowwise("rms_norm", num_rows, out, x, weight, eps)


def _silu_and_mul(num_rows: Tensor, out: Tensor, x: Tensor) -> Instruction:
    return _rowwise("silu_and_mul", num_rows, out, x, None)


def _take_rows(num_rows: Tensor, out: Tensor, x: Tensor, rows: Tensor) -> Instruction:
    return _rowwise("take_rows", num_rows, out, x, rows)


def _sample(num_rows: Tensor, tokens: Tensor, logits: Tensor, sampling: Sampling) -> Instruction:
    filters = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.keys)
    edits = (sampling.edit_starts, sampling.edit_tokens, sampling.edit_values)
    return Instruction("sample", num_rows, matrix(logits), tokens, logits.shape[1], filters, edits)


def _alike(*names: str) -> Callable[[Site], str | None]:
    return lambda site: unless_one_format(*(site.args[name] for name in names))


def _unless_float32(site: Site) -> str | None:
    return None if site.args["logits"].dtype == torch.float32 else "it takes float32 logits"


KERNELS = (
    native_kernel("cpu_add", ops.add, _add, _alike("x", "y")),
    native_kernel(
        "cpu_rms_norm",
        ops.rms_norm,
        _rms_norm,
        lambda site: _alike("x", "weight")(site) if site.args["round_first"] else "it rounds first",
    ),
    native_kernel("cpu_silu_and_mul", ops.silu_and_mul, _silu_and_mul, _alike("x")),
    native_kernel("cpu_take_rows", ops.take_rows, _take_rows, _alike("x")),
    native_kernel("cpu_sample", ops.sample, _sample, _unless_float32),
)
