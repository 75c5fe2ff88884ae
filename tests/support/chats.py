"""Messages in OpenAI's form."""

import json

_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "A forecast.", "parameters": _CITY}}


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls):
    return {"role": "assistant", "content": content} | ({"tool_calls": list(calls)} if calls else {})


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(city):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    return {"id": _call_id(city), "type": "function", "function": function}


def result(city, content):
    return {"role": "tool", "tool_call_id": _call_id(city), "content": content}


def _call_id(city):
    return f"call_{city.encode().hex()}"
