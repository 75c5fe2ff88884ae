"""Random weights, for `load_format="dummy"` and the conformance kit.

The host draws only a small sample for a large tensor, and the device fills the tensor with copies of it. That takes
almost no time, and gives the same values on every device.
"""

import zlib
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from fuseplane.backend import LinearTensors, LinearWeight, Parameter, Projection, WeightScheme
from fuseplane.loading.rounding import quantize_weight
from fuseplane.loading.sources import Source, dense_parameter

_MOST_DRAWN_WHOLE = 1 << 21  # values
# Both are primes, so that the copies line up with no row and no kernel's tile.
_SAMPLE_VALUES = 262_139
_SAMPLE_ROWS = 31  # of a quantised weight


class RandomSource(Source):
    """A tensor depends only on its name and shape, and is sized to keep activations near 1."""

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    def on(self, device: str) -> Source:
        return self if device == self._device else RandomSource(device)

    def parameter(self, parameter: Parameter) -> Tensor:
        if parameter.cut:
            return parameter.cut.of(self.parameter(replace(parameter, shape=parameter.cut.whole, cut=None)))
        size = prod(parameter.shape)
        return self._filled(_draw(parameter, size if size <= _MOST_DRAWN_WHOLE else _SAMPLE_VALUES), parameter.shape)

    def quantized(self, projection: Projection, weight: LinearWeight, scheme: WeightScheme) -> LinearTensors:
        dense = dense_parameter(projection, weight)
        (num_rows, depth), block = dense.shape, scheme.scale_rows or 1
        is_small = num_rows * depth <= _MOST_DRAWN_WHOLE
        drawn = num_rows if is_small else min(num_rows, -(-_SAMPLE_ROWS // block) * block)  # whole blocks of scales
        sample = quantize_weight(_draw(dense, drawn * depth).view(drawn, depth), scheme)
        by_row = {name: one for name, one in vars(sample).items() if isinstance(one, Tensor) and one.ndim == 2}
        filled: dict[str, Any] = {name: self._filled(one, (num_rows, one.shape[1])) for name, one in by_row.items()}
        tensors = replace(sample, **filled)
        if (activations := scheme.activations) and activations.has_static_scale:
            # Room for inputs up to 8.
            return replace(tensors, input_scale=8 / {"fp8": 448, "int8": 127, "nvfp4": 448 * 6}[activations.element])
        return tensors

    def _filled(self, sample: Tensor, shape: tuple[int, ...]) -> Tensor:
        values, size = sample.flatten().to(self._device), prod(shape)
        return (values if len(values) == size else values.repeat(-(-size // len(values)))[:size]).view(shape)


def _draw(parameter: Parameter, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(parameter.name.encode()))
    noise = torch.empty(count, dtype=torch.float32).uniform_(-1, 1, generator=generator)
    if len(parameter.shape) > 1:
        return noise.mul_((3 / parameter.shape[-1]) ** 0.5).to(parameter.dtype)
    return (noise / 10 + parameter.name.endswith(".weight") - parameter.plus).to(parameter.dtype)
