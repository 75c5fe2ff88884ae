"""A step as a list of calls to bound kernels: what a backend captures, as a CUDA graph or the like."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from fuseplane.backend.attention import KVCache
from fuseplane.backend.kernels import Site
from fuseplane.backend.parallel import Group
from fuseplane.backend.platform import Runtime
from fuseplane.backend.specs import TensorSpec
from fuseplane.backend.step import Step
from fuseplane.config.compilation import CUDAGraphMode

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Slot:
    """The place of one activation."""

    spec: TensorSpec


@dataclass(frozen=True)
class Call:
    site: Site
    kernel: str
    run: Callable[..., Any]
    inputs: Mapping[str, Slot]
    constants: Mapping[str, Any]  # the other arguments: loaded weights, the cache, attributes
    outputs: tuple[Slot, ...]
    is_view: bool  # the outputs are parts of the input's rows, so the call computes nothing
    releases: tuple[Slot, ...]  # no later call reads these, directly or through a view
    is_split: bool = False  # it is, or contains, one of `splitting_ops`: a piecewise CUDA graph leaves it out

    def __call__(self, values: Mapping[Slot, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        result = self.run(**{name: values[slot] for name, slot in self.inputs.items()}, **self.constants)
        return tuple(result) if isinstance(result, tuple | list) else (result,)


@dataclass(frozen=True)
class Program:
    step: Step
    inputs: Mapping[Slot, torch.Tensor]  # the step's tensors, at full size
    calls: tuple[Call, ...]
    outputs: tuple[Slot, ...]
    cache: KVCache
    group: Group | None = None
    capture_mode: CUDAGraphMode = CUDAGraphMode.FULL  # a backend maps it to its own mechanism
    tokens: tuple[int, int] | None = None  # the shortest and longest steps that it will run
    output_names: tuple[str, ...] = ("logits", "tokens")  # of `outputs`

    @property
    def samples(self) -> bool:
        """Its outputs begin with logits and tokens. Those of a pipeline's earlier stages are activations."""
        return "tokens" in self.output_names

    def run_eagerly(self) -> tuple[torch.Tensor, ...]:
        counts = self.step.counts
        values = {slot: tensor[: counts[slot.spec.rows]] for slot, tensor in self.inputs.items()}
        for call in self.calls:
            values.update(zip(call.outputs, call(values), strict=True))
            for slot in call.releases:
                del values[slot]
        return tuple(values[slot] for slot in self.outputs)


@dataclass(frozen=True)
class Inductor:
    """Lets PyTorch's compiler take the plain ops that `custom_ops` keeps from the backend's kernels."""

    takes_leftovers: bool = True  # also those for which there is no kernel; otherwise they run eagerly
    options: Mapping[str, Any] = field(default_factory=dict)  # of torch._inductor.config
    spares: frozenset[str] = frozenset()  # ops that keep their kernels unless `custom_ops` turns them off by name
    environment: Callable[[], AbstractContextManager[object]] = nullcontext  # entered around each piece's build


# Runs whatever the program's step holds now. The outputs may have spare rows, and last until the next run.
Replay: TypeAlias = Callable[[], "tuple[torch.Tensor, ...]"]
Capture: TypeAlias = Callable[[Program, Runtime], Replay]
