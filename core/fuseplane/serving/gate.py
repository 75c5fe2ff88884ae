"""What every HTTP request passes through: the key, the body's limits, the watch for a client that leaves, the log."""

import asyncio
import hmac
import logging
import time
from collections.abc import Callable, Mapping

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fuseplane.log import log_fault
from fuseplane.serving.bodies import to_json
from fuseplane.serving.errors import ApiError
from fuseplane.serving.settings import ServerSettings
from fuseplane.serving.uploads import Upload, Uploads

logger = logging.getLogger("fuseplane")
_POLLED = ("/health", "/metrics")
_ADVICE = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


def error_response(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(error.body()), error.status, headers or _ADVICE.get(error.status), "application/json")


class Gate:
    """ASGI middleware. A route finds `upload` and `tenant` in its scope, and is cancelled if its client leaves."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, num_queued: Callable[[], int]) -> None:
        self._app = app
        self._settings = settings
        self._uploads = Uploads(settings, num_queued)
        self._keys = [key.encode() for key in settings.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begin, status, is_complete = time.monotonic(), None, False

        async def watched_send(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            await send(message)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            scope["tenant"] = self._tenant(scope)
            with Upload(self._uploads) as upload:
                await self._read_body(scope, receive, upload)
                scope["upload"] = upload
                await self._run_until_left(scope, receive, watched_send)
        except ConnectionError:
            pass
        except Exception as error:
            if not isinstance(error, ApiError):
                log_fault("a request failed", error)
                error = ApiError("the server has met a bug of its own; its log says where", 500)
            if status is None:
                await error_response(error)(scope, receive, watched_send)
        if not self._settings.disable_uvicorn_access_log and scope["path"] not in _POLLED:
            # Any other path is the client's own text, and may hold a key.
            route = getattr(scope.get("route"), "path", "(no route)")
            outcome = status if is_complete else "abandoned"
            logger.info("%s %s: %s in %.3f s", scope["method"][:16], route, outcome, time.monotonic() - begin)

    def _tenant(self, scope: Scope) -> int:
        """The place of the request's key."""
        if not self._keys or scope["path"] == "/health":
            return 0
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.strip().encode(), key) for key in self._keys]
        if scheme.lower() != "bearer" or not any(matches):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(message, 401, code="invalid_api_key")
        return matches.index(True)

    async def _read_body(self, scope: Scope, receive: Receive, upload: Upload) -> None:
        limit, seconds = self._settings.max_body_bytes, self._settings.client_timeout
        declared = int(Headers(scope=scope).get("content-length", 0))
        try:
            async with asyncio.timeout(seconds):
                while max(declared, upload.size) <= limit:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ConnectionError
                    upload.add(message["body"])
                    if not message.get("more_body") and upload.size <= limit:
                        return
        except TimeoutError:
            raise ApiError(f"the request did not arrive within {seconds:g} s; send it again", 408) from None
        raise ApiError(f"the request is larger than {limit} bytes; shorten it, or raise --max-body-bytes", 413)

    async def _run_until_left(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = asyncio.ensure_future(self._app(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnection can come
        try:
            await asyncio.wait([route, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            route.cancel()
        await asyncio.wait([route])
        if not route.cancelled():
            route.result()
