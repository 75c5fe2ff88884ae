"""What a model's files say about it, before its weights are loaded."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import torch

from fuseplane.backend import CheckpointFormat
from fuseplane.config import EngineSettings
from fuseplane.errors import CheckpointError, SettingsError
from fuseplane.loading.architectures import choose_architecture, levels_of
from fuseplane.loading.checkpoint import Checkpoint
from fuseplane.loading.dummy import RandomSource
from fuseplane.loading.files import ADAPTER_CONFIG, gguf_models, is_adapter, open_model
from fuseplane.loading.folder import Folder, ModelFiles
from fuseplane.loading.generation import GenerationConfig, read_generation_config
from fuseplane.loading.named import NamedStore, decoder_store, has_own_head
from fuseplane.loading.pooling import describe_pooling, pooling_store
from fuseplane.loading.quantization import choose_format, stored_format
from fuseplane.loading.sources import CheckpointSource, Source
from fuseplane.log import logger
from fuseplane.models.config import Architecture, ModelConfig, TransformersConfig
from fuseplane.models.pooling import Pooling
from fuseplane.plugins import Plugins

if TYPE_CHECKING:
    from fuseplane.loading.peft import PeftAdapter

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True, kw_only=True)
class ModelDescription(GenerationConfig):
    files: ModelFiles
    architecture: Architecture
    config: ModelConfig
    dtype: torch.dtype
    max_context: int
    checkpoint_format: CheckpointFormat | None
    pooling: Pooling | None = None  # if it gives embeddings or scores, and no text
    adapter: "PeftAdapter | None" = None  # it is merged into the weights of `files`
    is_untied: bool = False  # by that adapter: the output layer starts as a copy of the embedding

    @property
    def text_files(self) -> ModelFiles:
        """Where the tokenizer is. An adapter may bring its own, often for another chat template."""
        return _holding("tokenizer.json", self.adapter, self.files)

    def open_weights(self, load_format: str) -> Source:
        if load_format == "dummy":
            return RandomSource()
        checkpoint, config = Checkpoint(self.files), self.config
        if isinstance(self.files, Folder) and self.files.find(ADAPTER_CONFIG):
            logger.warning("%s also holds an adapter, which is not applied; merge it into the weights", self.files.name)
        if self.pooling:
            store = pooling_store(checkpoint, _holding("modules.json", self.adapter, self.files), config, self.pooling)
        elif not isinstance(config, TransformersConfig):
            is_tied = self.is_untied or getattr(config, "tie_word_embeddings", False)
            store = decoder_store(checkpoint, is_tied, config.names)
            store.unused -= {name for name in store.unused if name.startswith(config.unread_modules)}
        elif config.stored_types is not None:
            store = NamedStore(checkpoint, {}, checkpoint.names())
        else:
            from fuseplane.loading.transformers_store import TransformersStore

            loaded = TransformersStore(self.files, checkpoint, config, self.dtype)
            store = NamedStore(loaded, {}, loaded.unexpected)
        if self.adapter:
            store = self.adapter.merged_into(store, config, self.is_untied)
        return CheckpointSource(store, self.architecture.stacking, self.checkpoint_format)


def describe_model(settings: EngineSettings, plugins: Plugins, may_download_weights: bool = True) -> ModelDescription:
    """Opens the weights only where they decide what config.json leaves open."""
    files = open_model(settings.model, settings.revision, settings.download_dir, plugins)
    adapter = None
    if is_adapter(files):
        from fuseplane.loading.peft import PeftAdapter

        adapter = PeftAdapter(files)
        files = adapter.open_base(settings.download_dir)
    if (stored := files.read_json("config.json")) is None:
        if found_files := gguf_models(files.names()):
            raise CheckpointError(f"{files.name} holds GGUF files; choose one, as in {files.name}:{found_files[0]}")
        raise CheckpointError(f"{files.name} has no config.json; check that it names a transformers model")
    architecture, config, raw, is_built_in = choose_architecture(files, stored, settings, plugins)
    max_context = config.max_context
    if pooling := describe_pooling(_holding("modules.json", adapter, files), raw, config, settings):
        architecture = replace(architecture, forward=partial(pooling.forward, architecture.forward))
        max_context = min(max_context, pooling.max_length or max_context)
    if settings.max_model_len:
        _check_context(settings.max_model_len, config)
    if files.container and isinstance(config, TransformersConfig):
        raise CheckpointError(
            f"{files.name} needs the transformers backend, since {config.reason}, and that reads only safetensors"
            "; use the original model"
        )
    contained = files.container and files.container.checkpoint_format
    quantized = contained or stored_format(files, raw, plugins, unwraps=is_built_in)
    checkpoint_format = choose_format(files.name, quantized, config, settings, plugins)
    levels = levels_of(raw)
    generation = GenerationConfig(frozenset())
    if not pooling:
        generation = read_generation_config(files, levels, config.vocab_size, settings.generation_config == "auto")
    is_loaded, is_tied = settings.load_format != "dummy", getattr(config, "tie_word_embeddings", False)

    def checkpoint() -> Checkpoint | None:
        if not (isinstance(files, Folder) or files.container or (may_download_weights and is_loaded)):
            return None
        try:
            return Checkpoint(files)
        except CheckpointError:
            if is_loaded and may_download_weights and not isinstance(files, Folder):
                raise
            return None  # a plan needs no weights, and `open_weights` reports the fault

    if isinstance(config, TransformersConfig):
        if quantized and is_loaded:
            found = checkpoint()
            types = {name: kind for name, (_, kind) in found.contents().items()} if found else {}
            config = config.model_copy(update={"stored_types": types})
    elif is_loaded and is_tied and (found := checkpoint()) and has_own_head(found, config.names):
        logger.warning("%s stores an lm_head that differs from its embedding, so they are not tied", files.name)
        config = config.model_copy(update={"tie_word_embeddings": False})
    if is_untied := bool(adapter and adapter.unties(config, is_quantized=bool(quantized))):
        config = config.model_copy(update={"tie_word_embeddings": False})
    dtype = _DTYPES.get(settings.dtype) or _named_dtype(levels) or _stored_dtype(checkpoint())
    return ModelDescription(
        files=files,
        architecture=architecture,
        config=config,
        dtype=dtype or (torch.bfloat16 if quantized else torch.float32),
        max_context=settings.max_model_len or max_context,
        pooling=pooling,
        checkpoint_format=checkpoint_format,
        adapter=adapter,
        is_untied=is_untied,
        **vars(generation),
    )


def _holding(filename: str, adapter: "PeftAdapter | None", base: ModelFiles) -> ModelFiles:
    return adapter.files if adapter and adapter.files.find(filename) else base


def _check_context(wanted: int, config: ModelConfig) -> None:
    limit = getattr(config, "extended_context", config.max_context)
    if wanted > limit:
        kind = getattr(getattr(config, "rope_parameters", None), "rope_type", None)
        changes = kind in ("dynamic", "longrope") and limit == config.max_context
        why = f", past which {kind} changes the angles of cached keys" if changes else ""
        raise SettingsError(f"max_model_len={wanted} exceeds the model's limit{why}; choose {limit} or less")
    if wanted > config.max_context:
        logger.warning(
            "with max_model_len above %d, every request uses LongRoPE's long factors, so shorter ones get other "
            "results than in transformers",
            config.max_context,
        )


def _named_dtype(levels: list[dict[str, Any]]) -> torch.dtype | None:
    names = (str(level.get(key)).removeprefix("torch.") for level in levels for key in ("dtype", "torch_dtype"))
    return next((_DTYPES[name] for name in names if name in _DTYPES), None)


def _stored_dtype(checkpoint: Checkpoint | None) -> torch.dtype | None:
    """The type of most of the weights that are not quantised."""
    counts: Counter[str] = Counter()
    for name, (shape, kind) in checkpoint.contents().items() if checkpoint else ():
        if name.endswith("weight"):
            counts[kind] += prod(shape)
    return next((_STORED_DTYPES[kind] for kind, _ in counts.most_common() if kind in _STORED_DTYPES), None)
