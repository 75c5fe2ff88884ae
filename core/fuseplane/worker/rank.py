"""One device's part of an engine: its plan, its weights, its cache, and a runner on them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fuseplane.backend import Device, Group, Program, Replay
from fuseplane.compiler.bind import bind
from fuseplane.compiler.lower import Lowering
from fuseplane.compiler.planning import make_plan
from fuseplane.compiler.trace import trace
from fuseplane.config import EngineSettings
from fuseplane.graph import arguments_of
from fuseplane.loading.description import ModelDescription
from fuseplane.loading.sources import Source
from fuseplane.loading.weight_cache import WeightCache
from fuseplane.loading.weights import Weight, stored_weights
from fuseplane.plugins import Plugins
from fuseplane.worker.memory import MemoryPlan, add_cache, memory_before_cache
from fuseplane.worker.runner import Runner
from fuseplane.worker.stage import StageLink, pass_along
from fuseplane.worker.staging import Staging
from fuseplane.worker.tuning.startup import start_tilings


class Rank:
    """Making one only plans. Nothing touches the device until `plan_memory`."""

    def __init__(self, given: EngineSettings, model: ModelDescription, plugins: Plugins, device: Device) -> None:
        self._model = model
        self.plan = plan = make_plan(model, given, plugins, device)
        self.lowering = Lowering(plan)
        self._device = plan.target.device
        if self._device.uses_host_memory:
            self._device = replace(self._device, memory_bytes=self._device.memory_bytes // device.placement.local_size)
        self.runtime = plan.target.new_runtime(self._device)
        self.runtime.settings = plan.settings
        self._cache = plan.new_cache(self.runtime)
        self._weight_cache = WeightCache(plan.settings, model, plugins)

    def plan_memory(self, group: Group | None = None) -> MemoryPlan:
        """One of several ranks measures its device only if it has its group, for that takes memory too."""
        free_bytes, place = None, self._device.placement
        is_alone = place.size == place.num_sharing_replicas == 1 and not self.plan.stage
        if not self._device.uses_host_memory and (group or is_alone):
            with self.runtime.active():
                if group:
                    zero = group.all_reduce(torch.zeros(1, device=self._device.torch_device))
                    if group.data:
                        group.data.all_to_all(zero.repeat(group.data.size))
                    if group.pipeline:
                        pass_along(group.pipeline, zero)
                free_bytes = self.runtime.free_bytes()
        return add_cache(self.memory_before_cache(free_bytes), self.plan.settings, self._device)

    def memory_before_cache(self, free_bytes: int | None = None) -> MemoryPlan:
        return memory_before_cache(self.plan, self._cache, self._device, self._model.config.vocab_size, free_bytes)

    def open_weights(self) -> Source:
        """Checks every tensor's name and shape, and that none is left over."""
        source = self._model.open_weights(self.plan.settings.load_format)
        self.check_weights(source)
        placement = self._device.placement
        # Only the first of a stage's ranks reads the bias of a projection whose inputs are divided.
        if placement.rank == 0 and placement.pipeline.is_last:
            if self.plan.stage or placement.expert.size > 1:  # the rest of the model is not left over
                for weight in stored_weights(arguments_of(trace(self._model), Weight)):  # type: ignore[arg-type]
                    source.check(weight)
            source.check_unread()
        return source

    def check_weights(self, source: Source) -> None:
        for weight in stored_weights(self.plan.weights):
            source.check(weight)

    def load(self, memory: MemoryPlan, source: Source, group: Group | None = None) -> Runner:
        program, staging, replays = self.build(memory, source, group, {})
        if self._device.buckets and self.plan.settings.emulate is not True:
            from fuseplane.worker.whole_step import WholeStepRunner

            return WholeStepRunner(self.plan, memory, self._programs, staging)
        return Runner(program, staging, replays)

    def build(
        self,
        memory: MemoryPlan,
        source: Source,
        group: Group | None,
        weights: dict[Weight, Any],
        inputs: Mapping[str, Any] | None = None,
    ) -> tuple[Program, Staging, dict[int, Replay]]:
        """A runner's parts. `weights` gains those that it lacks. `inputs` has the graph's that are not the step's."""
        plan, cache, runtime = self.plan, self._cache, self.runtime
        runtime.tilings = start_tilings(plan, self._device, group)  # while the device's memory is still free
        with runtime.active():
            if plan.cache.fp8:
                cache.scales = [source.cache_scales(layer.module) for layer in plan.cache.layers]
            lacking = [weight for weight in plan.weights if weight not in weights]
            weights |= self._weight_cache.load(lacking, source, plan.linear_kernel, runtime)
            cache.allocate(memory.num_blocks * len(memory.windows), memory.num_swap_blocks * len(memory.windows))
            vocab_size, num_groups = self._model.config.vocab_size, len(plan.selector.groups.specs)
            num_state_slots = memory.num_state_slots if plan.cache.state_layers else 0
            staging = Staging(plan.cache, num_groups, vocab_size, runtime, num_state_slots)
            link = StageLink(plan, group, staging.step, runtime) if plan.stage else None
            inputs = link.inputs if link else inputs
            if plan.settings.enable_lora:
                from fuseplane.worker.lora import LoraTables

                staging.write_lora = LoraTables(weights).write
            self._programs = programs = {
                part.tokens[1]: self.lowering.lower(
                    bind(plan, part, weights, cache, staging.step, runtime, group, inputs)
                )
                for part in reversed(plan.ranges)  # workspaces and memory pools then start at their largest
            }
            for program in programs.values():
                runtime.warm_up(program)
            replays = {limit: plan.target.capture(program, runtime) for limit, program in programs.items()}
            if link:
                replays = {limit: link.around(replay, program.output_names) for limit, replay in replays.items()}
            return program, staging, replays
