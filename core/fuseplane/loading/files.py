"""Opening a model by its name: a folder, a repository on the Hugging Face hub, or a container in one of those."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from fuseplane.backend import Container
from fuseplane.errors import CheckpointError, brief
from fuseplane.loading.folder import Folder, ModelFiles
from fuseplane.plugins import Plugins

ADAPTER_CONFIG = "adapter_config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WITHIN = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")  # a type, or a path that stays inside the model's place
_NO_MODEL = re.compile(r"(^|[/._-])(mmproj|imatrix)|(^|/)mtp-", re.IGNORECASE)  # GGUF files beside a model's own


def open_model(
    name: str, revision: str | None = None, download_dir: str | None = None, plugins: Plugins | None = None
) -> ModelFiles:
    """`place:file` names a file of a folder or a repository. For GGUF, its type is enough, as in `place:Q4_K_M`."""
    try:
        path = Path(name).expanduser()
        is_folder, exists = path.is_dir(), path.exists()
    except (OSError, RuntimeError) as error:  # RuntimeError: ~ names no user
        raise CheckpointError(f"{name:.200} cannot be opened ({brief(error):.60}); check the path") from None
    if is_folder:
        return Folder(str(path))
    if exists:
        return ContainerFiles(name, Folder(str(path.parent)), path.name, plugins or Plugins())
    place, _, wanted = name.rpartition(":")
    if place and _WITHIN.fullmatch(wanted):
        files = open_model(place, revision, download_dir, plugins)
        return ContainerFiles(name, files, _choose_file(files, wanted), plugins or Plugins())
    if name.endswith(".gguf"):
        raise CheckpointError(f"the file {name} does not exist; check the path, or give a hub name as owner/model:file")
    if not _HUB_NAME.fullmatch(name):
        raise CheckpointError(f"the folder {name} does not exist; check the path, or give a hub name as owner/model")
    from fuseplane.loading.hub import HubRepository  # importing the hub's client takes a tenth of a second

    return HubRepository(name, revision, download_dir)


class ContainerFiles(ModelFiles):
    """A container holds the whole model, so the files beside it are not read: they may be another model's."""

    container: Container

    def __init__(self, name: str, place: ModelFiles, filename: str, plugins: Plugins) -> None:
        super().__init__(name)
        self._versions = place._versions
        if (path := place.find(filename)) is None:
            raise CheckpointError(f"{place.name} has no file {filename}; check the name")

        def find(sibling: str) -> Path | None:
            return place.find(str(PurePosixPath(filename).with_name(sibling)))

        self.revision = place.revision
        if (container := plugins.find("fuseplane_container", Container, path=path, find=find)) is None:
            raise CheckpointError(
                f"{name} is a file, and not GGUF; give the folder that holds config.json and the safetensors weights"
            )
        self.container = container

    def names(self) -> list[str]:
        return []

    def _locate(self, filename: str) -> Path | None:
        return None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        return self.container.read_json(filename)


def is_adapter(files: ModelFiles) -> bool:
    """Whether they are PEFT's adapter and no model. Some trainers leave the base's config.json in its folder."""
    if not files.find("config.json"):
        return bool(files.find(ADAPTER_CONFIG))
    if not (isinstance(files, Folder) and files.find(ADAPTER_CONFIG)):
        return False
    return all(name.startswith("adapter_") or "/" in name for name in files.names() if name.endswith(".safetensors"))


def gguf_models(names: list[str]) -> list[str]:
    """The GGUF files that each hold a model, or its first part."""
    firsts = (name for name in names if re.search(r"(?<!-\d{5}-of-\d{5})\.gguf$|-00001-of-\d{5}\.gguf$", name))
    return [name for name in firsts if not _NO_MODEL.search(name)]


def _choose_file(files: ModelFiles, wanted: str) -> str:
    if "." in wanted:
        return wanted
    pattern = re.compile(rf"(^|[/._-]){re.escape(wanted)}(-00001-of-\d+)?\.gguf$", re.IGNORECASE)
    # A model that is already here must start without the network.
    for listing in (files.local_names, files.names):
        names = gguf_models(listing())
        if len(matches := list(filter(pattern.search, names))) == 1:
            return matches[0]
    if not names:
        files.find("config.json")  # it raises if the repository is missing, gated or out of reach
        raise CheckpointError(f"{files.name} lists no GGUF file; leave out :{wanted}, or give a file's name there")
    problem = "several files" if matches else "no file"
    raise CheckpointError(f"{files.name} has {problem} of type {wanted}; choose from {', '.join(matches or names)}")
