"""A checkpoint's tensors: those of its container, or of the safetensors files that transformers would read."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from fuseplane.backend import Container, Cut, TensorStore
from fuseplane.errors import CheckpointError, brief
from fuseplane.loading.folder import ModelFiles
from fuseplane.loading.shards import find_shards
from fuseplane.log import logger


class Checkpoint(TensorStore):
    """Opening one checks each file's header against its length, and reads no tensor."""

    def __init__(self, files: ModelFiles) -> None:
        self.name = files.name
        self._files = files
        self._stores: dict[str, Container | _Shard] = {}  # by tensor name
        for store in [files.container] if files.container else map(_Shard, find_shards(files)):
            if name := min(self._stores.keys() & store.names(), default=None):
                logger.warning(
                    "%s holds tensors that %s also has, such as %s; as in transformers, those of %s are used",
                    *(store.name, self._stores[name].paths[0].name, name, store.paths[0].name),
                )
            self._stores.update(dict.fromkeys(store.names(), store))

    def names(self) -> list[str]:
        return list(self._stores)

    def contents(self) -> dict[str, tuple[tuple[int, ...], str]]:
        return {name: found for name in self._stores if (found := self.describe(name))}

    def describe(self, name: str) -> tuple[tuple[int, ...], str] | None:
        return self._stores[name].describe(name) if name in self._stores else None

    def read(self, name: str) -> torch.Tensor:
        with self._files.unchanged(*self._stores[name].paths):
            return self._stores[name].read(name)

    def read_part(self, name: str, cut: Cut) -> torch.Tensor:
        with self._files.unchanged(*self._stores[name].paths):
            return self._stores[name].read_part(name, cut)


class _Shard(TensorStore):
    def __init__(self, path: Path) -> None:
        self.name, self.paths = str(path), [path]
        try:
            # Mapped pages would count as ours until the file closed, beside the repacked copy.
            self._file = safe_open(path, framework="pt", backend="pread")
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} is truncated or damaged ({brief(error)}); download it again") from None

    def names(self) -> list[str]:
        return list(self._file.keys())

    def describe(self, name: str) -> tuple[tuple[int, ...], str]:
        stored = self._file.get_slice(name)
        return tuple(stored.get_shape()), stored.get_dtype()

    def read(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._file.get_tensor(name)
        return tensor

    def read_part(self, name: str, cut: Cut) -> torch.Tensor:
        # Through a mapping, only the part's own pages are read.
        with safe_open(self.name, framework="pt") as mapped:
            return cut.of(mapped.get_tensor(name))
