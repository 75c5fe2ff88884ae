"""Reading an EAGLE-3 head, in the layout of its authors or in that of the `speculators` library."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ValidationError

from fuseplane.backend import Cut, Parameter
from fuseplane.config import EngineSettings
from fuseplane.config.base import describe
from fuseplane.errors import CheckpointError, SettingsError
from fuseplane.loading.checkpoint import Checkpoint
from fuseplane.loading.description import ModelDescription
from fuseplane.loading.folder import Folder, ModelFiles
from fuseplane.loading.named import NamedStore
from fuseplane.loading.quantization import choose_format, stored_format
from fuseplane.loading.sources import CheckpointSource, Source
from fuseplane.models.config import Architecture
from fuseplane.models.decoder import DecoderConfig
from fuseplane.models.eagle3 import DraftColumns, Eagle3, Eagle3Config
from fuseplane.plugins import Plugins

_EMBEDDING = "embed_tokens.weight"
_COMPARED_ROWS = 1024


@dataclass(frozen=True, kw_only=True)
class Eagle3Description(ModelDescription):
    head: Eagle3
    depths: list[int]

    def open_weights(self, load_format: str) -> Source:
        if load_format == "dummy":
            return super().open_weights(load_format)
        return CheckpointSource(_store(self.files), self.architecture.stacking, self.checkpoint_format)


def describe_eagle3(
    files: ModelFiles, settings: EngineSettings, target: ModelDescription, plugins: Plugins, may_download_weights: bool
) -> Eagle3Description:
    """Without the weights, the head is taken to share the model's embedding, and to have its own output layer."""
    model, raw = target.config, files.read_json("config.json")
    if not isinstance(model, DecoderConfig):
        raise SettingsError(f'{target.files.name} is not a built-in decoder, as EAGLE-3 needs; use "method": "ngram"')
    if raw is None:
        raise CheckpointError(f"{files.name} has no config.json; check that it names an EAGLE-3 head")
    config = _within_window(_read_config(files.name, raw), model)
    _check_fit(config, model, f"the EAGLE-3 head {files.name} is for another model than {target.files.name}")

    store = None
    if settings.load_format != "dummy" and (may_download_weights or _holds_weights(files)):
        store = _store(files)
    has_embedding = config.hidden_size != model.hidden_size
    if store is not None and not has_embedding and may_download_weights:
        has_embedding = _embedding_differs(store, target, model, settings.load_format)
    columns = _columns(store, config)
    has_lm_head = store is None or columns is not None or any(name.startswith("lm_head.") for name in store.unused)
    has_qk_norm = store is not None and "layers.0.self_attn.q_norm.weight" in store
    head = Eagle3(model, target.checkpoint_format, has_embedding, has_lm_head, has_qk_norm, columns)
    own: dict[str, Any] = {
        "files": files,
        "architecture": Architecture(Eagle3Config, head.forward),
        "config": config,
        "checkpoint_format": choose_format(files.name, stored_format(files, raw, plugins), config, settings, plugins),
    }
    return Eagle3Description(**vars(target) | own, head=head, depths=config.depths(model.num_hidden_layers))


def _read_config(name: str, raw: dict[str, Any]) -> Eagle3Config:
    if (kind := raw.get("speculators_model_type", "eagle3")) != "eagle3":
        raise CheckpointError(f"{name} is a head of the kind {kind!r:.60}; choose an EAGLE-3 head")
    if isinstance(layer := raw.get("transformer_layer_config"), dict):
        raw = {"norm_before_residual": True} | raw | layer
    try:
        return Eagle3Config.model_validate(raw)
    except ValidationError as error:
        raise CheckpointError(f"{name} cannot be an EAGLE-3 head, for {describe(error, Eagle3Config)}") from None


def _check_fit(config: Eagle3Config, model: DecoderConfig, mismatch: str) -> None:
    hidden_size, depths = config.target_hidden_size or config.hidden_size, config.depths(model.num_hidden_layers)
    if config.vocab_size != model.vocab_size:
        cause = f"its vocabulary has {config.vocab_size} tokens, not {model.vocab_size}"
    elif hidden_size != model.hidden_size:
        cause = f"it takes hidden states of {hidden_size} values, not {model.hidden_size}"
    elif not 0 < depths[0] <= depths[-1] <= model.num_hidden_layers:
        cause = f"it reads the residuals after {depths} layers, and the model has {model.num_hidden_layers}"
    else:
        return
    raise SettingsError(f"{mismatch}: {cause}; choose a head that was trained for this one")


def _within_window(config: Eagle3Config, model: DecoderConfig) -> Eagle3Config:
    """The head has the model's blocks, and a model whose layers all slide frees the early ones."""
    windows = [window for index in range(model.num_hidden_layers) if (window := model.window(index))]
    if len(windows) < model.num_hidden_layers:
        return config
    window = min(max(windows), config.window(0) or max(windows))
    return config.model_copy(update={"layer_types": ("sliding_attention",), "sliding_window": window})


def _holds_weights(files: ModelFiles) -> bool:
    return isinstance(files, Folder) and any(name.endswith(".safetensors") for name in files.names())


def _store(files: ModelFiles) -> NamedStore:
    checkpoint = Checkpoint(files)
    places = {name.removeprefix("model.").replace("midlayer.", "layers.0."): name for name in checkpoint.names()}
    return NamedStore(checkpoint, places, places.keys() - {"d2t", "t2d", _EMBEDDING})


def _embedding_differs(store: NamedStore, target: ModelDescription, model: DecoderConfig, load_format: str) -> bool:
    """Most heads that store an embedding store a copy of the model's. Training it would have changed these rows."""
    if _EMBEDDING not in store:
        return False
    whole, source = (model.vocab_size, model.hidden_size), target.open_weights(load_format)
    cut = Cut(whole, range(min(model.vocab_size, _COMPARED_ROWS)))
    name = f"{model.names.model}.{model.names.embedding}.weight"
    theirs = Parameter(name, (len(cut.rows), model.hidden_size), torch.float32, cut)
    store.check(_EMBEDDING, whole)
    try:
        source.check(theirs)
    except CheckpointError:  # the model's is quantised
        return True
    return not store.read_part(_EMBEDDING, cut).float().allclose(source.parameter(theirs), rtol=0.01, atol=1e-6)


def _columns(store: NamedStore | None, config: Eagle3Config) -> DraftColumns | None:
    """`d2t` has what to add to each token of the draft vocabulary, to get the model's."""
    size = config.draft_vocab_size or config.vocab_size
    if size == config.vocab_size:
        return None
    token_ids = torch.arange(size)
    if store is not None:
        store.check("d2t", (size,), dtypes=("I64", "I32"))
        token_ids += store.read("d2t")
    if token_ids.min() < 0 or token_ids.max() >= config.vocab_size:
        raise CheckpointError("the EAGLE-3 head's draft vocabulary has tokens that the model lacks; download it again")
    return DraftColumns(token_ids, config.vocab_size)
