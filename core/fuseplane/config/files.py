"""Reading the files that people write by hand, however their editor saved them."""

import codecs
from pathlib import Path
from typing import Any

from fuseplane.errors import SettingsError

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
    """Settings by name. Hyphens in the names become underscores."""
    import yaml

    text = read_text(path)
    try:
        values, tree = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or "it holds characters that YAML forbids"
        place = f"line {mark.line + 1}" if mark else "it"
        raise SettingsError(f"{path} is not valid YAML ({cause}); correct {place}") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise SettingsError(f"{path} holds no settings; write one `name: value` on each line")
    seen: set[str] = set()
    for key, _ in tree.value:
        if (name := _setting_name(key.value)) in seen:
            raise SettingsError(f"{path} gives {name} again on line {key.start_mark.line + 1}; keep one")
        seen.add(name)
    return {_setting_name(key): value for key, value in values.items()}


def _setting_name(key: object) -> str:
    return str(key).lstrip("-").replace("-", "_")
