"""Requests' bodies, from their first byte until they have been prepared. Large ones are held only up to a bound."""

from collections.abc import Callable
from typing import Self

from fuseplane.serving.errors import ApiError, full_queue
from fuseplane.serving.settings import ServerSettings

LARGE_BYTES = 1 << 17
_FULL_BODIES = 32  # the bytes of this many bodies of the largest size may be held at once


class Uploads:
    """Only bytes that have arrived count, and only against other large bodies, so a stalled sender blocks little."""

    def __init__(self, settings: ServerSettings, num_queued: Callable[[], int]) -> None:
        self._settings = settings
        self._num_queued = num_queued
        self._sizes: dict[Upload, int] = {}

    def hold(self, upload: "Upload") -> None:
        limit, max_bytes = self._settings.max_num_queued_reqs, _FULL_BODIES * self._settings.max_body_bytes
        if upload not in self._sizes and len(self._sizes) + self._num_queued() >= limit:
            raise full_queue(limit)
        self._sizes[upload] = upload.size
        if sum(self._sizes.values()) > max_bytes:
            raise ApiError(
                f"{max_bytes} bytes of large requests are waiting; try again shortly", 429, code="queue_full"
            )

    def release(self, upload: "Upload") -> None:
        self._sizes.pop(upload, None)


class Upload:
    """Leaving its `with` block gives up its place. That may be done more than once."""

    def __init__(self, uploads: Uploads) -> None:
        self.size = 0
        self._uploads = uploads
        self._data = bytearray()

    @property
    def is_large(self) -> bool:
        return self.size > LARGE_BYTES

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self.is_large:
            self._uploads.hold(self)
        self._data += data

    def take(self) -> bytes:
        data, self._data = bytes(self._data), bytearray()
        return data

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._data = bytearray()
        self._uploads.release(self)
