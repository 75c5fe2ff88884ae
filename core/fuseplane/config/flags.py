"""Command-line flags, made from settings models. argparse collects their words, and pydantic checks them."""

import argparse
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from fuseplane.config import vllm
from fuseplane.config.base import Settings

_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "n": ["-n"],
    "quantization": ["-q"],
    "optimization_level": ["-O"],
    "compilation_config": ["-cc", "--cc"],
    "speculative_config": ["-sc"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "data_parallel_size_local": ["-dpl"],
    "data_parallel_address": ["-dpa"],
    "data_parallel_rpc_port": ["-dpp"],
    "data_parallel_start_rank": ["-dpr"],
    "data_parallel_rank": ["-dpn"],
    "data_parallel_backend": ["-dpb"],
    "decode_context_parallel_size": ["-dcp"],
    "prefill_context_parallel_size": ["-pcp"],
    "enable_expert_parallel": ["-ep"],
    "api_server_count": ["-asc"],
    "attention_config": ["-ac"],
}
_WORDS = {"True": True, "False": False, "None": None}
_BOUNDS = {"gt": "above", "ge": "at least", "le": "at most"}


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    model: type[Settings],
    only: Collection[str] | None = None,
    defaults: Mapping[str, Any] | None = None,
    json_action: str = "append",
) -> None:
    """A name that an earlier model has taken is shared with it. A flag of JSON may be given many times."""
    group = parser.add_argument_group(title)
    for name, field in flag_fields(model).items():
        flag = "--" + name.replace("_", "-")
        if flag not in parser._option_string_actions and (only is None or name in only):
            about = _help(field, (defaults or {}).get(name, field.default))
            form = _form(name, field, json_action)
            group.add_argument(*_SHORT_FLAGS.get(name, []), flag, dest=name, help=about, **form)
            for word in _switch_words(field):
                group.add_argument(f"{flag}={word}", dest=name, action="store_const", const=word, help=f"see {flag}")


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group()  # the parser itself would make a help formatter for each flag, at every start
    for name, absent in vllm.ENGINE_AND_SERVER.items():
        form: Any = {"action": argparse.BooleanOptionalAction} if absent.is_switch else {"type": literal_value}
        form |= {"nargs": "+"} if name in vllm.LISTS else {}
        flags = *_SHORT_FLAGS.get(name, []), "--" + name.replace("_", "-")
        group.add_argument(*flags, dest=name, help=argparse.SUPPRESS, **form)
    group.add_argument("--device", dest="platform", help=argparse.SUPPRESS)
    group.add_argument("--task", help=argparse.SUPPRESS)
    group.add_argument("--override-pooler-config", type=json_value, help=argparse.SUPPRESS)


def flag_fields(model: type[Settings]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in model.model_fields.items() if not field.exclude}


def _switch_words(field: FieldInfo) -> list[str]:
    """What a switch may be set to, besides on and off. Each is a flag of its own, so none is taken for the model."""
    options = get_args(field.annotation)
    return [word for one in options if get_origin(one) is Literal for word in get_args(one)] if bool in options else []


def _form(name: str, field: FieldInfo, json_action: str) -> dict[str, Any]:
    kind = field.annotation
    if get_origin(kind) in (Union, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(map(str, get_args(kind)))}
    if get_origin(kind) is list:
        return {"action": "extend", "nargs": "+", "metavar": "VALUE"}
    if get_origin(kind) is dict or (isinstance(kind, type) and issubclass(kind, Settings)):
        return {"type": json_value, "action": json_action, "metavar": "JSON"}
    if kind is Path:
        return {"metavar": "FILE"}
    return {"metavar": "N" if kind is int else "X" if kind is float else name.rpartition("_")[2].upper()}


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON ({error})") from None


def literal_value(text: str) -> Any:
    """JSON, a list or constant as Python writes it, or else the text itself."""
    for spelling in (text, text.replace("'", '"')) if text.startswith(("[", "{")) else (text,):
        with suppress(ValueError):
            return json.loads(spelling)
    return _WORDS.get(text, text)


def stated_range(field: FieldInfo) -> str:
    limits: Sequence[Any] = field.metadata
    return ", ".join(
        f"{words} {getattr(one, key)}" for one in limits for key, words in _BOUNDS.items() if hasattr(one, key)
    )


def _help(field: FieldInfo, default: Any) -> str:
    is_stated = not (field.is_required() or field.default_factory)
    has_default = is_stated and (default not in (None, [], {}) or default != field.default)
    notes = [stated_range(field), f"default {default}" if has_default else ""]
    suffix = f" ({'; '.join(filter(None, notes))})" if any(notes) else ""
    return f"{field.description}{suffix}".replace("%", "%%")
