"""Checking a prompt and its parameters. Whatever passes here cannot fail inside a step."""

from __future__ import annotations

import operator
import os
import random
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from fuseplane.config import EngineSettings
from fuseplane.config.vllm import PROMPT_ENTRIES, refusal
from fuseplane.engine.constrained import allowed_bits
from fuseplane.engine.messages import NewRequest, Suppression
from fuseplane.engine.token_filter import TokenFilter, token_bits
from fuseplane.errors import CacheTooSmallError, RequestError
from fuseplane.frontend.forking import require_owner
from fuseplane.frontend.request import Request
from fuseplane.inputs import LoRARequest, Prompt
from fuseplane.loading.files import open_model
from fuseplane.sampling_params import SamplingParams, StructuredOutputsParams
from fuseplane.structured.grammar import Grammar, Grammars
from fuseplane.text.chat import ChatPrompt, Message, read_template
from fuseplane.text.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from fuseplane.frontend.lora import LoadedLora, Loras
    from fuseplane.frontend.pooling import Pooler
    from fuseplane.loading.description import ModelDescription
    from fuseplane.parsing.chats import Chats, Turn
    from fuseplane.parsing.tools import ToolUse

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt", *PROMPT_ENTRIES}
_MORE_CACHE = "give the cache more memory (gpu_memory_utilization or kv_cache_memory_bytes)"
_TASKS = {
    "generate": ("generate text", "generate or chat (/v1/completions, /v1/chat/completions)"),
    "embed": ("give embeddings", "embed (/v1/embeddings)"),
    "classify": ("classify", "classify (/classify)"),
    "score": ("score pairs of texts", "score (/score, /v1/rerank)"),
}
_MAX_BAD_WORD_TOKENS = 1 << 14  # it bounds the time for which a step looks them up


class _Resolved(NamedTuple):
    params: SamplingParams  # a checked copy, with the model's defaults filled in
    stop_ids: frozenset[int]  # every token that stops the output
    token_filter: TokenFilter | None


def tokenizer_for(settings: EngineSettings, model: ModelDescription) -> Tokenizer | None:
    if settings.skip_tokenizer_init:
        return None
    files = open_model(settings.tokenizer, None, settings.download_dir) if settings.tokenizer else model.text_files
    template = read_template(settings.chat_template) if settings.chat_template else None
    tokenizer = load_tokenizer(files, template, settings.trust_remote_code)
    tokenizer.default_chat_options = settings.default_chat_template_kwargs
    tokenizer.joins_text_parts = settings.chat_template_content_format == "string"
    return tokenizer


def eos_token_ids(model: ModelDescription, tokenizer: Tokenizer | None) -> frozenset[int]:
    own = tokenizer.eos_token_id if tokenizer else None
    return model.eos_token_ids | {own} if own is not None and own < model.config.vocab_size else model.eos_token_ids


class InputProcessor:
    def __init__(
        self,
        settings: EngineSettings,
        model: ModelDescription,
        tokenizer: Tokenizer | None,
        cache_tokens: int,
        output_formats: Sequence[Any] = (),
    ) -> None:
        """`output_formats` are those that plugins add."""
        self._output_formats = output_formats
        self._settings = settings
        self._model = model
        self._tokenizer = tokenizer
        self._cache_tokens = cache_tokens
        self._ids = count()
        self._seeds = random.Random(settings.seed)
        self._grammars: Grammars | None = None
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._last_resolved: _Resolved | None = None
        self._suppression = Suppression(model.suppressed_token_ids, model.begin_suppressed_token_ids, model.bad_words)
        self.eos_token_ids = eos_token_ids(model, tokenizer)
        self.loras: Loras | None = None
        if settings.enable_lora:
            from fuseplane.frontend import lora

            self.loras = lora.Loras(settings, model)

    def lora_for(self, request: LoRARequest | None) -> LoadedLora | None:
        if request is None:
            return None
        if not (isinstance(request, LoRARequest) and isinstance(request.lora_path, str | os.PathLike)):
            raise RequestError(f"lora_request={request!r:.60} is invalid; give a LoRARequest(name, number, path)")
        if self.loras is None:
            raise RequestError("lora_request needs an engine that takes adapters; set enable_lora")
        return self.loras.resolve(request)

    def default_params(self) -> SamplingParams:
        return SamplingParams(**self._defaults_for(SamplingParams()))

    def make_request(
        self,
        prompt: Prompt | ChatPrompt,
        params: SamplingParams,
        max_logprobs: int | None = None,
        *,
        cache_salt: str | None = None,
        priority: int = 0,
        pools: bool = False,
        lora: LoadedLora | None = None,
    ) -> Request:
        """Raises `RequestError`, and touches no state that another request depends on. Any thread may call it.

        `cache_salt` takes the place of the prompt's own.
        """
        require_owner(self._pid)
        if not pools:
            self.require_task("generate")
        given = params
        params, stop_ids, token_filter = self._resolve(params)
        eos_ids, reading, markup = frozenset() if params.ignore_eos else self.eos_token_ids, None, {}
        if isinstance(prompt, ChatPrompt):
            turn = cast("Turn", prompt)
            # The 16 tokens that an output has by default leave no room for reasoning.
            may_reason = "max_tokens" in (*given.model_fields_set, *self._model.sampling_defaults)
            params, reading = turn.constrain(params, may_reason)
            markup = dict(turn.markup_ids)
            if not params.ignore_eos:
                eos_ids, stop_ids = eos_ids | turn.stop_ids, stop_ids | turn.stop_ids
        text, token_ids, own_salt = self._read_prompt(prompt, params)
        cache_salt = own_salt if cache_salt is None else cache_salt
        if not isinstance(cache_salt, str | None):
            raise RequestError(f"cache_salt is of type {type(cache_salt).__name__}; give a string")
        limit = self._settings.max_logprobs if max_logprobs is None else max_logprobs
        for name in ("prompt_logprobs",) if params.logprob_token_ids else ("logprobs", "prompt_logprobs"):
            if (wanted := getattr(params, name) or 0) > limit:
                raise RequestError(f"{name}={wanted} exceeds the limit of {limit}; lower it or raise max_logprobs")
        max_tokens, limit_error = self._fit(len(token_ids), params)
        grammar = self._compile(params.structured_outputs, cache_salt) if params.structured_outputs else None
        if grammar and token_filter:
            self._require_first_token(grammar, token_filter)
        new = NewRequest(
            number=next(self._ids),
            prompt_token_ids=token_ids,
            params=params,
            max_tokens=max_tokens,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            stop_ids=stop_ids,
            grammar=grammar.tokens if grammar else None,
            token_filter=token_filter,
            priority=_checked_priority(priority) if self._settings.scheduling_policy == "priority" else 0,
            cache_salt=None if cache_salt is None else str.__str__(cache_salt),  # not a type of the caller's own
            suppression=self._suppression,
            lora=lora.file if lora else None,
        )
        return Request(
            request_id=str(new.number),
            prompt=text,
            new=new,
            eos_token_ids=eos_ids,
            reading=reading,
            markup=markup,
            grammar=grammar,
            lora=lora,
            starts_reply=isinstance(prompt, ChatPrompt) and prompt.starts_reply,
            limit_error=limit_error,
        )

    def chat_prompt(
        self, messages: Sequence[Message], params: Any = None, use: ToolUse | None = None, /, **options: Any
    ) -> Turn:
        return self.chats.turn(messages, options, use, limit=self.prompt_limit(params))

    @cached_property
    def chats(self) -> Chats:
        from fuseplane.parsing.chats import Chats, Formats  # not before the first chat, so that a start does not wait

        self.require_task("generate")
        formats = Formats(self._output_formats, self._settings.tool_call_parser, self._settings.reasoning_parser)
        return Chats(self.require_tokenizer("chat"), formats, self.eos_token_ids)

    def pooler(self, task: str | None) -> Pooler:
        """With no `task`, any model that pools will do."""
        self.require_task(task or ("classify" if self._model.pooling and self._model.pooling.labels else "embed"))
        return self._pooler

    @cached_property
    def _pooler(self) -> Pooler:
        from fuseplane.frontend.pooling import Pooler

        return Pooler(self, self._model)

    def require_task(self, task: str) -> None:
        own = self._model.pooling.tasks if self._model.pooling else ("generate",)
        if task not in own:
            remedy = " or ".join(_TASKS[one][1] for one in own)
            remedy += ", or start it with runner=pooling" * (task == "embed" and "generate" in own)
            raise RequestError(f"this model cannot {_TASKS[task][0]}; use {remedy}")

    def prompt_limit(self, params: Any) -> int | None:
        """A text with far more tokens is refused before it is tokenised whole, unless it is to be truncated."""
        is_truncated = isinstance(params, SamplingParams) and params.truncate_prompt_tokens
        return None if is_truncated else self._model.max_context

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"{purpose} needs a tokenizer; use token ids, or turn off skip_tokenizer_init")
        return self._tokenizer

    def _compile(self, constraint: StructuredOutputsParams, cache_salt: str | None) -> Grammar:
        with self._lock:
            if self._grammars is None:
                tokenizer = self.require_tokenizer("a structured output")
                self._grammars = Grammars(tokenizer, self._model.config.vocab_size, self.eos_token_ids)
        return self._grammars.compile(constraint, cache_salt)

    def _read_prompt(self, prompt: Any, params: SamplingParams) -> tuple[str | None, list[int], str | None]:
        """Its text, its token ids and its cache salt."""
        if isinstance(prompt, ChatPrompt):
            prompt = {"prompt": prompt.text, "prompt_token_ids": prompt.token_ids}
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or not fields or fields.keys() - _PROMPT_KEYS:
            raise RequestError(f"{prompt!r:.60} is not a prompt; give a string or {{'prompt_token_ids': [...]}}")
        if cause := refusal(fields, PROMPT_ENTRIES):
            raise RequestError(cause)
        text, token_ids, cache_salt = fields.get("prompt"), fields.get("prompt_token_ids"), fields.get("cache_salt")
        if is_text := token_ids is None:
            if not isinstance(text, str) or not text:
                raise RequestError("the prompt is empty or is not a string; give some text")
            token_ids = self.require_tokenizer("a text prompt").encode(text, limit=self.prompt_limit(params))
            if not token_ids:
                raise RequestError(f"the prompt {text!r:.60} gives no tokens with this tokenizer; give other text")
        checked = self._token_ids(token_ids, "the prompt")
        if not checked:
            raise RequestError("the prompt is empty; give at least one token id")
        if params.truncate_prompt_tokens and len(checked) > (count := self._truncated_length(params)):
            text, checked = self._truncated(checked, count, params.truncation_side, is_text)
        return text, checked, cache_salt

    def _truncated_length(self, params: SamplingParams) -> int:
        if params.truncate_prompt_tokens and params.truncate_prompt_tokens > 0:
            return params.truncate_prompt_tokens
        limit, max_tokens = self._model.max_context, params.max_tokens
        return limit - (max_tokens if max_tokens is not None and max_tokens < limit else 1)

    def _truncated(
        self, token_ids: list[int], count: int, side: str | None, is_text: bool
    ) -> tuple[str | None, list[int]]:
        """The text and the ids that are kept."""
        start = self._tokenizer.encode("") if self._tokenizer and is_text and side is None else []
        start = start if token_ids[: len(start)] == start and len(start) < count else []
        kept = token_ids[:count] if side == "right" else token_ids[len(start) - count :]
        return self._tokenizer.decode(kept) if self._tokenizer else None, start + kept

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

    def _resolve(self, params: Any) -> _Resolved:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"{params!r:.60} is not a set of sampling parameters; give a SamplingParams")
        values = params.__dict__ | self._defaults_for(params)
        if values["max_tokens"] is not None:
            values["max_tokens"] = max(values["max_tokens"], params.min_tokens)
        if params.logprob_token_ids:
            values["logprobs"] = len(params.logprob_token_ids)
        # Many prompts may come with one large logit_bias, and they share one copy of it.
        if (resolved := self._last_resolved) is None or resolved.params.__dict__ != values:
            # Validating again copies the lists, which the caller may have changed in place, or may yet.
            params = SamplingParams(**values)
            stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.eos_token_ids)
            self._check_params(params, stop_ids)
            resolved = self._last_resolved = _Resolved(params, stop_ids, self._token_filter(params, stop_ids))
        return resolved

    def _token_filter(self, params: SamplingParams, stop_ids: frozenset[int]) -> TokenFilter | None:
        if not (params.allowed_token_ids or params.bad_words):
            return None
        words: set[tuple[int, ...]] = set()
        num_tokens = 0
        for word in params.bad_words:
            # A word has other tokens at the start of a text than after a space.
            for spelling in (bare, f" {bare}") if (bare := word.lstrip()) else (word,):
                if not (token_ids := self.require_tokenizer("bad_words").encode(spelling, add_special_tokens=False)):
                    raise RequestError(f"the bad word {word!r:.60} gives no tokens with this tokenizer; leave it out")
                words.add(tuple(self._token_ids(token_ids, "bad_words")))
                if (num_tokens := num_tokens + len(token_ids)) > _MAX_BAD_WORD_TOKENS:
                    raise RequestError(f"bad_words has more than {_MAX_BAD_WORD_TOKENS} tokens; give fewer words")
        token_filter = TokenFilter(self._model.config.vocab_size, params.allowed_token_ids, words)
        banned = self._suppression.always | self._suppression.first | (stop_ids if params.min_tokens else set())
        if not token_filter.allowed & ~token_bits(banned):
            raise RequestError(
                "allowed_token_ids and bad_words leave no token that min_tokens and the model's generation_config.json "
                "would allow; allow more tokens, or ban fewer words"
            )
        return token_filter

    def _require_first_token(self, grammar: Grammar, token_filter: TokenFilter) -> None:
        first = allowed_bits(grammar.tokens.first_mask, self._model.config.vocab_size)
        if first and not first & token_filter.allowed:
            raise RequestError(
                "allowed_token_ids and bad_words leave no token with which the structured output could begin; "
                "allow more tokens, or ban fewer words"
            )

    def _defaults_for(self, params: SamplingParams) -> dict[str, Any]:
        """The model's values for the fields that were left out. They give way to those that were not."""
        given = params.model_fields_set
        defaults = {name: value for name, value in self._model.sampling_defaults.items() if name not in given}
        if self._tokenizer is None or not params.detokenize:
            defaults.pop("stop", None)
        if "min_tokens" in defaults and (max_tokens := defaults.get("max_tokens", params.max_tokens)) is not None:
            if "max_tokens" in given:
                defaults["min_tokens"] = min(defaults["min_tokens"], max_tokens)
            else:
                defaults["max_tokens"] = max(defaults["min_tokens"], max_tokens)
        return defaults

    def _check_params(self, params: SamplingParams, stop_ids: frozenset[int]) -> None:
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids", "logprob_token_ids"):
            self._token_ids(getattr(params, name) or (), name)
        if params.return_hidden_states and not self._settings.enable_return_hidden_states:
            raise RequestError("return_hidden_states needs an engine that keeps them; set enable_return_hidden_states")
        if params.stop:
            self.require_tokenizer("a stop string")
        suppressed = self._suppression.always | self._suppression.first
        if params.min_tokens and len(stop_ids.union(suppressed)) == self._model.config.vocab_size:
            raise RequestError("min_tokens cannot be met when every token is a stop token; shorten stop_token_ids")

    def _fit(self, prompt_len: int, params: SamplingParams) -> tuple[int, CacheTooSmallError | None]:
        """How many tokens the request may generate and, if the cache sets that number, the error for reaching it."""
        limit, max_tokens = self._model.max_context, params.max_tokens
        if prompt_len + (max_tokens != 0) > limit:
            raise RequestError(
                f"the prompt has {prompt_len} tokens, which leaves none of this model's maximum context length of "
                f"{limit} for the output; shorten it, or raise max_model_len"
            )
        # The last token is never computed, so it needs no slot.
        room = self._cache_tokens - prompt_len + 1
        wanted = min(limit if max_tokens is None else max_tokens, limit - prompt_len)
        if max(wanted, 1) <= room:
            return wanted, None
        # An output with no limit of the caller's own usually stops long before the cache is full, so it may try.
        is_open_ended = max_tokens in (None, self._model.sampling_defaults.get("max_tokens"))
        needed = min(max(params.min_tokens, 1), wanted) if is_open_ended else wanted
        if max(needed, 1) > room:
            raise CacheTooSmallError(
                f"{prompt_len} prompt tokens and {needed} output tokens exceed the whole cache, which holds "
                f"{self._cache_tokens}; shorten the request, or {_MORE_CACHE}"
            )
        return room, CacheTooSmallError(
            f"the output is unfinished after {room} tokens, which with the prompt's {prompt_len} fill the whole cache; "
            f"{_MORE_CACHE}, or set max_tokens to {room} or less"
        )


def _checked_priority(priority: Any) -> int:
    try:
        return operator.index(priority)
    except TypeError:
        raise RequestError(f"priority={priority!r:.60} is not an integer; give one, lower for more urgent") from None
