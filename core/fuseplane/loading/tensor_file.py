"""A file of tensors and numbers that is mapped, not read, so that every process shares one copy of it.

It holds the tensors' bytes, each at a multiple of 64; then a JSON index; then the index's length and its hash.
"""

import json
import mmap
import os
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from xxhash import xxh3_64_intdigest

from fuseplane.backend import Saved

_ALIGNMENT = 64
_CHUNK_BYTES = 16 << 20  # that one hash covers, so that threads can share the checking
_TRAILER = struct.Struct("<QQ")


class DamagedFileError(Exception):
    pass


def write_tensor_file(file: BinaryIO, header: Any, rows: Sequence[Saved]) -> None:
    chunks: list[tuple[int, int, int]] = []

    def write(field: Any) -> Any:
        if not isinstance(field, torch.Tensor):
            return field
        file.write(bytes(-file.tell() % _ALIGNMENT))
        place = {"start": file.tell(), "dtype": str(field.dtype).removeprefix("torch."), "shape": field.shape}
        content = field.reshape(-1).view(torch.uint8).numpy()
        for start in range(0, len(content), _CHUNK_BYTES):
            chunk = content[start : start + _CHUNK_BYTES].data
            chunks.append((file.tell(), len(chunk), xxh3_64_intdigest(chunk)))
            file.write(chunk)
        return place

    places = [[write(field) for field in row] for row in rows]
    index = json.dumps([header, places, chunks]).encode()
    file.write(index + _TRAILER.pack(len(index), xxh3_64_intdigest(index)))


class TensorFile:
    """Opening one checks only its index. Raises OSError, or `DamagedFileError`."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if (end := os.fstat(file.fileno()).st_size - _TRAILER.size) < 0:
                raise DamagedFileError
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # PyTorch has no read-only tensors
        length, digest = _TRAILER.unpack(self._map[end:])
        if length > end or xxh3_64_intdigest(index := self._map[end - length : end]) != digest:
            raise DamagedFileError
        self.header, self._places, self._chunks = json.loads(index)

    def rows(self) -> list[Saved]:
        """Checks every byte, which also brings it into memory before the first step needs it."""
        with suppress(AttributeError, OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        content = memoryview(self._map)

        def is_whole(start: int, length: int, digest: int) -> bool:
            return xxh3_64_intdigest(content[start : start + length]) == digest

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            if not all(pool.map(is_whole, *zip(*self._chunks, strict=True))):
                raise DamagedFileError
        whole = torch.frombuffer(self._map, dtype=torch.uint8)

        def tensor(start: int, dtype: str, shape: list[int]) -> torch.Tensor:
            kind = getattr(torch, dtype)
            return whole[start : start + torch.Size(shape).numel() * kind.itemsize].view(kind).view(shape)

        return [[tensor(**field) if isinstance(field, dict) else field for field in row] for row in self._places]
