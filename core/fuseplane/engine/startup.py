"""From settings to a runner. Every check that can fail comes before the weights are read."""

import time
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from fuseplane.backend import Device, Placement
from fuseplane.collector import paused_collector
from fuseplane.config import EngineSettings
from fuseplane.config.speculative import SpeculativeConfig
from fuseplane.engine.engine import Engine
from fuseplane.engine.speculation.draft import DraftProposer
from fuseplane.engine.speculation.head import HeadProposer
from fuseplane.engine.speculation.ngram import NgramProposer
from fuseplane.engine.speculation.proposer import Proposer
from fuseplane.loading.description import ModelDescription
from fuseplane.log import logger
from fuseplane.plugins import Plugins
from fuseplane.worker.distributed.replica import ALONE, Replica
from fuseplane.worker.drafting_rank import DraftingRank, new_rank
from fuseplane.worker.memory import MemoryPlan, format_bytes
from fuseplane.worker.rank import Rank


@torch.inference_mode(False)  # buffers made in a caller's inference mode could never be written outside it
@paused_collector()
def start(
    given: EngineSettings, model: ModelDescription, plugins: Plugins, device: Device, replica: Replica = ALONE
) -> Engine:
    begin, size = time.perf_counter(), given.pipeline_parallel_size * given.tensor_parallel_size
    # With several ranks this one only checks the plan and the checkpoint, before any worker is started.
    sampler = size - given.tensor_parallel_size  # the first rank of the last stage
    rank = new_rank(
        given, model, plugins, replace(device, placement=Placement.of(given, replica.rank * size + sampler))
    )
    memory = rank.plan_memory() if given.distributed_executor_backend == "mp" else None
    for warning in rank.plan.warnings():
        logger.warning(warning)
    if notice := rank.plan.target.notice:
        logger.warning("EMULATING %s: %s", device.platform, notice)
    planned = time.perf_counter()
    with model.files.unchanged():
        source = rank.open_weights()
        if size == 1 and memory and not replica.lockstep:
            own = rank.load(memory, source)
            engine = Engine(model, rank.plan, memory, own, rank.lowering.report, _proposer(rank, memory, own))
        else:
            from fuseplane.worker.distributed.runner import ParallelRunner

            runner = ParallelRunner(rank.plan, given, plugins, device, replica)
            if not runner.placements[sampler].is_one_host:  # the plan then differs in its collectives
                rank = new_rank(given, model, plugins, replace(device, placement=runner.placements[sampler]))
            proposer = _proposer(rank, runner.memory, runner)
            engine = Engine(model, rank.plan, runner.memory, runner, runner.lowering, proposer)
    _log(engine)
    logger.info("started: plan %.2f s, load %.2f s", planned - begin, time.perf_counter() - planned)
    return engine


def _proposer(rank: Rank, memory: MemoryPlan, runner: Any) -> Proposer | None:
    if (given := rank.plan.settings.speculative_config) is None:
        return None
    if not isinstance(rank, DraftingRank):
        return NgramProposer(SpeculativeConfig(**given), rank.plan.target.planned)
    kind = HeadProposer if rank.drafter_plan.drafter.is_head else DraftProposer
    return kind(SpeculativeConfig(**given), rank.drafter_plan, memory, runner)


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in counts.items())


def _log(engine: Engine) -> None:
    plan, memory, lowering, info = engine.plan, engine.memory, engine.lowering, engine.info
    device = plan.selector.device
    emulated = " (emulated)" if plan.target.notice else ""
    logger.info("platform %s%s: %s (%s)", device.platform, emulated, device.name, device.architecture)
    fused = Counter(site.fusion for site in plan.ranges[0].sites if site.outcome == "fused")
    logger.info("fusions at -O%d: %s", plan.settings.optimization_level, _counted(fused) or "none")
    logger.info("kernels: %s", _counted(plan.kernel_counts()))
    if lowering.num_compiled or lowering.num_loaded:
        logger.info("Inductor pieces: %d compiled, %d from the cache", lowering.num_compiled, lowering.num_loaded)
    logger.info(
        "memory: %s of weights, up to %s for a step, up to %s of cache (%d tokens)",
        *map(format_bytes, (memory.weight_bytes, memory.step_bytes, memory.num_blocks * memory.bytes_per_block)),
        memory.num_blocks * plan.cache.block_size if plan.cache.layers else 0,
    )
    if memory.num_state_slots:
        logger.info(
            "recurrent state: up to %s more, in %d slots, for %d running sequences and their snapshots",
            format_bytes(memory.num_state_slots * memory.bytes_per_state),
            memory.num_state_slots,
            engine.scheduler.max_running,
        )
    if any(memory.windows):
        groups = Counter(f"window of {window}" if window else "full attention" for window in memory.windows)
        logger.info("cache groups: %s; a window frees the blocks that it has passed", _counted(groups))
    if plan.settings.fit_max_model_len:
        logger.info("max_model_len is auto, and comes to %d", info.max_context)
    if info.cache_tokens < info.max_context - 1:
        logger.warning(
            "the cache holds %d tokens, less than a full context; a request that needs more fails", info.cache_tokens
        )
