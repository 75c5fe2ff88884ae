"""Whether a model fits: the memory plan that a start would make, without the device or the weights."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fuseplane.backend import Device, KVCache, Placement, Runtime
from fuseplane.compiler.plan import Plan
from fuseplane.compiler.planning import make_plan
from fuseplane.config import EngineSettings
from fuseplane.engine.group_managers import FullAttention, SlidingWindow
from fuseplane.engine.state_manager import max_running
from fuseplane.errors import SettingsError, brief
from fuseplane.loading.description import ModelDescription, describe_model
from fuseplane.loading.drafter import Drafter, describe_drafter
from fuseplane.models.sharing import divide
from fuseplane.plugins import Plugins
from fuseplane.reference.attention import REFERENCE_ATTENTION
from fuseplane.worker.drafter_plan import DrafterPlan, drafter_setup
from fuseplane.worker.memory import MemoryPlan, add_cache, common_plan, memory_before_cache


@dataclass(frozen=True)
class Fit:
    """Of the rank with the least room."""

    plan: Plan
    device: Device  # with that rank's share of the memory
    memory: MemoryPlan  # it has no blocks if a start would be refused
    caveat: str | None = None  # why the figures may differ from a start's
    refusal: str | None = None  # a start's error
    draft_bytes: int = 0  # a drafter's part of the weights, the step and the cache
    stages: tuple["Fit", ...] = ()  # the first rank of each pipeline stage

    @property
    def cache_tokens(self) -> int:
        return self.memory.num_blocks * self.plan.cache.block_size

    @cached_property
    def longest_request(self) -> int:
        """In tokens. Its last one is never computed, and needs no slot."""
        lengths = range(1, self.plan.cache.max_context)
        return 0 if self.refusal else 1 + bisect_right(lengths, self._pool_blocks, key=self._blocks_needed)

    @property
    def max_model_len(self) -> int:
        limit = self.plan.cache.max_context
        if self.plan.settings.fit_max_model_len and 0 < self.longest_request < limit:
            return self.longest_request - 1
        return limit

    @property
    def num_requests(self) -> int:
        return self.requests_of(self.max_model_len)

    def requests_of(self, length: int) -> int:
        """How many of this length the cache holds at once, if they share no prefix."""
        count = self._pool_blocks // self._blocks_needed(max(length - 1, 1))
        return min(count, max_running(self.memory.num_state_slots) or count)

    @property
    def _pool_blocks(self) -> int:
        return self.memory.num_blocks * len(self.memory.windows)

    def _blocks_needed(self, num_tokens: int) -> int:
        size = self.plan.cache.block_size
        groups = (SlidingWindow(size, window) if window else FullAttention(size) for window in self.memory.windows)
        return sum(group.blocks_needed(num_tokens) for group in groups)


@dataclass(frozen=True)
class Deployment:
    """A model with its settings on a device, which need not be here."""

    settings: EngineSettings
    model: ModelDescription
    plugins: Plugins
    device: Device

    @classmethod
    def of(cls, settings: EngineSettings) -> "Deployment":
        """Reads the model's configuration, and no weight."""
        plugins = Plugins()
        device = plugins.choose_device(
            settings.platform, settings.additional_config, settings.without, may_be_absent=True
        )
        return cls(settings, describe_model(settings, plugins, may_download_weights=False), plugins, device)

    def changed(self, **values: Any) -> "Deployment":
        """Its plans leave the user's dumps of graphs alone."""
        if self.settings.compilation_config.debug_dump_path:
            values["compilation_config"] = self.settings.compilation_config.model_copy(update={"debug_dump_path": None})
        return replace(self, settings=self.settings.model_copy(update=values))

    def plan(self, rank: int = 0, every_site: bool = False) -> Plan:
        device = replace(self.device, placement=Placement.of(self.settings, rank))
        model = self._drafter.target if self._drafter else self.model
        return make_plan(model, self.settings, self.plugins, device, every_site)

    def fit(self, plan: Plan) -> Fit:
        """`plan` is rank 0's."""
        size, stages = self.settings.tensor_parallel_size, self.settings.pipeline_parallel_size
        ranks = [stage * size + rank for rank in (0, *self.fuller_ranks(size)) for stage in range(stages)]
        fits = list(map(self.fit_of_rank, [plan, *map(self.changed().plan, ranks[1:])]))
        fullest = min(fits, key=lambda one: (one.memory.num_blocks, one.memory.spare_bytes))
        return replace(fullest, memory=common_plan([one.memory for one in fits]), stages=tuple(fits[:stages]))

    def fuller_ranks(self, size: int) -> list[int]:
        """Those that may hold more than rank 0: their KV head has fewer copies, so each has more of its query heads."""
        num_kv_heads = getattr(self.model.config, "num_kv_heads", size)
        copies = divide(size, min(num_kv_heads, size), 1, "ranks")
        return [rank for ranks in copies if len(ranks) < len(copies[0]) for rank in ranks]

    @cached_property
    def _drafter(self) -> Drafter | None:
        return describe_drafter(self.settings, self.model, self.plugins, may_download_weights=False)

    def fit_of_rank(self, plan: Plan) -> Fit:
        alone = fit = self._before_cache(plan)
        if (drafter := self._drafter) and plan.target.planned.placement.pipeline.is_last:
            settings, device = drafter_setup(drafter, plan)
            second = DrafterPlan(drafter, make_plan(drafter.model, settings, self.plugins, device), plan)
            fit = replace(fit, memory=second.add_memory(fit.memory, self._before_cache(second.plan).memory))
        try:
            fit = replace(fit, memory=add_cache(fit.memory, plan.settings, fit.device))
        except SettingsError as error:
            fit = replace(fit, refusal=str(error))
        block_bytes = fit.memory.num_blocks * (fit.memory.bytes_per_block - alone.memory.bytes_per_block)
        return replace(fit, draft_bytes=alone.memory.spare_bytes - fit.memory.spare_bytes + block_bytes)

    def _before_cache(self, plan: Plan) -> Fit:
        device, vocab_size, caveat = plan.target.device, self.model.config.vocab_size, None
        if device.uses_host_memory:
            device = replace(device, memory_bytes=device.memory_bytes // device.placement.local_size)
        runtime = Runtime(device)
        try:
            runtime = plan.target.new_runtime(device)
            runtime.settings = plan.settings
            memory = memory_before_cache(plan, plan.new_cache(runtime), device, vocab_size)
        except Exception as error:  # a backend's cache may need a package or a driver that is not here
            caveat = f"Attention's workspace is left out, so a start gets less cache: {brief(error)}"
            memory = memory_before_cache(plan, _BareCache(plan, runtime), device, vocab_size)
        return Fit(plan, device, memory, caveat)


class _BareCache(KVCache):
    """Sizes alone: keys and values with nothing between them."""

    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        super().__init__(plan.cache, runtime)
        self._groups = plan.selector.groups.specs

    @property
    def bytes_per_block(self) -> int:
        return max(REFERENCE_ATTENTION.load(spec, self.runtime).bytes_per_block for spec in self._groups)

    def _unusable(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("this cache only gives sizes")

    plan = write = attend = _unusable
