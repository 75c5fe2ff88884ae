"""`LLM`: the engine for scripts and notebooks."""

import gc
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Literal, Self

from tqdm.auto import tqdm

from fuseplane.config.pooler import PoolingParams
from fuseplane.config.vllm import check_call
from fuseplane.engine.stats import EngineStats
from fuseplane.engine_args import EngineArgs
from fuseplane.errors import FuseplaneError, RequestError
from fuseplane.frontend.beam_search import BeamSearch
from fuseplane.frontend.forking import note_thread_pool, require_owner
from fuseplane.frontend.llm_engine import LLMEngine
from fuseplane.frontend.output_check import final_output
from fuseplane.frontend.request import Request
from fuseplane.inputs import LoRARequest, Prompt, listed, one_each
from fuseplane.outputs import BeamSearchOutput, PoolingRequestOutput, RequestOutput
from fuseplane.sampling_params import BeamSearchParams, SamplingParams
from fuseplane.text.chat import ChatPrompt, Message, is_batch
from fuseplane.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from fuseplane.frontend.lora import LoadedLora

Params = SamplingParams | Sequence[SamplingParams] | None
Pooled = PoolingParams | Sequence[PoolingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """Takes any field of `EngineSettings` as a keyword. Calls from several threads take turns."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._engine: LLMEngine | None = LLMEngine({"model": model, **settings})
        self._lock = threading.Lock()
        self._was_interrupted = False
        self._pid = os.getpid()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    @property
    def engine(self) -> LLMEngine:
        require_owner(self._pid)
        if self._engine is None:
            raise FuseplaneError("this LLM is closed; make a new one")
        return self._engine

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any prompt is refused, none is started."""
        check_call(vllm_arguments)
        return self._run(listed(prompts), sampling_params, use_tqdm, priority, lora_request)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        priority: int | Sequence[int] | None = None,
        **vllm_arguments: Any,
    ) -> list[RequestOutput]:
        """One output for a conversation, or one for each of a list of conversations."""
        from fuseplane.parsing.tools import ToolUse

        check_call(vllm_arguments)
        options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        conversations: Any = messages if is_batch(messages) else [messages]
        each = one_each(sampling_params, len(conversations), "sets of parameters")
        try:
            use = ToolUse(options["tools"], tool_choice, parallel_tool_calls)
        except RequestError:
            if tool_choice is not None or parallel_tool_calls is not None:
                raise
            use = ToolUse()  # a template may take tools in a form of its own, whose calls then stay in the content
        pairs = zip(conversations, each, strict=True)
        prompts = [self.engine.inputs.chat_prompt(*pair, use, **options) for pair in pairs]
        return self._run(prompts, sampling_params, use_tqdm, priority, lora_request, cache_salt)

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        use_tqdm: bool = False,
        lora_request: LoRARequests = None,
        **vllm_arguments: Any,
    ) -> list[BeamSearchOutput]:
        check_call(vllm_arguments)
        if not isinstance(params, BeamSearchParams):
            raise RequestError("beam_search takes a BeamSearchParams; import it from fuseplane")
        each = listed(prompts)
        pairs = zip(each, self._loras(lora_request, len(each)), strict=True)
        searches = [BeamSearch(self.engine, prompt, params, lora) for prompt, lora in pairs]
        self._take_turn(lambda engine: _run_searches(engine, searches, params.max_tokens, use_tqdm))
        return [search.output() for search in searches]

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: Pooled = None,
        *,
        use_tqdm: bool = True,
        pooling_task: Literal["embed", "classify"] | None = None,
        **options: Any,
    ) -> list[PoolingRequestOutput]:
        """A pooling model's vector for each prompt, in order. Any field of `PoolingParams` is also a keyword."""
        return self._pool(pooling_task, [prompts], pooling_params, use_tqdm, options)

    def embed(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[PoolingRequestOutput]:
        """As `encode`. Each output has `outputs.embedding`."""
        return self.encode(prompts, pooling_task="embed", **options)

    def classify(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[PoolingRequestOutput]:
        """As `encode`. Each output has `outputs.probs`."""
        return self.encode(prompts, pooling_task="classify", **options)

    def score(
        self,
        queries: Prompt | Sequence[Prompt],
        documents: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: Pooled = None,
        **options: Any,
    ) -> list[PoolingRequestOutput]:
        """`outputs.score` for each document, with the one query or its own: a cross-encoder's, or else the cosine."""
        return self._pool("score", [queries, documents], pooling_params, use_tqdm, options)

    def get_tokenizer(self) -> Tokenizer:
        return self.engine.inputs.require_tokenizer("get_tokenizer")

    def get_default_sampling_params(self) -> SamplingParams:
        return self.engine.inputs.default_params()

    def get_stats(self) -> EngineStats:
        return self.engine.core.stats()

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """It waits for its turn, so no request is running."""
        self._take_turn(LLMEngine.reset)
        return True

    def close(self) -> None:
        """Give back the weights and the cache now, without waiting for the object to be collected."""
        if os.getpid() != self._pid:  # the lock, the device and the workers are the parent's
            return
        with self._lock:
            engine, self._engine = self._engine, None
            if engine is not None:
                engine.core.close()
                del engine
                gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        prompts: Sequence[Prompt | ChatPrompt],
        given: Params,
        use_tqdm: bool,
        priorities: int | Sequence[int] | None,
        lora_requests: LoRARequests,
        cache_salt: str | None = None,
    ) -> list[RequestOutput]:
        each = one_each(SamplingParams() if given is None else given, len(prompts), "sets of parameters")
        ranks = one_each(0 if priorities is None else priorities, len(prompts), "priorities")
        requests, loras = [], self._loras(lora_requests, len(prompts))
        for index, (prompt, params, priority, lora) in enumerate(zip(prompts, each, ranks, loras, strict=True)):
            try:
                requests.append(
                    self.engine.inputs.make_request(prompt, params, cache_salt=cache_salt, priority=priority, lora=lora)
                )
            except RequestError as error:
                raise type(error)(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
        self._take_turn(lambda engine: _run_requests(engine, requests, use_tqdm))
        return [final_output(request) for request in requests]

    def _loras(self, given: LoRARequests, num_prompts: int) -> "list[LoadedLora | None]":
        """Each adapter is looked up once, so that a call sees one version of it."""
        each = one_each([given] * num_prompts if isinstance(given, str) else given, num_prompts, "LoRA requests")
        distinct = {repr(one): one for one in each}
        loaded = {key: self.engine.inputs.lora_for(one) for key, one in distinct.items()}
        return [loaded[repr(one)] for one in each]

    def _pool(
        self, task: str | None, inputs: list[Any], params: Pooled, use_tqdm: bool, options: dict[str, Any]
    ) -> list[PoolingRequestOutput]:
        job = self.engine.inputs.pooler(task).job(inputs, params, options)
        self._take_turn(lambda engine: _run_requests(engine, job.requests, use_tqdm))
        return job.outputs()

    def _take_turn(self, work: Callable[[LLMEngine], None]) -> None:
        """Ctrl-C can land between any two lines, even in a clean-up, so the next call cleans up too.

        This is no context manager, because one that is interrupted as it is entered or left would keep the lock.
        """
        require_owner(self._pid)  # in a forked child, the lock may be held for ever
        with self._lock:
            engine = self.engine
            if self._was_interrupted:
                engine.reset()
            self._was_interrupted = True
            try:
                work(engine)
            except BaseException:
                engine.reset()
                raise
            finally:
                note_thread_pool()
            self._was_interrupted = False


def _run_requests(engine: LLMEngine, requests: list[Request], use_tqdm: bool) -> None:
    begin, tokens_in, tokens_out = time.monotonic(), 0, 0
    # Even a disabled bar starts a thread.
    with tqdm(total=len(requests), desc="Processed prompts", dynamic_ncols=True) if use_tqdm else nullcontext() as bar:
        for request in requests:
            engine.add(request)
        while engine.has_work:
            for request in engine.step():
                if bar is not None and request.finished:
                    tokens_in += len(request.prompt_token_ids)
                    tokens_out += sum(len(completion.token_ids) for completion in request.completions)
                    seconds = max(time.monotonic() - begin, 1e-9)
                    speeds = f"{tokens_in / seconds:.0f} tokens/s in, {tokens_out / seconds:.0f} out"
                    bar.set_postfix_str(speeds, refresh=False)
                    bar.update()


def _run_searches(engine: LLMEngine, searches: list[BeamSearch], max_tokens: int, use_tqdm: bool) -> None:
    with tqdm(total=max_tokens, desc="Beam search", disable=not use_tqdm) as bar:
        for _ in zip_longest(*(search.steps() for search in searches)):
            while engine.has_work:
                engine.step()
            bar.update()
