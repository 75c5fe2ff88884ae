"""A model's files wherever they are, and those in a local folder."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fuseplane.backend import Container
from fuseplane.errors import CheckpointError, brief

_LFS_POINTER = b"version https://git-lfs"


class ModelFiles(ABC):
    """Remembers each file as it was first found, so that a load never mixes two versions of a model."""

    revision: str | None = None  # on the hub; once a file has been found, the commit that they all come from
    container: Container | None = None  # if the model is one

    def __init__(self, name: str) -> None:
        self.name = name
        self._versions: dict[Path, tuple[int, int] | None] = {}

    @abstractmethod
    def names(self) -> list[str]:
        """The model's files, as paths within it. For a hub name this may cost a request."""

    def local_names(self) -> list[str]:
        """Those that are on this machine."""
        return self.names()

    @abstractmethod
    def _locate(self, filename: str) -> Path | None: ...

    def find(self, filename: str) -> Path | None:
        """The file's place on this machine, or None if the model has no such file."""
        try:
            if (path := self._locate(filename)) is not None and path not in self._versions:
                with path.open("rb") as file:
                    if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                        raise CheckpointError(f"{path} is only a Git LFS pointer; run `git lfs pull` in that folder")
                self._versions[path] = _version(path)
        except OSError as error:
            raise CheckpointError(
                f"{filename} in {self.name} cannot be read ({error.strerror}); check its permissions"
            ) from None
        return path

    @property
    def found(self) -> list[Path]:
        """Every file found so far, in that order."""
        return list(self._versions)

    def include(self, other: "ModelFiles") -> None:
        """The files found there also decide this model's weights, and come first."""
        self._versions = other._versions | self._versions

    @contextmanager
    def unchanged(self, *paths: Path) -> Iterator[None]:
        """Raises on leaving if any of these files, or by default any found so far, has changed.

        That is then the cause of whatever else went wrong inside.
        """
        try:
            yield
        except Exception:
            self.check_unchanged(*paths)
            raise
        self.check_unchanged(*paths)

    @property
    def hub_arguments(self) -> dict[str, Any]:
        """What transformers' `from_pretrained` needs, besides the name, to open the same files."""
        return {}

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path} cannot be read as JSON ({brief(error)}); repair or replace it") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} does not hold a JSON object; repair or replace it")
        return content

    def check_unchanged(self, *paths: Path) -> None:
        for path in paths or self._versions:
            if _version(path) != self._versions[path]:
                raise CheckpointError(
                    f"{path} changed while the model was loading; start again when nothing is writing to it"
                ) from None


class Folder(ModelFiles):
    def names(self) -> list[str]:
        """Down to one folder deep."""
        paths = (path for pattern in ("*", "*/*") for path in Path(self.name).glob(pattern))
        return sorted(path.relative_to(self.name).as_posix() for path in paths if path.is_file())

    def _locate(self, filename: str) -> Path | None:
        path = Path(self.name, filename)
        if path.is_symlink() and not path.exists():
            raise CheckpointError(
                f"{path} is a link to {path.readlink()}, which is missing; copy the model again, with `cp -rL`"
            )
        return path if path.is_file() else None


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None
