"""Telling a check that hangs from one that is only compiling."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import psutil

_REPORT_INTERVAL_SECONDS = 0.5
_MOST_TIMEOUTS_OF_COMPILING = 10  # a compiler can hang too


def reporter(send: Callable[[], None]) -> Callable[[], None]:
    """For a worker: a function to call on any progress. Importing a module and filling a compile cache count too."""
    due = 0.0

    def report() -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _REPORT_INTERVAL_SECONDS
            send()

    def audit(event: str, _: Any) -> None:
        if event in ("import", "os.rename"):  # a cache's entry is written under another name, and then renamed
            report()

    sys.addaudithook(audit)
    return report


class Watchdog:
    """For the parent. Workers have hung when none has reported for `timeout` seconds, and no compiler has worked."""

    def __init__(self, pids: Sequence[int], timeout: float) -> None:
        self._pids, self._timeout = pids, timeout
        self._compile_seconds: float | None = None
        self._heard = self._alive = self._polled = time.monotonic()
        self._is_starting = True  # a worker cannot report until it has imported PyTorch

    def hear(self) -> None:
        self._heard = self._alive = self._polled = time.monotonic()
        self._is_starting = False

    @property
    def seconds_to_poll(self) -> float:
        return max(0, min(self._timeout / 20, self._alive + self._timeout - time.monotonic()))

    def has_hung(self) -> bool:
        now, before, self._compile_seconds = time.monotonic(), self._compile_seconds, _compile_seconds(self._pids)
        is_working = self._is_starting or before not in (None, self._compile_seconds)
        if is_working and now < self._heard + _MOST_TIMEOUTS_OF_COMPILING * self._timeout:
            self._alive = self._polled
        self._polled = now
        return now >= self._alive + self._timeout


def _compile_seconds(pids: Sequence[int]) -> float:
    """The CPU time of the programs that they have started. A living Python is a rank, which spins when it hangs."""
    total = 0.0
    for pid in pids:
        with suppress(psutil.Error):  # a process may end at any moment
            worker = psutil.Process(pid)
            for process in (worker, *worker.children(recursive=True)):
                times = process.cpu_times()
                total += times.children_user + times.children_system
                total += times.user + times.system if process.exe() != worker.exe() else 0
    return total
