"""From settings to a runner. Every check that can fail comes before the weights are read."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from fuseplane.backend import Capture, CUDAGraphMode, LinearKernel, LinearWeight, Program, Replay, Runtime
from fuseplane.compiler.bind import bind
from fuseplane.compiler.lower import Lowering, LoweringReport
from fuseplane.compiler.plan import Plan, make_plan
from fuseplane.config import EngineSettings
from fuseplane.engine.memory import MemoryPlan, format_bytes, plan_memory
from fuseplane.engine.runner import Runner
from fuseplane.engine.staging import Staging
from fuseplane.loading.description import ModelDescription, describe_model
from fuseplane.loading.files import open_model
from fuseplane.loading.weights import load_weights, stored_weights
from fuseplane.plugins import Plugins
from fuseplane.reference.attention import REFERENCE_ATTENTION
from fuseplane.reference.emulation import emulated_linear, host_device
from fuseplane.text.chat import read_template
from fuseplane.text.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger("fuseplane")
_EMULATING = (
    "EMULATING %s: its plan runs eagerly on this machine's CPU, on reference kernels. "
    "No kernel of %s runs, and the speed says nothing about it"
)


@dataclass(frozen=True)
class Started:
    settings: EngineSettings  # with the level's and the platform's values
    model: ModelDescription
    tokenizer: Tokenizer | None
    plan: Plan
    memory: MemoryPlan
    runner: Runner


def start(given: EngineSettings) -> Started:
    seconds: dict[str, float] = {}
    with _timed(seconds, "configure"):
        plugins = Plugins()
        device = plugins.choose_device(given.platform, given.additional_config, given.without, given.emulate)
        for warning in device.warnings:
            logger.warning(warning)
        model = describe_model(given)
    with _timed(seconds, "plan"):
        plan = make_plan(model, given, plugins, device)
        settings = plan.settings
        for warning in plan.warnings():
            logger.warning(warning)
        if settings.emulate:
            logger.warning(_EMULATING, device.platform, device.platform)
            runtime, attention = Runtime(host_device(device, plugins)), REFERENCE_ATTENTION
        else:
            runtime = plugins.first("fuseplane_runtime", device) or Runtime(device)
            attention = plan.selector.attention.chosen
        cache = attention.load(plan.cache, runtime)
        memory = plan_memory(plan, cache, runtime.device, model.config.vocab_size)
    with _timed(seconds, "tokenizer"):
        tokenizer = _tokenizer(settings, model)
    with _timed(seconds, "weights"):
        source = model.open_weights(settings.load_format)
        for weight in stored_weights(plan.weights):
            source.check(weight)
        if plan.cache.fp8:
            cache.scales = [source.cache_scales(layer.module) for layer in plan.cache.layers]
        runtime.activate()
        weights = load_weights(plan.weights, source, partial(_linear_kernel, plan), runtime)
    with _timed(seconds, "bind"):
        cache.allocate(memory.num_blocks, memory.num_swap_blocks)
        staging = Staging(plan.cache, model.config.vocab_size, runtime.device.torch_device)
        lowering, replays = Lowering(plan, plugins), {}
        for part in plan.ranges:
            program = bind(plan, part, weights, cache, staging.step, runtime)
            replays[part.tokens[1]] = _replay(program, plan, plugins, lowering, runtime)
    started = Started(settings, model, tokenizer, plan, memory, Runner(runtime, cache, staging, replays))
    _log(started, lowering.report, seconds)
    return started


def _linear_kernel(plan: Plan, weight: LinearWeight) -> LinearKernel:
    kernel = plan.selector.linear(weight).chosen
    return emulated_linear(kernel) if plan.settings.emulate else kernel


def _replay(program: Program, plan: Plan, plugins: Plugins, lowering: Lowering, runtime: Runtime) -> Replay:
    if plan.settings.emulate:
        return program.run_eagerly
    program = lowering.lower(program)
    if program.capture_mode == CUDAGraphMode.NONE:
        return program.run_eagerly
    capture: Capture = plugins.first("fuseplane_capture", runtime.device)
    return capture(program, runtime)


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


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in counts.items())


def _log(started: Started, lowering: LoweringReport, seconds: dict[str, float]) -> None:
    plan, memory, model = started.plan, started.memory, started.model
    device, cache_tokens = plan.selector.device, memory.num_blocks * plan.cache.block_size
    emulated = " (emulated)" if plan.settings.emulate else ""
    logger.info("platform %s%s: %s (%s)", device.platform, emulated, device.name, device.architecture)
    fused = Counter(site.fusion for site in plan.ranges[0].sites if site.outcome == "fused")
    logger.info("fusions at -O%d: %s", plan.settings.optimization_level, _counted(fused) or "none")
    logger.info(
        "kernels%s: %s", emulated and " in the plan, which references stand in for", _counted(plan.kernel_counts())
    )
    if lowering.num_compiled or lowering.num_loaded:
        logger.info("Inductor pieces: %d compiled, %d from the cache", lowering.num_compiled, lowering.num_loaded)
    logger.info(
        "memory: %s of weights, up to %s for a step, up to %s of cache (%d tokens)",
        *map(format_bytes, (memory.weight_bytes, memory.step_bytes, memory.num_blocks * memory.bytes_per_block)),
        cache_tokens,
    )
    if cache_tokens < model.max_context - 1:
        logger.warning("the cache holds %d tokens, less than a full context; longer requests are refused", cache_tokens)
    if model.sampling_defaults:
        values = ", ".join(f"{name}={value}" for name, value in model.sampling_defaults.items())
        logger.info("sampling defaults from generation_config.json: %s", values)
    logger.info("started: %s", ", ".join(f"{phase} {spent:.2f} s" for phase, spent in seconds.items()))
