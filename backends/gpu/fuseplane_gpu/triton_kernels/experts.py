"""A mixture of experts as two grouped GEMMs. The host never learns which experts were chosen."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import LinearTensors, LinearWeight, QuantScheme, Runtime
from fuseplane_gpu.triton_kernels import linear
from fuseplane_gpu.triton_kernels.device.gemm import combine_kernel, grouped_kernel
from fuseplane_gpu.triton_kernels.device.routing import reorder_kernel, sort_kernel
from fuseplane_gpu.triton_kernels.linear import Inputs, quantized_inputs
from fuseplane_gpu.triton_kernels.operands import Output, ceil_div, power_of_two, rows_of
from fuseplane_gpu.triton_kernels.rowwise import Activation, transform
from fuseplane_gpu.triton_kernels.tiles import Tiling, most_tiles

_TILE = 1024  # values in a program


class Groups(NamedTuple):
    """A pair is a token and one of its choices, numbered `token * top_k + choice`."""

    experts: Tensor  # of each pair. One that is out of range is another rank's, and gets no result
    pairs: Tensor  # sorted by expert
    starts: Tensor  # [experts + 1], in `pairs`


class Linear(linear.Linear):
    def __init__(
        self,
        spec: LinearWeight,
        parts: Iterable[LinearTensors],
        runtime: Runtime,
        activations: QuantScheme | None,
        repacks: bool = True,
    ) -> None:
        super().__init__(spec, parts, runtime, activations, repacks)
        device = runtime.device.torch_device
        self._static_scales = torch.tensor(self._input_scales, device=device).view(spec.num_experts, -1).amax(1)
        self._projections = torch.arange(len(spec.widths), dtype=torch.int32, device=device)

    def expert(self, index: int, x: Tensor) -> Tensor:
        return self.matmul(x, group(x.new_full((len(x),), index, dtype=torch.int32), self.spec.num_experts))

    def matmul(self, x: Tensor, groups: Groups, repeats: int = 1, activation: Activation = None) -> Tensor:
        """A row for each pair. Each row of `x` serves `repeats` pairs, after any `activation`."""
        scheme, scale = self.activations, None
        if scheme and scheme.has_static_scale:  # each expert has its own, so pairs cannot share codes
            x, repeats = x.repeat_interleave(repeats, 0) if repeats > 1 else x, 1
            scale = self._static_scales.index_select(0, self._in_range(groups))
        if scheme:
            inputs = quantized_inputs(*transform(x, scheme, scale, activation).quantized, scale)
        else:
            inputs = Inputs(*rows_of(transform(x, activation=activation).data if activation else x))
        if self._orders is None:
            return self._grouped(inputs, groups, repeats)
        return self._grouped(*self._reordered(inputs.data, groups, repeats), 1).view(-1, self.spec.out_features)

    def _in_range(self, groups: Groups) -> Tensor:
        return groups.experts.clamp(0, len(groups.starts) - 2) if self.spec.total_experts else groups.experts

    def _reordered(self, x: Tensor, groups: Groups, repeats: int) -> tuple[Inputs, Groups]:
        """Each projection has its own order of inputs, so it stands as an expert, and each pair as several."""
        if (count := len(self._projections)) > 1:
            groups = group(groups.experts[:, None] * count + self._projections, self.spec.num_experts * count)
        out = x.new_empty(len(groups.pairs), self.spec.in_features)
        reorder_kernel[len(out), ceil_div(out.shape[1], _TILE)](
            rows_of(x), self._orders, self._in_range(groups), out, repeats * count, out.shape[1], _TILE
        )
        return Inputs(*rows_of(out)), groups

    def _grouped(self, inputs: Inputs, groups: Groups, repeats: int) -> Tensor:
        num_pairs, num_experts = len(groups.pairs), len(groups.starts) - 1
        width = self.weights.num_outputs // num_experts
        out = Output(inputs.data.new_empty(num_pairs, width, dtype=self.spec.dtype), width)
        tiling = self._choose(inputs, num_pairs, self.spec.dtype, num_experts)
        assert isinstance(tiling, Tiling)
        tile, form = tiling.tile, self._form(tiling.tile, tiling.num_stages, inputs.scales is not None)
        num_tiles = most_tiles(num_pairs, width, tile, num_experts)
        grouped_kernel[num_tiles, tiling.num_splits](
            *(inputs, self.weights, out, self._splits(tiling, num_tiles), groups.pairs, groups.starts),
            *(num_experts, repeats, power_of_two(num_experts), form),
            num_warps=tile.num_warps,
        )
        return out.data


def group(chosen: Tensor, num_experts: int) -> Groups:
    experts = chosen.flatten()
    groups = Groups(experts, torch.empty_like(experts), experts.new_empty(num_experts + 1))
    sort_kernel[(num_experts + 1,)](*groups, len(experts), _TILE)
    return groups


def experts(x: Tensor, weights: Tensor, chosen: Tensor, gate_up: Linear, down: Linear, gate: ops.Activation) -> Tensor:
    count, first, top_k = down.spec.num_experts, down.spec.first_expert, chosen.shape[1]
    groups = group(chosen - first if first else chosen, count)
    both = gate_up.matmul(x[:, : gate_up.spec.in_features], groups, top_k)
    results = down.matmul(both, groups, activation=gate or "silu_and_mul")
    out = x.new_empty(len(x), results.shape[1])
    combine_kernel[len(out), ceil_div(out.shape[1], _TILE)](
        results, rows_of(weights), groups.experts, count, out, top_k, out.shape[1], _TILE
    )
    return out
