"""JSON schemas, made ready for llguidance."""

import json
from typing import Any

from fuseplane.errors import RequestError, brief

MAX_GRAMMAR_BYTES = 128 << 10
# Room for a new line and its indentation. Without a bound, a model that is unsure can write spaces for ever.
_WHITESPACE = r"[ ]|\n[ \t]{0,20}"


def schema_text(schema: Any) -> str:
    """Takes a schema or its JSON text. The schema's own options for llguidance are dropped."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            raise ValueError("it is not an object")
        options = {"x-guidance": {"whitespace_pattern": _WHITESPACE}}
        return json.dumps(schema | options, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"the JSON schema is invalid ({brief(error)}); correct it") from None
