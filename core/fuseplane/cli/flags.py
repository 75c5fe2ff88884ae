"""A command's parser, and its settings as read from flags and `--config`."""

import argparse
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from fuseplane.config import CompilationConfig, EngineSettings, PassConfig
from fuseplane.config.base import Settings
from fuseplane.config.files import read_yaml
from fuseplane.config.flags import add_flags, add_vllm_flags, flag_fields, json_value, literal_value
from fuseplane.config.nesting import merge, nest
from fuseplane.errors import SettingsError, suggest

_LONG_FLAG = r"^--(\w[\w-]*)(?=(\.[^\s=]+)?($|=))"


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
            if not dot or " " in name or action is None or action.type not in (json_value, literal_value):
                yield word
                continue
            if not equals and (text := next(rest, "--")).startswith("--"):
                self.error(f"{name} needs a value")
            nested = nest(f"{action.dest}.{path}", literal_value(text))[action.dest]
            yield f"{action.option_strings[-1]}={json.dumps(nested)}"

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}; see {self.prog} --help")


def add_settings(
    parser: Parser, groups: Mapping[str, type[Settings]], defaults: Mapping[str, Any] | None = None
) -> None:
    """The model's name, `--config`, and the flags of `groups`, by title.

    `defaults` are the command's own, for its help; `read_settings` applies them.
    """
    parser.usage = "%(prog)s MODEL [flags]" if EngineSettings in groups.values() else "%(prog)s [MODEL] [flags]"
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="a folder or a hub name; or give --model")
    parser.add_argument("--config", type=Path, metavar="FILE", help="a YAML file of any of these settings; flags win")
    for title, model in groups.items():
        add_flags(parser, title, model, defaults=defaults)
    if EngineSettings in groups.values():
        add_vllm_flags(parser)
        names = [name for name in CompilationConfig.model_fields if name != "pass_config"]
        names += [f"pass_config.{name}" for name in PassConfig.model_fields]
        parser.epilog = f"Inside -cc: {', '.join(names)}. `fuseplane explain` shows each value."


def flag_values(args: argparse.Namespace, known: Collection[str], below: Mapping[str, Any]) -> dict[str, Any]:
    """The flags' values, laid over `below`. Those that are JSON merge, in the order in which they were given."""
    values, layered = dict(below), {action.dest for action in args.parser._actions if action.type is json_value}
    for name, given in vars(args).items():
        if name in known:
            for value in given if name in layered else [given]:
                is_mode = name == "compilation_config" and not isinstance(value, Mapping | list | None)
                values = merge(values, nest(name, {"mode": value} if is_mode else value))
    return values


def read_settings(
    args: argparse.Namespace, *models: type[Settings], defaults: Mapping[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Each model's validated values: the command's own defaults, then the file's, then the flags'."""
    names = [[*flag_fields(model), *getattr(model, "absent", ())] for model in models]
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
    if given.get("lora_modules") not in (None, [], [""]) and not given.get("enable_lora"):
        causes.append("lora_modules needs an engine that takes adapters; add --enable-lora")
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
            elif isinstance(value, str) and actions[name].type in (json_value, literal_value):
                value = json_value(value) if value.lstrip().startswith("{") else literal_value(value)
        except (ValueError, argparse.ArgumentTypeError) as error:
            cause = "it should be true or false" if isinstance(error, ValidationError) else error
            raise SettingsError(f"{key} in {path} is invalid ({cause}); correct it") from None
        if isinstance(value, str) and actions[name].nargs == "+":
            value = [value]
        if value is not None or name == "api_key":
            values = merge(values, nest(name, value))
    return values


def require_writable(path: Path) -> None:
    """For a file that a long run will write at its end. What the file holds now is kept."""
    existed = path.exists()
    try:
        path.open("a").close()
    except OSError as error:
        raise SettingsError(f"{path} cannot be written ({error.strerror}); name another file") from None
    if not existed:
        path.resolve().unlink()  # the file, and not a link to it
