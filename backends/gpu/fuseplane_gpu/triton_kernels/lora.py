"""LoRA adapters. Launches depend only on shapes, and the device reads slots and ranks, so a graph serves any mix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuseplane.backend import Runtime, Site
from fuseplane_gpu.triton_kernels.device.lora import lora_expand_kernel, lora_shrink_kernel
from fuseplane_gpu.triton_kernels.operands import ceil_div, rows_of

_MOST_SPLITS = 8  # of the inputs. Decoding has too few rows to fill a GPU without them


@dataclass(frozen=True)
class Form:
    num_parts: int
    max_rank: int
    depth: int
    width: int
    num_splits: int
    split_depth: int
    is_lookup: bool
    rows: int = 16
    ranks: int = 16
    columns: int = 128  # of inputs or of outputs, at a time


def load_lora(site: Site, runtime: Runtime) -> Callable[..., Tensor]:
    widths, is_lookup = site.args["widths"], site.args["first_id"] is not None
    edges = torch.tensor([0, *widths], device="cpu").cumsum(0).int().to(runtime.device.torch_device)

    def lora(
        y: Tensor, x: Tensor, slots: Tensor, a: Tensor, b: Tensor, ranks: Tensor, first_id: int | None, **_: Any
    ) -> Tensor:
        num_slots, num_parts, max_rank, depth = a.shape
        split_depth = max(4, ceil_div(depth, _MOST_SPLITS * Form.columns)) * Form.columns
        form = Form(num_parts, max_rank, depth, sum(widths), ceil_div(depth, split_depth), split_depth, is_lookup)
        count, out, low = len(y), y.new_empty(y.shape), x
        tiles = ceil_div(count, form.rows)
        if not is_lookup:
            low = y.new_empty(count, num_parts, form.num_splits, max_rank, dtype=torch.float32)
            grid = (tiles, num_slots, num_parts * form.num_splits)
            lora_shrink_kernel[grid](rows_of(x), slots, a, ranks, low, count, form)
        grid = (tiles, ceil_div(max(widths), form.columns), num_parts)
        lora_expand_kernel[grid](rows_of(y), low, slots, a, b, ranks, edges, out, count, first_id or 0, form)
        return out

    return lora
