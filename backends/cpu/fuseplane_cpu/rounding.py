"""Quantising a weight as it loads (rounding.cpp)."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from fuseplane.backend import Device, LinearTensors, Quantizer, WeightScheme
from fuseplane_cpu.instruction import FORMATS, Instruction, matrix
from fuseplane_cpu.runtime import CpuRuntime

SUBGROUP = 32  # kSubgroup in rounding.cpp


class NativeQuantizer(Quantizer):
    def __init__(self, device: Device) -> None:
        self._device = device

    @cached_property
    def _runtime(self) -> CpuRuntime:
        """By its first use, the loading engine has set PyTorch's threads to its own share of the cores."""
        runtime = CpuRuntime(self._device)
        runtime.num_threads, runtime.governor = torch.get_num_threads(), None
        return runtime

    def round(
        self, dense: Tensor, scheme: WeightScheme, column_scales: Tensor | None, peak_levels: Sequence[float]
    ) -> LinearTensors:
        dense = (dense if dense.dtype in FORMATS else dense.float()).contiguous()
        num_rows, width = dense.shape
        low, high = (torch.empty(num_rows, width * bits // 8, dtype=torch.uint8) for bits in (4, scheme.bits - 4))
        scales = torch.empty(num_rows, 1, dtype=torch.float32)
        subs = torch.empty(num_rows, width // SUBGROUP, dtype=torch.int8)
        inverses = torch.ones(width, dtype=torch.float32) if column_scales is None else column_scales.reciprocal()
        levels, candidates = (torch.tensor(values, dtype=torch.float32) for values in (scheme.levels, peak_levels))
        source = (matrix(dense), FORMATS[dense.dtype], num_rows, width, inverses)
        search = (levels, scheme.bits, bool(scheme.table), candidates, len(candidates))
        self._runtime.run(Instruction("round_to_levels", source, search, *map(matrix, (low, high, subs)), scales))
        high_bits = high if scheme.bits > 4 else None
        return LinearTensors(low, scales=scales, high_bits=high_bits, sub_scales=subs, column_scales=column_scales)
