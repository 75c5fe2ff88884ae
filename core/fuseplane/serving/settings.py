"""The server's settings. Names are vLLM's wherever it has the setting."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fuseplane.config.base import Settings, listed

_Word = Annotated[str, Field(min_length=1)]


class ApiSettings(Settings):
    served_model_name: list[_Word] = Field([], description="the names that requests may give; by default MODEL")
    lora_modules: list[str] = Field(
        [], description="LoRA adapters that requests may name as their model, each as NAME=PATH or as vLLM's JSON"
    )
    max_reply_bytes: int = Field(
        256 << 20, ge=1, description="most memory for one reply, at 64 bytes a token and 512 a logprob"
    )

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _adapters(cls, value: Any) -> Any:
        entries = listed(value)
        return [_lora_module(one) for one in entries if one != ""] if isinstance(entries, list) else entries


def _lora_module(given: Any) -> str:
    """As NAME=PATH."""
    with suppress(ValueError, TypeError, KeyError):
        fields = json.loads(given) if isinstance(given, str) and given.lstrip().startswith("{") else given
        name, path = fields.split("=", 1) if isinstance(fields, str) else (fields["name"], fields["path"])
        if name and path and "=" not in name:
            return f"{name}={path}"
    raise ValueError(f"{given!r:.60} in lora_modules is invalid; write it as NAME=PATH")


class ServerSettings(ApiSettings):
    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on; 0.0.0.0 is every one")
    port: int = Field(8000, ge=0, le=65535, description="0 takes a free one, which the log names")
    api_key: list[str] = Field(
        [], repr=False, description="every route but /health needs one of these; or set FUSEPLANE_API_KEY"
    )
    ssl_certfile: Path | None = Field(None, description="serve HTTPS with this certificate")
    ssl_keyfile: Path | None = Field(None, description="its key, unless the certificate's file holds it")
    allowed_origins: list[str] = Field(
        [], description="the origins whose web pages may call this server (CORS), or *; by default none"
    )
    allowed_methods: list[str] = Field(["*"], description="the HTTP methods that those pages may use")
    allowed_headers: list[str] = Field(["*"], description="the headers that those pages may send")
    allow_credentials: bool = Field(False, description="let those pages send cookies")
    max_num_queued_reqs: int = Field(
        1024, ge=1, description="most prompts waiting or running; a request beyond them gets 429"
    )
    max_body_bytes: int = Field(4 << 20, ge=1, description="a larger request gets 413")
    max_store_bytes: int = Field(
        256 << 20, ge=0, description="most memory for stored responses, in even shares for the keys; 0 stores none"
    )
    client_timeout: float = Field(
        120,
        ge=1,
        le=86400,
        description="seconds for which a client may stall, sending or reading, before it is dropped",
    )
    shutdown_timeout: float = Field(
        300, ge=0, le=86400, description="seconds that running requests get to finish after SIGTERM"
    )
    enable_auto_tool_choice: bool = Field(True, description="look for tool calls in the output, for tool_choice auto")
    allow_runtime_lora_updating: bool = Field(
        False, description="let clients load and unload adapters, from any folder that the server can read, or the hub"
    )
    disable_uvicorn_access_log: bool = Field(False, description="log no line for each request")

    @field_validator("api_key", mode="before")
    @classmethod
    def _keys(cls, value: Any) -> Any:
        keys = listed(value)
        # pydantic's own error would quote the key.
        if not (keys and isinstance(keys, list)) or not all(
            isinstance(key, str) and key.isascii() and key.isprintable() and key.strip() == key != "" for key in keys
        ):
            raise ValueError(
                "the API key is empty, or is not text that a header can carry; give printable ASCII in --api-key or "
                "FUSEPLANE_API_KEY, or set neither that nor VLLM_API_KEY to serve with no key"
            )
        return keys

    @field_validator("allowed_origins", "allowed_methods", "allowed_headers", mode="before")
    @classmethod
    def _words_or_json(cls, value: Any, field: ValidationInfo) -> Any:
        """vLLM's flags take one JSON list."""
        match value := listed(value):
            case [str(text)] if text.lstrip().startswith("["):
                try:
                    return json.loads(text)
                except ValueError:
                    raise ValueError(f'{field.field_name} is not a JSON list; write it as ["a", "b"]') from None
        return value

    @model_validator(mode="after")
    def _consistent(self) -> "ServerSettings":
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z\d+.-]*://[a-z\d._:\[\]-]+", origin):
                raise ValueError(
                    f"no browser sends the origin {origin!r:.60}; write it as https://host or http://host:port, "
                    "in lower case and with no path"
                )
        for name in (*self.allowed_methods, *self.allowed_headers):
            if not re.fullmatch(r"[\w*-]+", name, re.ASCII):
                raise ValueError(f"{name!r:.60} is not a method or a header; give each as a word of its own")
        if not self.allowed_origins and self.allow_credentials:
            raise ValueError("allow_credentials is given, and no origin is allowed; add allowed_origins")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile is given without its certificate; add ssl_certfile")
        return self
