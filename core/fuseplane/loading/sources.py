"""Where weights' values come from: a checkpoint, or a random generator."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import torch

from fuseplane.backend import CheckpointFormat, LinearTensors, LinearWeight, Parameter, Projection, TensorStore
from fuseplane.loading.online import quantize_weight


def projections(weight: LinearWeight) -> Iterator[Projection]:
    return (Projection(name, width, weight.in_features, weight.role) for name, width in weight.modules())


class Source(ABC):
    def check(self, weight: LinearWeight | Parameter) -> None:  # noqa: B027
        """Raise `CheckpointError` if it could not be read."""

    @abstractmethod
    def parameter(self, parameter: Parameter) -> torch.Tensor: ...

    @abstractmethod
    def projection(self, projection: Projection, weight: LinearWeight) -> LinearTensors:
        """Without its bias."""

    def cache_scales(self, module: str) -> tuple[float, float]:
        """The scales of an attention module's keys and values in an FP8 cache."""
        return 1.0, 1.0

    def linear(self, weight: LinearWeight) -> Iterator[LinearTensors]:
        for one in projections(weight):
            tensors = self.projection(one, weight)
            yield replace(tensors, bias=self.parameter(_bias(one, weight))) if weight.has_bias else tensors


class CheckpointSource(Source):
    def __init__(self, store: TensorStore, checkpoint_format: CheckpointFormat | None) -> None:
        self._store = store
        self._format = checkpoint_format

    def check(self, weight: LinearWeight | Parameter) -> None:
        if isinstance(weight, Parameter):
            return self._store.check(weight.name, weight.shape)
        for one in projections(weight):
            if weight.scheme and self._format:
                self._format.check(self._store, one, weight.scheme)
            else:
                self.check(_dense(one, weight))
            if weight.has_bias:
                self.check(_bias(one, weight))

    def parameter(self, parameter: Parameter) -> torch.Tensor:
        return self._store.read(parameter.name).to(parameter.dtype)

    def projection(self, projection: Projection, weight: LinearWeight) -> LinearTensors:
        if weight.scheme and self._format:
            return self._format.read(self._store, projection, weight.scheme)
        return LinearTensors(self.parameter(_dense(projection, weight)))

    def cache_scales(self, module: str) -> tuple[float, float]:
        def scale(kind: str) -> float:
            names = (f"{module}.{kind}_scale", f"{module}.{kind}_proj.{kind}_scale", f"{module}.kv_scale")
            return next((float(self._store.read(name).max()) for name in names if name in self._store), 1.0)

        return scale("k"), scale("v")


class RandomSource(Source):
    """A tensor depends only on its name and shape, and is sized to keep activations near 1."""

    def parameter(self, parameter: Parameter) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(parameter.name.encode()))
        noise = torch.empty(parameter.shape, dtype=torch.float32).uniform_(-1, 1, generator=generator)
        if len(parameter.shape) > 1:
            return noise.mul_((3 / parameter.shape[-1]) ** 0.5).to(parameter.dtype)
        return (noise / 10 + parameter.name.endswith(".weight")).to(parameter.dtype)

    def projection(self, projection: Projection, weight: LinearWeight) -> LinearTensors:
        dense = self.parameter(_dense(projection, weight))
        if weight.scheme is None:
            return LinearTensors(dense)
        tensors = quantize_weight(dense, weight.scheme)
        if (activations := weight.scheme.activations) and activations.has_static_scale:
            # Room for inputs up to 8.
            return replace(tensors, input_scale=8 / {"fp8": 448, "int8": 127, "nvfp4": 448 * 6}[activations.element])
        return tensors


def _dense(projection: Projection, weight: LinearWeight) -> Parameter:
    return Parameter(f"{projection.name}.weight", (projection.width, projection.in_features), weight.dtype)


def _bias(projection: Projection, weight: LinearWeight) -> Parameter:
    return Parameter(f"{projection.name}.bias", (projection.width,), weight.dtype)
