"""One engine's hold on a GPU. It drives it through `torch.cuda`, whoever made it."""

import logging
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fuseplane.backend import Device, PlatformError, Program, Replay, Runtime, SettingsError, Step, Transport
from fuseplane_gpu.capture.capturer import Capturer, CudaGraphCapturer, Work
from fuseplane_gpu.capture.graphs import Graphs
from fuseplane_gpu.capture.padding import Padding
from fuseplane_gpu.capture.transport import PackedTransport
from fuseplane_gpu.device import GpuDevice

__all__ = ["GpuRuntime", "Padding"]

logger = logging.getLogger("fuseplane")
Shared = TypeVar("Shared")
Context = Callable[[], AbstractContextManager[object]]
# What comes after the measurement, and is in no plan: kernels' code, the graphs themselves, and libraries' buffers.
_RESERVED_BYTES = 1 << 30


class GpuRuntime(Runtime):
    device: GpuDevice
    is_asynchronous = True
    pins_memory = True
    max_recorded_tokens = 512  # longer steps take so long that launches do not count
    max_warm_up_tokens = 1 << 31
    scratch_bytes = 128 << 20  # for the sums of a split GEMM, or a slice of a dequantised weight

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        # Entered around the warm-up, as an autotuner is. Kernels add these as they load, each under its own key.
        self.around_warm_up: dict[Hashable, Context] = {}
        # For a library that compiles for more sizes than the dummy steps have. Each runs once, given the most tokens.
        self.extra_warm_ups: dict[Hashable, Callable[[int], None]] = {}
        self.graphs = Graphs()
        self._shared: dict[Hashable, object] = {}
        self._replays: list[Work] = []
        self._closing = ExitStack()

    @cached_property
    def index(self) -> int:
        """Of this rank's GPU, among those that the process sees."""
        placement, count = self.device.placement, torch.cuda.device_count()
        if not count or not torch.cuda.is_available():
            raise PlatformError(f"PyTorch cannot use {self.device.name}; install a driver that its build supports")
        if count < placement.local_size:
            raise SettingsError(
                f"{placement.local_size} ranks need a GPU each, and this process sees {count}; "
                "lower the tensor, pipeline or data parallel size, or make more GPUs visible"
            )
        return placement.local_rank

    @property
    def capturer(self) -> Capturer:
        return self.shared(Capturer, CudaGraphCapturer)

    def active(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.index)

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.index))
        return event.synchronize

    def transport(self, words: Tensor, host_words: Tensor, sampled: Tensor, tokens: int) -> Transport:
        return PackedTransport(words, host_words, sampled, tokens, self.pins_memory)

    def free_bytes(self) -> int | None:
        torch.cuda.empty_cache()
        return max(0, torch.cuda.mem_get_info(self.index)[0] - _RESERVED_BYTES)

    def warm_up(self, program: Program) -> None:
        with self.capturer.preparing(), ExitStack() as stack:
            for context in list(self.around_warm_up.values()):
                stack.enter_context(context())
            self.graphs.warm_up(program, self.max_warm_up_tokens)
            while self.extra_warm_ups:
                self.extra_warm_ups.popitem()[1](min(program.cache.spec.max_tokens, self.max_warm_up_tokens))

    def capture(self, program: Program) -> Replay:
        if any(call.site.attention_backend == "reference" for call in program.calls):
            self.shared(
                "warned", lambda: logger.warning("no CUDA graph is captured: reference attention reads the host")
            )
            return program.run_eagerly
        begin, before = time.perf_counter(), len(self.graphs.captured)
        replay = self.graphs.capture(program, self.capturer, self.max_recorded_tokens)
        if count := len(self.graphs.captured) - before:
            logger.info("captured CUDA graphs for %d kinds of step in %.1f s", count, time.perf_counter() - begin)
        return replay

    def record(self, work: Work) -> Work | None:
        with self.capturer.preparing():
            work()  # which compiles, and makes libraries' workspaces on the capture stream
            if self.capturer.reads_host(work):
                return None
            replay = self.capturer.capture(work)
        self._replays.append(replay)  # PyTorch refuses a pool whose graphs have all been freed
        return replay

    def padding(self, step: Step) -> Padding:
        """For `KVCache.plan`."""
        return self.graphs.padding(step)

    def open_with(self, step: Step, work: Work) -> None:
        """For `KVCache.plan`: device work that reads the step's tensors, to run before the step's first call.

        It becomes part of the step's graph, so what it launches may depend only on the step's `padding`.
        """
        self.graphs.open_with(step, work)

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

    def close(self) -> None:
        with self.active(), self._closing:
            self.fence()()
            self.graphs.captured.clear()  # before the workspaces that they point to
            self._replays.clear()
        self._shared.clear()
        self.around_warm_up.clear()
        self.extra_warm_ups.clear()
