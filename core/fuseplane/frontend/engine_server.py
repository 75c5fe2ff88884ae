"""The engine's process. It takes commands between steps, and sends the updates of each step."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from typing import Any, NoReturn, cast

from fuseplane.config import EngineSettings
from fuseplane.engine.messages import NewRequest
from fuseplane.engine.startup import start
from fuseplane.engine.stats import EngineStats
from fuseplane.errors import EngineDeadError, FuseplaneError
from fuseplane.frontend.input_processor import eos_token_ids, tokenizer_for
from fuseplane.loading.description import describe_model
from fuseplane.log import log_fault, logger
from fuseplane.plugins import Plugins
from fuseplane.structured.grammar import NUM_KEPT, Grammars
from fuseplane.worker.distributed.child import join_parent
from fuseplane.worker.distributed.replica import ALONE, Lockstep, Replica

_IDLE_CHECK_SECONDS = 0.25


class EngineServer:
    def __init__(self, connection: Connection, send: Callable[[Any], None]) -> None:
        self._connection, self._send = connection, send
        self._commands: SimpleQueue[Any] = SimpleQueue()

    def start(self, given: EngineSettings, platform: str, log_level: int, replica: int, pipes: Sequence[int]) -> None:
        logger.setLevel(logging.ERROR)  # the frontend has logged what there is to say about the model's files
        plugins = Plugins()
        device = plugins.choose_device(platform, given.additional_config, given.without, bool(given.emulate))
        model = describe_model(given, plugins)
        tokenizer = tokenizer_for(given, model)
        logger.setLevel(log_level)
        wake = partial(self._commands.put, "wake")
        self._lockstep = Lockstep(replica, pipes[0], pipes[1:], wake) if pipes else None
        among = ALONE
        if given.data_parallel_size > 1:
            among = Replica(replica, self._meet, self._lockstep)
            logger.handlers[-1].setFormatter(logging.Formatter(f"replica {replica}: %(message)s"))
            threading.Thread(target=self._beat, args=[given.worker_timeout / 4], daemon=True).start()
        self.engine = start(given, model, plugins, device, among)
        self._shared: dict[str, Any] = {}  # fields of the requests that follow
        # A grammar can take seconds to compile, so that happens beside the steps. Salts share no result.
        grammars = cache(
            lambda: Grammars(cast(Any, tokenizer), model.config.vocab_size, eos_token_ids(model, tokenizer))
        )
        self._start_grammar = lru_cache(NUM_KEPT)(lambda definition, salt: grammars().start(definition))
        self._compilers = ThreadPoolExecutor(2)
        self._compiling: dict[int, NewRequest] = {}

    def run(self) -> None:
        engine, lockstep, send = self.engine, self._lockstep, self._send
        threading.Thread(target=self._receive, daemon=True).start()
        send((engine.info, engine.stats()))
        while True:
            try:
                is_busy = engine.has_work or (lockstep and lockstep.is_awaited)
                commands = [] if is_busy else [self._commands.get(timeout=_IDLE_CHECK_SECONDS)]
            except Empty:
                engine.check_health()
                continue
            for command in commands + [self._commands.get() for _ in range(self._commands.qsize())]:
                match command:
                    case "share", fields:
                        self._shared = fields
                    case "add", fields:
                        self._add(NewRequest(**self._shared, **fields))
                    case "compiled", number, grammar:
                        if request := self._compiling.pop(number, None):
                            engine.add(replace(request, grammar=grammar.result()))
                    case "stop", number, completion:
                        engine.stop(number, completion)
                    case "abort", number:
                        self._compiling.pop(number, None)
                        engine.abort(number)
                    case "reset":
                        self._compiling.clear()
                        engine.reset()
                    case "clear_prefix_cache":
                        engine.clear_prefix_cache()
                    case "wake":
                        pass
                    case "close" | EOFError() | OSError():
                        if lockstep:
                            lockstep.leave()
                        return
                    case error:
                        raise error
            if lockstep and lockstep.is_awaited and not engine.has_work:
                engine.keep_step()
            send((engine.step() if engine.has_work else [], engine.stats()))

    def _meet(self, name: str, value: Any) -> list[Any]:
        self._send(((name, value), EngineStats()))
        return list(self._connection.recv())

    def _beat(self, seconds: float) -> NoReturn:
        while True:
            time.sleep(min(seconds, 60))
            self._send(None)

    def _add(self, request: NewRequest) -> None:
        if request.grammar is None:
            self.engine.add(request)
            return
        self._compiling[request.number] = request
        compiling = self._compilers.submit(self._start_grammar, request.grammar.definition, request.cache_salt)
        compiling.add_done_callback(lambda done: self._commands.put(("compiled", request.number, done)))

    def _receive(self) -> None:
        try:
            while True:
                self._commands.put(self._connection.recv())
        except Exception as error:
            self._commands.put(error)


def serve(connection: Connection) -> NoReturn:
    lock, has_started = threading.Lock(), False

    def send(message: Any) -> None:
        with lock, suppress(OSError):
            connection.send(message)

    logger.addHandler(QueueHandler(cast(Any, SimpleNamespace(put_nowait=send))))
    try:
        server = EngineServer(connection, send)
        server.start(*connection.recv())
        has_started = True
        with closing(server.engine):
            server.run()
    except FuseplaneError as error:
        send(error)
    except BaseException as error:
        if has_started:
            log_fault("the engine failed", error)
        else:  # there is no prompt yet for the message to quote
            logger.exception("the engine failed to start")
        send(EngineDeadError.of("a step" if has_started else "its start", error))
    os._exit(0)


if __name__ == "__main__":
    serve(join_parent())
