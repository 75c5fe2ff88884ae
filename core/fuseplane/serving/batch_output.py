"""A batch's output file, which is also all the state that resuming needs.

Rows are written in the input's order, and each row's id names the job and the row's place. So the file is always the
start of one job's output, followed at most by a torn row.
"""

import errno
import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

from fuseplane.errors import FuseplaneError, SettingsError

_ROW_START = b'{"id":"batch_req_'
_SYNC_SECONDS = 5


class Job(NamedTuple):
    """Two digests."""

    requests: str
    model: str

    def row_id(self, place: int) -> str:
        return f"batch_req_{self.requests}{self.model}_{place}"


class BatchOutput:
    """Locks the file, and counts the rows that it already has. A pipe or a device is only written."""

    def __init__(self, path: Path, job: Job) -> None:
        self.path = path
        self.job = job
        self.num_rows = self.num_failed = 0
        self._sync_time = time.monotonic()
        with ExitStack() as files:
            try:
                self._is_file = path.is_file() or not path.exists()
                self._file = files.enter_context(path.open("ab", buffering=0))
                if self._is_file:
                    self._lock()
                    self._resume()
            except BlockingIOError:
                raise SettingsError(f"another run is writing {path}; wait for it, or name another file") from None
            except OSError as error:
                raise SettingsError(f"{path} cannot be written ({error.strerror}); name another file") from None
            files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._writing(), self._file:
            self._sync()

    def write(self, row: bytes, has_failed: bool) -> None:
        with self._writing():
            while row:
                row = row[self._file.write(row) :]
            if time.monotonic() > self._sync_time + _SYNC_SECONDS:
                self._sync()
        self.num_rows += 1
        self.num_failed += has_failed

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # a file system without locks
                raise

    def _sync(self) -> None:
        if self._is_file:
            os.fsync(self._file.fileno())
        self._sync_time = time.monotonic()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FuseplaneError(
                f"{self.path} cannot be written ({error.strerror}); put that right, and run the command again"
            ) from None

    def _resume(self) -> None:
        with self.path.open("rb") as rows:
            while True:
                end, expected = rows.tell(), f'{{"id":"{self.job.row_id(self.num_rows + 1)}"'.encode()
                if not (start := rows.read(len(expected))):
                    return
                # After a loss of power, what had not reached the disk can read as zeros.
                if not expected.startswith(start.rstrip(b"\0") if self.num_rows else start):
                    self._refuse(start)
                if not (row := start + rows.readline()).endswith(b"\n"):
                    self._file.truncate(end)
                    return
                self.num_failed += self._has_failed(row)
                self.num_rows += 1

    def _has_failed(self, row: bytes) -> bool:
        with suppress(ValueError, KeyError):
            return json.loads(row)["error"] is not None
        self._refuse_damaged()

    def _refuse(self, start: bytes) -> NoReturn:
        if self.num_rows or start.startswith(_ROW_START + "".join(self.job).encode()):
            self._refuse_damaged()
        if start.startswith(_ROW_START + self.job.requests.encode()):
            held = "the output of another model, or of other model settings"
        elif start.startswith(_ROW_START):
            held = "the output of another job, or of this input before it changed"
        else:
            held = "something that is not this job's output"
        raise SettingsError(f"{self.path} holds {held}; name another file, or remove it")

    def _refuse_damaged(self) -> NoReturn:
        raise SettingsError(
            f"line {self.num_rows + 1} of {self.path} is not as this job wrote it; remove the lines from there on, "
            "or name another file"
        )
