"""From settings to a runner. Every check that can fail comes before the weights are read."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fuseplane.backend import Device, LinearWeight, Runtime
from fuseplane.compiler.bind import bind
from fuseplane.compiler.plan import Plan, make_plan
from fuseplane.config import EngineSettings
from fuseplane.engine.memory import MemoryPlan, format_bytes, plan_memory
from fuseplane.engine.runner import Runner
from fuseplane.engine.staging import Staging
from fuseplane.errors import SettingsError
from fuseplane.loading.description import ModelDescription, describe_model
from fuseplane.loading.files import open_model
from fuseplane.loading.weights import load_weights, stored_weights
from fuseplane.plugins import Plugins
from fuseplane.text.chat import read_template
from fuseplane.text.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger("fuseplane")


@dataclass(frozen=True)
class Started:
    settings: EngineSettings  # with the platform's defaults
    model: ModelDescription
    tokenizer: Tokenizer | None
    plan: Plan
    memory: MemoryPlan
    runner: Runner


def start(given: EngineSettings) -> Started:
    seconds: dict[str, float] = {}
    with _timed(seconds, "configure"):
        plugins = Plugins()
        device = plugins.choose_device(given.platform, given.additional_config)
        for warning in device.warnings:
            logger.warning(warning)
        model = describe_model(given)
        settings = _settle(given, model, plugins, device)
    with _timed(seconds, "plan"):
        plan = make_plan(model, settings, plugins, device)
        runtime: Runtime = plugins.first("fuseplane_runtime", device) or Runtime(device)
        cache = plan.selector.attention.chosen.load(plan.cache, runtime)
        memory = plan_memory(plan, cache, settings, model.config.vocab_size)
    with _timed(seconds, "tokenizer"):
        tokenizer = _tokenizer(settings, model)
    with _timed(seconds, "weights"):
        source = model.open_weights(settings.load_format)
        for weight in stored_weights(plan.weights):
            source.check(weight)
        if plan.cache.fp8:
            cache.scales = [source.cache_scales(layer.module) for layer in plan.cache.layers]
        runtime.activate()
        weights = load_weights(plan.weights, source, lambda weight: plan.selector.linear(weight).chosen, runtime)
    with _timed(seconds, "bind"):
        cache.allocate(memory.num_blocks, memory.num_swap_blocks)
        staging = Staging(plan.cache, model.config.vocab_size, device.torch_device)
        program = bind(plan, weights, cache, staging.step, runtime)
        capture = None if settings.enforce_eager else plugins.first("fuseplane_capture", device)
        replay = capture(program, runtime) if capture else program.run_eagerly
    started = Started(settings, model, tokenizer, plan, memory, Runner(runtime, cache, staging, replay))
    _log(started, seconds)
    return started


def _settle(given: EngineSettings, model: ModelDescription, plugins: Plugins, device: Device) -> EngineSettings:
    """Fill in what the user left open. `model_fields_set` still holds only what the user gave."""
    chosen = {name: getattr(given, name) for name in given.model_fields_set}
    defaults = {default.setting: default.value for default in plugins.collect("fuseplane_defaults", device)}
    if not given.enable_chunked_prefill:
        defaults["max_num_batched_tokens"] = model.max_context
    settings = EngineSettings(**defaults | chosen)
    settings.model_fields_set.intersection_update(chosen)
    if not settings.enable_chunked_prefill and settings.max_num_batched_tokens < model.max_context:
        raise SettingsError(
            f"without chunked prefill a step must hold a whole prompt; raise max_num_batched_tokens to "
            f"{model.max_context}, or lower max_model_len"
        )
    return settings


def _tokenizer(settings: EngineSettings, model: ModelDescription) -> Tokenizer | None:
    if settings.skip_tokenizer_init:
        return None
    files = open_model(settings.tokenizer, None, settings.download_dir) if settings.tokenizer else model.files
    template = read_template(settings.chat_template) if settings.chat_template else None
    return load_tokenizer(files, template, settings.trust_remote_code)


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    begin = time.perf_counter()
    yield
    seconds[phase] = time.perf_counter() - begin


def _log(started: Started, seconds: dict[str, float]) -> None:
    plan, memory, model = started.plan, started.memory, started.model
    device, cache_tokens = plan.selector.device, memory.num_blocks * plan.cache.block_size
    logger.info("platform %s: %s (%s)", device.platform, device.name, device.architecture)
    logger.info("kernels: %s", ", ".join(f"{name} x{count}" for name, count in plan.kernel_counts().items()))
    logger.info(
        "memory: %s of weights, up to %s for a step, up to %s of cache (%d tokens)",
        *map(format_bytes, (memory.weight_bytes, memory.step_bytes, memory.num_blocks * memory.bytes_per_block)),
        cache_tokens,
    )
    linears = [weight for weight in plan.weights if isinstance(weight, LinearWeight) and weight.scheme]
    for scheme, kernel in dict.fromkeys((weight.scheme, plan.weight_only_kernel(weight)) for weight in linears):
        if kernel:
            logger.warning("%s runs weight-only, because %s has no arithmetic for those activations", scheme, kernel)
    if cache_tokens < model.max_context - 1:
        logger.warning("the cache holds %d tokens, less than a full context; longer requests are refused", cache_tokens)
    if model.sampling_defaults:
        values = ", ".join(f"{name}={value}" for name, value in model.sampling_defaults.items())
        logger.info("sampling defaults from generation_config.json: %s", values)
    logger.info("started: %s", ", ".join(f"{phase} {spent:.2f} s" for phase, spent in seconds.items()))
