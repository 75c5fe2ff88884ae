"""Linear layers on PyTorch's matrix product."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from fuseplane.backend import LinearKernel, LinearTensors, LinearWeight, PackedLinear, Runtime

# Weights are widened to float32 this many values at a time. That fixes where rounding happens, and it is faster than
# PyTorch's 16-bit product on processors without such arithmetic.
_SLICE_VALUES = 1 << 20


class ReferenceLinear(PackedLinear):
    def __init__(self, spec: LinearWeight, parts: Sequence[LinearTensors], runtime: Runtime) -> None:
        device = runtime.device.torch_device
        weights = [part.weight for part in parts]
        biases = [part.bias for part in parts if part.bias is not None]
        self.weight = (torch.cat(weights) if len(weights) > 1 else weights[0]).to(device)
        self.bias = torch.cat(biases).to(device, torch.float32) if biases else None

    def __call__(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        out = x.new_empty(len(x), len(self.weight), dtype=out_dtype)
        x, step = x.float(), max(1, _SLICE_VALUES // x.shape[1])
        for start in range(0, len(self.weight) if len(x) else 0, step):
            columns = slice(start, start + step)
            out[:, columns] = linear(x, self.weight[columns].float(), None if self.bias is None else self.bias[columns])
        return out

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)


REFERENCE_LINEAR = LinearKernel("reference", ReferenceLinear, serves_embeddings=True)
