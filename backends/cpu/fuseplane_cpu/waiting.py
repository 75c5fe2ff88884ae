"""Keeps PyTorch's threads from spinning while other processes want their cores.

An OpenMP thread spins for some milliseconds at the end of each op. On a shared core, it spins while the thread that it
waits for cannot run, so an op of microseconds takes a time slice. OMP_WAIT_POLICY cures that, but it is read only when
torch is imported, and it slows a quiet machine. GNU OpenMP also stops spinning while it has more threads than there are
processors, and that can be turned on and off: by holding a second pool, which sleeps. On macOS, PyTorch has LLVM's
OpenMP, which would keep that pool for good, so none of this is done there.
"""

import os
import resource
import threading
import weakref
from collections.abc import Callable

_WINDOW_SECONDS, _HOLD_SECONDS = 0.1, 3.0


class SpinLimiter:
    """Watches from its creation until it is closed or dropped. `start_pool(n)` gives the calling thread a pool of n."""

    def __init__(self, start_pool: Callable[[int], object], num_threads: int, num_processors: int) -> None:
        stopped = threading.Event()
        self.close = weakref.finalize(self, stopped.set)
        arguments = (lambda: start_pool(num_processors + 1), num_threads, stopped)
        threading.Thread(target=_watch, args=arguments, name="spin-limiter", daemon=True).start()


def num_processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _watch(start_pool: Callable[[], object], num_threads: int, stopped: threading.Event) -> None:
    def is_crowded(seconds: float) -> bool:
        # A thread that shares its core is preempted over 100 times a second, and one that does not a few times.
        before = _preemptions()
        return not stopped.wait(seconds) and _preemptions() - before > (50 + 3 * num_threads) * seconds

    def hold_pool() -> None:
        start_pool()
        while is_crowded(_HOLD_SECONDS):
            pass

    while not stopped.is_set():
        if is_crowded(_WINDOW_SECONDS):
            holder = threading.Thread(target=hold_pool, name="spare-pool", daemon=True)  # its pool ends with it
            holder.start()
            holder.join()
