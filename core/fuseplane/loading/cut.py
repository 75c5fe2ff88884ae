"""Cutting one rank's part out of a quantised projection."""

from dataclasses import replace

import torch

from fuseplane.backend import Cut, LinearTensors, WeightScheme


def cut_projection(tensors: LinearTensors, cut: Cut, scheme: WeightScheme) -> LinearTensors:
    """Columns are cut at the edges of groups. The parts are copies, so that the whole can be freed."""
    columns = cut.columns or range(cut.whole[1])

    def part(tensor: torch.Tensor | None, inputs_per_column: int) -> torch.Tensor | None:
        if tensor is None:
            return None
        own = slice(columns.start // inputs_per_column, -(-columns.stop // inputs_per_column))
        return tensor[cut.rows.start : cut.rows.stop, own].clone(memory_format=torch.contiguous_format)

    group = scheme.group_size or cut.whole[1]
    weight = part(tensors.weight, 8 // scheme.bits)
    assert weight is not None
    return replace(tensors, weight=weight, scales=part(tensors.scales, group), zeros=part(tensors.zeros, group))
