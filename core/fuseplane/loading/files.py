"""A model's files, in a folder or on the Hugging Face hub."""

import json
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any

from fuseplane.errors import CheckpointError, brief

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile("[0-9a-f]{40}")


class ModelFiles(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """The file's place on this machine, or None if the model has no such file."""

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


class Folder(ModelFiles):
    def find(self, filename: str) -> Path | None:
        path = Path(self.name, filename)
        return path if path.is_file() else None


class HubRepository(ModelFiles):
    """Downloads a file when it is first wanted. What is already here is used without asking the hub again."""

    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        super().__init__(name)
        self.revision = revision
        self.download_dir = download_dir

    @property
    def hub_arguments(self) -> dict[str, Any]:
        return {"revision": self.revision, "cache_dir": self.download_dir}

    def find(self, filename: str) -> Path | None:
        # The hub's cache is read by its documented layout, because importing its client takes a tenth of a second.
        commit = self._commit()
        if commit and (self._cache / ".no_exist" / commit / filename).is_file():
            return None
        cached = self._cache / "snapshots" / commit / filename if commit else None
        if (found := cached if cached and cached.is_file() else self._download(filename)) is None:
            return None
        # The snapshot's folder is named after its commit. Staying on it keeps all the files of one version.
        self.revision = Path(found).parents[filename.count("/")].name
        return Path(found)

    @cached_property
    def _cache(self) -> Path:
        from huggingface_hub.constants import HF_HUB_CACHE

        return Path(self.download_dir or HF_HUB_CACHE, "models--" + self.name.replace("/", "--")).expanduser()

    def _commit(self) -> str | None:
        if _COMMIT.fullmatch(self.revision or ""):
            return self.revision
        try:
            return (self._cache / "refs" / (self.revision or "main")).read_text()
        except (OSError, ValueError):
            return None

    def _note_missing(self, filename: str) -> None:
        """As the client does for the hub's own refusal. It takes a mirror's bare 404 for a network fault."""
        with suppress(OSError):
            marker = self._cache / ".no_exist" / str(self.revision) / filename
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def _download(self, filename: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return hf_hub_download(self.name, filename, revision=self.revision, cache_dir=self.download_dir)
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.HFValidationError as error:
            problem = f"is no folder and no valid hub name ({brief(error)}); check it"
        except errors.GatedRepoError:
            problem = "is gated; accept its terms on the hub, then run `hf auth login`"
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self.revision}; check the revision"
        except errors.RepositoryNotFoundError:
            problem = "is neither a folder nor a model on the hub; check the name, or run `hf auth login` if private"
        except Exception as error:
            # Without a network, a model that was downloaded whole must still open.
            if isinstance(error, errors.LocalEntryNotFoundError) and _COMMIT.fullmatch(self.revision or ""):
                if getattr(getattr(error.__cause__, "response", None), "status_code", None) == HTTPStatus.NOT_FOUND:
                    self._note_missing(filename)
                return None
            problem = f"is no folder, and {filename} did not download ({brief(error)}); check the name and the network"
        raise CheckpointError(f"{self.name} {problem}")


def open_model(name: str, revision: str | None = None, download_dir: str | None = None) -> ModelFiles:
    try:
        path = Path(name).expanduser()
        is_folder, exists = path.is_dir(), path.exists()
    except (OSError, RuntimeError) as error:  # RuntimeError: ~ names no user
        raise CheckpointError(f"{name:.200} cannot be opened ({brief(error):.60}); check the path") from None
    if is_folder:
        return Folder(str(path))
    if exists:
        raise CheckpointError(f"{name} is a file; give the folder that holds config.json and the safetensors weights")
    if not _HUB_NAME.fullmatch(name):
        raise CheckpointError(f"the folder {name} does not exist; check the path, or give a hub name as owner/model")
    return HubRepository(name, revision, download_dir)
