"""The forms that a prompt can take, and the adapter that it may ask for."""

import os
from dataclasses import dataclass
from typing import NotRequired, TypeAlias, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]  # only requests with the same salt share the prefix cache


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only echoed in the output
    cache_salt: NotRequired[str]


Prompt: TypeAlias = str | TextPrompt | TokensPrompt


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter that PEFT has saved. Its name and its weights identify it, so the number may be anything."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]  # a folder, or a name on the hub
    base_model_name: str | None = None  # it has no effect
    load_inplace: bool = False  # read the files again, even if their sizes and times are the same
