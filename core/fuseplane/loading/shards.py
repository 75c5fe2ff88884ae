"""Choosing a model's weight files as transformers does, and saying what is wrong with a folder that lacks them."""

import re
from pathlib import Path, PurePosixPath

from fuseplane.errors import CheckpointError
from fuseplane.loading.folder import ModelFiles

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_RESAVE = "save the model with transformers' `save_pretrained`"
# What a folder may hold in their place, and the remedy. The first that matches holds.
_OTHER_WEIGHTS = {
    r"model-\d+-of-\d+\.safetensors": f"add the {_INDEX} that came with the shards",
    r"adapter_model\.\w+": "give a folder that has the adapter and its adapter_config.json",
    r"model\.\w+\.safetensors|model\.safetensors\.index\.\w+\.json": "remove the variant, such as .fp16, from its name",
    r"consolidated.*": "use a copy of the model in transformers' format",
    r".*\.gguf": "add a colon and that file's name to the model's",
    r"pytorch_model.*\.bin": _RESAVE,
    r"[^/]*\.safetensors": f"if that is the whole model, rename it {_SINGLE}",
}


def find_shards(files: ModelFiles) -> list[Path]:
    """The file that config.json names, or else the single file, or else what the index lists. No other is read."""
    entry = (files.read_json("config.json") or {}).get("transformers_weights")
    if entry is None:
        entry = next((name for name in (_SINGLE, _INDEX) if files.find(name)), None)
        if entry is None:
            raise CheckpointError(f"{files.name} has neither {_SINGLE} nor {_INDEX}{_other_weights(files)}")
    elif not str(entry).endswith((".safetensors", ".safetensors.index.json")):
        raise CheckpointError(f"transformers_weights in {files.name} is {entry}, which is not safetensors; {_RESAVE}")
    path = _find(files, entry, "config.json")
    if entry.endswith(".safetensors"):
        return [path]
    places = (files.read_json(entry) or {}).get("weight_map")
    if not places or not isinstance(places, dict) or not all(isinstance(place, str) for place in places.values()):
        raise CheckpointError(f"{entry} in {files.name} has no usable weight_map; download it again")
    listed = sorted(set(places.values()))
    return [_find(files, filename, entry, listed) for filename in listed]


def _find(files: ModelFiles, filename: str, source: str, listed: list[str] | None = None) -> Path:
    if filename.startswith("/") or ".." in PurePosixPath(filename).parts:
        raise CheckpointError(f"{source} in {files.name} names {filename}, which is outside the model; correct it")
    if path := files.find(filename):
        return path
    remedy = "download the checkpoint again"
    unlisted = (name for name in files.names() if re.fullmatch(r"model-\d+-of-\d+\.safetensors", name))
    if other := next((name for name in unlisted if listed and name not in listed), None):
        remedy = f"it has {other}, so the index may be stale; replace it with the one that came with these shards"
    raise CheckpointError(f"{files.name} lacks the shard {filename}, which {source} names; {remedy}")


def _other_weights(files: ModelFiles) -> str:
    names = files.names()
    for pattern, remedy in _OTHER_WEIGHTS.items():
        for name in filter(re.compile(pattern).fullmatch, names):
            return f", but has {name}; {remedy}"
    return "; download its weights, or save them as safetensors"
