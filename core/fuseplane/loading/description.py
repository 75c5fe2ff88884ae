"""What a model's small files say about it. Reading them touches no weights."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ValidationError

from fuseplane.backend import CheckpointFormat, TensorStore
from fuseplane.config import EngineSettings
from fuseplane.config.base import describe
from fuseplane.errors import CheckpointError, SettingsError
from fuseplane.loading.checkpoint import Checkpoint
from fuseplane.loading.dummy import RandomSource
from fuseplane.loading.files import ModelFiles, open_model
from fuseplane.loading.formats import find_format
from fuseplane.loading.online import ONLINE_SCHEMES, OnlineFormat
from fuseplane.loading.sources import CheckpointSource, Source
from fuseplane.loading.stacked import UnstackedStore
from fuseplane.models import ARCHITECTURES, FOREIGN, Architecture, foreign
from fuseplane.models.config import ModelConfig
from fuseplane.plugins import Plugins
from fuseplane.sampling_params import SamplingParams

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# generation_config.json's name, and ours.
_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class ModelDescription:
    files: ModelFiles
    architecture: Architecture
    config: ModelConfig
    dtype: torch.dtype
    max_context: int
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    checkpoint_format: CheckpointFormat | None

    def open_weights(self, load_format: str) -> Source:
        if load_format == "dummy":
            return RandomSource()
        store: TensorStore = Checkpoint(self.files)
        is_quantised = self.checkpoint_format and not isinstance(self.checkpoint_format, OnlineFormat)
        if isinstance(self.config, foreign.ForeignConfig) and not is_quantised:
            from fuseplane.models.foreign.store import ModuleStore

            store = ModuleStore(self.files, self.config, self.dtype)
        return CheckpointSource(UnstackedStore(store, self.architecture.stacking), self.checkpoint_format)


def describe_model(settings: EngineSettings) -> ModelDescription:
    files = open_model(settings.model, settings.revision, settings.download_dir)
    raw = files.read_json("config.json")
    if raw is None:
        raise CheckpointError(f"{files.name} has no config.json; check that it names a transformers model")
    raw |= settings.hf_overrides
    architecture, config = _architecture(files, raw, settings)
    if (settings.max_model_len or 0) > config.max_context:
        raise SettingsError(
            f"max_model_len={settings.max_model_len} exceeds the model's limit; choose {config.max_context} or less"
        )
    generation = files.read_json("generation_config.json") or {}
    stored_dtype = _DTYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")), torch.float32)
    return ModelDescription(
        files=files,
        architecture=architecture,
        config=config,
        dtype=_DTYPES.get(settings.dtype, stored_dtype),
        max_context=settings.max_model_len or config.max_context,
        eos_token_ids=_eos_token_ids(raw, config.vocab_size) | _eos_token_ids(generation, config.vocab_size),
        sampling_defaults=_sampling_defaults(files.name, generation) if settings.generation_config == "auto" else {},
        checkpoint_format=_checkpoint_format(files, raw, settings.quantization),
    )


def _checkpoint_format(files: ModelFiles, raw: dict[str, Any], wanted: str | None) -> CheckpointFormat | None:
    found = find_format(files, raw)
    if wanted is None or (found and wanted in found.names):
        return found
    if found:
        raise SettingsError(f"{files.name} is already quantised, as {found.names[0]}; leave out quantization={wanted}")
    if wanted not in ONLINE_SCHEMES:
        raise SettingsError(
            f"quantization={wanted} cannot be applied while {files.name} loads; choose from {', '.join(ONLINE_SCHEMES)}"
        )
    return OnlineFormat(wanted)


def _architecture(files: ModelFiles, raw: dict[str, Any], settings: EngineSettings) -> tuple[Architecture, ModelConfig]:
    listed = raw.get("architectures")
    for name in listed if isinstance(listed, list) else [listed]:
        architecture = ARCHITECTURES.get(str(name))
        if architecture := architecture or Plugins().find("fuseplane_architecture", Architecture, name=str(name)):
            try:
                return architecture, architecture.config.model_validate(raw)
            except ValidationError as error:
                raise CheckpointError(
                    f"in {files.name}'s config.json, {describe(error, architecture.config)}"
                ) from None
    config = foreign.read_config(files, raw, settings.hf_overrides, settings.trust_remote_code)
    if settings.tensor_parallel_size > 1:
        raise SettingsError(f"{files.name} runs through transformers, which is not split; use tensor_parallel_size=1")
    return FOREIGN, config


def _eos_token_ids(config: dict[str, Any], vocab_size: int) -> frozenset[int]:
    ids = config.get("eos_token_id")
    listed = ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in listed if isinstance(token, int) and 0 <= token < vocab_size)


def _sampling_defaults(model: str, generation: dict[str, Any]) -> dict[str, Any]:
    given = {ours: generation[theirs] for theirs, ours in _SAMPLING_NAMES.items() if generation.get(theirs) is not None}
    try:
        return SamplingParams(**given).model_dump(exclude_unset=True)
    except SettingsError as error:
        raise CheckpointError(
            f"in {model}'s generation_config.json, {error}, or be ignored with generation_config=vllm"
        ) from None
