"""The forms that a prompt can take, and the adapter that it may ask for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypeAlias, TypedDict

from fuseplane.errors import RequestError


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]  # only requests with the same salt share the prefix cache


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only echoed in the output
    cache_salt: NotRequired[str]


Prompt: TypeAlias = str | TextPrompt | TokensPrompt


def listed(prompts: Any) -> list[Any]:
    is_many = hasattr(prompts, "__iter__") and not isinstance(prompts, str | bytes | Mapping)
    return list(prompts) if is_many else [prompts]


def one_each(given: Any, num_prompts: int, what: str) -> Sequence[Any]:
    each = given if isinstance(given, Sequence) else [given] * num_prompts
    if len(each) != num_prompts:
        raise RequestError(f"{num_prompts} prompts have {len(each)} {what}; give one, or one each")
    return each


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter that PEFT has saved. Its name and its weights identify it, so the number may be anything."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]  # a folder, or a name on the hub
    base_model_name: str | None = None  # it has no effect
    load_inplace: bool = False  # read the files again, even if their sizes and times are the same
