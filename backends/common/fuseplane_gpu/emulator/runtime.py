"""A runtime on which Triton kernels are interpreted, and vendors' libraries are stand-ins."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from fuseplane.backend import Device
from fuseplane_gpu.runtime import GpuRuntime
from fuseplane_gpu.triton_kernels.interpreter import interpreting


class EmulatedRuntime(GpuRuntime):
    def __init__(self, device: Device, stand_ins: Mapping[str, str]) -> None:
        super().__init__(device)
        self.launched: set[str] = set()  # the Triton functions that have run
        self._stand_ins = stand_ins
        self._libraries: dict[str, Any] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        with interpreting() as names:
            yield
        self.launched.update(names)

    def library(self, name: str) -> Any:
        if name not in self._libraries:
            self._libraries[name] = import_module(self._stand_ins[name]).load(self.device)
        return self._libraries[name]
