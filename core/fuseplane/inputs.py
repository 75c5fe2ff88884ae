"""The forms that a prompt can take."""

from typing import NotRequired, TypeAlias, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]  # only requests with the same salt share the prefix cache


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only echoed in the output
    cache_salt: NotRequired[str]


Prompt: TypeAlias = str | TextPrompt | TokensPrompt
