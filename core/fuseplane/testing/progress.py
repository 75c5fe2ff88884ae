"""Telling a check that hangs from one that is only compiling."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, cast

import psutil

_REPORT_INTERVAL_SECONDS = 0.5
_MOST_TIMEOUTS_OF_COMPILING = 10  # a compiler can hang too


def reporter(send: Callable[[], None]) -> Callable[[], None]:
    """For a worker: a function to call on any progress. An import, a compile cache's entry and a bucket count too."""
    due = 0.0

    def report() -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _REPORT_INTERVAL_SECONDS
            send()

    def audit(event: str, _: Any) -> None:
        if event in ("import", "os.rename", "fuseplane.bucket"):  # a cache's entry is written, and then renamed
            report()

    sys.addaudithook(audit)
    return report


def next_to_report(
    connections: Sequence[Connection], pids: Sequence[int], timeout: float, is_starting: bool
) -> Connection | None:
    """For the parent. None if they have hung: for `timeout` seconds none has reported, and no compiler has worked."""
    heard = alive = polled = time.monotonic()
    compile_seconds = None
    while polled < alive + timeout:
        if ready := wait(connections, min(timeout / 20, alive + timeout - polled)):
            return cast(Connection, ready[0])
        now, before, compile_seconds = time.monotonic(), compile_seconds, _compile_seconds(pids)
        # A worker cannot report until it has imported PyTorch.
        is_working = is_starting or before not in (None, compile_seconds)
        if is_working and now < heard + _MOST_TIMEOUTS_OF_COMPILING * timeout:
            alive = polled
        polled = now
    return None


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
