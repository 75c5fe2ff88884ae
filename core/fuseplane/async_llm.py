"""`AsyncLLM`: the engine for asyncio programs."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, Self

from fuseplane.config.pooler import PoolingParams
from fuseplane.config.vllm import check_call
from fuseplane.engine.stats import EngineStats
from fuseplane.engine_args import EngineArgs
from fuseplane.errors import EngineDeadError, RequestError
from fuseplane.frontend.engine_thread import EngineThread, OutputCollector
from fuseplane.frontend.forking import require_owner
from fuseplane.frontend.output_check import checked
from fuseplane.frontend.request import Request
from fuseplane.inputs import LoRARequest, Prompt
from fuseplane.outputs import PoolingRequestOutput, RequestOutput, RequestOutputKind
from fuseplane.sampling_params import SamplingParams
from fuseplane.text.tokenizer import Tokenizer

_SCHEMA_CHECKS = ThreadPoolExecutor(8, "schema-check")  # a costly one must not hold up the loop's own threads


class AsyncLLM:
    """Takes any field of `EngineSettings` as a keyword. It serves any event loop, from a thread of its own."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._thread = EngineThread({"model": model, **settings})
        self._stop = weakref.finalize(self, self._thread.stop)
        self._pid = os.getpid()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
        **vllm_arguments: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as `sampling_params.output_kind` asks; a slow reader gets fewer, and misses nothing.

        Closing the generator, or cancelling its task, aborts the request. Ids need not be unique.
        """
        require_owner(self._pid)  # a forked child's executor may have no threads
        check_call(vllm_arguments)
        count = self._thread.engine.settings.data_parallel_size
        if data_parallel_rank is not None and data_parallel_rank not in range(count):
            raise RequestError(f"data_parallel_rank names none of the {count} replicas; count from 0, or leave it out")
        params = SamplingParams() if sampling_params is None else sampling_params
        inputs = self._thread.engine.inputs
        request = await asyncio.to_thread(
            lambda: inputs.make_request(prompt, params, priority=priority, lora=inputs.lora_for(lora_request))
        )
        request.new.replica = data_parallel_rank and int(data_parallel_rank)
        if request_id is not None:
            request.request_id = request_id
        async with aclosing(run_requests(self._thread, [request], request.params.output_kind)) as outputs:
            async for _, output in outputs:
                yield output

    async def encode(
        self, prompt: Prompt, pooling_params: PoolingParams | None = None, request_id: str | None = None, **options: Any
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        """One output, in the form of `generate`. Any field of `PoolingParams` is also a keyword."""
        options |= {"pooling_params": pooling_params, "request_id": request_id}
        yield (await self._pool(None, [prompt], **options))[0]

    async def embed(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[PoolingRequestOutput]:
        """This and the next two are as `LLM`'s. Cancelling one aborts its requests."""
        return await self._pool("embed", prompts, **options)

    async def classify(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[PoolingRequestOutput]:
        return await self._pool("classify", prompts, **options)

    async def score(
        self, queries: Prompt | Sequence[Prompt], documents: Prompt | Sequence[Prompt], **options: Any
    ) -> list[PoolingRequestOutput]:
        return await self._pool("score", queries, documents, **options)

    async def _pool(
        self, task: str | None, *inputs: Any, pooling_params: Any = None, request_id: str | None = None, **options: Any
    ) -> list[PoolingRequestOutput]:
        require_owner(self._pid)
        job = await asyncio.to_thread(self._thread.engine.inputs.pooler(task).job, inputs, pooling_params, options)
        for request in job.requests:
            request.request_id = request.request_id if request_id is None else request_id
        await finish_requests(self._thread, job.requests)
        return job.outputs()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End every request with this id. Its last output has the finish reason "abort"."""
        self._thread.abort(self._thread.find({request_id} if isinstance(request_id, str) else set(request_id)))

    async def check_health(self) -> None:
        """Raises `EngineDeadError` if the engine has failed or been shut down."""
        require_owner(self._pid)
        self._thread.check_health()

    @property
    def errored(self) -> bool:
        return self._thread.failure is not None

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """False, and does nothing, while requests run. With `reset_running_requests` it works, and they go on."""
        require_owner(self._pid)
        return await asyncio.wrap_future(self._thread.reset_prefix_cache(reset_running_requests))

    def get_tokenizer(self) -> Tokenizer:
        return self._thread.engine.inputs.require_tokenizer("get_tokenizer")

    def get_stats(self) -> EngineStats:
        """As they were after the last step."""
        return self._thread.stats

    def shutdown(self) -> None:
        """Give back the weights and the cache. Unfinished requests raise `EngineDeadError`."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


async def finish_requests(thread: EngineThread, requests: Sequence[Request]) -> None:
    async with aclosing(run_requests(thread, requests, RequestOutputKind.FINAL_ONLY)) as outputs:
        async for _ in outputs:
            pass


async def run_requests(
    thread: EngineThread, requests: Sequence[Request], kind: RequestOutputKind
) -> AsyncGenerator[tuple[int, RequestOutput], None]:
    """Each output, with its request's place. The requests start at the first read, and end when this is closed."""
    ready = asyncio.Event()
    unread = {place: OutputCollector(request, kind, ready) for place, request in enumerate(requests)}
    thread.add(list(unread.values()))
    try:
        while unread:
            await ready.wait()
            ready.clear()
            for place, collector in list(unread.items()):
                if output := collector.read():
                    grammar = collector.request.grammar
                    if grammar and grammar.schemas and any(part.finish_reason for part in output.outputs):
                        await asyncio.wrap_future(_SCHEMA_CHECKS.submit(checked, collector.request, output))
                    if output.finished:
                        del unread[place]
                    yield place, output
                if collector.failure:
                    raise EngineDeadError(collector.failure)
    finally:
        if unread:
            thread.abort(list(unread.values()))
