"""An engine with its text around it: prompts go in, and requests grow. One thread at a time may call it."""

import time
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from fuseplane.collector import paused_collector
from fuseplane.config.engine import EngineSettings, without_nones
from fuseplane.engine.messages import Prefill
from fuseplane.frontend.forking import note_thread_pool, require_usable_thread_pool
from fuseplane.frontend.input_processor import InputProcessor, tokenizer_for
from fuseplane.frontend.request import Completion, Request
from fuseplane.log import configure_logging, logger
from fuseplane.outputs import Logprobs
from fuseplane.plugins import Plugins

if TYPE_CHECKING:
    from fuseplane.engine.engine import Engine
    from fuseplane.frontend.engine_process import EngineProcess
    from fuseplane.frontend.replicas import Replicas


class LLMEngine:
    core: "Engine | EngineProcess | Replicas"
    replicas: "Replicas | None" = None  # the core, with data parallelism

    @paused_collector()
    def __init__(self, settings: dict[str, Any], is_async: bool = False) -> None:
        """`is_async` says that other threads of this process will be busy with HTTP and text while the engine steps."""
        configure_logging()
        given = EngineSettings(**without_nones(settings))
        require_usable_thread_pool()
        if ignored := given.ignored():
            logger.info("these settings of vLLM's have no effect here: %s", ", ".join(ignored))
        plugins = Plugins()
        if given.tool_call_parser or given.reasoning_parser:  # an unknown name fails before the model loads
            from fuseplane.parsing.chats import Formats

            Formats(plugins.output_formats(), given.tool_call_parser, given.reasoning_parser)
        device = plugins.choose_device(given.platform, given.additional_config, given.without, bool(given.emulate))
        for warning in device.warnings:
            logger.warning(warning)
        with ExitStack() as on_failure:
            process, is_apart = None, given.engine_process
            if is_apart is None:
                is_apart = is_async and not device.uses_host_memory
            if is_apart and given.data_parallel_size == 1:
                from fuseplane.frontend import engine_process

                process = engine_process.EngineProcess()
                on_failure.callback(weakref.finalize(self, process.close))
            from fuseplane.loading.description import describe_model  # the first to import PyTorch

            model = describe_model(given, plugins)
            self.tokenizer = tokenizer_for(given, model)
            if given.data_parallel_size > 1:
                from fuseplane.frontend import replicas

                self.core = self.replicas = replicas.Replicas(given, model)
                on_failure.callback(weakref.finalize(self, self.replicas.close))
                self.replicas.start(device.platform)
            elif process:
                process.start(given, device.platform)
                self.core = process
            else:
                from fuseplane.engine.startup import start

                self.core = start(given, model, plugins, device)
                note_thread_pool()
            on_failure.pop_all()
        info = self.core.info
        self.settings, self.model = info.settings, replace(model, max_context=info.max_context)
        self.inputs = InputProcessor(
            self.settings, self.model, self.tokenizer, info.cache_tokens, plugins.output_formats()
        )
        self._unfinished: dict[int, Request] = {}
        if model.sampling_defaults:
            values = ", ".join(f"{name}={value}" for name, value in model.sampling_defaults.items())
            logger.info("sampling defaults from generation_config.json: %s", values)

    @property
    def local(self) -> "Engine":
        """For tools that look inside an engine, which must then be in their process."""
        assert hasattr(self.core, "runner")
        return cast("Engine", self.core)

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished)

    def add(self, request: Request) -> None:
        """Queue a request from `inputs`."""
        self._unfinished[request.new.number] = request
        self._completion(request, 0)
        request.new.arrival_time = request.metrics.arrival_time
        self.core.add(request.new)

    def abort(self, request: Request) -> None:
        """End a request at any stage, and free its blocks. A finished one keeps its outputs."""
        self.core.abort(request.new.number)
        if self._unfinished.pop(request.new.number, None):
            for completion in request.completions:
                if completion.finish_reason is None:
                    completion.finish("abort")
            request.metrics.finished_time = time.monotonic()

    def reset(self) -> None:
        """Drop every request and the prefix cache. This recovers from an exception at any point of any call."""
        self._unfinished = {}
        self.core.reset()

    def step(self) -> list[Request]:
        """Run one batch, or wait for the engine's process to. Returns the requests that gained a token or an error."""
        updates, changed = self.core.step(), {}
        now = time.monotonic()
        for update in updates:
            # An engine in another process hears late of an abort or a stop string.
            request = self._unfinished.get(update.number)
            if request is None or (completion := self._completion(request, update.completion)).finish_reason:
                continue
            if update.prefill:
                self._prefilled(request, update.prefill, now)
            if update.logprobs:
                self._name_tokens(update.logprobs)
            completion.update(update)
            if completion.finish_reason and not update.finish_reason:
                self.core.stop(update.number, update.completion)
            if request.num_finished == request.params.n:
                request.metrics.finished_time = now
                del self._unfinished[update.number]
            changed[update.number] = request
        return list(changed.values())

    def check_health(self) -> None:
        """Raises `EngineDeadError` if the engine's process or a worker has gone."""
        self.core.check_health()

    def _completion(self, request: Request, index: int) -> Completion:
        while len(request.completions) <= index:
            request.completions.append(Completion(request, self.tokenizer))
        return request.completions[index]

    def _prefilled(self, request: Request, prefill: Prefill, now: float) -> None:
        request.metrics.first_token_time = now
        request.scheduled_time, request.num_cached_tokens = prefill.scheduled_time, prefill.num_cached_tokens
        self._name_tokens(prefill.logprobs)
        request.prompt_logprobs += prefill.logprobs
        self._completion(request, min(request.params.n, self.settings.max_num_seqs) - 1)

    def _name_tokens(self, logprobs: Iterable[Logprobs]) -> None:
        if self.tokenizer:
            for token, entry in (pair for scores in logprobs for pair in scores.items()):
                entry.decoded_token = self.tokenizer.token_text(token)
