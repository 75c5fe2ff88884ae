"""Linear layers on PyTorch's matmul. Quantised weights stay packed, and are decoded a slice at a time."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import linear

from fuseplane import ops
from fuseplane.backend import LinearKernel, LinearTensors, LinearWeight, PackedLinear, QuantScheme, Runtime

# Weights are widened to float32 this many values at a time. That fixes where rounding happens, and it is faster than
# PyTorch's 16-bit matmul on processors without such arithmetic.
_SLICE_VALUES = 1 << 20


class ReferenceLinear(PackedLinear):
    """`activations` is the scheme that its input is quantised to, if any."""

    def __init__(
        self, spec: LinearWeight, parts: Iterable[LinearTensors], runtime: Runtime, activations: QuantScheme | None
    ) -> None:
        super().__init__(spec)
        self._activations = activations
        self._parts = [_moved(part, runtime.device.torch_device) for part in parts]

    def __call__(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        return self._matmul(x, self._parts, out_dtype)

    def on_quantized(self, codes: Tensor, scales: Tensor, scale: Tensor | None, out_dtype: torch.dtype) -> Tensor:
        assert self._activations is not None
        return self(ops.dequantize(codes, scales, self._activations, scale), out_dtype)

    def rows(self, ids: Tensor) -> Tensor:
        return ops.dequantize_weight(self._parts[0], self.spec.scheme, ids).to(self.spec.dtype)

    def expert(self, index: int, x: Tensor) -> Tensor:
        count = len(self.spec.names)
        parts = self._parts[index * count : (index + 1) * count]
        if scheme := self._activations:
            largest = max(part.input_scale or 0 for part in parts) * (2 if scheme.fnuz else 1)
            scale = torch.tensor([largest], device=x.device) if scheme.has_static_scale else None
            codes, scales = ops.quantize(x, scheme, scale)
            x = ops.dequantize(codes, scales, scheme, scale)
        return self._matmul(x, parts, self.spec.dtype)

    def _matmul(self, x: Tensor, parts: list[LinearTensors], out_dtype: torch.dtype) -> Tensor:
        out = x.new_empty(len(x), self.spec.out_features, dtype=out_dtype)
        x = x[:, : self.spec.in_features].float()  # without any padding
        step = max(1, _SLICE_VALUES // x.shape[1])
        for part, target in zip(parts, out.split(list(self.spec.widths), dim=1), strict=True):
            for start in range(0, target.shape[1] if len(x) else 0, step):
                rows = slice(start, start + step)
                bias = None if part.bias is None else part.bias[rows].float()
                target[:, rows] = linear(x, ops.dequantize_weight(part, self.spec.scheme, rows), bias)
        return out


def _moved(part: LinearTensors, device: str) -> LinearTensors:
    tensors = {name: value.to(device) for name, value in vars(part).items() if isinstance(value, Tensor)}
    return replace(part, **tensors)  # type: ignore[arg-type]


def calibrated_activations(spec: LinearWeight) -> QuantScheme | None:
    return spec.scheme.activations if spec.scheme else None


REFERENCE_LINEAR = LinearKernel(
    "reference",
    lambda spec, parts, runtime: ReferenceLinear(spec, parts, runtime, calibrated_activations(spec)),
    consumes=calibrated_activations,
    serves_embeddings=True,
    serves_experts=True,
    serves_uint=True,
)
