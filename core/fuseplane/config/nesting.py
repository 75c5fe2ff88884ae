"""Nested settings: dotted names, and laying one source of values over another."""

from collections.abc import Mapping
from typing import Any

from fuseplane.config.compilation import nested_settings

GROUPS = ("compilation_config", "kernel_config", "pass_config")  # they hold settings; other mappings hold data


def nest(dotted: str, value: Any) -> dict[str, Any]:
    """`a.b` and 1 give `{"a": {"b": 1}}`. Within a group, names may be dotted again, and have hyphens."""
    name, _, rest = dotted.partition(".")
    if rest:
        return {name: nest(rest.replace("-", "_") if name in GROUPS else rest, value)}
    if name in GROUPS and isinstance(group := nested_settings(value), Mapping):
        value = {}
        for inner, one in group.items():
            value = merge(value, nest(inner, one), appends=False)
    return {name: value}


def merge(below: Mapping[str, Any], above: Mapping[str, Any], appends: bool = True) -> dict[str, Any]:
    """Mappings merge at every depth. A name that ends in + adds to a list or, without `appends`, waits for one."""
    merged = dict(below)
    for name, value in above.items():
        if appends and isinstance(name, str) and name.endswith("+"):
            merged[name[:-1]] = [*_listed(merged.get(name[:-1])), *_listed(value)]
        elif isinstance(value, Mapping):
            merged[name] = merge(merged[name] if isinstance(merged.get(name), Mapping) else {}, value, appends)
        else:
            merged[name] = value
    return merged


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
