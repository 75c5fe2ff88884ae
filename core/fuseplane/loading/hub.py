"""A model's files on the Hugging Face hub. Only `huggingface_hub` reads and writes its cache."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # whichever package this version uses

from fuseplane.errors import CheckpointError, brief
from fuseplane.loading.folder import Folder, ModelFiles
from fuseplane.log import logger

_COMMIT = re.compile("[0-9a-f]{40}")
_FIRST_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")  # of a model, or of a tokenizer alone
_CACHED_TIMEOUT_SECONDS = 5  # a network that drops packets must not hold up a model that is already here


class HubRepository(ModelFiles):
    """Asks the hub once where a branch or a tag is, and then takes every file from that commit."""

    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        super().__init__(name)
        self.revision = revision
        self._cache_dir = str(Path(download_dir).expanduser()) if download_dir else None
        self._has_asked = self._is_offline = False
        self._found: dict[str, str | None] = {}
        self._first_file = ""  # that was asked for, which may be a container

    @property
    def hub_arguments(self) -> dict[str, Any]:
        return self._place | {"local_files_only": self._is_offline}

    def names(self) -> list[str]:
        names = self._cached_listing or self._remote_listing
        return self.local_names() if names is None else names

    def local_names(self) -> list[str]:
        with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
            return Folder(hub.snapshot_download(self.name, **self._place, local_files_only=True)).names()
        return []

    def _locate(self, filename: str) -> Path | None:
        if filename not in self._found:
            self._first_file = self._first_file or filename
            with self._explained(filename):
                may_exist = _COMMIT.fullmatch(self.revision or "") or self._pin(filename)
                self._found[filename] = self._fetch(filename) if may_exist else None
        return Path(found) if (found := self._found[filename]) else None

    def _pin(self, filename: str) -> bool:
        """Replaces a branch or a tag with its commit. False if the hub has no such file, and so gave no commit."""
        has_moved = not self._is_offline and self._has_moved(filename, self._cached_commit)
        # A download is what makes the cache follow the branch.
        if (has_moved or not (self._cached_commit or self._is_offline)) and not self._download(filename):
            return False
        self.revision = self._cached_commit or self.revision
        return True

    def _fetch(self, filename: str) -> str | None:
        known = hub.try_to_load_from_cache(self.name, filename, **self._place)
        if known is not None or filename not in (self._cached_listing or [filename]):
            return known if isinstance(known, str) else None  # else a mark that the commit has no such file
        if not self._has_asked:
            self._has_moved(filename, self.revision)
        if not self._is_offline:
            return self._download(filename)
        if self._cached_listing or not self._is_in_cache:
            raise ConnectionError("it is not in the cache, and the hub is out of reach")
        return None  # nothing here says that the model has such a file

    def _has_moved(self, filename: str, commit: str | None) -> bool:
        """Notes if the hub is out of reach, where a download would keep retrying."""
        self._has_asked = True
        timeout = min(constants.HF_HUB_ETAG_TIMEOUT, _CACHED_TIMEOUT_SECONDS if self._is_in_cache else math.inf)
        try:
            url = hub.hf_hub_url(self.name, filename, revision=self.revision)
            return hub.get_hf_file_metadata(url, timeout=timeout).commit_hash != commit
        except errors.OfflineModeIsEnabled:
            self._is_offline = True
        except (httpx.TransportError, errors.HfHubHTTPError) as error:
            if _status(error) == HTTPStatus.NOT_FOUND:
                return True  # the download says what is missing
            self._is_offline = isinstance(error, httpx.TransportError)
            if self._is_in_cache:
                logger.warning("%s is read from the cache, since the hub did not answer (%s)", self.name, _cause(error))
        return False

    def _download(self, filename: str) -> str | None:
        # A mirror's bare 404 may mean that there is no such file, or be a passing fault. The listing tells which.
        for _ in range(2):
            try:
                return hub.hf_hub_download(self.name, filename, **self._place)
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:
                if _status(error.__cause__) != HTTPStatus.NOT_FOUND:
                    raise
                if self._remote_listing and filename not in self._remote_listing:
                    return None
        if self._remote_listing:
            raise FileNotFoundError("the hub lists it, and answers 404 for it")
        return None

    @property
    def _place(self) -> dict[str, Any]:
        return {"revision": self.revision, "cache_dir": self._cache_dir}

    @property
    def _is_in_cache(self) -> bool:
        names = (*_FIRST_FILES, self._first_file)
        return any(isinstance(hub.try_to_load_from_cache(self.name, one, **self._place), str) for one in names)

    @property
    def _cached_commit(self) -> str | None:
        with suppress(errors.RevisionResolutionError):
            return hub.resolve_revision(self.name, **self._place, local_files_only=True).resolved
        return None

    @property
    def _cached_listing(self) -> list[str] | None:
        """`hf download` and transformers leave one."""
        with suppress(errors.CachedRepoTreeNotFoundError):
            return [entry.path for entry in hub.get_cached_repo_tree(self.name, **self._place)]
        return None

    @cached_property
    def _remote_listing(self) -> list[str] | None:
        """Some mirrors serve only files."""
        with suppress(httpx.HTTPError, OSError, ValueError):
            return None if self._is_offline else hub.HfApi().list_repo_files(self.name, revision=self.revision)
        return None

    @contextmanager
    def _explained(self, filename: str) -> Iterator[None]:
        try:
            yield
            return
        except errors.HFValidationError as error:
            problem = f"is no folder and no valid hub name ({brief(error)}); check it"
        except errors.GatedRepoError:
            problem = "is gated; accept its terms on the hub, then run `hf auth login`"
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self.revision}; check the revision"
        except errors.RepositoryNotFoundError:
            problem = "is neither a folder nor a model on the hub; check the name, or run `hf auth login` if private"
        except Exception as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
            if (status := _status(cause)) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                remedy = "check that the token from `hf auth login` or HF_TOKEN may read it"
            elif status or isinstance(cause, FileNotFoundError):
                remedy = "try again later"
            else:
                remedy = "unset HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "check the name and the network"
            problem = f"is no folder, and its {filename} did not download ({_cause(cause)}); {remedy}"
        raise CheckpointError(f"{self.name} {problem}")


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _cause(error: BaseException) -> str:
    return f"the hub's status was {status}" if (status := _status(error)) else brief(error)
