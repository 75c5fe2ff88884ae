"""Printing a reply while it is generated."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fuseplane.engine.engine import Engine
    from fuseplane.engine.request import Request


def print_as_generated(engine: Engine, request: Request) -> None:
    """Run a request with one completion."""
    engine.add(request)
    stream, shown = request.completions[0].stream, 0
    assert stream is not None
    while not request.finished:
        engine.step()
        print(*stream.pieces[shown:], sep="", end="", flush=True)
        shown = len(stream.pieces)
    print()
