"""A rank that also holds a drafter: a second plan, with its own cache, runtime and graphs."""

from typing import Any

import torch

from fuseplane.backend import Device, Group
from fuseplane.config import EngineSettings
from fuseplane.errors import CheckpointError
from fuseplane.loading.description import ModelDescription
from fuseplane.loading.drafter import Drafter, describe_drafter
from fuseplane.loading.sources import Source
from fuseplane.loading.weights import Weight, load_weights, stored_weights
from fuseplane.models.draft_head import DRAFT_HIDDEN
from fuseplane.plugins import Plugins
from fuseplane.worker.drafter_plan import DrafterPlan, drafter_setup
from fuseplane.worker.drafting import DraftingRunner
from fuseplane.worker.memory import MemoryPlan
from fuseplane.worker.rank import Rank
from fuseplane.worker.runner import Runner


def new_rank(given: EngineSettings, model: ModelDescription, plugins: Plugins, device: Device) -> Rank:
    drafter = describe_drafter(given, model, plugins)
    if drafter and device.placement.pipeline.is_last:
        return DraftingRank(given, drafter, plugins, device)
    return Rank(given, drafter.target if drafter else model, plugins, device)


class DraftingRank(Rank):
    def __init__(self, given: EngineSettings, drafter: Drafter, plugins: Plugins, device: Device) -> None:
        super().__init__(given, drafter.target, plugins, device)
        settings, device = drafter_setup(drafter, self.plan)
        self._second = Rank(settings, drafter.model, plugins, device)
        self.drafter_plan = DrafterPlan(drafter, self._second.plan, self.plan)

    def memory_before_cache(self, free_bytes: int | None = None) -> MemoryPlan:
        return self.drafter_plan.add_memory(super().memory_before_cache(free_bytes), self._second.memory_before_cache())

    def check_weights(self, source: Source) -> None:
        """An MTP head is in the model's checkpoint, and the other drafters have their own."""
        drafter, plan, shared = self.drafter_plan.drafter, self._second.plan, self.drafter_plan.shared_weights
        super().check_weights(source)
        own = self._source = (
            source if drafter.method == "mtp" else drafter.model.open_weights(plan.settings.load_format)
        )
        try:
            for weight in stored_weights(one for one in plan.weights if one not in shared):
                own.check(weight)
        except CheckpointError as error:
            if not drafter.is_head:
                raise
            cause, remedy = str(error).partition("; ")[0], "choose a checkpoint with such a head, or another method"
            raise CheckpointError(f"method={drafter.method} cannot be used, for {cause}; {remedy}") from None
        if own is not source and plan.target.planned.placement.rank == 0:
            own.check_unread()

    def load(self, memory: MemoryPlan, source: Source, group: Group | None = None) -> Runner:
        plan, second, hidden = self.drafter_plan, self._second, None
        weights: dict[Weight, Any] = {}
        parts = self.build(memory, source, group, weights)
        if spec := plan.hidden_spec:
            with self.runtime.active():
                shape, device = (plan.plan.cache.max_tokens, spec.width), self.runtime.device.torch_device
                hidden = torch.zeros(shape, dtype=spec.dtype, device=device)
        shared = {weight: weights[weight] for weight in plan.shared_weights if weight in weights}
        with second.runtime.active():
            lacking = (weight for weight in plan.shared_weights if weight not in weights)
            shared |= load_weights(lacking, source, second.plan.linear_kernel, second.runtime)
        group = group if second.plan.settings.tensor_parallel_size > 1 else None
        drafter = Runner(*second.build(plan.own_memory(memory), self._source, group, shared, {DRAFT_HIDDEN: hidden}))
        del self._source
        return DraftingRunner(*parts, drafter, hidden, self.plan.settings.pipeline_parallel_size)
