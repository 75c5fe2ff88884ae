"""One engine's hold on a card."""

from importlib import import_module
from typing import Any

from fuseplane.backend import Runtime


class GpuRuntime(Runtime):
    def library(self, name: str) -> Any:
        """A vendor's package. Adapters reach it only through here, so that the emulator can put a stand-in there."""
        return import_module(name)
