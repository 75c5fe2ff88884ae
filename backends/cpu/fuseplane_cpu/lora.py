"""LoRA adapters (lora.cpp)."""

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import Site
from fuseplane_cpu.instruction import FORMATS, Instruction, matrix
from fuseplane_cpu.native import native_kernel, unless_one_format


def _lora(
    num_rows: Tensor,
    out: Tensor,
    y: Tensor,
    x: Tensor,
    slots: Tensor,
    a: Tensor,
    b: Tensor,
    ranks: Tensor,
    widths: tuple[int, ...],
    first_id: int | None,
) -> Instruction:
    edges = torch.tensor([0, *widths]).cumsum(0)
    form = (FORMATS[a.dtype], y.dtype == torch.float32, -1 if first_id is None else first_id)
    return Instruction("lora", num_rows, matrix(out), matrix(y), matrix(x), slots, a, b, ranks, edges, *a.shape, form)


def _declines(site: Site) -> str | None:
    y, x = site.args["y"], site.args["x"] if site.args["first_id"] is None else None
    return unless_one_format(site.args["a"], x, None if y.dtype == torch.float32 else y)


KERNELS = (native_kernel("cpu_lora", ops.lora, _lora, _declines, overwrites="y"),)
