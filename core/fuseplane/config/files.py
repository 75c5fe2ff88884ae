"""Reading the files that people write by hand, however their editor saved them."""

import codecs
from pathlib import Path
from typing import Any

from fuseplane.config.nesting import GROUPS, merge, nest
from fuseplane.errors import SettingsError, brief

_SHORT_NAMES = {"cc": "compilation_config", "O": "optimization_level", "tp": "tensor_parallel_size"}

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
        return data.decode(encoding).replace("\r\n", "\n")
    except OSError as error:
        raise SettingsError(f"{path} cannot be read ({error.strerror}); check the path") from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not Unicode text at byte {error.start}; save it as UTF-8") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Settings by name. Hyphens in the names become underscores, and dotted names are nested."""
    import yaml

    text = read_text(path)
    try:
        values, tree = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, ValueError) as error:  # a date that does not exist gives the second
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or (
            brief(error) if isinstance(error, ValueError) else "it holds characters that YAML forbids"
        )
        place = f"line {mark.line + 1}" if mark else "it"
        raise SettingsError(f"{path} is not valid YAML ({cause}); correct {place}") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise SettingsError(f"{path} holds no settings; write one `name: value` on each line")
    _check_repeats(path, tree, "", set())
    settings: dict[str, Any] = {}
    for key, value in values.items():
        settings = merge(settings, nest(_setting_name(key), value))
    return settings


def _check_repeats(path: Path, mapping: Any, prefix: str, seen: set[str]) -> None:
    """YAML itself lets the last of two values win without a word."""
    for key, value in mapping.value:
        name = f"{prefix}{key.value}".replace("-", "_") if prefix else _setting_name(key.value)
        if name in seen:
            raise SettingsError(f"{path} gives {name} again on line {key.start_mark.line + 1}; keep one")
        seen.add(name)
        if value.id == "mapping" and name.rpartition(".")[2] in GROUPS and name.count(".") < 2:
            _check_repeats(path, value, f"{name}.", seen)


def _setting_name(key: object) -> str:
    name, dot, rest = str(key).lstrip("-").partition(".")
    name = _SHORT_NAMES.get(name, name.replace("-", "_"))
    return name + dot + (rest.replace("-", "_") if name in GROUPS else rest)
