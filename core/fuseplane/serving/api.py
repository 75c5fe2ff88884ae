"""The APIs without HTTP: a body in, and a response or an `ApiError` out. The server and `run-batch` share them."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from fuseplane.async_llm import AsyncLLM, finish_requests, run_requests
from fuseplane.errors import RequestError
from fuseplane.inputs import Prompt
from fuseplane.outputs import RequestOutputKind
from fuseplane.serving.adapters import Adapters
from fuseplane.serving.bodies import validate
from fuseplane.serving.errors import ApiError, as_api_errors, dead_engine, full_queue
from fuseplane.serving.pooling import ROUTES, PoolingRequest
from fuseplane.serving.prompts import chat_prompt, listed_prompts, sampling_params
from fuseplane.serving.protocol import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    ModelRequest,
    TokenizeRequest,
)
from fuseplane.serving.replies import ChatReply, Json, Reply, TextReply, limit_reply
from fuseplane.serving.settings import ApiSettings
from fuseplane.serving.template_traits import TemplateTraits
from fuseplane.serving.translated_request import TranslatedRequest, Turns
from fuseplane.serving.translation.messages_reply import MessagesReply
from fuseplane.serving.translation.messages_request import CountTokensRequest, MessagesRequest
from fuseplane.serving.translation.reply import Source, TranslatedReply
from fuseplane.serving.translation.responses_reply import ResponsesReply
from fuseplane.serving.translation.responses_request import ResponsesRequest
from fuseplane.serving.translation.store import ResponseStore

if TYPE_CHECKING:
    from fuseplane.frontend.pooling import Job
    from fuseplane.frontend.request import Request

MAX_CHOICES = 2048  # prompts times n
_BYTES_PER_VALUE = 64  # of an embedding: as a Python float, and as text
_FEW_TOKENS = 16  # their logprobs are written out on the event loop
# Each can bring a grammar, or a long conversation.
_SLOW_FIELDS = ("response_format", "structured_outputs", "tools", "text", "output_config", "previous_response_id")
_T = TypeVar("_T")
_Request = TypeVar("_Request", bound=ModelRequest)


class PooledReply(NamedTuple):
    body: PoolingRequest
    job: "Job"
    requests: "list[Request]"


_Reply = TypeVar("_Reply", Reply, TranslatedReply, PooledReply)


class Api:
    def __init__(
        self, llm: AsyncLLM, settings: ApiSettings, max_queued: int | None = None, parses_tool_calls: bool = True
    ) -> None:
        self.thread = llm._thread
        self._engine = self.thread.engine
        self._inputs = self._engine.inputs
        self.names = settings.served_model_name or [self._engine.settings.model]
        self.adapters = Adapters(self._inputs, self.names, settings.lora_modules)
        self._max_reply_bytes = settings.max_reply_bytes
        self._max_queued = max_queued
        self._parses_tool_calls = parses_tool_calls
        self._num_reserved = 0  # prompts that count as queued, and have yet to reach the engine
        self._created = int(time.time())
        self.store = ResponseStore.of(settings)
        # Large bodies and grammars have their own threads, so that no ordinary request waits behind them.
        self._quick_pool = ThreadPoolExecutor(1, "inputs")
        self._slow_pool = ThreadPoolExecutor(2, "slow-inputs")

    async def answer(self, url: str, body: Any, seed: int) -> Json:
        """The whole response. `seed` is for a request that has none; its further prompts count up from there."""
        if isinstance(body, dict) and body.get("stream") is True:
            raise ApiError("a stream needs a connection; leave out stream", param="stream")
        if url in ROUTES:
            return await self.pooled(await self.prepare_pooled(url, body), dict)
        reply = await (self.prepare_translated if url == "/v1/responses" else self.prepare)(url, body)
        for index, request in enumerate(reply.requests):
            if request.params.seed is None:
                request.new.seed = seed + index
        return await (reply.whole(self.thread) if isinstance(reply, TranslatedReply) else self.whole(reply))

    async def prepare(self, url: str, body: Any, is_large: bool = False, tenant: int = 0) -> Reply:
        """Checks all that can be checked. Pass the reply to `whole` or `stream` before awaiting anything else."""
        makers = {"/v1/completions": self._completion, "/v1/chat/completions": self._chat}
        if url not in makers:
            raise ApiError(f"{url!r:.60} is not served; use {', '.join((*makers, *ROUTES))} or /v1/responses", 404)
        return await self._prepare(partial(makers[url], tenant), body, is_large)

    async def prepare_translated(self, url: str, body: Any, is_large: bool = False, tenant: int = 0) -> TranslatedReply:
        """The same for the Responses and Messages APIs. The reply has its own `whole` and `stream`."""
        make = {"/v1/responses": self._response, "/v1/messages": self._message}[url]
        return await self._prepare(partial(make, tenant), body, is_large)

    async def prepare_pooled(self, url: str, body: Any, is_large: bool = False, tenant: int = 0) -> PooledReply:
        """The same for embeddings, labels and scores. Pass the reply to `pooled`."""
        return await self._prepare(partial(self._pooled, ROUTES[url], tenant), body, is_large, ROUTES[url].count)

    async def pooled(self, reply: PooledReply, write: Callable[[Json], _T]) -> _T:
        """`write` takes the response, off the event loop, for it may hold millions of numbers."""
        pooling, name = self._engine.model.pooling, reply.body.model or self.names[0]
        assert pooling
        with as_api_errors():
            await finish_requests(self.thread, reply.requests)
            return await asyncio.to_thread(lambda: write(reply.body.reply(name, reply.job.outputs(), pooling.labels)))

    async def _prepare(
        self,
        make: Callable[[Any], _Reply],
        body: Any,
        is_large: bool,
        count: Callable[[Json], int] = lambda fields: len(listed_prompts(fields.get("prompt"))),
    ) -> _Reply:
        arrival_time, fields = time.monotonic(), body if isinstance(body, dict) else {}
        self.check_health()
        with self._reserved(count(fields)):
            is_slow = is_large or any(fields.get(name) for name in _SLOW_FIELDS)
            reply = await self.work(make, body, is_slow=is_slow)
        for request in reply.requests:
            request.metrics.arrival_time = arrival_time
        return reply

    async def whole(self, reply: Reply) -> Json:
        with as_api_errors():
            async with aclosing(run_requests(self.thread, reply.requests, RequestOutputKind.FINAL_ONLY)) as outputs:
                by_index = {index: output async for index, output in outputs}
            choices = (choice for index in sorted(by_index) for choice in reply.choices(index, by_index[index]))
            if not reply.has_logprobs:
                return reply.whole(list(choices))
            return await asyncio.to_thread(reply.whole, [choice async for choice in _on_thread(choices)])

    async def stream(self, reply: Reply) -> AsyncGenerator[Json, None]:
        with as_api_errors():
            async with aclosing(run_requests(self.thread, reply.requests, RequestOutputKind.DELTA)) as outputs:
                async for index, output in outputs:
                    is_long = output.prompt_logprobs or sum(len(one.token_ids) for one in output.outputs) > _FEW_TOKENS
                    if reply.has_logprobs and is_long:
                        async for chunk in _on_thread(reply.chunks(index, output)):
                            yield chunk
                    else:
                        for chunk in reply.chunks(index, output):
                            yield chunk
        for chunk in reply.last_chunks():
            yield chunk

    async def work(self, function: Callable[[Any], _T], argument: Any, is_slow: bool) -> _T:
        """Runs a function off the event loop."""
        pool = self._slow_pool if is_slow else self._quick_pool
        with as_api_errors():
            return await asyncio.wrap_future(pool.submit(function, argument))

    @property
    def num_queued(self) -> int:
        return self.thread.num_unfinished + self._num_reserved

    def check_health(self) -> None:
        if self.thread.failure:
            raise dead_engine(self.thread.failure)

    def models(self) -> list[Json]:
        facts = {"object": "model", "created": self._created, "owned_by": "fuseplane"}
        facts["max_model_len"] = self._engine.model.max_context
        adapters = [{"id": name, **facts, "parent": self.names[0]} for name in self.adapters.loaded]
        return [{"id": name, **facts} for name in self.names] + adapters

    def check_name(self, name: str) -> None:
        self.adapters.named(name)

    def tokenize(self, given: Any) -> Json:
        body, tokenizer = self._read(TokenizeRequest, given), self._inputs.require_tokenizer("/tokenize")
        if (body.prompt is None) == (body.messages is None):
            raise ApiError("the request needs either prompt or messages; give one of them")
        if body.prompt is not None:
            tokens = tokenizer.encode(body.prompt, body.add_special_tokens is not False)
        else:
            tokens = chat_prompt(body, self._inputs.chats, None).token_ids
        return {
            "count": len(tokens),
            "max_model_len": self._engine.model.max_context,
            "tokens": tokens,
            "token_strs": [tokenizer.piece(token) for token in tokens] if body.return_token_strs else None,
        }

    def detokenize(self, given: Any) -> Json:
        tokens, size = self._read(DetokenizeRequest, given).tokens, self._engine.model.config.vocab_size
        for token in tokens:
            if not 0 <= token < size:
                raise ApiError(f"token id {token} is outside the vocabulary; use 0 to {size - 1}", param="tokens")
        return {"prompt": self._inputs.require_tokenizer("/detokenize").decode(tokens)}

    def count_tokens(self, given: Any) -> Json:
        """A prompt is counted even if it is too long for the model."""
        body, chats = self._read(CountTokensRequest, given), self._inputs.chats
        turns = body.turns(self._traits)
        chat = body.as_chat(turns)
        with body.own_errors(turns)():
            return {"input_tokens": len(chat_prompt(validate(ChatRequest, chat), chats, None).token_ids)}

    @contextmanager
    def _reserved(self, count: int) -> Iterator[None]:
        if (limit := self._max_queued) is not None:
            if count > limit:
                raise ApiError(f"{count} prompts exceed the queue's limit of {limit}; send fewer", param="prompt")
            if self.num_queued + count > limit:
                raise full_queue(limit)
        self._num_reserved += count
        try:
            yield
        finally:
            self._num_reserved -= count

    def _read(self, model: type[_Request], given: Any) -> _Request:
        if issubclass(model, GenerationRequest | TranslatedRequest):
            self._inputs.require_task("generate")
        body = validate(model, given)
        if body.model:
            self.check_name(body.model)
        if isinstance(body, GenerationRequest) and body.stream_options and not body.stream:
            raise ApiError("stream_options needs a stream; set stream to true, or leave it out", param="stream_options")
        return body

    def _completion(self, tenant: int, given: Any) -> Reply:
        body = self._read(CompletionRequest, given)
        prompts = listed_prompts(body.prompt)
        if len(prompts) * (body.n or 1) > MAX_CHOICES:
            raise ApiError(f"the request asks for more than {MAX_CHOICES} choices; send fewer prompts, or lower n")
        if body.logprob_token_ids and body.logprobs is None:
            raise ApiError("logprob_token_ids needs logprobs; set that to 0", param="logprob_token_ids")
        echoes_logprobs = body.echo and body.logprobs is not None and body.prompt_logprobs is None
        params = sampling_params(
            body, logprobs=body.logprobs, prompt_logprobs=body.logprobs if echoes_logprobs else body.prompt_logprobs
        )
        requests, salt, lora = [], _salt(tenant, body), self.adapters.named(body.model)
        for index, one in enumerate(prompts):
            try:
                prompt = self._prompt(one, body.add_special_tokens, self._inputs.prompt_limit(params))
                requests.append(
                    self._inputs.make_request(prompt, params, cache_salt=salt, priority=body.priority, lora=lora)
                )
            except RequestError as error:
                raise type(error)(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
        repeats_prompt = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        limit_reply(requests, self._max_reply_bytes, repeats_prompt)
        return TextReply(body, requests, body.model or self.names[0], self._engine.tokenizer)

    def _pooled(self, kind: type[PoolingRequest], tenant: int, given: Any) -> PooledReply:
        pooler, body = self._inputs.pooler(kind.task), self._read(kind, given)
        inputs, pooling = body.inputs(), self._engine.model.pooling
        assert pooling
        if len(inputs[-1]) > MAX_CHOICES:
            raise ApiError(f"the request has more than {MAX_CHOICES} inputs; send fewer")
        if kind.task != "score" and len(inputs[0]) * pooling.width * _BYTES_PER_VALUE > self._max_reply_bytes:
            remedy = "send fewer inputs, or raise --max-reply-bytes"
            raise ApiError(f"the reply would take more than {self._max_reply_bytes} bytes; {remedy}")
        options = {
            "cache_salt": _salt(tenant, body),
            "priority": body.priority,
            "lora": self.adapters.named(body.model),
        }
        job = pooler.job(inputs, body.params(), options)
        return PooledReply(body, job, job.requests)

    def _response(self, tenant: int, given: Any) -> TranslatedReply:
        body, earlier = self._read(ResponsesRequest, given), []
        if previous := body.previous_response_id:
            earlier = self.store.get(tenant, previous, "previous_response_id").conversation()
        items = self.store.serialized([*earlier, *body.items()], continues=bool(previous))
        keep = partial(self.store.put, tenant, items) if body.store and self.store.max_bytes else None
        turns = body.turns(self._traits, earlier)
        return ResponsesReply(self._translated(tenant, body, turns), body, keep)

    def _message(self, tenant: int, given: Any) -> TranslatedReply:
        body = self._read(MessagesRequest, given)
        return MessagesReply(self._translated(tenant, body, body.turns(self._traits)), body.max_tokens)

    @cached_property
    def _traits(self) -> TemplateTraits:
        return TemplateTraits.of(self._inputs.require_tokenizer("chat").chat_template)

    def _translated(self, tenant: int, body: TranslatedRequest, turns: Turns) -> Source:
        given, own_errors = body.as_chat(turns), body.own_errors(turns)
        with own_errors():
            chat = self._chat(tenant, given | {"model": body.model})
        return Source(chat, body.model or self.names[0], self._inputs.require_tokenizer("chat"), own_errors)

    def _chat(self, tenant: int, given: Any) -> ChatReply:
        body, tokenizer = self._read(ChatRequest, given), self._inputs.require_tokenizer("chat")
        for name in ("top_logprobs", "logprob_token_ids"):
            if getattr(body, name) and not body.logprobs:
                raise ApiError(f"{name} needs logprobs; set that to true", param=name)
        if body.stream and body.prompt_logprobs is not None:
            raise ApiError("a streamed chat has no prompt_logprobs; leave out stream", param="prompt_logprobs")
        limits = (body.max_completion_tokens, body.max_tokens, self._engine.model.sampling_defaults.get("max_tokens"))
        params = sampling_params(
            body,
            max_tokens=next((limit for limit in limits if limit is not None), None),
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        if body.tools and body.tool_choice in (None, "auto") and not self._parses_tool_calls:
            cause = "this server runs with --no-enable-auto-tool-choice"
            raise ApiError(f"{cause}; name a tool, or set tool_choice to required", param="tool_choice")
        salt, limit = _salt(tenant, body), self._inputs.prompt_limit(params)
        prompt = chat_prompt(
            body, self._inputs.chats, limit, salt if self._engine.settings.enable_prefix_caching else None
        )
        lora = self.adapters.named(body.model)
        request = self._inputs.make_request(prompt, params, cache_salt=salt, priority=body.priority, lora=lora)
        limit_reply([request], self._max_reply_bytes, repeats_prompt=False)
        return ChatReply(body, request, body.model or self.names[0], tokenizer)

    def _prompt(self, given: str | list[int], add_special_tokens: bool, limit: int | None) -> Prompt:
        if not isinstance(given, str):
            return {"prompt_token_ids": given}
        if add_special_tokens:
            return given
        tokenizer = self._inputs.require_tokenizer("a text prompt")
        return {"prompt": given, "prompt_token_ids": tokenizer.encode(given, False, limit=limit)}


def _salt(tenant: int, body: GenerationRequest | PoolingRequest) -> str:
    """A tenant is the index of an API key. Tenants share no cache."""
    return f"{tenant} {body.cache_salt or ''}"


async def _on_thread(parts: Iterator[Json]) -> AsyncGenerator[Json, None]:
    """Logprobs take long to write out. One part at a time, that stalls nobody, and ends when the client leaves."""
    while part := await asyncio.to_thread(next, parts, None):
        yield part
