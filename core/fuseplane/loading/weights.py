"""Reading the weights that a graph describes, and handing them to their kernels."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from fuseplane.backend import Constant, LinearKernel, LinearTensors, LinearWeight, Parameter, Runtime
from fuseplane.loading.checkpoint import Checkpoint

Weight: TypeAlias = LinearWeight | Parameter | Constant


def stored_tensors(weights: Iterable[Weight]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each tensor that the checkpoint must hold."""
    for weight in weights:
        if isinstance(weight, Parameter):
            yield weight.name, weight.shape
        elif isinstance(weight, LinearWeight):
            for name, width in zip(weight.names, weight.widths, strict=True):
                yield f"{name}.weight", (width, weight.in_features)
                if weight.has_bias:
                    yield f"{name}.bias", (width,)


def load_weights(
    weights: Iterable[Weight],
    checkpoint: Checkpoint,
    kernel_for: Callable[[LinearWeight], LinearKernel],
    runtime: Runtime,
) -> dict[Weight, Any]:
    def load(weight: Weight) -> Any:
        if isinstance(weight, LinearWeight):
            parts = [_read_linear(checkpoint, name, weight) for name in weight.names]
            return kernel_for(weight).pack(weight, parts, runtime)
        tensor = checkpoint.read(weight.name).to(weight.dtype) if isinstance(weight, Parameter) else weight.compute()
        return tensor.to(runtime.device.torch_device)

    # A weight exists twice while it is repacked. With the largest first, that never adds much to the peak.
    return {weight: load(weight) for weight in sorted(weights, key=lambda weight: -weight.num_bytes)}


def _read_linear(checkpoint: Checkpoint, name: str, weight: LinearWeight) -> LinearTensors:
    bias = checkpoint.read(f"{name}.bias").to(weight.dtype) if weight.has_bias else None
    return LinearTensors(checkpoint.read(f"{name}.weight").to(weight.dtype), bias)
