"""Arguments that vLLM's calls take and ours lack. One that would change the answer is accepted only at its default."""

from collections.abc import Mapping
from typing import Any

from fuseplane.errors import RequestError, suggest

_NO_ADAPTERS = "adapters are not supported; merge the adapter into the checkpoint"
_TEXT_ONLY = "only text is supported; leave it out"
_STRUCTURED = "vLLM has replaced it; use SamplingParams(structured_outputs=...)"

# Each one's default, and why no other value works.
_CALL = {
    "lora_request": (None, _NO_ADAPTERS),
    "prompt_adapter_request": (None, _NO_ADAPTERS),
    "guided_options_request": (None, _STRUCTURED),
    "mm_processor_kwargs": (None, _TEXT_ONLY),
    "tokenization_kwargs": (None, "the tokenizer takes no options here; tokenize first, and give prompt_token_ids"),
    "prompt_token_ids": (None, "vLLM has replaced it; give each prompt as {'prompt_token_ids': [...]}"),
    "prompt_text": (None, "it is part of the prompt here; give {'prompt_token_ids': [...], 'prompt': text}"),
    "chat_template_content_format": ("auto", "the format is chosen from the template; leave it out"),
    "reasoning_ended": (None, "there is no reasoning parser; leave it out"),
}
_NO_EFFECT_ON_ANSWERS = ("priority", "trace_headers", "data_parallel_rank", "concurrency_limit")
PROMPT_ENTRIES = dict.fromkeys(("multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs"), (None, _TEXT_ONLY))
SAMPLING_FIELDS = {
    "best_of": (1, "it is not supported; set n and logprobs=0, and choose by cumulative_logprob"),
    "use_beam_search": (False, "vLLM has replaced it; call beam_search"),
    "bad_words": (None, "it is not supported; ban single tokens with logit_bias"),
    "allowed_token_ids": (None, "it is not supported; use structured_outputs with a choice, or logit_bias"),
    "logits_processors": (None, "it is not supported; use logit_bias or structured_outputs"),
    "guided_decoding": (None, _STRUCTURED),
    "truncate_prompt_tokens": (None, "prompts are never truncated; shorten the prompt"),
    "spaces_between_special_tokens": (True, "text is decoded as the tokenizer defines it; leave it out"),
    "flat_logprobs": (False, "logprobs are always a list of dicts; leave it out"),
    "extra_args": (None, "nothing here would read it; leave it out"),
}


def check_call(given: Mapping[str, Any]) -> None:
    """For the keywords that `generate`, `chat` or `beam_search` does not name itself."""
    for name in given:
        if name not in _CALL and name not in _NO_EFFECT_ON_ANSWERS:
            known = [*_CALL, *_NO_EFFECT_ON_ANSWERS, "sampling_params", "use_tqdm", "chat_template_kwargs"]
            remedy = suggest(name, known, "sampling settings go in SamplingParams", cutoff=0.8)
            raise RequestError(f"{name} is not an argument of this call; {remedy}")
    if cause := refusal(given, _CALL):
        raise RequestError(cause)


def refusal(given: Mapping[str, Any], lacking: Mapping[str, tuple[Any, str]]) -> str | None:
    """One message for all of `lacking` that are given another value than their default."""
    causes = [
        f"{name}={given[name]!r:.60} is refused, because {cause}"
        for name, (default, cause) in lacking.items()
        if name in given and not _is_unset(given[name]) and given[name] != default
    ]
    return ". ".join(causes) or None


def _is_unset(value: Any) -> bool:
    if isinstance(value, list | tuple):  # one for each prompt
        return all(one is None for one in value)
    return value is None or (isinstance(value, Mapping) and not value)
