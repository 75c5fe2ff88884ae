"""Writing a quantised copy of a checkpoint: its own files and tensors, with each quantised weight replaced."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fuseplane.backend import LinearTensors, LinearWeight, Projection, WeightScheme
from fuseplane.errors import CheckpointError, FuseplaneError, SettingsError, brief
from fuseplane.loading.checkpoint import Checkpoint
from fuseplane.loading.description import ModelDescription
from fuseplane.loading.formats import mixed
from fuseplane.loading.named import decoder_places
from fuseplane.loading.sources import projections
from fuseplane.models.config import TransformersConfig
from fuseplane.ops.quantization import pack_nibbles

SHARD_BYTES = 1 << 30  # of tensors that wait in memory for their file
# The tokenizer, templates, configurations, code and licence. Weights in any other form are left behind.
_COPIED = re.compile(r"[^/]*\.(json|txt|model|jinja|tiktoken|py)|(LICENSE|NOTICE)[^/]*|additional_chat_templates/.*")
_EXPERT = re.compile(r"(.*\.experts)(\.\d+)\.(\w+)")


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """A place to write, which takes the target's name once it is whole and on the disk. An empty target is replaced."""
    try:
        place = target.expanduser().resolve()
        if place.exists() and (not place.is_dir() or any(place.iterdir())):
            raise SettingsError(f"{target} exists already; choose another name, or move it away")
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".fuseplane-", place.parent) as scratch:
            (folder := Path(scratch, "model")).mkdir()
            yield folder
            for path in (*folder.rglob("*"), folder):
                descriptor = os.open(path, os.O_RDONLY)
                os.fsync(descriptor)
                os.close(descriptor)
            folder.rename(place)  # which fails if anything has been put there meanwhile
    except (OSError, SafetensorError) as error:
        raise FuseplaneError(f"{target} cannot be written ({brief(error)}); choose another place") from None


class CheckpointWriter:
    """Making one raises `CheckpointError` if a weight has no place in the checkpoint."""

    def __init__(self, model: ModelDescription, weights: Iterable[LinearWeight], folder: Path) -> None:
        self._files, self._folder, self._checkpoint = model.files, folder, Checkpoint(model.files)
        if isinstance(model.config, TransformersConfig):
            self._places = {name: name for name in self._checkpoint.names()}
        else:
            self._places = decoder_places(self._checkpoint, model.config.names)
        self._is_tied = getattr(model.config, "tie_word_embeddings", False)
        self._replaced: set[str] = set()  # the stored tensors that are not copied
        wanted = [(one, weight.scheme) for weight in weights if weight.scheme for one, _ in projections(weight)]
        self._schemes = {one.name: scheme for one, scheme in wanted}
        self.missing = {one.name: self._stored_module(one) for one, _ in wanted}  # until `add` is given it
        self.is_portable = not any(scheme.is_uint for scheme in self._schemes.values())
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = self._total_bytes = 0
        self._shards: list[list[str]] = []

    def add(self, projection: Projection, tensors: LinearTensors) -> None:
        module, scheme = self.missing.pop(projection.name), self._schemes[projection.name]
        if tensors.scales is None or not tensors.scales.isfinite().all():
            raise CheckpointError(f"{module} in {self._files.name} has a weight that is not finite; download it again")
        stored = _compressed_tensors if self.is_portable else mixed.stored_tensors
        for kind, tensor in stored(tensors, projection, scheme).items():
            self._put(f"{module}.{kind}", tensor.clone(memory_format=torch.contiguous_format))

    def finish(self) -> int:
        """Returns the bytes of all tensors."""
        for name in self._files.names():
            if _COPIED.fullmatch(name) and not name.endswith(".index.json") and (path := self._files.find(name)):
                (self._folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, self._folder / name)
        kept = {name: shape for name, (shape, _) in self._checkpoint.contents().items() if name not in self._replaced}
        for name in kept:
            self._put(name, self._checkpoint.read(name))
        self._flush()
        config = self._files.read_json("config.json") or {}
        config.pop("transformers_weights", None)
        if self.is_portable:
            config["quantization_config"] = _compressed_config(next(iter(self._schemes.values())), kept)
        else:
            config["quantization_config"] = mixed.stored_config(self._schemes)
        self._write_json("config.json", config)
        count, weight_map = len(self._shards), dict[str, str]()
        for index, names in enumerate(self._shards):
            filename = f"model-{index + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            shutil.copymode(self._folder / "config.json", (self._folder / str(index)).rename(self._folder / filename))
            weight_map |= dict.fromkeys(names, filename)
        if count > 1:
            metadata = {"total_size": self._total_bytes}
            self._write_json("model.safetensors.index.json", {"metadata": metadata, "weight_map": weight_map})
        return self._total_bytes

    def _stored_module(self, projection: Projection) -> str:
        """Its name in the checkpoint, where it replaces a tensor. Experts that were stacked are written one by one."""
        names = [f"{projection.name}.weight", *["lm_head.weight"] * (self._is_tied and projection.role == "embedding")]
        stored = [self._places[name] for name in names if name in self._places]
        if stored and (self._checkpoint.describe(stored[0]) or [()])[0] == (projection.width, projection.in_features):
            self._replaced.update(stored)
            return stored[0].removesuffix(".weight")
        if match := _EXPERT.fullmatch(projection.name):
            layer, number, part = match.groups()
            own = "down_proj" if part in ("down_proj", "w2") else "gate_up_proj"
            for name in (f"{layer}{number}.{own}.weight", f"{layer}.{own}", f"{layer}.{part}"):
                if stack := self._places.get(name):
                    self._replaced.add(stack)
                    return f"{stack.rpartition('.experts')[0]}.experts{number}.{part}"
        raise CheckpointError(
            f"{self._files.name} stores {projection.name} transposed or under another name, so it cannot be saved "
            "quantised; give --quantization when it loads"
        )

    def _put(self, name: str, tensor: Tensor) -> None:
        if self._pending and self._pending_bytes + tensor.nbytes > SHARD_BYTES:
            self._flush()
        self._pending[name] = tensor
        self._pending_bytes += tensor.nbytes

    def _flush(self) -> None:
        save_file(self._pending, self._folder / str(len(self._shards)), {"format": "pt"})
        self._shards.append(list(self._pending))
        self._total_bytes += self._pending_bytes
        self._pending, self._pending_bytes = {}, 0

    def _write_json(self, filename: str, content: dict[str, Any]) -> None:
        (self._folder / filename).write_text(json.dumps(content, indent=2) + "\n")


def _compressed_tensors(tensors: LinearTensors, projection: Projection, scheme: WeightScheme) -> dict[str, Tensor]:
    assert tensors.scales is not None
    stored = {"weight_scale": tensors.scales.to(getattr(torch, scheme.scale_dtype))}
    if scheme.element == "fp8":
        return stored | {"weight": tensors.weight}
    unsigned = tensors.weight.view(torch.uint8) ^ (128 if scheme.bits == 8 else 0)
    stored["weight_packed"] = unsigned.view(torch.int32)
    stored["weight_shape"] = torch.tensor([projection.width, projection.in_features])
    if tensors.zeros is not None:  # packed along the outputs
        zeros = torch.nn.functional.pad(tensors.zeros.T, (0, -projection.width % 8))
        stored["weight_zero_point"] = pack_nibbles(zeros).flatten().view(torch.int32).view(len(zeros), -1).T
    return stored


def _compressed_config(scheme: WeightScheme, kept: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    is_fp8 = scheme.element == "fp8"
    kind = {"num_bits": scheme.bits, "type": "float" if is_fp8 else "int", "symmetric": not scheme.has_zeros}
    group = {
        "targets": ["Linear"],
        "weights": kind | {"strategy": "channel" if is_fp8 else "group", "group_size": scheme.group_size},
        "input_activations": kind | {"strategy": "token", "dynamic": True} if is_fp8 else None,
    }
    matrices = {name.removesuffix(".weight") for name, shape in kept.items() if len(shape) == 2}
    stacks = {name.rpartition(".")[0] for name, shape in kept.items() if len(shape) == 3 and ".experts." in name}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if is_fp8 else "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted({"lm_head", *matrices, *(rf"re:{re.escape(name)}\." for name in stacks)}),
    }
