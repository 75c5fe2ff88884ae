"""Applying `hf_overrides` to a `config.json`."""

from collections.abc import Mapping
from typing import Any

from fuseplane.errors import SettingsError

ROPE_KEYS = ("rope_scaling", "rope_parameters")  # transformers 4's name and 5's. The first wins in a file with both
_ROPE_TYPE_KEYS = {"rope_type", "type"}
_KEPT = ("rope_theta", "partial_rotary_factor")  # they belong to the weights, whatever the scaling


def is_subconfig(name: str, value: Any) -> bool:
    return isinstance(value, Mapping) and name in ("text_config", "vision_config", "audio_config")


def apply_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override wins over the file, in whichever spelling either has the setting."""
    result = {**config, **overrides}
    for name, value in overrides.items():
        if is_subconfig(name, value) and is_subconfig(name, config.get(name)):
            result[name] = apply_overrides(config[name], value)
    if "torch_dtype" in overrides and "dtype" not in overrides:
        result["dtype"] = overrides["torch_dtype"]
    if isinstance(num_layers := overrides.get("num_hidden_layers"), int):
        by_layer = {name for name in config if name.endswith("layer_types") and isinstance(config[name], list)}
        result |= {name: config[name][:num_layers] for name in by_layer - overrides.keys()}
    if overrides.keys() & {*ROPE_KEYS, *_KEPT}:
        _override_rope(result, config, overrides)
    return result


def _override_rope(result: dict[str, Any], config: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    for name, value in (*config.items(), *overrides.items()):
        if name in ROPE_KEYS and value is not None and not isinstance(value, Mapping):
            raise SettingsError(f"{name}={value!r:.60} is not a JSON object; correct it")
    scaling, parameters = (config.get(name) or {} for name in ROPE_KEYS)
    stored = {name: parameters[name] for name in _KEPT if name in parameters} | scaling if scaling else parameters
    wanted: dict[str, Any] = {}
    if overrides.keys() & ROPE_KEYS:
        wanted = next((overrides[name] for name in ROPE_KEYS if overrides.get(name)), {"rope_type": "default"})
    if not stored and not wanted:
        return
    rope = _merged(stored, {name: overrides[name] for name in _KEPT if name in overrides} | wanted)
    for name in ROPE_KEYS:
        result.pop(name, None)
    result["rope_parameters" if parameters or _is_by_layer_type(rope) else "rope_scaling"] = rope


def _merged(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that name a type replace the stored scaling. Others change single values of it."""
    if _is_by_layer_type(stored):
        if not wanted.keys() <= stored.keys():
            raise SettingsError(
                f"this model has RoPE settings for each type of layer; in hf_overrides, give rope_parameters an entry "
                f"for {' or '.join(stored)}"
            )
        return {**stored, **{kind: _merged(stored[kind] or {}, one or {}) for kind, one in wanted.items()}}
    kept = {name: stored[name] for name in _KEPT if name in stored} if wanted.keys() & _ROPE_TYPE_KEYS else stored
    return {**kept, **wanted}


def _is_by_layer_type(rope: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Mapping) for value in rope.values())
