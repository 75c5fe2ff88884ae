"""A GGUF file's metadata, and where its tensors lie.

`gguf.GGUFReader` makes several arrays for each string, which takes seconds for a vocabulary. Here an array of strings
is only stepped over until it is asked for.
"""

import mmap
import re
import struct
from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from fuseplane.errors import CheckpointError, brief

_NUMBERS = {"UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i", "UINT64": "Q"}
_NUMBERS |= {"INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?"}
_LENGTH = struct.Struct("<Q")
_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")


class Stored(NamedTuple):
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]  # with the inputs last, as in PyTorch
    type: GGMLQuantizationType

    def num_bytes(self, num_values: int) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.type]
        return num_values // block_values * block_bytes

    def read(self, row_size: int, rows: range) -> np.ndarray:
        """[rows, bytes], of the tensor taken as rows of `row_size` values."""
        size = self.num_bytes(row_size)
        data = np.fromfile(self.path, np.uint8, len(rows) * size, offset=self.offset + rows.start * size)
        return data.reshape(len(rows), size)


class Strings:
    def __init__(self, data: bytes, count: int) -> None:
        self._data, self._count = data, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        data, end, length_at = self._data, 0, _LENGTH.unpack_from
        for _ in range(self._count):
            start = end + 8
            end = start + length_at(data, end)[0]
            yield data[start:end].decode(errors="replace")


class Header(NamedTuple):
    paths: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, Stored]


def read_header(path: Path, find: Callable[[str], Path | None]) -> Header:
    """Of all the parts of a split file. Each tensor is checked against its file's length."""
    whole = _read_part(path)
    if (count := whole.metadata.get("split.count", 0)) in (0, 1):
        return whole
    match = _FIRST_PART.fullmatch(path.name)
    if not match or int(match[2]) != count or whole.metadata.get("split.no"):
        raise CheckpointError(f"{path} is one of {count} parts; give the first, whose name has -00001-of-")
    for index in range(1, count):
        name = f"{match[1]}-{index + 1:05}-of-{match[2]}.gguf"
        if (found := find(name)) is None:
            raise CheckpointError(f"{path} lacks its part {name}; download all {count} parts into one folder")
        part = _read_part(found)
        if part.metadata.get("split.no") != index or whole.tensors.keys() & part.tensors.keys():
            raise CheckpointError(f"{found} is not part {index + 1} of {path.name}; download it again")
        whole.paths.append(found)
        whole.tensors.update(part.tensors)
    return whole


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(path, data).header()
    except CheckpointError:
        raise
    except (OSError, ValueError, OverflowError, struct.error) as error:
        cause = brief(error) if isinstance(error, OSError | ValueError) else "it ends within its header"
        raise CheckpointError(f"{path} is truncated or damaged ({cause}); download it again") from None


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._place = path, data, 0

    def header(self) -> Header:
        magic, version, num_tensors, num_values = self._take("4sIQQ")
        if magic != b"GGUF":
            raise ValueError("it does not begin as GGUF does")
        if version not in (2, 3):
            kind = f"of GGUF version {version}" if version & 0xFFFF else "big-endian"
            raise CheckpointError(f"{self._path} is {kind}; use a little-endian file of version 2 or 3")
        metadata = dict(self._each(num_values, lambda: (self._string(), self._value(self._kind()))))
        listed = list(self._each(num_tensors, self._tensor))
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r:.20}")
        start = end = self._place + -self._place % alignment
        tensors = {one.name: one._replace(offset=start + one.offset) for one in listed}
        if len(tensors) < len(listed):
            raise ValueError("two tensors have one name")
        for one in sorted(tensors.values(), key=lambda one: one.offset):
            if one.offset < end:
                raise ValueError(f"{one.name} overlaps another tensor")
            if (end := one.offset + one.num_bytes(prod(one.shape))) > len(self._data):
                raise ValueError(f"{one.name} ends at byte {end:,} of {len(self._data):,}")
        return Header([self._path], metadata, tensors)

    def _each(self, count: int, read: Callable[[], Any]) -> Iterator[Any]:
        if count * 8 > len(self._data) - self._place:
            raise struct.error
        return (read() for _ in range(count))

    def _tensor(self) -> Stored:
        name, (num_axes,) = self._string(), self._take("I")
        if not 0 < num_axes <= 4:
            raise ValueError(f"{name:.60} has {num_axes} dimensions")
        *sizes, number, offset = self._take(f"{num_axes}QIQ")
        if number not in GGML_QUANT_SIZES:
            raise CheckpointError(f"{name} in {self._path} has the unknown type {number}; choose another quantisation")
        kind = GGMLQuantizationType(number)
        if 0 in sizes or sizes[0] % GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"{name} is not made of whole blocks of {kind.name}")
        return Stored(name, self._path, offset, tuple(sizes[::-1]), kind)

    def _value(self, kind: str) -> Any:
        if kind == "STRING":
            return self._string()
        if kind != "ARRAY":
            (value,) = self._take(_NUMBERS[kind])
            return float(str(np.float32(value))) if kind == "FLOAT32" else value  # so that 1e-5 is 1e-5 again
        kind, (count,) = self._kind(), self._take("Q")
        if kind == "ARRAY":
            raise ValueError("it has an array of arrays")
        return self._strings(count) if kind == "STRING" else list(self._take(f"{count}{_NUMBERS[kind]}"))

    def _strings(self, count: int) -> Strings:
        data, start, length_at = self._data, self._place, _LENGTH.unpack_from
        end = start
        for _ in range(count):
            end += 8 + length_at(data, end)[0]
        return Strings(self._take(f"{end - start}s")[0], count)

    def _string(self) -> str:
        return bytes(self._take(f"{self._take('Q')[0]}s")[0]).decode(errors="replace")

    def _kind(self) -> str:
        return GGUFValueType(self._take("I")[0]).name

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._place)
        self._place += struct.calcsize(f"<{layout}")
        return values
