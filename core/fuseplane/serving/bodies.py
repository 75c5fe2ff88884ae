"""From a request's bytes to a checked model, and from a response to bytes."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError

from fuseplane.serving.errors import ApiError
from fuseplane.serving.lacking import refuse_lacking

MAX_JSON_DEPTH = 64
_TOO_DEEP = f"the JSON is nested more than {MAX_JSON_DEPTH} deep; flatten it"
_Model = TypeVar("_Model", bound=BaseModel)

# The output is ASCII, so no client can take a character inside a string, such as U+2028, for the end of a line.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def parse_json(data: bytes | str) -> Any:
    try:
        return json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise ApiError(_TOO_DEEP) from None
    except ValueError as error:
        raise ApiError(f"the request is not valid JSON ({str(error).partition(';')[0]}); correct it") from None


def validate(model: type[_Model], body: Any) -> _Model:
    if not isinstance(body, dict):
        raise ApiError("the request is not a JSON object; put its fields between braces")
    _check_values(body)
    refuse_lacking(model, body)
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise _describe(error, body) from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number in JSON")


def _check_values(body: dict[str, Any]) -> None:
    """Templates and grammars recurse, and native libraries take only real text."""
    level: list[Any] = [body]
    for _ in range(MAX_JSON_DEPTH):
        inner = []
        for container in level:
            for value in [*container, *container.values()] if isinstance(container, dict) else container:
                if isinstance(value, dict | list):
                    inner.append(value)
                elif isinstance(value, str) and not value.isascii():
                    try:
                        value.encode()
                    except UnicodeEncodeError:
                        raise ApiError("a string holds a lone surrogate, which is not text; remove it") from None
        if not (level := inner):
            return
    raise ApiError(_TOO_DEEP)


def _describe(error: ValidationError, body: dict[str, Any]) -> ApiError:
    """Of a union's complaints, the one that got furthest into the body is about the form that was meant."""
    problems = [(_path(one, body), one) for one in error.errors(include_url=False)]
    path, problem = max(problems, key=lambda pair: (pair[1]["type"] in ("too_long", "value_error"), len(pair[0])))
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:60]}" for part in path).lstrip(".")
    match problem["type"]:
        case "missing":
            message = f"{name} is missing; give it a value"
        case "too_long":
            message = f"{name} has more than {problem['ctx']['max_length']} entries; give fewer"
        case "value_error":
            message = str(problem["ctx"]["error"])
        case kind:
            rule = "it should be an object" if kind == "model_type" else problem["msg"].replace("Input", "it", 1)
            verdict = "is not supported" if kind in ("literal_error", "union_tag_invalid") else "is invalid"
            shown = "" if isinstance(problem["input"], dict | list) else f"={to_json(problem['input'])[:60]}"
            message = f"{name}{shown} {verdict}; {rule[0].lower()}{rule[1:]}"
    return ApiError(message, param=name or None)


def _path(problem: Mapping[str, Any], value: Any) -> list[str | int]:
    """The complaint's place, without pydantic's names for the members of unions."""
    path, parts = [], problem["loc"]
    is_missing = problem["type"] == "missing"
    for part in parts[:-1] if is_missing else parts:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            path.append(part)
            value = value[part]
    return [*path, parts[-1]] if is_missing else path
