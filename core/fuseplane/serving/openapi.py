"""The OpenAPI document. Routes read and write their own JSON, so FastAPI is told here what that holds."""

from typing import Any

from fastapi import FastAPI, Response
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from fuseplane.serving import protocol
from fuseplane.serving.pooling import ROUTES
from fuseplane.serving.translation.messages_request import CountTokensRequest, MessagesRequest
from fuseplane.serving.translation.responses_request import ResponsesRequest

_Schema = dict[str, Any]
_TEXT, _INTEGER, _NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
_MAYBE_TEXT, _MAYBE_OBJECT = {"type": ["string", "null"]}, {"type": ["object", "null"]}


def _object(**fields: _Schema) -> _Schema:
    return {"type": "object", "properties": fields, "required": list(fields)}


def _list(entry: _Schema) -> _Schema:
    return {"type": "array", "items": entry}


def _named(name: str) -> _Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _completion(kind: str, **own: _Schema) -> _Schema:
    choice = _object(
        index=_INTEGER, **own, logprobs=_MAYBE_OBJECT, finish_reason={"enum": ["stop", "length", "tool_calls"]}
    )
    usage = _object(prompt_tokens=_INTEGER, completion_tokens=_INTEGER, total_tokens=_INTEGER)
    return _object(id=_TEXT, object={"const": kind}, created=_INTEGER, model=_TEXT, choices=_list(choice), usage=usage)


def _pooled(name: str = "data", **entry: _Schema) -> _Schema:
    usage = _object(prompt_tokens=_INTEGER, total_tokens=_INTEGER)
    return _object(id=_TEXT, model=_TEXT, usage=usage, **{name: _list(_object(index=_INTEGER, **entry))})


_RESPONSES = {
    "EmbeddingResponse": _pooled(embedding={"anyOf": [_list(_NUMBER), _TEXT]}),
    "ClassifyResponse": _pooled(label=_TEXT, probs=_list(_NUMBER), num_classes=_INTEGER),
    "ScoreResponse": _pooled(score=_NUMBER),
    "RerankResponse": _pooled("results", relevance_score=_NUMBER),
    "Completion": _completion("text_completion", text=_TEXT),
    "ChatCompletion": _completion("chat.completion", message=_object(role={"const": "assistant"}, content=_MAYBE_TEXT)),
    "Response": _object(
        id=_TEXT,
        object={"const": "response"},
        created_at=_INTEGER,
        model=_TEXT,
        status={"enum": ["completed", "incomplete"]},
        output=_list(_object(id=_TEXT, type={"enum": ["reasoning", "message", "function_call"]})),
        usage=_object(input_tokens=_INTEGER, output_tokens=_INTEGER, total_tokens=_INTEGER),
    ),
    "Deleted": _object(id=_TEXT, object={"const": "response.deleted"}, deleted={"const": True}),
    "AnthropicMessage": _object(
        id=_TEXT,
        type={"const": "message"},
        model=_TEXT,
        content=_list(_object(type={"enum": ["thinking", "text", "tool_use"]})),
        stop_reason=_TEXT,
        stop_sequence=_MAYBE_TEXT,
        usage=_object(input_tokens=_INTEGER, cache_read_input_tokens=_INTEGER, output_tokens=_INTEGER),
    ),
    "AnthropicError": _object(type={"const": "error"}, error=_object(type=_TEXT, message=_TEXT)),
    "TokenCount": _object(input_tokens=_INTEGER),
    "Tokens": _object(count=_INTEGER, max_model_len=_INTEGER, tokens=_list(_INTEGER)),
    "Text": _object(prompt=_TEXT),
    "Model": _object(id=_TEXT, object={"const": "model"}, created=_INTEGER, owned_by=_TEXT, max_model_len=_INTEGER),
    "Models": _object(object={"const": "list"}, data=_list(_named("Model"))),
    "Outcome": _object(success={"type": "boolean"}),
    "Version": _object(version=_TEXT),
    "Error": _object(error=_object(message=_TEXT, type=_TEXT, param=_MAYBE_TEXT, code=_MAYBE_TEXT)),
}
_STREAMED = (protocol.ChatRequest, protocol.CompletionRequest, ResponsesRequest, MessagesRequest)
_REQUESTS = (*_STREAMED, CountTokensRequest, protocol.TokenizeRequest, protocol.DetokenizeRequest)


def _content(name: str) -> dict[str, Any]:
    return {"application/json": {"schema": _named(name)}}


def describe(request: type[BaseModel] | None, response: str | None) -> dict[str, Any]:
    """The keywords for a route's decorator."""
    content = _content(response) if response else {}
    if request in _STREAMED:
        content["text/event-stream"] = {}
    error = _content("AnthropicError" if request in (MessagesRequest, CountTokensRequest) else "Error")
    errors = {status: {"description": "An error", "content": error} for status in ("4XX", "503")}
    body = {"requestBody": {"required": True, "content": _content(request.__name__)}} if request else None
    responses = {"200": {"content": content} if content else {}, **errors}
    return {"response_class": Response, "responses": responses, "openapi_extra": body}


def finish_document(app: FastAPI, has_key: bool) -> None:
    """Adds what the routes refer to. FastAPI keeps the document, and serves it as changed here."""
    document = app.openapi()
    modes: Any = [(model, "validation") for model in (*_REQUESTS, *dict.fromkeys(ROUTES.values()))]
    if "/v1/load_lora_adapter" in document["paths"]:
        modes += [(protocol.LoadLoraRequest, "validation"), (protocol.UnloadLoraRequest, "validation")]
    _, requests = models_json_schema(modes, ref_template=_named("{model}")["$ref"])
    document["components"] = {"schemas": requests["$defs"] | _RESPONSES}
    if has_key:
        document["components"]["securitySchemes"] = {
            "key": {"type": "http", "scheme": "bearer"},
            "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
        document["security"] = [{"key": []}, {"header": []}]
        document["paths"]["/health"]["get"]["security"] = []
