"""The one thread that makes, steps and closes an `LLMEngine`. Other threads send it commands."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from fuseplane.engine.stats import EngineStats
from fuseplane.errors import EngineDeadError
from fuseplane.frontend.llm_engine import LLMEngine
from fuseplane.frontend.request import Progress, Request
from fuseplane.log import log_fault
from fuseplane.outputs import RequestOutput, RequestOutputKind

_IDLE_CHECK_SECONDS = 0.25
_SHUT_DOWN = "the engine has been shut down; start another"


class OutputCollector:
    """A request's outputs, which an event loop reads.

    The engine's thread only appends to a completion's lists, and after each step it publishes their lengths. A reader
    slices up to those, so nothing is queued for it: one that falls behind costs no memory, and then gets all at once.
    """

    def __init__(self, request: Request, kind: RequestOutputKind, ready: asyncio.Event) -> None:
        self.request = request
        self.kind = kind
        self.ready = ready
        self.loop = asyncio.get_running_loop()
        # The engine's thread writes these.
        self.progress = self._seen = Progress()
        self.failure: str | None = None
        self.last_token_time: float | None = None

    def read(self) -> RequestOutput | None:
        """None if there is nothing new."""
        before, now = self._seen, self.progress
        if now is before or (self.kind is RequestOutputKind.FINAL_ONLY and not now.finished):
            return None
        self._seen = now
        return self.request.output(now, before if self.kind is RequestOutputKind.DELTA else None)


class EngineThread:
    def __init__(self, settings: dict[str, Any]) -> None:
        """Returns when the engine has started. It is made on its own thread, so that only one has a thread pool."""
        self.failure: str | None = None  # why it takes no more requests
        # Called with a collector and the time, on the engine's thread, before its progress is published.
        self.observer: Callable[[OutputCollector, float], None] | None = None
        # Sent and unfinished. `_lock` guards additions to it, and `failure`.
        self._collectors: dict[Request, OutputCollector] = {}
        self._lock = threading.Lock()
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._is_stopping = False
        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(settings, started), name="engine", daemon=True)
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self._is_stopping = True
            raise

    @property
    def num_unfinished(self) -> int:
        return len(self._collectors)

    @property
    def stats(self) -> EngineStats:
        return sum(self.replica_stats, EngineStats())

    @property
    def replica_stats(self) -> list[EngineStats]:
        """As they were after each one's last step."""
        return self.engine.replicas.supervisor.stats() if self.engine.replicas else [self._stats]

    def check_health(self) -> None:
        if self.failure:
            raise EngineDeadError(self.failure)

    def add(self, collectors: Sequence[OutputCollector]) -> None:
        with self._lock:
            self.check_health()
            self._collectors.update({collector.request: collector for collector in collectors})
            self._send(partial(self._add, collectors))

    def abort(self, collectors: Sequence[OutputCollector]) -> None:
        self._send(partial(self._abort, collectors))

    def find(self, request_ids: set[str]) -> list[OutputCollector]:
        return [one for one in self._collectors.copy().values() if one.request.request_id in request_ids]

    def reset_prefix_cache(self, even_if_busy: bool) -> Future[bool]:
        done: Future[bool] = Future()

        def reset() -> None:
            if may_clear := not self.failure and (even_if_busy or not self._collectors):
                self.engine.core.clear_prefix_cache()
            if done.set_running_or_notify_cancel():
                done.set_result(may_clear)

        with self._lock:
            self.check_health()
            self._send(reset)
        return done

    def stop(self) -> None:
        """Fail whatever is unfinished, and close the engine, once the step that is running has ended."""
        self._is_stopping = True
        self._send(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _send(self, command: Callable[[], object]) -> None:
        self._commands.put(command)
        self.engine.core.wake()

    def _run(self, settings: dict[str, Any], started: Future[None]) -> None:
        try:
            self.engine = LLMEngine(settings, is_async=True)
            self._note_stats()
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(None)
        failure = _SHUT_DOWN
        try:
            while not self._is_stopping:
                self._turn()
        except EngineDeadError as error:
            failure = str(error)
        except BaseException as error:
            log_fault("the engine failed", error)
            failure = str(EngineDeadError.of("a step", error))
        self._fail(failure)
        self.engine.core.close()

    def _turn(self) -> None:
        engine = self.engine
        if not engine.has_work:
            try:
                self._commands.get(timeout=_IDLE_CHECK_SECONDS)()
            except Empty:
                engine.check_health()
                self._note_stats()
        self._run_commands()
        if engine.has_work:
            self._hand_over([self._collectors[request] for request in engine.step()])

    def _run_commands(self) -> None:
        for _ in range(self._commands.qsize()):
            self._commands.get()()

    def _add(self, collectors: Iterable[OutputCollector]) -> None:
        for collector in collectors:
            if collector.request in self._collectors:
                self.engine.add(collector.request)

    def _abort(self, collectors: Iterable[OutputCollector]) -> None:
        unfinished = [collector for collector in collectors if collector.request in self._collectors]
        for collector in unfinished:
            self.engine.abort(collector.request)
        self._hand_over(unfinished)

    def _note_stats(self) -> None:
        if not self.engine.replicas:  # any thread may read theirs
            self._stats = self.engine.core.stats()

    def _hand_over(self, changed: list[OutputCollector]) -> None:
        now = time.monotonic()
        self._note_stats()
        for collector in changed:
            if self.observer:
                self.observer(collector, now)
            if collector.request.finished:
                del self._collectors[collector.request]
            collector.progress = collector.request.progress()
        self._wake(one for one in changed if one.progress.finished or one.kind is not RequestOutputKind.FINAL_ONLY)

    def _wake(self, collectors: Iterable[OutputCollector]) -> None:
        """One call for each event loop, however many collectors it reads."""
        by_loop: dict[asyncio.AbstractEventLoop, list[OutputCollector]] = {}
        for collector in collectors:
            by_loop.setdefault(collector.loop, []).append(collector)
        for loop, own in by_loop.items():
            try:
                loop.call_soon_threadsafe(_tell, own)
            except RuntimeError:  # the loop has closed, so nobody will read them
                self.abort(own)

    def _fail(self, failure: str) -> None:
        with self._lock:
            self.failure = failure
            collectors, self._collectors = list(self._collectors.values()), {}
        for collector in collectors:
            collector.failure = failure
        self._wake(collectors)
        self._run_commands()  # none does anything now but answer its sender


def _tell(collectors: Iterable[OutputCollector]) -> None:
    for collector in collectors:
        collector.ready.set()
