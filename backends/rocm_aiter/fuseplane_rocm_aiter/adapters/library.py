"""Reaching AITER's functions. Optional arguments go to them by keyword, for their places differ between versions."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from fuseplane.backend import Runtime, Site, TensorSpec
from fuseplane_gpu.runtime import GpuRuntime
from fuseplane_rocm_aiter.functions import FUNCTIONS

Run = Callable[..., Any]


class Aiter:
    """Has an attribute for each of `FUNCTIONS`, which is imported when it is first used."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = cast(GpuRuntime, runtime)

    def __getattr__(self, name: str) -> Any:
        if name not in FUNCTIONS:
            raise AttributeError(name)
        found = vars(self)[name] = getattr(self.runtime.library(FUNCTIONS[name].module), name)
        return found


def adapter(body: Run) -> Callable[[Site, Runtime], Run]:
    """The loader of a function that takes an `Aiter` and the op's arguments. HIP cannot launch on no rows."""

    def load(site: Site, runtime: Runtime) -> Run:
        aiter, first = Aiter(runtime), next(name for name, arg in site.args.items() if isinstance(arg, TensorSpec))

        def run(**args: Any) -> Any:
            if len(args[first]):
                return body(aiter, **args)
            empty = tuple(args[first].new_empty(0, *one.row_shape, dtype=one.dtype) for one in site.outputs)
            return empty if len(empty) > 1 else empty[0]

        return run

    return load


def share_memory(first: Tensor, *others: Tensor) -> bool:
    return all(one.untyped_storage() is first.untyped_storage() for one in others)
