"""Random weights, for `load_format="dummy"` and the conformance kit."""

import zlib
from dataclasses import replace

import torch

from fuseplane.backend import LinearTensors, LinearWeight, Parameter, Projection, WeightScheme
from fuseplane.loading.online import quantize_weight
from fuseplane.loading.sources import Source, dense_parameter


class RandomSource(Source):
    """A tensor depends only on its name and shape, and is sized to keep activations near 1."""

    def parameter(self, parameter: Parameter) -> torch.Tensor:
        if parameter.cut:
            return parameter.cut.of(self.parameter(Parameter(parameter.name, parameter.cut.whole, parameter.dtype)))
        generator = torch.Generator().manual_seed(zlib.crc32(parameter.name.encode()))
        noise = torch.empty(parameter.shape, dtype=torch.float32).uniform_(-1, 1, generator=generator)
        if len(parameter.shape) > 1:
            return noise.mul_((3 / parameter.shape[-1]) ** 0.5).to(parameter.dtype)
        return (noise / 10 + parameter.name.endswith(".weight")).to(parameter.dtype)

    def quantized(self, projection: Projection, weight: LinearWeight, scheme: WeightScheme) -> LinearTensors:
        tensors = quantize_weight(self.parameter(dense_parameter(projection, weight)), scheme)
        if (activations := scheme.activations) and activations.has_static_scale:
            # Room for inputs up to 8.
            return replace(tensors, input_scale=8 / {"fp8": 448, "int8": 127, "nvfp4": 448 * 6}[activations.element])
        return tensors
