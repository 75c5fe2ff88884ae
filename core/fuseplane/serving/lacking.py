"""Fields that other servers take and this one lacks. Those that would change the answer are refused, and no others."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any, NamedTuple

from pydantic import BaseModel

from fuseplane.serving.errors import ApiError
from fuseplane.serving.protocol import GenerationRequest

_MAX_REPORTED = 20
_MAX_COMPARED = 64  # unknown names that are compared with the known ones, which is slow


class _Lacking(NamedTuple):
    advice: str
    idle: tuple[Any, ...] = ()  # values that ask for nothing, besides null, false and the empty string or list


def _each(names: str, advice: str, *idle: Any) -> dict[str, _Lacking]:
    return dict.fromkeys(names.split(), _Lacking(advice, idle))


def _structured(names: str, key: str) -> dict[str, _Lacking]:
    return _each(names, f'use structured_outputs: {{"{key}": ...}}')


_LEAVE_OUT = "leave it out"
_TEXT_ONLY = "send only text"
_OF_PROMPTS = {
    **_each("chat_template", "start the server with --chat-template"),
    **_each("functions", "use tools"),
    **_each("system instructions", "send a system message to /v1/chat/completions"),
    **_each("enable_thinking reasoning thinking think", "use reasoning_effort or chat_template_kwargs in a chat", {}),
    **_each("truncate_prompt_tokens", "shorten the prompt"),
    **_each("extra_body", "put its fields at the top of the request", {}),
}
_OF_GENERATION = {
    **_OF_PROMPTS,
    # OpenAI's
    **_each("function_call", "use tool_choice", "none", "auto"),
    **_each("audio moderation web_search_options suffix", _LEAVE_OUT),
    **_each("modalities", "ask only for text", ["text"]),
    **_each("best_of", "set n and logprobs, and choose among the answers", 1),
    # vLLM's, and their names in SGLang and llama.cpp
    **_structured("guided_json json_schema", "json"),
    **_structured("guided_regex regex", "regex"),
    **_structured("guided_choice", "choice"),
    **_structured("guided_grammar grammar ebnf", "grammar"),
    **_each("guided_decoding structural_tag", "use structured_outputs"),
    **_each("use_beam_search", "beam search is only in Python, as LLM.beam_search"),
    **_each("bad_words allowed_token_ids logits_processors", "use logit_bias or structured_outputs"),
    **_each("logprob_token_ids", "read the likeliest tokens' logprobs"),
    **_each("return_tokens_as_token_ids", "use return_token_ids"),
    **_each("return_prompt_text", "use return_token_ids and /detokenize"),
    **_each("prompt_embeds images image_data", _TEXT_ONLY),
    **_each("lora_path lora_request lora", "merge the adapter into the checkpoint"),
    **_each("guided_whitespace_pattern thinking_token_budget repetition_detection watermarking", _LEAVE_OUT),
    **_each("kv_transfer_params ec_transfer_params vllm_xargs", _LEAVE_OUT, {}),
    # Other servers' names for what is here, and their samplers
    **_each("max_new_tokens max_output_tokens max_completion_tokens n_predict num_predict", "use max_tokens"),
    **_each("min_new_tokens", "use min_tokens", 0),
    **_each("stop_sequences", "use stop"),
    **_each("random_seed", "use seed"),
    **_each("repeat_penalty", "use repetition_penalty", 1),
    **_each("typical_p tfs tfs_z", "use top_p or min_p", 1),
    **_each("top_a mirostat mirostat_mode dry_multiplier xtc_probability no_repeat_ngram_size", _LEAVE_OUT, 0),
    # Each of these belongs to the other route
    **_each("prompt echo", "use /v1/completions"),
    **_each("messages tools documents top_logprobs", "use /v1/chat/completions", 0),
}
_NESTED = {
    "structured_outputs": {
        **_each("structural_tag", "use grammar"),
        **_each("whitespace_pattern disable_any_whitespace", _LEAVE_OUT),
        **_each("disable_additional_properties", "set additionalProperties to false in the schema"),
    },
    "response_format": _each("schema", 'use the type json_schema, with json_schema: {"schema": ...}'),
}
_OF_MESSAGES = {**_each("function_call", "use tool_calls"), **_each("audio images", _TEXT_ONLY)}


def refuse_lacking(model: type[BaseModel], body: dict[str, Any]) -> None:
    """One error for them all. A name that is nearly a known one is taken for a slip, and refused too."""
    if found := list(islice(_refusals(model, body), _MAX_REPORTED)):
        message = ". ".join(f"{name} is not supported by this server; {advice}" for name, advice in found)
        raise ApiError(message, param=found[0][0])


def _refusals(model: type[BaseModel], body: dict[str, Any]) -> Iterator[tuple[str, str]]:
    lacking = _OF_GENERATION if issubclass(model, GenerationRequest) else _OF_PROMPTS
    unknown = {name: value for name, value in body.items() if name not in model.model_fields and value is not None}
    if unknown.get("best_of") == body.get("n"):
        unknown.pop("best_of", None)
    yield from _asked_for(unknown, lacking, "")
    for name in islice((name for name in unknown if name not in _OF_GENERATION), _MAX_COMPARED):
        for known in get_close_matches(name[:60].lower(), model.model_fields, n=1, cutoff=0.85):
            yield name[:60], f"did you mean {known}?"
    for name, inner in _NESTED.items():
        yield from _asked_for(body.get(name), inner, f"{name}.")
    for index, message in enumerate(messages if isinstance(messages := body.get("messages"), list) else ()):
        yield from _asked_for(message, _OF_MESSAGES, f"messages[{index}].")


def _asked_for(given: Any, lacking: Mapping[str, _Lacking], place: str) -> Iterator[tuple[str, str]]:
    for name, value in given.items() if isinstance(given, dict) else ():
        if name in lacking and value is not False and value not in (None, "", [], *lacking[name].idle):
            yield place + name, lacking[name].advice
