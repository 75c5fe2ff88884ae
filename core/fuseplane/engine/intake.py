"""Checking a prompt and its parameters. Whatever passes here cannot fail inside a step."""

import operator
import random
import threading
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from fuseplane.config import EngineSettings
from fuseplane.engine.grammar import Grammar, Grammars
from fuseplane.engine.request import Request
from fuseplane.errors import RequestError
from fuseplane.inputs import Prompt, TokensPrompt
from fuseplane.loading.description import ModelDescription
from fuseplane.sampling_params import SamplingParams, StructuredOutputsParams
from fuseplane.text.chat import Message
from fuseplane.text.tokenizer import Tokenizer


class Intake:
    def __init__(
        self, settings: EngineSettings, model: ModelDescription, tokenizer: Tokenizer | None, cache_tokens: int
    ) -> None:
        self._settings = settings
        self._model = model
        self._tokenizer = tokenizer
        self._cache_tokens = cache_tokens
        self._ids = count()
        self._seeds = random.Random(settings.seed)
        self._grammars: Grammars | None = None
        self._lock = threading.Lock()
        own_eos = tokenizer.eos_token_id if tokenizer else None
        self.eos_token_ids = model.eos_token_ids
        if own_eos is not None and own_eos < model.config.vocab_size:
            self.eos_token_ids |= {own_eos}

    def default_params(self) -> SamplingParams:
        return SamplingParams(**self._model.sampling_defaults)

    def make_request(self, prompt: Prompt, params: SamplingParams, max_logprobs: int | None = None) -> Request:
        """Raises `RequestError`, and touches no state that another request depends on. Any thread may call it."""
        text, token_ids = self._read_prompt(prompt)
        params = self._with_defaults(params)
        eos_token_ids = frozenset() if params.ignore_eos else self.eos_token_ids
        self._check_params(params, self._settings.max_logprobs if max_logprobs is None else max_logprobs)
        if params.min_tokens and len({*params.stop_token_ids, *eos_token_ids}) == self._model.config.vocab_size:
            raise RequestError("min_tokens cannot be met when every token is a stop token; shorten stop_token_ids")
        return Request(
            request_id=str(next(self._ids)),
            prompt=text,
            prompt_token_ids=token_ids,
            params=params,
            max_tokens=self._fit(len(token_ids), params.max_tokens),
            grammar=self._compile(params.structured_outputs) if params.structured_outputs else None,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            eos_token_ids=eos_token_ids,
        )

    def chat_prompt(self, messages: Sequence[Message], **options: Any) -> TokensPrompt:
        tokenizer = self.require_tokenizer("chat")
        text = tokenizer.chat_template.render(messages, **options)
        # The template writes whatever special tokens the model expects.
        return {"prompt": text, "prompt_token_ids": tokenizer.encode(text, add_special_tokens=False)}

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"{purpose} needs a tokenizer; use token ids, or turn off skip_tokenizer_init")
        return self._tokenizer

    def _compile(self, constraint: StructuredOutputsParams) -> Grammar:
        with self._lock:
            if self._grammars is None:
                tokenizer = self.require_tokenizer("a structured output")
                self._grammars = Grammars(tokenizer, self._model.config.vocab_size, self.eos_token_ids)
        return self._grammars.compile(constraint)

    def _read_prompt(self, prompt: Any) -> tuple[str | None, list[int]]:
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or not fields or fields.keys() - {"prompt", "prompt_token_ids"}:
            raise RequestError(f"{prompt!r:.60} is not a prompt; give a string or {{'prompt_token_ids': [...]}}")
        text, token_ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if token_ids is None:
            if not isinstance(text, str) or not text:
                raise RequestError("the prompt is empty or is not a string; give some text")
            token_ids = self.require_tokenizer("a text prompt").encode(text)
            if not token_ids:
                raise RequestError(f"the prompt {text!r:.60} gives no tokens with this tokenizer; give other text")
        checked = self._token_ids(token_ids, "the prompt")
        if not checked:
            raise RequestError("the prompt is empty; give at least one token id")
        return text, checked

    def _token_ids(self, given: Iterable[Any], place: str) -> list[int]:
        try:
            token_ids = list(map(operator.index, given))
        except TypeError:
            raise RequestError(f"{place} holds something other than token ids; give a list of integers") from None
        vocab_size = self._model.config.vocab_size
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
            stray = next(token for token in token_ids if not 0 <= token < vocab_size)
            raise RequestError(f"token id {stray} in {place} is outside the vocabulary; use 0 to {vocab_size - 1}")
        return token_ids

    def _with_defaults(self, params: Any) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"{params!r:.60} is not a set of sampling parameters; give a SamplingParams")
        defaults = self._model.sampling_defaults.items()
        values = params.__dict__ | {name: value for name, value in defaults if name not in params.model_fields_set}
        if values["max_tokens"] is not None:
            values["max_tokens"] = max(values["max_tokens"], params.min_tokens)
        # Validating again copies the lists, which the caller may have changed in place, or may yet.
        return SamplingParams(**values)

    def _check_params(self, params: SamplingParams, max_logprobs: int) -> None:
        self._token_ids(params.stop_token_ids, "stop_token_ids")
        self._token_ids(params.logit_bias or (), "logit_bias")
        if params.stop:
            self.require_tokenizer("a stop string")
        for name in ("logprobs", "prompt_logprobs"):
            if (wanted := getattr(params, name) or 0) > max_logprobs:
                raise RequestError(
                    f"{name}={wanted} exceeds the limit of {max_logprobs}; lower it or raise max_logprobs"
                )

    def _fit(self, prompt_len: int, max_tokens: int | None) -> int:
        """How many tokens the request may generate."""
        limit = self._model.max_context
        if prompt_len + (max_tokens != 0) > limit:
            raise RequestError(
                f"the prompt has {prompt_len} tokens, which leaves none of this model's maximum context length of "
                f"{limit} for the output; shorten it, or raise max_model_len"
            )
        # The last token is never computed, so it needs no slot.
        room = self._cache_tokens - prompt_len + 1
        wanted = min(max(room, 1) if max_tokens is None else max_tokens, limit - prompt_len)
        if max(wanted, 1) > room:
            raise RequestError(
                f"{prompt_len} prompt tokens and {wanted} output tokens exceed the whole cache, which holds "
                f"{self._cache_tokens}; shorten the request, or give the cache more memory"
            )
        return wanted
