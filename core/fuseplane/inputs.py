"""The forms that a prompt can take."""

from typing import NotRequired, TypeAlias, TypedDict


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only echoed in the output


Prompt: TypeAlias = str | TextPrompt | TokensPrompt
