"""Running the `fuseplane` command in this process."""

import io
from typing import NamedTuple

import pytest

from fuseplane.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch):
    def run(*words, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        capsys.readouterr()
        return Result(main([str(word) for word in words]), *capsys.readouterr())

    return run
