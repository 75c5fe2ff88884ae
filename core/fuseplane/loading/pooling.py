"""Whether a model pools, and how: from the settings, config.json and the files of sentence-transformers."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, Json, PositiveInt, ValidationError

from fuseplane.backend import Cut, TensorStore
from fuseplane.config import EngineSettings, PoolerConfig
from fuseplane.config.base import describe
from fuseplane.errors import CheckpointError, SettingsError
from fuseplane.loading.checkpoint import Checkpoint
from fuseplane.loading.folder import ModelFiles
from fuseplane.loading.named import NamedStore, decoder_places
from fuseplane.models.config import TransformersConfig
from fuseplane.models.pooling import Dense, Pooling

_MODES = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last", "last": "last"}
# As older folders name them, in the order in which their results are joined.
_MODE_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_FUNCTIONS = {"Identity": "identity", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}
_SCORE_FUNCTIONS: dict[str, Any] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_PROBLEMS = {"regression": "Identity", "multi_label_classification": "Sigmoid"}
_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
_ORDER = re.compile(r"Transformer( Pooling( Dense)*( Normalize)?)?")
_OTHER_HEADS = ("lm_head.", "cls.", "pooler.", "embeddings.token_type_ids")
_Part = TypeVar("_Part", bound=BaseModel)
_Found = TypeVar("_Found")


class _File(BaseModel):
    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class _Module(_File):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Another package's class keeps its whole name, for it may compute anything."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Modules(_File):
    modules: Json[list[_Module]]


class _PoolingModule(_File):
    model_config = ConfigDict(extra="allow")
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _DenseModule(_File):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: str = "sentence_embedding"


class _Sentences(_File):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] | None = None


class _Head(_File):
    """Of config.json."""

    id2label: dict[int, str] | None = None
    num_labels: PositiveInt | None = None
    problem_type: str | None = None
    sentence_transformers: _Sentences | None = None
    sbert_ce_default_activation_function: str | None = None
    matryoshka_dimensions: tuple[PositiveInt, ...] | None = None


def describe_pooling(files: ModelFiles, raw: dict[str, Any], config: Any, settings: EngineSettings) -> Pooling | None:
    """None for a model that generates text."""
    if settings.runner == "generate":
        if config.is_encoder:
            raise SettingsError(f"{files.name} is an encoder, and cannot generate text; leave out runner")
        return None
    has_head, modules = "ForSequenceClassification" in str(raw.get("architectures")), _modules(files)
    is_asked = settings.runner == "pooling" or settings.convert not in ("auto", "none")
    if not (config.is_encoder or has_head or modules or is_asked):
        if settings.pooler_config:
            raise SettingsError(f"pooler_config has no effect, for {files.name} generates text; set runner=pooling")
        return None
    if isinstance(config, TransformersConfig):
        raise CheckpointError(
            f"{files.name} cannot give embeddings or scores, since {config.reason}; "
            "choose BERT, RoBERTa, XLM-R or a built-in decoder"
        )
    if settings.speculative_config:
        raise SettingsError(f"{files.name} generates no text to speculate on; leave out speculative_config")

    values = {key: value for name in _SETTINGS if modules for key, value in (files.read_json(name) or {}).items()}
    own, head = _parse(_Sentences, files, " or ".join(_SETTINGS), values), _parse(_Head, files, "config.json", raw)
    _check_text_settings(files, own)
    pooling = Pooling(
        modes=("first" if config.is_encoder else "last",),
        width=config.hidden_size,
        dimensions=own.truncate_dim,
        allowed_dimensions=head.matryoshka_dimensions or (),
        max_length=own.max_seq_length or _tokenizer_limit(files, bool(modules)),
        lowercases=own.do_lower_case,
        prompts={name: prompt or "" for name, prompt in own.prompts.items()},
        default_prompt_name=own.default_prompt_name,
    )
    given = PoolerConfig(**settings.pooler_config or {})
    classifies = settings.convert == "classify" or (has_head and settings.convert != "embed" and len(modules) < 2)
    if classifies:
        pooling = _with_classifier(pooling, files, config, head, own)
    for module in () if classifies else modules[1:]:
        pooling = _with_module(pooling, files, module, given.pooling_type)
    return _overridden(pooling, given)


def module_files(files: ModelFiles, with_weights: bool) -> list[str]:
    """Those of sentence-transformers that decide the results, if they exist."""
    own = {"Pooling": ["config.json"], "Dense": ["config.json", *["model.safetensors"] * with_weights]}
    return [
        "modules.json",
        *_SETTINGS,
        *(f"{one.path}/{name}" for one in _modules(files) for name in own.get(one.kind, ())),
    ]


def _modules(files: ModelFiles) -> list[_Module]:
    if (path := files.find("modules.json")) is None:
        return []
    modules = _parse(_Modules, files, "modules.json", {"modules": path.read_bytes()}).modules
    if not _ORDER.fullmatch(kinds := " ".join(one.kind for one in modules if one.kind != "Dropout")):
        raise CheckpointError(
            f"{files.name} has the modules {kinds.replace(' ', ', ')}, which is not supported; choose a model with "
            "Transformer, Pooling, and then only Dense and Normalize, in that order"
        )
    for module in modules:
        if module.path.startswith("/") or ".." in PurePosixPath(module.path).parts:
            raise CheckpointError(f"modules.json in {files.name} names {module.path}, which is outside it; correct it")
    return modules


def _check_text_settings(files: ModelFiles, own: _Sentences) -> None:
    if own.processing_kwargs or "message" in own.modality_config:
        what = "processing_kwargs" if own.processing_kwargs else "a chat template for its inputs"
        raise CheckpointError(f"{files.name} has {what}, which is not supported; choose a model that takes plain text")
    if own.default_prompt_name and own.default_prompt_name not in own.prompts:
        raise CheckpointError(f"{files.name} lacks its default prompt, {own.default_prompt_name}; add it to prompts")


def _tokenizer_limit(files: ModelFiles, is_read: bool) -> int | None:
    """Newer folders of sentence-transformers keep their length there."""
    limit = (files.read_json("tokenizer_config.json") or {}).get("model_max_length") if is_read else None
    return limit if isinstance(limit, int) and limit > 0 else None


def _with_classifier(pooling: Pooling, files: ModelFiles, config: Any, head: _Head, own: _Sentences) -> Pooling:
    count = head.num_labels or len(head.id2label or ()) or 2
    labels = tuple((head.id2label or {}).get(index, f"LABEL_{index}") for index in range(count))
    layers: tuple[Dense, ...] = (Dense("score", count, has_bias=False),)
    if config.is_encoder:
        layers = Dense(config.classifier[0], config.hidden_size, function="tanh"), Dense(config.classifier[1], count)
    named = own.activation_fn or (head.sentence_transformers or own).activation_fn
    named = named or head.sbert_ce_default_activation_function or _PROBLEMS.get(head.problem_type or "")
    activation = _known(_SCORE_FUNCTIONS, named or ("Sigmoid" if count == 1 else "Softmax"), "activation", files)
    return replace(pooling, layers=layers, labels=labels, width=count, activation=activation, dimensions=None)


def _with_module(pooling: Pooling, files: ModelFiles, module: _Module, given_type: str | None) -> Pooling:
    name = f"{module.path}/config.json"
    if module.kind == "Pooling":
        found = _parse(_PoolingModule, files, name, files.read_json(name))
        listed = given_type.lower() if given_type else found.pooling_mode
        listed = listed or [mode for key, mode in _MODE_KEYS.items() if getattr(found, key, False)] or "mean"
        modes = tuple(
            _known(_MODES, one, "pooling", files) for one in ([listed] if isinstance(listed, str) else listed)
        )
        pools_prompt, width = found.include_prompt or modes == ("last",), pooling.width * len(modes)
        return replace(pooling, modes=modes, width=width, pools_prompt=pools_prompt, use_activation=False)
    if module.kind == "Dense":
        dense = _parse(_DenseModule, files, name, files.read_json(name))
        if dense.use_residual or dense.module_input_name != "sentence_embedding":
            what = "use_residual" if dense.use_residual else "module_input_name"
            raise CheckpointError(f"in {files.name}'s {name}, {what} is not supported; choose a model without it")
        function = _known(_FUNCTIONS, dense.activation_function, "activation", files)
        layer = Dense(f"{module.path}/linear", dense.out_features, dense.bias, function)
        return replace(pooling, layers=(*pooling.layers, layer), width=layer.width)
    return replace(pooling, use_activation=True) if module.kind == "Normalize" else pooling


def _overridden(pooling: Pooling, given: PoolerConfig) -> Pooling:
    if given.dimensions and (pooling.labels or given.dimensions > pooling.width):
        remedy = "leave it out" if pooling.labels else f"choose {pooling.width} or fewer"
        raise SettingsError(f"in pooler_config, dimensions={given.dimensions} does not suit this model; {remedy}")
    return replace(
        pooling,
        modes=(_MODES[given.pooling_type.lower()],) if given.pooling_type else pooling.modes,
        use_activation=pooling.use_activation if given.use_activation is None else given.use_activation,
        dimensions=given.dimensions or pooling.dimensions,
    )


def _parse(kind: type[_Part], files: ModelFiles, name: str, values: Any) -> _Part:
    if values is None:
        raise CheckpointError(f"{files.name} lacks {name}, which modules.json names; download the whole model")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise CheckpointError(f"in {files.name}'s {name}, {describe(error, kind)}") from None


def _known(table: dict[str, _Found], name: str, what: str, files: ModelFiles) -> _Found:
    if (found := table.get(name.rpartition(".")[2] if name.startswith("torch.") else name)) is None:
        raise CheckpointError(f"{files.name} has the {what} {name}, which is not supported; use {', '.join(table)}")
    return found


def pooling_store(checkpoint: Checkpoint, files: ModelFiles, config: Any, pooling: Pooling) -> NamedStore:
    """The heads that the model was trained with may be left unread."""
    places = decoder_places(checkpoint, config.names)
    if config.is_encoder:
        bare = {name: re.sub(r"^(bert|roberta)\.", "", name) for name in checkpoint.names()}
        places = {
            new.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): old for old, new in bare.items()
        }
    spare = (*_OTHER_HEADS, *config.unread_modules, *(() if pooling.labels else ("classifier.", "score.")))
    folders = (layer.name.rpartition("/")[0] for layer in pooling.layers if "/" in layer.name)
    stores = {"": checkpoint} | {folder: Checkpoint(_Subfolder(files, folder)) for folder in folders}
    return NamedStore(_Joined(stores), places, [name for name in places if not name.startswith(spare)])


class _Subfolder(ModelFiles):
    def __init__(self, files: ModelFiles, folder: str) -> None:
        super().__init__(f"{files.name}/{folder}")
        self._files, self._prefix = files, f"{folder}/"

    def names(self) -> list[str]:
        return [name.removeprefix(self._prefix) for name in self._files.names() if name.startswith(self._prefix)]

    def _locate(self, filename: str) -> Path | None:
        return self._files.find(self._prefix + filename)


class _Joined(TensorStore):
    """A module's tensors have its folder and a slash before their names."""

    def __init__(self, stores: dict[str, Checkpoint]) -> None:
        self.name, self._stores = stores[""].name, stores

    def describe(self, name: str) -> tuple[tuple[int, ...], str] | None:
        folder, _, own = name.rpartition("/")
        return self._stores[folder].describe(own)

    def read(self, name: str) -> torch.Tensor:
        folder, _, own = name.rpartition("/")
        return self._stores[folder].read(own)

    def read_part(self, name: str, cut: Cut) -> torch.Tensor:
        return self._stores[""].read_part(name, cut)
