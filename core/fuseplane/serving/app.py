"""The routes. This imports no torch, so /health can answer while the model loads."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, closing
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from fuseplane.serving.bodies import parse_json, to_json
from fuseplane.serving.errors import ApiError, as_api_errors
from fuseplane.serving.middleware import Middleware, error_response
from fuseplane.serving.openapi import describe, finish_document
from fuseplane.serving.pooling import ROUTES
from fuseplane.serving.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    LoadLoraRequest,
    TokenizeRequest,
    UnloadLoraRequest,
)
from fuseplane.serving.settings import ServerSettings
from fuseplane.serving.translation.messages_request import CountTokensRequest, MessagesRequest
from fuseplane.serving.translation.responses_request import ResponsesRequest
from fuseplane.version import __version__

if TYPE_CHECKING:
    from fuseplane.serving.api import Api
    from fuseplane.serving.metrics import Metrics

_T = TypeVar("_T")


class Service:
    """What the routes use, once the model has loaded."""

    api: "Api"
    metrics: "Metrics"

    def __init__(self) -> None:
        self.is_ready = False
        self.start_ended = asyncio.Event()  # it is ready, or never will be

    def num_queued(self) -> int:
        return self.api.num_queued if self.is_ready else 0

    async def ready(self) -> "Api":
        """A request that comes early waits."""
        await self.start_ended.wait()
        if not self.is_ready:
            raise ApiError("the server has stopped before its model loaded; see its log", 503)
        return self.api


class EventStream(Response):
    """Takes a chunk only when the last has been sent, so a slow reader leaves its backlog in the engine's own lists."""

    def __init__(self, chunks: AsyncGenerator[dict[str, Any], None], ending: bytes = b"") -> None:
        super().__init__(
            headers={"cache-control": "no-cache", "x-accel-buffering": "no"}, media_type="text/event-stream"
        )
        del self.headers["content-length"]
        self._chunks = chunks
        self._ending = ending

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        ending = self._ending
        try:
            async with aclosing(self._chunks) as chunks:
                async for chunk in chunks:
                    await send({"type": "http.response.body", "body": _event(chunk), "more_body": True})
        except ApiError as error:
            ending = _event(error.body()) + ending
        await send({"type": "http.response.body", "body": ending})


def make_app(service: Service, settings: ServerSettings) -> FastAPI:
    # FastAPI's pages of documentation load their scripts from other hosts.
    app = FastAPI(title="Fuseplane", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_middleware(Middleware, settings=settings, num_queued=service.num_queued)
    if settings.allowed_origins:  # outermost, for a browser's preflight has no API key, and errors need the headers too
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=[method.upper() for method in settings.allowed_methods],
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
        )
    app.add_exception_handler(HTTPException, _no_route)

    parsed_at_once = asyncio.Semaphore(2)  # of large bodies, which can take twenty times their size as objects

    async def with_body(request: Request, use: Callable[[Any, bool], Awaitable[_T]]) -> _T:
        """`use` takes the parsed body, and whether it is large. Nothing keeps the body after it."""
        with closing(request.scope["upload"]) as upload:
            if not upload.is_large:
                return await use(parse_json(upload.take()), False)
            async with parsed_at_once:
                return await use(await service.api.work(parse_json, upload.take(), is_slow=True), True)

    @app.post("/v1/completions", name="completions", **describe(CompletionRequest, "Completion"))
    @app.post("/v1/chat/completions", name="chat_completions", **describe(ChatRequest, "ChatCompletion"))
    async def generate(request: Request) -> Response:
        api = await service.ready()
        reply = await with_body(request, partial(api.prepare, request.scope["path"], tenant=request.scope["tenant"]))
        if reply.is_streamed:
            return EventStream(api.stream(reply), b"data: [DONE]\n\n")
        whole = await api.whole(reply)
        return await asyncio.to_thread(_by_choice, whole) if reply.has_logprobs else _json(whole)

    @app.post("/v1/messages", name="messages", **describe(MessagesRequest, "AnthropicMessage"))
    @app.post("/v1/responses", name="responses", **describe(ResponsesRequest, "Response"))
    async def translate(request: Request) -> Response:
        api = await service.ready()
        prepare = partial(api.prepare_translated, request.scope["path"], tenant=request.scope["tenant"])
        reply = await with_body(request, prepare)
        if reply.is_streamed:
            return EventStream(reply.stream(api.thread))
        return _json(await reply.whole(api.thread))

    async def pool(request: Request) -> Response:
        api = await service.ready()
        prepare = partial(api.prepare_pooled, request.scope["path"], tenant=request.scope["tenant"])
        return await api.pooled(await with_body(request, prepare), _json)

    for path, kind in ROUTES.items():
        app.post(path, name=kind.task, **describe(kind, kind.__name__.replace("Request", "Response")))(pool)

    @app.get("/v1/responses/{response_id}", **describe(None, "Response"))
    async def get_response(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError("a stored response cannot be streamed again; leave out stream", param="stream")
        stored = (await service.ready()).store.get(request.scope["tenant"], response_id)
        return Response(stored.response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}", **describe(None, "Deleted"))
    async def delete_response(request: Request, response_id: str) -> Response:
        (await service.ready()).store.delete(request.scope["tenant"], response_id)
        return _json({"id": response_id, "object": "response.deleted", "deleted": True})

    @app.post("/v1/messages/count_tokens", name="count_tokens", **describe(CountTokensRequest, "TokenCount"))
    @app.post("/detokenize", name="detokenize", **describe(DetokenizeRequest, "Text"))
    @app.post("/tokenize", name="tokenize", **describe(TokenizeRequest, "Tokens"))
    async def convert(request: Request) -> Response:
        api = await service.ready()
        functions = {"tokenize": api.tokenize, "detokenize": api.detokenize, "count_tokens": api.count_tokens}
        function = functions[request.scope["route"].name]
        return await with_body(request, partial(api.work, lambda body: _json(function(body))))

    @app.get("/v1/models", **describe(None, "Models"))
    async def models() -> Response:
        return _json({"object": "list", "data": (await service.ready()).models()})

    @app.get("/v1/models/{name:path}", **describe(None, "Model"))
    async def model(name: str) -> Response:
        api = await service.ready()
        api.check_name(name)
        return _json(next(one for one in api.models() if one["id"] == name))

    if settings.allow_runtime_lora_updating:

        @app.post("/v1/load_lora_adapter", name="load_lora_adapter", **describe(LoadLoraRequest, None))
        @app.post("/v1/unload_lora_adapter", name="unload_lora_adapter", **describe(UnloadLoraRequest, None))
        async def change_adapters(request: Request) -> Response:
            adapters = (await service.ready()).adapters
            change = adapters.load if request.scope["route"].name == "load_lora_adapter" else adapters.unload
            return Response(await with_body(request, lambda body, _: change(body)), media_type="text/plain")

    @app.head("/health", include_in_schema=False)
    @app.get("/health", **describe(None, None))
    async def health() -> Response:
        if not service.is_ready:
            raise ApiError("the model is loading; try again shortly", 503, code="starting")
        service.api.check_health()
        return Response()

    @app.post("/reset_prefix_cache", **describe(None, "Outcome"))
    async def reset_prefix_cache(request: Request) -> Response:
        even_if_busy = request.query_params.get("reset_running_requests", "false").lower()
        if even_if_busy not in ("true", "1", "false", "0"):
            raise ApiError(
                "reset_running_requests is invalid; it should be true or false", param="reset_running_requests"
            )
        thread = (await service.ready()).thread
        with as_api_errors():
            return _json(
                {"success": await asyncio.wrap_future(thread.reset_prefix_cache(even_if_busy in ("true", "1")))}
            )

    @app.get("/version", **describe(None, "Version"))
    async def version() -> Response:
        return _json({"version": __version__})

    @app.get("/metrics", **describe(None, None))
    async def metrics() -> Response:
        await service.ready()
        return Response(service.metrics.text(), media_type="text/plain; version=0.0.4")

    finish_document(app, has_key=bool(settings.api_key))
    return app


def _event(chunk: dict[str, Any]) -> bytes:
    """The Responses and Messages APIs name each event by its type. A completion's chunks have none."""
    name = f"event: {chunk['type']}\n" if "type" in chunk else ""
    return f"{name}data: {to_json(chunk)}\n\n".encode()


def _json(body: dict[str, Any]) -> Response:
    return Response(to_json(body), media_type="application/json")


def _by_choice(body: dict[str, Any]) -> Response:
    """The encoder keeps the GIL, so a reply with many logprobs is given to it in parts."""
    choices = ",".join([to_json(choice) for choice in body.pop("choices")])
    return Response(f'{to_json(body)[:-1]},"choices":[{choices}]}}', media_type="application/json")


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method[:16]} {request.scope['path'][:80]} is not served; /openapi.json lists the routes"
    return error_response(ApiError(message, error.status_code), request.scope["path"], error.headers)
