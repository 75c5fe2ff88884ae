"""One engine's threads and native library."""

import ctypes
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch

from fuseplane.backend import Device, Runtime
from fuseplane_cpu import darwin
from fuseplane_cpu.governor import ThreadGovernor
from fuseplane_cpu.instruction import Instruction
from fuseplane_cpu.library import open_library
from fuseplane_cpu.limits import Limits
from fuseplane_cpu.memory import Arena, reserve
from fuseplane_cpu.probe import is_count_given, num_threads
from fuseplane_cpu.waiting import SpinLimiter, num_processors

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # as `Threads` in team.cpp


class CpuRuntime(Runtime):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.num_threads = num_threads(device.options, device.placement)
        is_free = self.num_threads > 1 and not is_count_given(device.options)
        self.governor = ThreadGovernor(self.num_threads) if is_free else None
        self.exchange: tuple[Any, ...] | None = None  # the ranks' shared memory, once a collective has needed it
        rank, num_ranks = device.placement.local_rank, device.placement.local_size
        own = Limits().cores_of_rank(rank, num_ranks) if num_ranks > 1 and hasattr(os, "sched_setaffinity") else []
        self._cpus = [cpu for core in own for cpu in core.cpus]
        # On Intel, a lone row's weights come a tenth faster if the prefetcher is led to each page early (tile.h).
        self.opens_pages = not Limits().processor_name().startswith("AMD")
        self._num_processors = num_processors()  # before this rank narrows them
        self._spin_limiter: SpinLimiter | None = None
        self.arena = Arena()
        self._workspaces: dict[str, torch.Tensor] = {}

    def active(self) -> AbstractContextManager[object]:
        if self._cpus:
            os.sched_setaffinity(0, self._cpus)  # before the first parallel region, whose threads inherit it
            self._cpus = []
        # The kernels borrow PyTorch's threads. Were the two counts to differ, OpenMP would keep making new ones.
        if torch.get_num_threads() != self.num_threads:
            torch.set_num_threads(self.num_threads)
        if not self._spin_limiter and self.num_threads > 1 and self._threads[0] and not darwin.is_macos():
            self._spin_limiter = SpinLimiter(_pool_starter(self._threads), self.num_threads, self._num_processors)
        return super().active()

    def reserve(self, shape: tuple[int, int], on_host: bool = False) -> torch.Tensor:
        return reserve(shape[0] * shape[1]).view(shape)

    def close(self) -> None:
        self.arena, self._workspaces = Arena(), {}
        if self._spin_limiter:
            self._spin_limiter.close()

    def workspace(self, name: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        """Memory that one op's instructions pass between them. Every layer gets the same."""
        size = torch.Size(shape).numel() * dtype.itemsize
        if name not in self._workspaces or len(self._workspaces[name]) < size:
            self._workspaces[name] = torch.empty(size, dtype=torch.uint8)
        return self._workspaces[name][:size].view(dtype).view(shape)

    @cached_property
    def library(self) -> ctypes.CDLL:
        return open_library(self.device.architecture)

    def link(self, instructions: Sequence[Instruction]) -> Callable[[], None]:
        """A function that runs the instructions in one parallel region, without the GIL."""
        library, threads, governor = self.library, self._threads, self.governor
        kept = tuple(instructions)
        words = [
            word for one in kept for word in (_address(getattr(library, one.kernel)), ctypes.addressof(one.arguments))
        ]
        table = (ctypes.c_uint64 * len(words))(*words)

        def run() -> None:
            library.run(table, ctypes.c_int64(len(kept)), threads)

        if not governor or not threads[0]:
            return run

        def run_governed() -> None:
            threads[-1] = governor.count
            begin, cpu_begin = time.perf_counter(), time.process_time()
            run()
            governor.observe(time.perf_counter() - begin, time.process_time() - cpu_begin)

        return run_governed

    def run(self, *instructions: Instruction) -> None:
        self.link(instructions)()

    @cached_property
    def _threads(self) -> "ctypes.Array[ctypes.c_uint64]":
        try:
            # A look-up through PyTorch's extension module also searches the libraries that it was linked to.
            openmp = ctypes.CDLL(torch._C.__file__)
            words = [*(_address(getattr(openmp, name)) for name in _OPENMP), self.num_threads]
        except AttributeError:
            logging.getLogger("fuseplane").warning("this PyTorch has no OpenMP, so the CPU kernels run on one thread")
            words = [0, 0, 0, 1]
        return (ctypes.c_uint64 * len(words))(*words)


def _pool_starter(threads: "ctypes.Array[ctypes.c_uint64]") -> Callable[[int], object]:
    """Runs a parallel region that does nothing."""
    parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(threads[0])
    return lambda count: parallel(threads[1], None, count, 0)


def _address(function: "ctypes._NamedFuncPointer") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
