"""The processes of the data-parallel replicas: starting them, watching them, and starting the dead ones again."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from fuseplane.config import EngineSettings
from fuseplane.engine.messages import EngineInfo, Update
from fuseplane.engine.stats import EngineStats
from fuseplane.errors import EngineDeadError
from fuseplane.frontend.engine_process import EngineProcess
from fuseplane.log import log_fault, logger

_TICK_SECONDS = 0.5
_LONGEST_DELAY_SECONDS = 60  # before another try at starting a replica
Delivery = tuple[EngineProcess | None, list[Update]]


@dataclass
class _Group:
    """Replicas that start and die together: all of them if they share experts, and otherwise each alone."""

    indices: range
    processes: list[EngineProcess] = field(default_factory=list)  # none while it waits to start again
    starting: set[int] = field(default_factory=set)
    num_failed_starts: int = 0  # in a row
    next_start: float = 0.0


class Supervisor:
    """It works on a thread of its own, so a replica comes back even while nobody calls the engine."""

    info: EngineInfo  # within the limits of every replica

    def __init__(self, given: EngineSettings, deliver: Callable[[Delivery], None]) -> None:
        """`deliver` gets each step's updates, from any thread, and none when `version` or `failure` changes."""
        count = given.data_parallel_size
        size = count if given.enable_expert_parallel else 1
        self.live: list[EngineProcess | None] = [None] * count  # those that take requests
        self.causes = [""] * count  # of each one's last death
        self.version = 0  # of `live`
        self.failure: BaseException | None = None  # why there will be no replica again
        self._given, self._deliver, self._owner = given, deliver, os.getpid()
        self._groups = [_Group(range(first, first + size)) for first in range(0, count, size)]
        self._events: SimpleQueue[tuple[int, EngineProcess, Any] | None] = SimpleQueue()
        self._meetings: dict[str, dict[int, Any]] = {}
        self._waiting: dict[int, str] = {}  # by replica: the meeting that it has come to
        self._totals = [EngineStats() for _ in range(count)]  # of each one's earlier lives
        self._lock = threading.Lock()  # over `live` and `_totals` together
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._run, name="replicas", daemon=True)

    def start(self, platform: str) -> None:
        """Returns when every replica is ready. Raises the first one's error if any fails before that."""
        self._platform = platform
        self._thread.start()
        self._started.wait()
        if self.failure:
            raise self.failure

    def stats(self) -> list[EngineStats]:
        with self._lock:
            return [past + one.stats() if one else past for past, one in zip(self._totals, self.live, strict=True)]

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._events.put(None)
            if self._thread.is_alive() and threading.current_thread() is not self._thread:
                self._thread.join()

    def _run(self) -> None:
        try:
            for group in self._groups:
                self._start(group)
            self._watch()
        except BaseException as error:
            if not isinstance(error, EngineDeadError) and self._started.is_set():
                log_fault("watching the replicas failed", error)
                error = EngineDeadError.of("watching its replicas", error)
            self.failure = error
        self.failure = self.failure or EngineDeadError("the engine has been shut down; start another")
        self._changed()
        self._end(*self._groups)
        self._started.set()

    def _watch(self) -> None:
        while True:
            try:
                if (event := self._events.get(timeout=_TICK_SECONDS)) is None:
                    return
            except Empty:
                self._tick()
                continue
            index, process, message = event
            group = self._groups[index // len(self._groups[0].indices)]
            if process not in group.processes:
                continue
            if isinstance(message, BaseException):
                self._bury(group, index, message)
            elif isinstance(message, EngineInfo):
                self._admit(group, index, message)
            else:
                self._meet(index, *message)

    def _tick(self) -> None:
        """Silence is counted in ticks, so that it is no fault if this process was stopped too."""
        timeout = self._given.worker_timeout
        for index, process in enumerate(self.live):
            if process:
                process.silence += _TICK_SECONDS
                if process.silence > timeout + _TICK_SECONDS:
                    cause = f"the engine is dead, because its process was silent for {timeout:g} s (worker_timeout)"
                    self._events.put((index, process, EngineDeadError(cause)))
                    process.child.kill()
        for group in self._groups:
            if not group.processes and time.monotonic() >= group.next_start:
                try:
                    self._start(group)
                except OSError as error:  # such as too little memory for a process, which may pass
                    self._bury(group, group.indices.start, error)

    def _start(self, group: _Group) -> None:
        group.starting = set(group.indices)
        pipes = [os.pipe() for _ in group.indices] if len(group.indices) > 1 else []
        try:
            for index in group.indices:
                own = [pipes[index][0], *(outbox for _, outbox in pipes)] if pipes else []
                group.processes.append(process := EngineProcess(self._receiver(index), own))
                process.begin(self._given, self._platform, index)
        finally:
            for descriptor in (one for pipe in pipes for one in pipe):
                os.close(descriptor)

    def _receiver(self, index: int) -> Callable[[EngineProcess, Any], None]:
        def receive(process: EngineProcess, message: Any) -> None:
            if not isinstance(message, list):
                self._events.put((index, process, message))
            elif message:
                self._deliver((process, message))

        return receive

    def _meet(self, index: int, name: str, value: Any) -> None:
        values = self._meetings.setdefault(name, {})
        values[index], self._waiting[index] = value, name
        if len(values) == len(self.live):
            processes = (pair for group in self._groups for pair in zip(group.indices, group.processes, strict=False))
            for other, process in processes:
                if self._waiting.get(other) == name:
                    del self._waiting[other]
                    process.answer([value for _, value in sorted(values.items())])

    def _admit(self, group: _Group, index: int, info: EngineInfo) -> None:
        if not self._started.is_set():
            self.info = min(getattr(self, "info", info), info, key=lambda one: one.cache_tokens)
        elif info.cache_tokens < self.info.cache_tokens:  # it could not run every request that has been accepted
            self._bury(group, index, EngineDeadError("the engine is dead, because it has less memory than before"))
            return
        group.starting.remove(index)
        if not group.starting:
            group.num_failed_starts = 0
            self.live[group.indices.start : group.indices.stop] = group.processes
            self._changed()
            if self._started.is_set():
                logger.info("%s started again", _named(group))
            elif all(self.live):
                self._started.set()

    def _bury(self, group: _Group, index: int, error: BaseException) -> None:
        if not self._started.is_set():
            raise error
        cause = f"replica {index} died, because {str(error).removeprefix('the engine is dead, because ')}"
        group.num_failed_starts += bool(group.starting)
        if all(one.num_failed_starts for one in self._groups):
            raise EngineDeadError(f"the engine is dead, because no replica starts again; {cause}")
        delay = min(2**group.num_failed_starts - 1, _LONGEST_DELAY_SECONDS)
        logger.error("%s\n%s will be started again%s", cause, _named(group), f" in {delay} s" if delay else "")
        with self._lock:
            for member in group.indices:
                if process := self.live[member]:
                    self._totals[member] += process.stats().totals()
                self.live[member], self.causes[member] = None, cause.partition(", with this traceback")[0]
                self._waiting.pop(member, None)
        self._changed()
        self._end(group)
        if len(self._groups) == 1:
            self._meetings.clear()
        group.next_start = time.monotonic() + delay

    def _changed(self) -> None:
        self.version += 1
        self._deliver((None, []))

    def _end(self, *groups: _Group) -> None:
        processes = [process for group in groups for process in group.processes]
        for process in processes:
            process.begin_closing()
        for process in processes:
            process.close()
        for group in groups:
            group.processes = []


def _named(group: _Group) -> str:
    return f"replica {group.indices.start}" if len(group.indices) == 1 else "the replicas, which share their experts,"
