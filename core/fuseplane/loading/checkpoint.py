"""A checkpoint's safetensors files, sharded or not."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from fuseplane.backend import Cut, TensorStore
from fuseplane.errors import CheckpointError, brief
from fuseplane.loading.files import ModelFiles

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint(TensorStore):
    """Opening one checks each file's header against its length, and reads no tensor."""

    def __init__(self, files: ModelFiles) -> None:
        self.name = files.name
        self._shards: dict[str, Any] = {}  # by tensor name
        self._paths: dict[str, Path] = {}
        for filename in _shard_names(files):
            if (path := files.find(filename)) is None:
                raise CheckpointError(f"{files.name} lacks the shard {filename}; download the checkpoint again")
            try:
                # Mapped pages would count as ours until the file closed, beside the repacked copy.
                shard = safe_open(path, framework="pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is truncated or damaged ({brief(error)}); download it again") from None
            self._shards.update(dict.fromkeys(shard.keys(), shard))
            self._paths.update(dict.fromkeys(shard.keys(), path))

    def describe(self, name: str) -> tuple[tuple[int, ...], str] | None:
        if name not in self._shards:
            return None
        stored = self._shards[name].get_slice(name)
        return tuple(stored.get_shape()), stored.get_dtype()

    def read(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._shards[name].get_tensor(name)
        return tensor

    def read_part(self, name: str, cut: Cut) -> torch.Tensor:
        # Through a mapping, only the part's own pages are read.
        with safe_open(self._paths[name], framework="pt") as shard:
            return cut.of(shard.get_tensor(name))


def _shard_names(files: ModelFiles) -> list[str]:
    if files.find(_SINGLE):
        return [_SINGLE]
    index = files.read_json(_INDEX)
    if index is None:
        raise CheckpointError(f"{files.name} has neither {_SINGLE} nor {_INDEX}; save its weights as safetensors")
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(place, str) for place in places.values()):
        raise CheckpointError(f"{_INDEX} in {files.name} has no usable weight_map; download it again")
    return sorted(set(places.values()))
