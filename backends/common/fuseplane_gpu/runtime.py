"""One engine's hold on a card."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar, cast

from fuseplane.backend import Device, Runtime, Step

Shared = TypeVar("Shared")
Context = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Padding:
    """How a step will run."""

    num_tokens: int  # the rows of its activations; those past the step's own count are padding
    records_attention: bool = False  # `attend` runs inside a graph, so what it is passed is frozen for this size
    is_decode: bool = False  # that graph serves only steps with one token for each sequence


class GpuRuntime(Runtime):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        # Kernels add these as they load, each under a key of its own.
        self.while_tuning: dict[Hashable, Context] = {}  # around the warm-up, if the settings ask for tuning
        self.while_recording: dict[Hashable, Context] = {}  # around the recording of graphs
        self._shared: dict[Hashable, object] = {}
        self._closing = ExitStack()

    @property
    def index(self) -> int:
        """Of this rank's card, among those that the process sees."""
        return self.device.placement.local_rank

    def library(self, name: str) -> Any:
        """A vendor's package. Adapters reach it only through here, so that the emulator can put a stand-in there."""
        return import_module(name)

    def shared(self, key: Hashable, make: Callable[[], Shared]) -> Shared:
        """What several kernels of one engine have in common, such as a workspace. It is made once."""
        if key not in self._shared:
            self._shared[key] = make()
        return cast(Shared, self._shared[key])

    def on_close(self, release: Callable[[], object]) -> None:
        self._closing.callback(release)

    def padding(self, step: Step) -> Padding:
        """For `KVCache.plan`."""
        return Padding(step.num_tokens)

    def close(self) -> None:
        with self.active():
            self._closing.close()
        self._shared.clear()
