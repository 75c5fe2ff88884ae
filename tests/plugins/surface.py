"""All that is public, as a list of facts for each name."""

import argparse
import dataclasses
import enum
import inspect
from importlib import import_module
from typing import Literal, get_args, get_origin
from unittest.mock import Mock

from pydantic import BaseModel

import fuseplane
from fuseplane import outputs, testing
from fuseplane.backend import hooks
from fuseplane.cli import make_parser
from fuseplane.config import EngineSettings
from fuseplane.ops import Op
from fuseplane.plugins import ENTRY_POINT_GROUP, Plugins
from fuseplane.plugins.fingerprint import packages_of
from fuseplane.serving.app import Service, make_app
from fuseplane.serving.settings import ServerSettings

MODULES = (
    "fuseplane",
    "fuseplane.architecture",
    "fuseplane.backend",
    "fuseplane.config",
    "fuseplane.ops",
    "fuseplane.testing",
)
# Classes that are public only in part. Users do not make the last three.
ONLY = {
    "Architecture": {"config", "forward"},
    "Op": {"name", "reference"},
    "Scope": {"addend", "attention", "linear", "parameter", "prefix", "rms_norm", "share", "experts", "router"},
    "Value": {"width"},
}
DEMAND = "requires "  # a fact that may go, and may not come


def surface():
    found = {"entry point group": [ENTRY_POINT_GROUP]}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            found |= describe(f"{module.__name__}.{name}", getattr(module, name))
    for returned in (outputs.Logprob, outputs.RequestMetrics, outputs.BeamSearchOutput, outputs.BeamSearchSequence):
        found |= describe(f"result {returned.__name__}", returned)
    for name, hook in hookspecs().items():
        answers = "first answer" if hook.fuseplane_spec["firstresult"] else "all answers"
        found[f"hook {name}"] = [answers, *(f"gives {one}" for one in inspect.signature(hook).parameters)]
    for title, model in settings_models().items():
        found |= {f"setting {name} ({title})": _field_facts(field) for name, field in fields_of(model)}
    testing.pytest_addoption(parser := Mock())
    found["command pytest -p fuseplane.testing"] = [call.args[0] for call in parser.getgroup().addoption.call_args_list]
    return found | dict(_commands(make_parser())) | dict(_routes())


def breaks(recorded, current):
    for name, facts in recorded.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        lost = [fact for fact in facts if fact not in current[name] and not fact.startswith(DEMAND)]
        yield from (f"{name} has lost '{fact}'" for fact in lost)
        yield from (f"{name} now {fact}" for fact in current[name] if fact not in facts and fact.startswith(DEMAND))


def hookspecs():
    return {name: hook for name, hook in vars(hooks).items() if name.startswith("fuseplane_")}


def settings_models():
    """By title. Those of a stranger's backend, which may be installed here, are left out."""
    ours = [plugin for plugin in Plugins()._plugins if "fuseplane" in packages_of(plugin.entry)]
    return {
        "Engine": EngineSettings,
        "Sampling": fuseplane.SamplingParams,
        "Beam search": fuseplane.BeamSearchParams,
        "Server": ServerSettings,
        **{f"additional_config.{name}": model for plugin in ours for name, model in plugin.settings.items()},
    }


def fields_of(model, prefix=""):
    """With those of the groups inside it, by dotted name."""
    for name, field in model.model_fields.items():
        yield prefix + (field.alias or name), field
        for kind in (field.annotation, *get_args(field.annotation)):
            if inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from fields_of(kind, f"{prefix}{name}.")


def choices(kind):
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if isinstance(kind, enum.EnumType):
        return list(kind.__members__)
    return [choice for inner in get_args(kind) for choice in choices(inner)]


def describe(name, value):
    if isinstance(value, Op):
        return {name: _parameters(value.reference)}
    if inspect.isfunction(value):
        return {name: _parameters(value)}
    if isinstance(value, enum.EnumType):
        return {name: list(value.__members__)}
    if not inspect.isclass(value):
        return {name: [f"= {value!r}"] if isinstance(value, int | str) else []}
    only = ONLY.get(value.__name__)
    ours = [base for base in value.__mro__ if base.__module__.partition(".")[0] not in ("builtins", "pydantic", "abc")]
    members = {member for base in ours for member in (*vars(base), *vars(base).get("__annotations__", ()))}
    members = only or {one for one in members if one == "__call__" or not one.startswith(("_", "model_"))}
    facts = [f"has {member}" for member in sorted(members - {"engine"})]
    facts += [f"is {base.__name__}" for base in value.__mro__[1:] if issubclass(base, Exception)]
    facts += [f"{DEMAND}the method {one}" for one in sorted(getattr(value, "__abstractmethods__", ()))]
    if issubclass(value, BaseModel):
        facts += [DEMAND + field for field, about in value.model_fields.items() if about.is_required()]
    elif inspect.isfunction(value.__init__) and value.__name__ not in ("Op", "Scope", "Value"):
        facts += [fact for fact in _parameters(value) if only is None or only.intersection(fact.split())]
    found = {name: facts}
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else ()
    for member in sorted(members.difference(fields)):
        if inspect.isroutine(method := getattr(value, member, None)):
            found[f"{name}.{member}"] = _parameters(method)
    return found


def _parameters(function):
    facts = ["async"] if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function) else []
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            facts.append("takes " + ("*" if one.kind == one.VAR_POSITIONAL else "**"))
            continue
        facts.append(f"takes {one.name}")
        facts += [] if one.kind == one.KEYWORD_ONLY else [f"{one.name} at {place}"]
        facts += [DEMAND + one.name] if one.default is one.empty else _default(f"{one.name} ", one.default)
    return facts


def _default(prefix, value):
    return [f"{prefix}= {value!r}"] if isinstance(value, int | float | str | None) else []


def _field_facts(field):
    default = [f"{DEMAND}a value"] if field.is_required() else _default("", field.default)
    return default + [f"may be {choice}" for choice in choices(field.annotation)]


def _commands(parser):
    facts = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from _commands(inner)
        else:
            names = action.option_strings or [action.metavar or action.dest]
            facts += names + ([DEMAND + names[-1]] if action.required else [])
    yield f"command {parser.prog}", facts


def _routes():
    document = make_app(Service(), ServerSettings()).openapi()
    for path, methods in document["paths"].items():
        yield f"route {path}", list(map(str.upper, methods))
    for name, schema in document["components"]["schemas"].items():
        demands = [DEMAND + field for field in schema.get("required", ())] if name.endswith("Request") else []
        yield f"body {name}", [*schema.get("properties", ()), *demands]
