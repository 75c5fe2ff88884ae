"""Choosing what runs a `config.json`: a built-in architecture, a plugin's, or the transformers backend."""

from collections.abc import Mapping
from itertools import filterfalse, product
from typing import Any, NamedTuple

from pydantic import ValidationError

from fuseplane.config import EngineSettings
from fuseplane.config.base import describe
from fuseplane.errors import CheckpointError, SettingsError, suggest
from fuseplane.loading import transformers_config
from fuseplane.loading.folder import ModelFiles
from fuseplane.loading.overrides import ROPE_KEYS, apply_overrides, is_subconfig
from fuseplane.models import MODEL_TYPES, WRAPPERS
from fuseplane.models.config import Architecture, ModelConfig
from fuseplane.plugins import Plugins

# Any model reads these, though few config classes list them.
_COMMON_KEYS = {"architectures", "model_type", "dtype", "torch_dtype", "quantization_config", "eos_token_id"}
_COMMON_KEYS |= {"num_labels", "is_matryoshka", "matryoshka_dimensions", "sentence_transformers"}
_ROPE_KEYS = {*ROPE_KEYS, "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
# Keys whose effect in transformers no dry run can see, with the values at which they have none.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "configuration_files": (),
    "recurrent_kv_cache_mode": ("per_loop",),
}
_LACKED = ("literal_error", "none_required")  # pydantic's complaints about a value that may be right for transformers


class Choice(NamedTuple):
    architecture: Architecture
    config: ModelConfig
    raw: dict[str, Any]  # config.json's values, after `hf_overrides`
    is_built_in: bool


def choose_architecture(
    files: ModelFiles, stored: dict[str, Any], settings: EngineSettings, plugins: Plugins
) -> Choice:
    overrides = settings.hf_overrides
    raw = apply_overrides(stored, overrides)
    for level, key in product(levels_of(raw), _REFUSED):
        if level.get(key) is not None and level[key] not in _REFUSED[key]:
            raise CheckpointError(
                f"in {files.name}'s config.json, {key}={level[key]!r:.60} is not supported; choose a model without it"
            )
    name, architecture = _find(raw, plugins, is_named="architectures" in overrides and "model_type" not in overrides)
    reason = transformers_config.NOT_BUILT_IN
    if text_type := _text_type(raw) if not architecture or name in MODEL_TYPES.values() else None:
        name, architecture = (name, architecture) if architecture else _find({"model_type": text_type}, plugins, False)
        reason = f"its text model, of type {text_type}, is not built in"
    if settings.model_impl == "transformers":
        architecture, reason = None, "model_impl asks for it"
    if architecture:
        if text_type:
            _check_overrides(overrides, stored, {"tie_word_embeddings"}, raw.get("model_type"))
            values = _values(architecture, stored.get("text_config") or {}, overrides.get("text_config") or {})
            values = {key: value for key, value in values.items() if key not in WRAPPERS[raw["model_type"]].unread}
            if raw.get("tie_word_embeddings") is not None:  # the output layer belongs to the wrapper
                values["tie_word_embeddings"] = raw["tie_word_embeddings"]
        else:
            values = raw = _values(architecture, stored, overrides)
            raw["model_type"] = _known_type(name, raw.get("model_type"))
            read = {*architecture.config.model_fields, *architecture.config.aliases}
            _check_overrides(overrides, stored, read, raw.get("model_type"))
        try:
            return Choice(architecture, architecture.config.model_validate(values), raw, name in MODEL_TYPES.values())
        except ValidationError as error:
            problem = error.errors()[0]
            if name not in MODEL_TYPES.values() or any(one["type"] not in _LACKED for one in error.errors()):
                cause = describe(error, architecture.config)
                raise CheckpointError(f"in {files.name}'s config.json, {cause}") from None
            reason = f"{'.'.join(map(str, problem['loc']))}={problem['input']!r:.60} is not built in"
            if architecture.config.is_encoder and not values.get("is_decoder"):
                raise CheckpointError(f"in {files.name}'s config.json, {reason}; choose another encoder") from None
    config = transformers_config.read_config(files, raw, reason, settings.trust_remote_code)
    if not architecture:
        _check_overrides(
            overrides, stored, transformers_config.known_keys(type(config.original)), raw.get("model_type")
        )
    undivided = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "enable_expert_parallel": False}
    if changes := [f"{name}={value}" for name, value in undivided.items() if getattr(settings, name) != value]:
        raise SettingsError(
            f"{files.name} needs the transformers backend, since {reason}, and that divides no model among ranks; "
            f"use {' and '.join(changes)}"
        )
    from fuseplane.models.transformers_backend.module import ARCHITECTURE

    return Choice(ARCHITECTURE, config, raw, False)


def levels_of(raw: dict[str, Any]) -> list[dict[str, Any]]:
    """A config, and then the `text_config` of a multimodal one."""
    return [one for one in (raw, raw.get("text_config")) if isinstance(one, dict)]


def _text_type(raw: Mapping[str, Any]) -> str | None:
    """The type of a known wrapper's text model. Code that only borrows a wrapper's type may compute anything."""
    wrapper, text = WRAPPERS.get(str(raw.get("model_type"))), raw.get("text_config")
    if wrapper is None or not isinstance(text, Mapping):
        return None
    if transformers_config.own_code(raw) and raw.get("architectures") != [wrapper.name]:
        return None
    return wrapper.text_type if text.get("model_type") in (None, raw["model_type"]) else str(text["model_type"])


def _values(architecture: Architecture, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    aliases = architecture.config.aliases
    return apply_overrides(_renamed(stored, aliases), _renamed(overrides, aliases))


def _find(raw: Mapping[str, Any], plugins: Plugins, is_named: bool) -> tuple[str, Architecture | None]:
    """As in transformers, `model_type` overrules a built-in name in `architectures`, unless the user gave that name."""
    listed, model_type = raw.get("architectures") or [], raw.get("model_type")
    names = [str(name) for name in (listed if isinstance(listed, list) else [listed])]
    by_type, has_own_code = MODEL_TYPES.get(str(model_type)), bool(transformers_config.own_code(raw))

    def is_overruled(name: str) -> bool:
        if is_named or not model_type or name not in MODEL_TYPES.values():
            return False
        return bool(by_type) or has_own_code or transformers_config.is_known(model_type)

    typed = [by_type] if by_type and (by_type in names or not has_own_code) else []
    for name in (*filterfalse(is_overruled, names), *typed):
        if found := plugins.find("fuseplane_architecture", Architecture, name=name):
            return name, found
    return "", None


def _renamed(values: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """In transformers, an alias wins over the key that it stands for."""
    own = {name: value for name, value in values.items() if name not in aliases}
    return own | {name: values[alias] for alias, name in aliases.items() if alias in values}


def _check_overrides(overrides: Mapping[str, Any], stored: Mapping[str, Any], read: set[str], model_type: Any) -> None:
    """A key that neither the file nor the model has would change nothing."""
    known = {*stored, *read, *_COMMON_KEYS}
    if overrides.keys() - _with_rope(known):  # only now, since it imports transformers
        known |= transformers_config.known_keys_of_type(model_type)
    known = _with_rope(known)
    for name, value in overrides.items():
        if name not in known:
            is_inner = name in (stored.get("text_config") or ()) or (name in _ROPE_KEYS and "text_config" in stored)
            remedy = "put it inside text_config" if is_inner else suggest(name, known, "remove it")
            raise SettingsError(f"hf_overrides has {name}, which is not a key of this model's config; {remedy}")
        if is_subconfig(name, value) and is_subconfig(name, stored.get(name)):
            kind = (name == "text_config" and _text_type(stored)) or stored[name].get("model_type")
            _check_overrides(value, stored[name], set(), _known_type(MODEL_TYPES.get(str(kind)), kind))


def _with_rope(keys: set[str]) -> set[str]:
    return keys | _ROPE_KEYS if keys & _ROPE_KEYS else keys


def _known_type(name: str | None, otherwise: Any) -> Any:
    """The type under which transformers knows a built-in name."""
    return next((kind for kind in MODEL_TYPES if MODEL_TYPES[kind] == name), otherwise)
