"""Where this backend's reports are kept, and the digest that ties them to its source."""

from dataclasses import replace
from functools import cache
from hashlib import sha256
from pathlib import Path

from fuseplane.backend import Cell

_FOLDER = Path(__file__).parent


def with_reports(*cells: Cell) -> tuple[Cell, ...]:
    return tuple(replace(cell, reports=_FOLDER / "reports", source=_digest) for cell in cells)


@cache
def _digest() -> str:
    """The kernels share their headers and their threads, so an edit to any voids all."""
    files = sorted([*_FOLDER.glob("*.py"), *_FOLDER.glob("csrc/*.[ch]*")])
    return sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
