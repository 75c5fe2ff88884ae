"""The client of `bench serve`. It may share its cores with the server, so while a reply streams it only notes when
each packet came, and it reads the reply afterwards."""

from __future__ import annotations

import asyncio
import json
import os
import random
import re
import resource
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

from fuseplane.errors import FuseplaneError, SettingsError, brief

if TYPE_CHECKING:
    from fuseplane.cli.bench_serve import ServeBenchSettings


@dataclass
class Timing:
    """One request. Its times are in seconds from when it was sent."""

    text_times: list[float] = field(default_factory=list)  # of each event that brought text
    end_time: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class _Failure(Exception):
    pass


class _Reply(asyncio.Protocol):
    def __init__(self) -> None:
        self.begin = time.perf_counter()
        self.closed = asyncio.Event()
        self._packets: list[bytes] = []
        self._times: list[float] = []

    def data_received(self, data: bytes) -> None:
        self._times.append(time.perf_counter() - self.begin)
        self._packets.append(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def lines(self) -> Iterator[tuple[float, bytes]]:
        """The body's lines, each with the time when it was whole."""
        data, ends = b"".join(self._packets), list(accumulate(map(len, self._packets)))
        head, blank, body = data.partition(b"\r\n\r\n")
        if not blank or not (status := re.match(rb"HTTP/\S+ (\d+)", head)):
            raise _Failure("the connection closed without an HTTP reply")
        is_chunked = re.search(rb"(?im)^transfer-encoding:.*chunked", head)
        start = len(head + blank)
        spans = list(_chunks(data, start)) if is_chunked else [(start, start + len(body))]
        if status[1] != b"200":
            raise _Failure(f"status {status[1].decode()}, {_message(b''.join(data[a:b] for a, b in spans))}")
        line = b""
        for start, stop in spans:
            while (end := data.find(b"\n", start, stop) + 1) > 0:
                yield self._times[bisect_left(ends, end)], line + data[start:end]
                line, start = b"", end
            line += data[start:stop]
        yield self._times[-1], line


def _chunks(data: bytes, start: int) -> Iterator[tuple[int, int]]:
    while (end := data.find(b"\r\n", start)) > 0 and (size := int(data[start:end].partition(b";")[0], 16)):
        yield end + 2, end + 2 + size
        start = end + size + 4


def _message(body: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])[:200]
    return " ".join(body.decode(errors="replace").split())[:200]


class _Client:
    def __init__(self, options: ServeBenchSettings) -> None:
        host = f"[{options.host}]" if ":" in options.host else options.host
        try:
            self._url = url = urlsplit(options.base_url or f"http://{host}:{options.port}")
            self._port = url.port or {"http": 80, "https": 443}[url.scheme]
            is_valid = url.hostname and url.scheme in ("http", "https") and not url.username
        except (ValueError, KeyError):
            is_valid = False
        if not is_valid:
            raise SettingsError("the server's address is not valid; write it as http://HOST:PORT")
        self.address = url.netloc
        self._options = options
        self._tls = None
        if url.scheme == "https":
            import ssl

            self._tls = ssl.create_default_context()
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        self._headers = f"Host: {url.netloc}\r\nConnection: close\r\nContent-Type: application/json\r\n"
        self._headers += f"Authorization: Bearer {key}\r\n" if key else ""
        self._is_chat = options.backend == "openai-chat" or "/chat/" in (options.endpoint or "")
        self._endpoint = options.endpoint or ("/v1/chat/completions" if self._is_chat else "/v1/completions")

    async def model_name(self) -> str:
        try:
            reply = await self._send("GET", "/v1/models", b"")
            return str(json.loads(b"".join(line for _, line in reply.lines()))["data"][0]["id"])
        except (_Failure, ValueError, LookupError, TypeError) as error:
            raise FuseplaneError(
                f"{self.address} lists no model ({brief(error)}); check that a server is ready there, or give --model"
            ) from None

    async def complete(self, model: str, prompt: str, max_tokens: int) -> Timing:
        options = self._options
        body: dict[str, Any] = (
            {"messages": [{"role": "user", "content": prompt}]} if self._is_chat else {"prompt": prompt}
        )
        body |= {"model": model, "max_tokens": max_tokens, "temperature": options.temperature, "stream": True}
        body |= {"stream_options": {"include_usage": True}, **({"ignore_eos": True} if options.ignore_eos else {})}
        try:
            return _timing(await self._send("POST", self._endpoint, json.dumps(body | options.extra_body).encode()))
        except _Failure as error:
            return Timing(error=str(error))
        except (ValueError, LookupError, TypeError, AttributeError):
            return Timing(error="the reply is not a stream of OpenAI's events")

    async def _send(self, method: str, route: str, body: bytes) -> _Reply:
        path = quote(self._url.path.rstrip("/").removesuffix("/v1") + route, safe="/?=&%")
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n"
        reply, loop = _Reply(), asyncio.get_running_loop()
        try:
            async with asyncio.timeout(self._options.request_timeout):
                link, _ = await loop.create_connection(
                    lambda: reply, self._url.hostname or "", self._port, ssl=self._tls
                )
                try:
                    link.write(head.encode() + body)
                    await reply.closed.wait()
                finally:
                    link.abort()
        except TimeoutError:
            raise _Failure(f"it took over {self._options.request_timeout:g} seconds") from None
        except OSError as error:
            raise _Failure(f"no connection: {brief(error)}") from None
        return reply


def _timing(reply: _Reply) -> Timing:
    timing, has_finished = Timing(), False
    for seconds, line in reply.lines():
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        event = json.loads(line[5:])
        if event.get("error"):
            raise _Failure(_message(line[5:]))
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            has_text = choice.get("text") or any(value for name, value in delta.items() if name != "role")
            if has_text:
                timing.text_times.append(seconds)
            if choice.get("finish_reason"):
                has_finished, timing.end_time = True, seconds
        if usage := event.get("usage"):
            timing.input_tokens, timing.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
    if not has_finished:
        raise _Failure("the stream ended without a finish reason")
    timing.output_tokens = timing.output_tokens or len(timing.text_times)
    return timing


async def measure(options: ServeBenchSettings, workload: list[tuple[str, int]]) -> tuple[list[Timing], float]:
    """The timed requests, and the seconds that they took together."""
    with suppress(ValueError):  # each request under way has a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    client = _Client(options)
    model = options.served_model_name or options.model or await client.model_name()
    places, rng = asyncio.Semaphore(options.max_concurrency or len(workload)), random.Random(options.seed)

    async def complete(prompt: str, max_tokens: int) -> Timing:
        async with places:
            return await client.complete(model, prompt, max_tokens)

    for warm_up in await asyncio.gather(*(complete(*request) for request in workload[: options.num_warmups])):
        if warm_up.error:
            raise FuseplaneError(f"a first request to {client.address} failed ({warm_up.error})")
    tasks, begin = [], (due := time.perf_counter())
    for request in workload[options.num_warmups :]:
        await asyncio.sleep(due - time.perf_counter())
        tasks.append(asyncio.create_task(complete(*request)))
        due += rng.expovariate(options.request_rate)
    return await asyncio.gather(*tasks), time.perf_counter() - begin
