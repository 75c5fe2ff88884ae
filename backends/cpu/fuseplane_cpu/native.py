"""Kernels that are nothing but native instructions, so that a step can be captured with them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch

from fuseplane.backend import Kernel, Runtime, Site, TensorSpec
from fuseplane.ops import Op
from fuseplane_cpu.instruction import FORMATS, Instruction
from fuseplane_cpu.runtime import CpuRuntime

# Takes the address of the number of rows, the output tensors, and then the op's arguments by name.
Encoder = Callable[..., Instruction | list[Instruction]]


def row_count(count: int) -> torch.Tensor:
    return torch.tensor([count], dtype=torch.int32)


class NativeCall:
    def __init__(self, encode: Encoder, site: Site, runtime: Runtime, overwrites: str | None = None) -> None:
        self.overwrites = overwrites  # an argument whose memory may serve as the output
        self._encode = encode
        self._outputs = site.outputs
        self._runtime = cast(CpuRuntime, runtime)
        rows = site.outputs[0].rows
        self._activations = [name for name, arg in site.args.items() if isinstance(arg, TensorSpec)]
        self._counted = next(name for name in self._activations if site.args[name].rows == rows)

    def encode(
        self, num_rows: torch.Tensor, outputs: Sequence[torch.Tensor], args: dict[str, Any]
    ) -> list[Instruction]:
        made = self._encode(num_rows, *outputs, **args)
        return made if isinstance(made, list) else [made]

    def __call__(self, **args: Any) -> tuple[torch.Tensor, ...]:
        for name in self._activations:
            if args[name].stride(-1) != 1:
                args[name] = args[name].contiguous()
        count = len(args[self._counted])
        outputs = tuple(torch.empty(count, *spec.row_shape, dtype=spec.dtype) for spec in self._outputs)
        self._runtime.run(*self.encode(row_count(count), outputs, args))
        return outputs


def native_kernel(
    name: str, op: Op, encode: Encoder, declines: Callable[[Site], str | None], overwrites: str | None = None
) -> Kernel:
    return Kernel(name, op.name, partial(NativeCall, encode, overwrites=overwrites), declines, is_invariant=True)


def unless_one_format(*described: Any) -> str | None:
    """Declines unless the activations and parameters, where given, share a floating-point type."""
    dtypes = {one.dtype for one in described if one is not None}
    if len(dtypes) > 1 or not dtypes <= FORMATS.keys():
        return f"it takes one floating-point type, not {' and '.join(sorted(map(str, dtypes)))}"
    return None
