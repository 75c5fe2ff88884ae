"""Choosing a model's checkpoint format, from its configuration and the `quantization` setting."""

from collections.abc import Mapping
from typing import Any

from fuseplane.backend import CheckpointFormat
from fuseplane.config import EngineSettings
from fuseplane.errors import CheckpointError, SettingsError
from fuseplane.loading.folder import ModelFiles
from fuseplane.loading.formats import built_in_formats
from fuseplane.loading.named import unwrapped
from fuseplane.loading.online import MIXED, ONLINE_SCHEMES, OnlineFormat
from fuseplane.models.config import ModelConfig
from fuseplane.plugins import Plugins


def stored_format(
    files: ModelFiles, config: Mapping[str, Any], plugins: Plugins, unwraps: bool = False
) -> CheckpointFormat | None:
    """None for a checkpoint that is not quantised. With `unwraps`, it is asked about the text model's own names."""
    source, text = "quantization_config", config.get("text_config")
    values = config.get(source) or config.get("compression_config") or (isinstance(text, Mapping) and text.get(source))
    if not values:
        source, separate = "hf_quant_config.json", files.read_json("hf_quant_config.json")
        if separate is None:
            return None
        values = separate if "quantization" in separate else {"quantization": separate}
    where = f"in {files.name}'s {source}"
    if not isinstance(values, Mapping):
        raise CheckpointError(f"{where}, {values!r:.60} is not a JSON object; repair or replace it")
    values = _unwrapped(values) if unwraps else values
    method = values.get("quant_method") or ("modelopt" if values.keys() & {"quantization", "quant_algo"} else None)
    try:
        found: CheckpointFormat | None = plugins.find(
            "fuseplane_checkpoint_format", CheckpointFormat, method=str(method).lower(), config=values
        )
    except CheckpointError as error:
        raise CheckpointError(f"{where}, {error}") from None
    if found is None:
        known = ", ".join(one.names[0] for one in built_in_formats())
        raise CheckpointError(
            f"{where}, quant_method={method!r} is not supported; "
            f"choose a checkpoint in {known}, or install a plugin that reads it"
        )
    return found


def _unwrapped(value: Any) -> Any:
    """Formats keep modules' names and patterns in keys and in lists, under whichever prefix their writer saw."""
    if isinstance(value, Mapping):
        return {_unwrapped(key): _unwrapped(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_unwrapped, value))
    return unwrapped(value) if isinstance(value, str) else value


def choose_format(
    name: str, stored: CheckpointFormat | None, config: ModelConfig, settings: EngineSettings, plugins: Plugins
) -> CheckpointFormat | None:
    wanted = settings.quantization
    if wanted is None or (stored and wanted in stored.names):
        return stored
    if stored:
        raise SettingsError(f"{name} is already quantised, as {stored.names[0]}; leave out quantization={wanted}")
    if wanted not in ONLINE_SCHEMES:
        raise SettingsError(
            f"quantization={wanted} cannot be applied while {name} loads; choose from {', '.join(ONLINE_SCHEMES)}"
        )
    return online_format(wanted, config, settings, plugins)


def online_format(name: str, config: ModelConfig, settings: EngineSettings, plugins: Plugins) -> OnlineFormat:
    if name not in ("int4", MIXED):
        return OnlineFormat(name)
    device = plugins.choose_device(settings.platform, settings.additional_config, settings.without, may_be_absent=True)
    return OnlineFormat(name, plugins.first("fuseplane_quantizer", device), getattr(config, "num_hidden_layers", 0))
