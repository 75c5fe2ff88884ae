"""Chat templates, rendered in Jinja's sandbox with the names that transformers gives them."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from fuseplane.config.files import read_text
from fuseplane.errors import RequestError, SettingsError, brief
from fuseplane.loading.files import ModelFiles

Message = Mapping[str, Any]


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    token_ids: list[int]
    starts_reply: bool  # the output is a text of its own, and does not continue the last message
    shows_tools: bool  # false if tools were given and the template has no place for them


class ChatTemplate:
    def __init__(
        self, files: ModelFiles, config: Mapping[str, Any], special_tokens: Mapping[str, str], override: str | None
    ) -> None:
        self._model = files.name
        self._special_tokens = special_tokens
        stored = override or (
            read_text(path) if (path := files.find("chat_template.jinja")) else config.get("chat_template")
        )
        named = stored if isinstance(stored, list) else [{"name": "default", "template": stored}]
        self._sources: dict[str, str] = {
            str(one.get("name")): one["template"]
            for one in named
            if isinstance(one, dict) and isinstance(one.get("template"), str)
        }

    @property
    def exists(self) -> bool:
        return bool(self._sources.get("default"))

    def require(self) -> str:
        if not (source := self._sources.get("default")):
            raise RequestError(f"{self._model} has no chat template; give one with --chat-template")
        return source

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> str:
        source = chat_template or (tools and self._sources.get("tool_use")) or self.require()
        if add_generation_prompt and continue_final_message:
            raise RequestError("continue_final_message conflicts with add_generation_prompt; turn that off")
        if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
            raise RequestError("the conversation has no messages; give a list of {'role': ..., 'content': ...}")
        plain = [_plain(message, index) for index, message in enumerate(messages)]
        given = {"messages": plain, "tools": tools, "documents": None, "add_generation_prompt": add_generation_prompt}
        try:
            text = str(_compile(source).render({**self._special_tokens, **given, **variables}))
        except Exception as error:
            raise RequestError(
                f"the chat template failed ({brief(error)}); change the messages or the template"
            ) from None
        return _cut_after(text, plain[-1]["content"] or "") if continue_final_message else text


def is_batch(messages: Any) -> bool:
    """Whether this is a list of conversations, and not one conversation."""
    return isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)


def read_template(setting: str) -> str:
    """The `chat_template` setting's template, checked for syntax."""
    is_file = os.path.isfile(setting)  # noqa: PTH113 - unlike Path's, it accepts text too long for a file name
    if not is_file and "{" not in setting:
        raise SettingsError(f"chat_template {setting} is neither a file nor a Jinja template; check the path")
    source = read_text(Path(setting)) if is_file else setting
    try:
        _compile(source)
    except Exception as error:
        raise SettingsError(f"chat_template is not valid Jinja ({brief(error)}); correct it") from None
    return source


def _plain(message: Message, index: int) -> dict[str, Any]:
    """The message with its text parts joined."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"message {index} has no role; write it as {{'role': ..., 'content': ...}}")
    content = message.get("content")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if all(isinstance(text, str) for text in texts):
            content = "\n".join(map(str, texts))
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise RequestError(f"message {index} holds something other than text; give a string or text parts")
    if isinstance(calls := message.get("tool_calls"), list) and calls:
        return {**message, "content": content or "", "tool_calls": [_plain_call(call) for call in calls]}
    return {**message, "content": content}


def _plain_call(call: Any) -> Any:
    """OpenAI's clients send a call's arguments as JSON text, and templates expect an object."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        return {
            **call,
            "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"] or "{}")},
        }
    return call


def _cut_after(text: str, content: str) -> str:
    start = text.rfind(content.strip()) if content.strip() else -1
    if start < 0:
        raise RequestError("the chat template does not show the last message, so it cannot be continued; give it text")
    kept = content.lstrip() if text.startswith(content.lstrip(), start) else content.strip()
    return text[: start + len(kept)]


@lru_cache(maxsize=16)
def _compile(source: str) -> Any:
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationBlock(Extension):
        """`{% generation %}` marks text for training, and means nothing here."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationBlock]
    )
    # Jinja's own filter escapes for HTML, and sorts keys.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    return environment.from_string(
        source, globals={"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    )


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
