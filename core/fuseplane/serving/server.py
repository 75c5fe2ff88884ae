"""The server's life: listen, load, warm up, serve, drain."""

import asyncio
import gc
import ipaddress
import os
import socket
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

import uvicorn

from fuseplane.errors import EngineDeadError, RequestError
from fuseplane.log import logger
from fuseplane.sampling_params import SamplingParams
from fuseplane.serving.app import Service, make_app
from fuseplane.serving.connection import Connection
from fuseplane.serving.listener import BACKLOG
from fuseplane.serving.settings import ServerSettings

if TYPE_CHECKING:
    from fuseplane.async_llm import AsyncLLM

_POLL_SECONDS = 0.05
_LINGER_SECONDS = 2.0  # for which a dead engine's server still answers, so that its clients learn why
_FLUSH_SECONDS = 2.0  # for the last errors to reach their clients
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they are the ones to close it


class _Http(uvicorn.Server):
    num_signals = 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again at the end, and the exit status would not be 0."""
        self.num_signals += 1
        self.should_exit = True


class Server:
    def __init__(self, settings: ServerSettings, engine_settings: Mapping[str, Any], listener: socket.socket) -> None:
        self._settings = settings
        self._engine_settings = engine_settings
        self._listener = listener
        self._address = listener.getsockname()[:2]
        self._service = Service()
        self._loading: Future[AsyncLLM] = Future()
        config = uvicorn.Config(
            make_app(self._service, settings),
            http=cast(Any, partial(Connection, settings.client_timeout)),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
        )
        self._http = _Http(config)

    def run(self) -> None:
        """Returns after a signal. Raises if the model does not load, or the engine dies."""
        asyncio.run(self._run())
        if not self._loading.done():
            # Nothing can interrupt the thread that loads, and Python may crash if it exits around one.
            sys.stderr.flush()
            os._exit(0)

    async def _run(self) -> None:
        serving = asyncio.create_task(self._http.serve([self._listener]))
        starting = asyncio.create_task(self._start())
        try:
            while not (self._http.should_exit or serving.done()):
                await asyncio.sleep(_POLL_SECONDS)
                if starting.done():
                    starting.result()
                    if self._service.api.thread.failure is not None:
                        await asyncio.sleep(_LINGER_SECONDS)
                        break
        finally:
            starting.cancel()
            self._service.start_ended.set()
            failure = await self._drain(serving)
        if failure:
            raise EngineDeadError(failure)

    async def _start(self) -> None:
        begin = time.monotonic()
        self._loading.set_running_or_notify_cancel()
        threading.Thread(target=self._load, name="load", daemon=True).start()
        llm = await asyncio.wrap_future(self._loading)

        from fuseplane.serving.api import Api
        from fuseplane.serving.metrics import Metrics

        loaded, service, settings = time.monotonic(), self._service, self._settings
        await _warm_up(llm)
        service.api = Api(llm, settings, settings.max_num_queued_reqs, settings.enable_auto_tool_choice)
        service.metrics = Metrics(service.api.thread, service.api.names[0])
        gc.freeze()  # or each full collection would walk all of torch, and stall every stream
        service.is_ready = True
        service.start_ended.set()
        now, (host, port) = time.monotonic(), self._address
        if not settings.api_key and not ipaddress.ip_address(host).is_loopback:
            logger.warning("anyone who can reach %s may use this server; set --api-key", host)
        url = f"http{'s' if settings.ssl_certfile else ''}://{f'[{host}]' if ':' in host else host}:{port}"
        logger.info("ready in %.2f s, of which warm-up %.2f s", now - begin, now - loaded)
        logger.info("serving %s at %s", service.api.names[0], url)

    def _load(self) -> None:
        try:
            from fuseplane.async_llm import AsyncLLM

            self._loading.set_result(AsyncLLM(**self._engine_settings))
        except BaseException as error:
            self._loading.set_exception(error)

    async def _drain(self, serving: asyncio.Task[None]) -> str | None:
        """Takes no more connections, and lets requests finish. Returns why the engine died, if it did."""
        self._http.should_exit = True
        failure = None
        if self._service.is_ready:
            thread, seconds = self._service.api.thread, self._settings.shutdown_timeout
            if not thread.failure:
                logger.info("stopping: %d requests have %g s to finish", thread.num_unfinished, seconds)
            deadline = time.monotonic() + seconds
            while not (serving.done() or thread.failure) and time.monotonic() < deadline and self._http.num_signals < 2:
                await asyncio.wait([serving], timeout=_POLL_SECONDS)
            failure = thread.failure
        if self._loading.done() and not self._loading.exception():
            await asyncio.to_thread(self._loading.result().shutdown)
        await asyncio.wait([serving], timeout=_FLUSH_SECONDS)
        while not serving.done():
            for connection in list(self._http.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([serving], timeout=_POLL_SECONDS)
        serving.result()
        return failure


async def _warm_up(llm: "AsyncLLM") -> None:
    """Builds whatever is built on first use: a step in each token range, and each way of sampling."""
    engine = llm._thread.engine
    if engine.model.pooling:
        await anext(llm.encode({"prompt_token_ids": [0]}))
        return
    longest = min(engine.model.max_context, engine.core.info.cache_tokens) - 2
    greedy = SamplingParams(temperature=0, max_tokens=2, seed=0, ignore_eos=True, detokenize=False)
    sampled = greedy.model_copy(
        update={"temperature": 1.0, "top_k": 2, "top_p": 0.9, "presence_penalty": 0.1, "logprobs": 0}
    )
    lengths = sorted({max(1, min(max(size, 2), longest)) for size in engine.core.info.step_sizes})

    async def run(length: int, params: SamplingParams, replica: int) -> None:
        async for _ in llm.generate({"prompt_token_ids": [0] * length}, params, data_parallel_rank=replica):
            pass

    for length, params in [*((length, greedy) for length in lengths), (1, sampled)]:
        await asyncio.gather(*(run(length, params, replica) for replica in range(engine.settings.data_parallel_size)))
        await llm.reset_prefix_cache()  # clients find it empty
    with suppress(RequestError):  # there may be no template
        engine.inputs.chat_prompt([{"role": "user", "content": "Hello"}])
