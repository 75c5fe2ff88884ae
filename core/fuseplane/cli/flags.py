"""Flags made from settings models, and settings read back from flags and `--config`."""

import argparse
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, TypeAlias, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from fuseplane.config import EngineSettings
from fuseplane.config.base import Settings
from fuseplane.config.files import read_yaml
from fuseplane.errors import SettingsError, suggest

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"
_SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "n": ["-n"], "quantization": ["-q"]}
_BOUNDS = {"gt": "above", "ge": "at least", "le": "at most"}


class Parser(argparse.ArgumentParser):
    """Takes underscores for hyphens, and reports a mistake in one sentence."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = args and [re.sub(r"^--\w[\w-]*(?=$|=)", lambda flag: flag[0].replace("_", "-"), word) for word in args]
        namespace, unknown = super().parse_known_args(words, namespace)
        for word in unknown:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                remedy = suggest(flag, self._option_string_actions, f"see {self.prog} --help")
                raise SettingsError(f"{flag} is not a flag of {self.prog}; {remedy}")
        if unknown:
            self.error(f"{unknown[0]!r} was not expected here")
        return namespace, []

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}; see {self.prog} --help")


def add_command(commands: Commands, name: str, summary: str, groups: Mapping[str, type[Settings]]) -> Parser:
    """A command that runs a model. It takes the flags of `groups`, by title, and every engine setting."""
    parser = commands.add_parser(name, help=summary, description=summary, usage="%(prog)s MODEL [flags]")
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="a folder or a hub name; or give --model")
    parser.add_argument("--config", type=Path, metavar="FILE", help="a YAML file of any of these settings; flags win")
    for title, model in {**groups, "engine": EngineSettings}.items():
        add_flags(parser, title, model)
    return parser


def add_flags(parser: Parser, title: str, model: type[Settings], only: Collection[str] | None = None) -> None:
    """A name that an earlier model has taken is shared with it."""
    group = parser.add_argument_group(title)
    for name, field in model.model_fields.items():
        flag = "--" + name.replace("_", "-")
        if flag not in parser._option_string_actions and (only is None or name in only):
            group.add_argument(*_SHORT_FLAGS.get(name, []), flag, dest=name, help=_help(field), **_form(name, field))


def read_settings(
    args: argparse.Namespace, *models: type[Settings], defaults: Mapping[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Each model's validated values: the command's own defaults, then the file's, then the flags'."""
    known = {name for model in models for name in model.model_fields}
    given = read_yaml(args.config) if "config" in args else {}
    for name in given.keys() - known:
        raise SettingsError(f"{name} in {args.config} is not a setting; {suggest(name, known, 'see --help')}")
    given = {**(defaults or {}), **{name: value for name, value in given.items() if value is not None}}
    given |= {name: value for name, value in vars(args).items() if name in known}
    if "model_argument" in args:
        if getattr(args, "model", args.model_argument) != args.model_argument:
            raise SettingsError(f"two models are given, {args.model_argument} and {args.model}; keep one")
        given["model"] = args.model_argument
    if EngineSettings in models and "model" not in given:
        raise SettingsError("no model is given; put a folder or a hub name after the command")
    chosen = [{name: given[name] for name in model.model_fields if name in given} for model in models]
    for model, values in zip(models, chosen, strict=True):
        model(**values)
    return chosen


def _form(name: str, field: FieldInfo) -> dict[str, Any]:
    """How argparse collects the field's words. pydantic converts and checks them."""
    kind = field.annotation
    if get_origin(kind) in (Union, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(map(str, get_args(kind)))}
    if get_origin(kind) is list:
        return {"action": "extend", "nargs": "+", "metavar": "VALUE"}
    if get_origin(kind) is dict:
        return {"type": _json, "metavar": "JSON"}
    return {"metavar": "N" if kind is int else "X" if kind is float else name.rpartition("_")[2].upper()}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON ({error})") from None


def stated_range(field: FieldInfo) -> str:
    limits: Sequence[Any] = field.metadata
    return ", ".join(
        f"{words} {getattr(one, key)}" for one in limits for key, words in _BOUNDS.items() if hasattr(one, key)
    )


def _help(field: FieldInfo) -> str:
    has_default = not field.is_required() and field.default not in (None, [], {})
    notes = [stated_range(field), f"default {field.default}" if has_default else ""]
    suffix = f" ({'; '.join(filter(None, notes))})" if any(notes) else ""
    return f"{field.description}{suffix}".replace("%", "%%")
