"""An engine in a process of its own, so that HTTP and text never hold its GIL. `engine_server` is the other end."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

from fuseplane.config import EngineSettings
from fuseplane.engine.messages import EngineInfo, NewRequest, TokenGrammar, Update
from fuseplane.engine.stats import EngineStats
from fuseplane.errors import EngineDeadError
from fuseplane.log import log_fault, logger
from fuseplane.worker.distributed.child import start_service

_CLOSING_SECONDS = 5.0  # for which it may finish its step and end its workers, before it is killed


class EngineProcess:
    """It has `Engine`'s methods. The engine steps by itself while it has work, and `step` waits for its next updates.

    Threads send and receive, so that neither process ever waits for the other, and Ctrl-C never cuts a message in two.
    """

    info: EngineInfo

    def __init__(
        self, receive: "Callable[[EngineProcess, Any], None] | None" = None, pipes: Sequence[int] = ()
    ) -> None:
        """The process imports PyTorch while this one does, and then waits for `start`.

        A replica gives its replies and its failure to `receive`, not to `step`. `pipes` are for its `Lockstep`.
        """
        self.child = start_service("fuseplane.frontend.engine_server", pipes)
        self.silence = 0.0  # in seconds. A replica's supervisor raises it, and each message clears it
        self._pipes, self._deliver = pipes, receive or (lambda _, reply: self._replies.put(reply))
        self._closing_deadline: float | None = None
        self._owner = os.getpid()
        self._commands: SimpleQueue[tuple[Any, ...] | str | None] = SimpleQueue()
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._failure: BaseException | None = None
        self._stats = EngineStats()
        self._params: object = None  # of the last request
        self._threads = [Thread(target=self._run, args=[one], daemon=True) for one in (self._send, self._receive)]
        for thread in self._threads:
            thread.start()

    def start(self, given: EngineSettings, platform: str) -> None:
        self.begin(given, platform)
        self.info = self._next_reply()

    def begin(self, given: EngineSettings, platform: str, replica: int = 0) -> None:
        self._commands.put((given, platform, logger.getEffectiveLevel(), replica, self._pipes))

    def answer(self, values: list[Any]) -> None:
        """For a replica that has come to a meeting."""
        self._commands.put(tuple(values))

    def add(self, request: NewRequest) -> None:
        fields: dict[str, Any] = dict(vars(request))
        fields["grammar"] = request.grammar and TokenGrammar(request.grammar.definition)
        params, shared = fields.pop("params"), {name: fields.pop(name) for name in ("stop_ids", "token_filter")}
        if params is not self._params:  # many prompts may come with one large logit_bias, and they share one copy
            plain = params.model_copy(update={"structured_outputs": None})
            self._commands.put(("share", {"params": plain, **shared}))
            self._params = params
        self._commands.put(("add", fields))

    def stop(self, number: int, completion: int) -> None:
        self._commands.put(("stop", number, completion))

    def abort(self, number: int) -> None:
        self._commands.put(("abort", number))

    def reset(self) -> None:
        self._params = None
        self._commands.put("reset")

    def clear_prefix_cache(self) -> None:
        self._commands.put("clear_prefix_cache")

    def step(self) -> list[Update]:
        return self._next_reply()

    def wake(self) -> None:
        """Makes a `step` return at once. Any thread may call it."""
        self._replies.put([])

    def check_health(self) -> None:
        if self._failure:
            raise self._failure

    def stats(self) -> EngineStats:
        return self._stats

    def begin_closing(self) -> None:
        """One that has not started is given no time."""
        if self._closing_deadline is None and self._stats.num_blocks:
            self._closing_deadline = time.monotonic() + _CLOSING_SECONDS
            self._commands.put("close")

    def close(self) -> None:
        if os.getpid() == self._owner and not self.child.connection.closed:
            self.begin_closing()
            if self._closing_deadline:
                self.child.ending(self._closing_deadline - time.monotonic())
            self._commands.put(None)
            self.child.kill()
            self.child.wait()
            for thread in self._threads:
                with suppress(RuntimeError):  # the garbage collector may run this on one of them
                    thread.join(_CLOSING_SECONDS)
            self.child.connection.close()

    def _next_reply(self) -> Any:
        self.check_health()
        reply = self._replies.get()
        self.check_health()
        return reply

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            log_fault("a message to or from the engine's process failed", error)
            self._failure = EngineDeadError.of("a message to or from its process", error)
        if self._failure:
            self._deliver(self, self._failure)

    def _send(self) -> None:
        with suppress(OSError):
            while command := self._commands.get():
                self.child.connection.send(command)

    def _receive(self) -> None:
        while not self._failure:
            try:
                message = self.child.connection.recv()
            except (EOFError, OSError):
                message = EngineDeadError(f"the engine is dead, because its process {self.child.ending(timeout=1)}")
            self.silence = 0.0
            if isinstance(message, logging.LogRecord):
                logger.handle(message)
            elif isinstance(message, BaseException):
                self._failure = message
            elif message:  # or else it is a heartbeat
                reply, self._stats = message
                self._deliver(self, reply)
