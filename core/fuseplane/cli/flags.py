"""Flags made from settings models, and settings read back from flags and `--config`."""

import argparse
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, TypeAlias, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from fuseplane.config import CompilationConfig, EngineSettings, vllm
from fuseplane.config.base import Settings
from fuseplane.config.files import read_yaml
from fuseplane.config.nesting import GROUPS, merge, nest
from fuseplane.errors import SettingsError, suggest

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"
_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "n": ["-n"],
    "quantization": ["-q"],
    "optimization_level": ["-O"],
    "compilation_config": ["-cc", "--cc"],
    "speculative_config": ["-sc"],
    **{name: [f"-{short}"] for short, name in vllm.SHORT_NAMES.items()},
}
_LONG_FLAG = r"^--(\w[\w-]*)(?=(\.[^\s=]+)?($|=))"
_WORDS = {"True": True, "False": False, "None": None}
_BOUNDS = {"gt": "above", "ge": "at least", "le": "at most"}


class Parser(argparse.ArgumentParser):
    """Takes underscores for hyphens and the start of a flag for the whole, and reports a mistake in one sentence."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        self.set_defaults(parser=self)

    def flag_for(self, word: str) -> str:
        """The one flag that `--word` means, or else that spelling itself."""
        flag, known = "--" + word.replace("_", "-"), self._option_string_actions
        fitting = [flag] if flag in known else [one for one in known if one.startswith(flag) and "=" not in one]
        return fitting[0] if len(fitting) == 1 and (flag in known or not self._subparsers) else f"--{word}"

    def setting_for(self, key: str) -> str:
        """For a settings file's key. The off form of a switch keeps its `no_`."""
        flag = f"-{key}" if f"-{key}" in self._option_string_actions else self.flag_for(key)
        action = self._option_string_actions.get(flag)
        is_off = isinstance(action, argparse.BooleanOptionalAction) and flag.startswith("--no-")
        return "no_" * is_off + action.dest if action else key.replace("-", "_")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = args and [re.sub(_LONG_FLAG, lambda flag: self.flag_for(flag[1]), word) for word in args]
        namespace, unknown = super().parse_known_args(words and list(self._undotted(words)), namespace)
        for word in unknown:
            if word.startswith("-"):
                flag = re.split(r"[=.]", word)[0]
                remedy = suggest(flag, self._option_string_actions, f"see {self.prog} --help")
                raise SettingsError(f"{flag} is not a flag of {self.prog}; {remedy}")
        if unknown:
            self.error(f"{unknown[0]!r} was not expected here")
        return namespace, []

    def _undotted(self, words: Sequence[str]) -> Iterator[str]:
        """`-cc.a.b=1` and `-cc.a.b 1` become the flag's JSON form."""
        rest = iter(words)
        for word in rest:
            name, equals, text = word.partition("=")
            flag, dot, path = name.partition(".")
            action = self._option_string_actions.get(flag.replace("_", "-"))
            if not dot or " " in name or action is None or action.type not in (_json, _literal):
                yield word
                continue
            if not equals and (text := next(rest, "--")).startswith("--"):
                self.error(f"{name} needs a value")
            nested = nest(f"{action.dest}.{path}", _literal(text))[action.dest]
            yield f"{action.option_strings[-1]}={json.dumps(nested)}"

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}; see {self.prog} --help")


def add_command(
    commands: Commands,
    name: str,
    summary: str,
    groups: Mapping[str, type[Settings]],
    defaults: Mapping[str, Any] | None = None,
) -> Parser:
    """A command that runs a model. It takes the flags of `groups`, by title, and every engine setting.

    `defaults` are the command's own, for its help; `read_settings` applies them.
    """
    parser = commands.add_parser(name, help=summary, description=summary, usage="%(prog)s MODEL [flags]")
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="a folder or a hub name; or give --model")
    parser.add_argument("--config", type=Path, metavar="FILE", help="a YAML file of any of these settings; flags win")
    for title, model in groups.items():
        add_flags(parser, title, model, defaults=defaults)
    add_flags(parser, "engine", EngineSettings, defaults=defaults)
    _add_vllm_flags(parser)
    parser.epilog = f"Inside -cc: {', '.join(_dotted_names(CompilationConfig))}. `fuseplane explain` shows each value."
    return parser


def _add_vllm_flags(parser: Parser) -> None:
    group = parser.add_argument_group()  # the parser itself would make a help formatter for each flag, at every start
    for name, absent in vllm.ENGINE_AND_SERVER.items():
        form: Any = {"action": argparse.BooleanOptionalAction} if absent.is_switch else {"type": _literal}
        form |= {"nargs": "+"} if name in vllm.LISTS else {}
        flags = *_SHORT_FLAGS.get(name, []), "--" + name.replace("_", "-")
        group.add_argument(*flags, dest=name, help=argparse.SUPPRESS, **form)
    group.add_argument("--device", dest="platform", help=argparse.SUPPRESS)


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    model: type[Settings],
    only: Collection[str] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> None:
    """A name that an earlier model has taken is shared with it."""
    group = parser.add_argument_group(title)
    for name, field in _fields(model).items():
        flag = "--" + name.replace("_", "-")
        if flag not in parser._option_string_actions and (only is None or name in only):
            about = _help(field, (defaults or {}).get(name, field.default))
            form = _form(name, field)
            if form.get("action") is _AddLayer and not isinstance(parser, Parser):  # a script reads its value as it is
                del form["action"]
            group.add_argument(*_SHORT_FLAGS.get(name, []), flag, dest=name, help=about, **form)
            for word in _switch_words(field):
                group.add_argument(f"{flag}={word}", dest=name, action="store_const", const=word, help=f"see {flag}")


def flag_values(args: argparse.Namespace, known: Collection[str], below: Mapping[str, Any]) -> dict[str, Any]:
    """The flags' values, laid over `below`. Those that are JSON merge, in the order in which they were given."""
    values = dict(below)
    for name, given in vars(args).items():
        if name in known:
            for value in given if isinstance(given, _Layers) else [given]:
                is_mode = name == "compilation_config" and not isinstance(value, Mapping | list | None)
                values = merge(values, nest(name, {"mode": value} if is_mode else value))
    return values


def read_settings(
    args: argparse.Namespace, *models: type[Settings], defaults: Mapping[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Each model's validated values: the command's own defaults, then the file's, then the flags'."""
    names = [[*_fields(model), *getattr(model, "absent", ())] for model in models]
    known = {name for own in names for name in own}
    given = {**(defaults or {}), **(_file_values(args.config, args.parser, known) if "config" in args else {})}
    given = flag_values(args, known, given)
    if "model_argument" in args:
        if getattr(args, "model", args.model_argument) != args.model_argument:
            raise SettingsError(f"two models are given, {args.model_argument} and {args.model}; keep one")
        given["model"] = args.model_argument
    if EngineSettings in models and "model" not in given:
        raise SettingsError("no model is given; put a folder or a hub name after the command")
    chosen = [{name: given[name] for name in own if name in given} for own in names]
    causes = []
    for model, values in zip(models, chosen, strict=True):
        try:
            model(**values)
        except SettingsError as error:
            causes.append(str(error))
    if causes:
        raise SettingsError(". ".join(dict.fromkeys(causes)))
    return chosen


def _file_values(path: Path, parser: Parser, known: Collection[str]) -> dict[str, Any]:
    """As their flags would give them. A key with no value is as if absent, except that a server's key is then empty."""
    actions = {action.dest: action for action in parser._actions if action.dest in known}
    numbers = {name for name, action in actions.items() if action.metavar in ("N", "X")}
    stored, values = read_yaml(path, parser.setting_for, numbers), dict[str, Any]()
    for key, value in stored.items():
        if (name := key.removeprefix("no_")) not in actions:
            raise SettingsError(f"{key} in {path} is not a setting; {suggest(key, known, 'see --help')}")
        try:
            if name != key and name in stored:
                raise ValueError(f"{name} is given too")
            if name != key:
                value = False if value is not None and TypeAdapter(bool).validate_python(value) else None
            elif isinstance(value, str) and actions[name].type in (_json, _literal):
                value = _json(value) if value.lstrip().startswith("{") else _literal(value)
        except (ValueError, argparse.ArgumentTypeError) as error:
            cause = "it should be true or false" if isinstance(error, ValidationError) else error
            raise SettingsError(f"{key} in {path} is invalid ({cause}); correct it") from None
        if isinstance(value, str) and actions[name].nargs == "+":
            value = [value]
        if value is not None or name == "api_key":
            values = merge(values, nest(name, value))
    return values


class _Layers(list[Any]):
    """Each value of a flag that may be given many times."""


class _AddLayer(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, _Layers([*getattr(namespace, self.dest, ()), values]))


def _fields(model: type[Settings]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in model.model_fields.items() if not field.exclude}


def _dotted_names(model: type[Settings]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        inner: Any = field.annotation
        yield from (f"{name}.{one}" for one in _dotted_names(inner)) if name in GROUPS else [name]


def _switch_words(field: FieldInfo) -> list[str]:
    """What a switch may be set to, besides on and off. Each is a flag of its own, so none is taken for the model."""
    options = get_args(field.annotation)
    return [word for one in options if get_origin(one) is Literal for word in get_args(one)] if bool in options else []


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
    if get_origin(kind) is dict or name in GROUPS or (isinstance(kind, type) and issubclass(kind, Settings)):
        return {"type": _json, "action": _AddLayer, "metavar": "JSON"}
    if kind is Path:
        return {"metavar": "FILE"}
    return {"metavar": "N" if kind is int else "X" if kind is float else name.rpartition("_")[2].upper()}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON ({error})") from None


def _literal(text: str) -> Any:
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


def require_writable(path: Path) -> None:
    """For a file that a long run will write at its end. What the file holds now is kept."""
    existed = path.exists()
    try:
        path.open("a").close()
    except OSError as error:
        raise SettingsError(f"{path} cannot be written ({error.strerror}); name another file") from None
    if not existed:
        path.unlink()
