"""Calling the workers, and noticing when one has died or hangs."""

import os
import pickle
import signal
import socket
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby
from math import inf
from multiprocessing.connection import wait
from typing import Any, NamedTuple, NoReturn

from fuseplane.errors import EngineDeadError
from fuseplane.worker.distributed.launch import Launch
from fuseplane.worker.distributed.worker import DONE, HEARTBEAT, HEARTBEAT_SECONDS, REFUSED

_PATIENCE = 30  # timeouts to wait when no rank lags: all may be in one long kernel


class _Call(NamedTuple):
    ranks: list[int]
    results: dict[int, Any]  # of those that have answered


class Workers:
    """After any failure every worker is ended, and each later call raises the same `EngineDeadError`."""

    def __init__(self, launch: Launch, stage_size: int) -> None:
        """Each run of `stage_size` ranks makes the same collectives."""
        self.launch, self._stage_size = launch, stage_size
        self.failure: str | None = None
        self._owed: defaultdict[int, deque[_Call]] = defaultdict(deque)  # by each rank, which answers in order
        # Runs when this is collected and when the program exits. If it is killed, the workers exit by themselves.
        self.close = weakref.finalize(self, _stop, launch, os.getpid())

    def call(self, method: str, args: Mapping[int, tuple[Any, ...]], timeout: float | None = None) -> list[Any]:
        """Each named rank's result. With a timeout, Ctrl-C waits for the call, which keeps the ranks in step."""
        with self._guarded(timeout):
            return self._collect(self._issue(method, args, timeout), timeout)

    def submit(self, method: str, args: Mapping[int, tuple[Any, ...]], timeout: float) -> Callable[[], list[Any]]:
        """A function that waits for the call's results. Other calls may be made before it, and it may be dropped."""
        with self._guarded(timeout):
            call = self._issue(method, args, timeout)

        def results() -> list[Any]:
            with self._guarded(timeout):
                return self._collect(call, timeout)

        return results

    def check(self) -> None:
        """Raise if a worker has gone, even while nothing runs."""
        if self.failure:
            raise EngineDeadError(self.failure)
        for rank, connection in enumerate(self.launch.connections):
            while connection.poll():
                self._hear(rank)

    @contextmanager
    def _guarded(self, timeout: float | None) -> Iterator[None]:
        if self.failure:
            raise EngineDeadError(self.failure)
        with _interrupts_deferred(timeout is not None):
            try:
                yield
            except BaseException:
                self.failure = (
                    self.failure or "a call to the workers was cut short, so the engine is dead; make a new one"
                )
                self.close()
                raise

    def _issue(self, method: str, args: Mapping[int, tuple[Any, ...]], timeout: float | None) -> _Call:
        call = _Call(list(args), {})
        pickled: dict[int, bytes] = {}  # by identity: a step's arguments are the same for all
        for rank, own in args.items():
            if id(own) not in pickled:
                pickled[id(own)] = pickle.dumps((method, own), pickle.HIGHEST_PROTOCOL)
            self._owed[rank].append(call)
            self._send(rank, pickled[id(own)], timeout)
        return call

    def _send(self, rank: int, message: bytes, timeout: float | None) -> None:
        connection = self.launch.connections[rank]
        # A stopped worker reads nothing, so messages that its socket cannot buffer would block for ever.
        is_long = len(message) * len(self._owed[rank]) > 1 << 14
        watchdog = threading.Timer(timeout, _shut, [connection]) if timeout and is_long else None
        try:
            if watchdog:
                watchdog.start()
            connection.send_bytes(message)
        except OSError:
            self._die(rank, "hangs" if watchdog and watchdog.finished.is_set() else self.launch.ending(rank))
        finally:
            if watchdog:
                watchdog.cancel()

    def _collect(self, call: _Call, timeout: float | None) -> list[Any]:
        """Ranks that are busy with other calls are watched too, for this one may be waiting on them."""
        watch = _Watch([rank for rank, owed in self._owed.items() if owed], call.results, self._stage_size)
        while len(call.results) < len(call.ranks):
            connections = {self.launch.connections[rank]: rank for rank, owed in self._owed.items() if owed}
            for connection in wait(list(connections), HEARTBEAT_SECONDS):
                rank = connections[connection]  # type: ignore[index]
                collectives = self._hear(rank)
                watch.heard(rank, collectives if self._owed[rank] else inf)
            if timeout is not None and (stalled := watch.stalled(timeout)) is not None:
                self._die(stalled, f"has made no progress for {timeout:g} s (worker_timeout)")
        return [call.results[rank] for rank in call.ranks]

    def _hear(self, rank: int) -> int:
        """Take one message. Returns a heartbeat's count of collectives, or else -1."""
        kind, value = self._receive(rank)
        if kind == HEARTBEAT:
            return int(value)
        if kind == DONE:
            self._owed[rank].popleft().results[rank] = value
            return -1
        if kind == REFUSED:
            self.failure = f"the engine is dead, because rank {rank} refused a call: {value}"
            self.close()
            raise value
        # A rank's death makes the others' collectives fail, and their word may come first.
        time.sleep(HEARTBEAT_SECONDS)
        for other, connection in enumerate(self.launch.connections):
            while other != rank and connection.poll():
                self._receive(other)
        self._die(rank, f"failed, with this traceback:\n{value}")

    def _receive(self, rank: int) -> tuple[str, Any]:
        try:
            return self.launch.connections[rank].recv()
        except (EOFError, OSError):
            self._die(rank, self.launch.ending(rank))

    def _die(self, rank: int, how: str) -> NoReturn:
        self.failure = f"the engine is dead, because rank {rank} {how}"
        self.close()
        raise EngineDeadError(self.failure) from None


class _Watch:
    """A slow step is not a stalled one. A rank stalls if it falls silent, or lags its stage while none progresses."""

    def __init__(self, busy: list[int], finished: Iterable[int], stage_size: int) -> None:
        self._progress: dict[int, float] = dict.fromkeys(finished, inf) | dict.fromkeys(busy, -1)
        self._silent = dict.fromkeys(busy, 0.0)
        self._stage_size = stage_size
        self._unchanged = 0.0
        self._last = time.monotonic()

    def heard(self, rank: int, progress: float) -> None:
        """Infinity means that it has nothing left to do."""
        if progress != self._progress[rank]:
            self._progress[rank], self._unchanged = progress, 0.0
        self._silent[rank] = -inf if progress == inf else 0.0

    def stalled(self, timeout: float) -> int | None:
        now, progress = time.monotonic(), self._progress
        # Time for which this process was itself suspended does not count.
        elapsed, self._last = min(now - self._last, 2 * HEARTBEAT_SECONDS), now
        self._unchanged += elapsed
        for rank in self._silent:
            self._silent[rank] += elapsed
            if self._silent[rank] > timeout:
                return rank
        if self._unchanged <= timeout:
            return None
        for _, stage in groupby(sorted(progress), lambda rank: rank // self._stage_size):
            ranks = sorted(stage, key=progress.__getitem__)
            if progress[ranks[0]] < progress[ranks[-1]]:
                return ranks[0]
        return min(progress, key=progress.__getitem__) if self._unchanged > timeout * _PATIENCE else None


def _shut(connection: Any) -> None:
    with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)


def _stop(launch: Launch, owner: int) -> None:
    if os.getpid() == owner:  # not in a child that the program has forked
        launch.stop()
        for connection in launch.connections:
            connection.close()


@contextmanager
def _interrupts_deferred(is_wanted: bool) -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not is_wanted or not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *args: arrived.append(args))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    for args in arrived[:1]:
        handler(*args)
