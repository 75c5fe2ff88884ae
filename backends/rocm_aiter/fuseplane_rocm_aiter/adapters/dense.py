"""Unquantised linear layers on AITER's Triton GEMM."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fuseplane.backend import LinearTensors, LinearWeight, QuantScheme, Runtime
from fuseplane_gpu.triton_kernels import linear
from fuseplane_rocm_aiter.adapters.library import Aiter


class Linear(linear.Linear):
    def __init__(
        self, spec: LinearWeight, parts: Iterable[LinearTensors], runtime: Runtime, activations: QuantScheme | None
    ) -> None:
        super().__init__(spec, parts, runtime, activations)
        self._aiter = Aiter(runtime)

    def __call__(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        if not len(x):
            return x.new_empty(0, self.spec.out_features, dtype=out_dtype)
        return self._aiter.gemm_a16w16(x, self.weights.codes, bias=self.weights.bias, dtype=out_dtype)
