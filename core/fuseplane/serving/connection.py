"""A client's connection. uvicorn would wait for ever for the end of a request's headers."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol


class Connection(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
    """It is closed when a request's headers, or the unread rest of a refused body, take longer than `timeout`."""

    def __init__(self, timeout: float, **options: Any) -> None:
        super().__init__(**options)
        self._timeout = timeout
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._keep_deadline()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._keep_deadline()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._drop_deadline()

    def _keep_deadline(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self._drop_deadline()
        elif self._deadline is None:
            self._deadline = self.loop.call_later(self._timeout, self.transport.close)

    def _drop_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
