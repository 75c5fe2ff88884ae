"""Sizing the cache: what is left of the budget after the weights and the largest step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuseplane.backend import TOKENS, CUDAGraphMode, Device, KVCache, LinearWeight, Slot, row_counts
from fuseplane.compiler.bind import Lifetimes
from fuseplane.compiler.plan import Plan, RangePlan
from fuseplane.config import EngineSettings
from fuseplane.errors import SettingsError
from fuseplane.graph import arguments_of
from fuseplane.ops import Routing
from fuseplane.worker.runner import ROWS_AT_ONCE
from fuseplane.worker.staging import max_logit_rows, staging_bytes

_MAX_SLOTS = (1 << 31) - 1  # slots are int32
_STATES_PER_SEQUENCE, _SPARE_STATES = 4, 32  # its own and its snapshots; and those of conversations between turns
_TEMPORARIES = 4  # float32 copies of its widest operand that an op's reference may hold at once


@dataclass(frozen=True)
class MemoryPlan:
    """A block here holds its tokens in every layer, so the pool has one block of each cache group for it."""

    budget_bytes: int
    weight_bytes: int
    step_bytes: int
    bytes_per_block: int
    num_blocks: int
    num_swap_blocks: int
    windows: tuple[int | None, ...]  # of the cache groups
    bytes_per_state: int = 0  # of one sequence's recurrent state, which fills a slot
    num_state_slots: int = 0
    context_blocks: int = 0  # those of a whole context, at most

    @property
    def cache_bytes(self) -> int:
        return self.num_blocks * self.bytes_per_block + self.num_state_slots * self.bytes_per_state

    @property
    def spare_bytes(self) -> int:
        """What the weights and the step leave of the budget."""
        return self.budget_bytes - self.weight_bytes - self.step_bytes


def format_bytes(count: float) -> str:
    return f"{count / (1 << 30):.2f} GiB" if count >= 1 << 30 else f"{count / (1 << 20):.1f} MiB"


def common_plan(plans: Sequence[MemoryPlan]) -> MemoryPlan:
    """A block or a slot is one number on every rank, so the rank with the least room decides."""
    recurrent = [one for one in plans if one.bytes_per_state]  # a pipeline stage may have no such layer
    return replace(
        min(plans, key=lambda one: (one.num_blocks, one.spare_bytes)),
        num_swap_blocks=min(one.num_swap_blocks for one in plans),
        num_state_slots=min((one.num_state_slots for one in recurrent), default=0),
        bytes_per_state=max(one.bytes_per_state for one in plans),
    )


def memory_before_cache(
    plan: Plan, cache: KVCache, device: Device, vocab_size: int, free_bytes: int | None = None
) -> MemoryPlan:
    """Computed from shapes. It has no blocks yet, and may be over its budget, which is no more than `free_bytes`."""
    windows = plan.selector.groups.windows
    settings, per_block = plan.settings, len(windows) * cache.bytes_per_block
    budget = _allowed_bytes(settings, device)
    if free_bytes is not None:
        budget = min(budget, free_bytes)
    weight_bytes = sum(weight.num_bytes for weight in plan.weights)
    linears = (weight for weight in plan.weights if isinstance(weight, LinearWeight))
    weight_bytes += sum(plan.selector.linear(weight).chosen.padded_bytes(weight) for weight in linears)
    workspace_bytes = cache.workspace_bytes + cache.runtime.scratch_bytes
    step_bytes = staging_bytes(plan.cache, len(windows), vocab_size) + workspace_bytes
    step_bytes += _activation_bytes(plan, vocab_size, plan.cache.max_tokens)
    recorded = min(cache.runtime.max_recorded_tokens, plan.cache.max_tokens)
    if recorded and settings.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
        step_bytes += _activation_bytes(plan, vocab_size, recorded) + workspace_bytes
    per_state, context_blocks = plan.cache.bytes_per_state, -(-plan.cache.max_context // plan.cache.block_size)
    return MemoryPlan(budget, weight_bytes, step_bytes, per_block, 0, 0, windows, per_state, 0, context_blocks)


def add_cache(memory: MemoryPlan, settings: EngineSettings, device: Device) -> MemoryPlan:
    """Raises `SettingsError` if there is no room for a block, or for the cache that the settings ask for."""
    spare, per_block, remedy = memory.spare_bytes, memory.bytes_per_block, "raise gpu_memory_utilization"
    if memory.budget_bytes < _allowed_bytes(settings, device):
        remedy = "free the memory that other programs or engines hold on the device"
    least = per_block + memory.bytes_per_state
    if spare < least:
        weights, step, budget = map(format_bytes, (memory.weight_bytes, memory.step_bytes, memory.budget_bytes))
        raise SettingsError(
            f"the weights ({weights}) and the largest step ({step}) leave no cache in a budget of {budget}; {remedy}, "
            "lower max_num_batched_tokens or max_num_seqs, or choose a smaller model"
        )

    if not per_block:  # an encoder's blocks are only numbers, and there are enough for every step in flight
        steps = settings.pipeline_parallel_size + 1
        per_step = settings.max_num_batched_tokens // settings.block_size + settings.max_num_seqs
        return replace(memory, num_blocks=steps * per_step)

    swap_bytes = int(settings.swap_space * (1 << 30)) if settings.preemption_mode == "swap" else 0
    if device.uses_host_memory:
        swap_bytes = min(swap_bytes, spare // 4, spare - least)
        spare -= swap_bytes
    # Other programs live in host memory too, and a prefix cache fills whatever it is given.
    is_modest = device.uses_host_memory and "gpu_memory_utilization" not in settings.model_fields_set
    cache_bytes = settings.kv_cache_memory_bytes or max(spare // 2 if is_modest else spare, least)
    if num_blocks := settings.num_gpu_blocks_override:
        name = "num_gpu_blocks_override"
        num_slots = _state_slots(memory, settings, cache_bytes, spare - num_blocks * per_block)
    else:
        name = "kv_cache_memory_bytes"
        if cache_bytes < least:
            needed = "one block and one sequence's recurrent state" if memory.bytes_per_state else "one block"
            raise SettingsError(f"{name} is less than {needed}; give at least {least}")
        num_slots = _state_slots(memory, settings, cache_bytes, cache_bytes - per_block)
        num_blocks = (cache_bytes - num_slots * memory.bytes_per_state) // per_block
    memory = replace(memory, num_blocks=num_blocks, num_swap_blocks=swap_bytes // per_block, num_state_slots=num_slots)
    if memory.cache_bytes > spare:
        raise SettingsError(
            f"{name} asks for {format_bytes(memory.cache_bytes)} of cache, and {format_bytes(spare)} is left; "
            f"lower it, or {remedy}"
        )
    return replace(memory, num_blocks=min(num_blocks, _MAX_SLOTS // settings.block_size // len(memory.windows)))


def _allowed_bytes(settings: EngineSettings, device: Device) -> int:
    return int(settings.gpu_memory_utilization * device.memory_bytes)


def _state_slots(memory: MemoryPlan, settings: EngineSettings, cache_bytes: int, most_bytes: int) -> int:
    """They may take half of the cache, or as little as a quarter if that leaves the blocks a whole context."""
    if not memory.bytes_per_state:
        return 0
    beside_context = cache_bytes - memory.context_blocks * memory.bytes_per_block
    share = min(max(beside_context, cache_bytes // 4), cache_bytes // 2, most_bytes)
    return max(1, min(share // memory.bytes_per_state, _STATES_PER_SEQUENCE * settings.max_num_seqs + _SPARE_STATES))


def _activation_bytes(plan: Plan, vocab_size: int, max_tokens: int) -> int:
    """An upper bound, for steps of up to so many tokens. Each token range may keep buffers of its own."""
    # Experts, and a model that is not traced, have activations that the graph does not show.
    inner = [one for one in plan.weights if isinstance(one, LinearWeight) and one.role in ("linear", "expert")]
    total, widest = 0, max((one.out_features for one in inner), default=0)
    place = plan.target.planned.placement
    for part in plan.ranges:
        if part.tokens[0] > max_tokens:
            continue
        tokens = min(part.tokens[1], max_tokens)
        counts = row_counts(tokens, min(tokens, max_logit_rows(plan.cache)), place.size, place.num_sharing_replicas)
        buffers = _buffers(part)
        total += sum(slot.spec.num_bytes(counts) for slot in buffers)
        widest = max(widest, *(slot.spec.width for slot in buffers if slot.spec.rows == TOKENS))
    if plan.target.device.buckets or not plan.target.device.has_host_tensors:
        # There all of a step's experts run at once, and all its rows are sampled at once.
        total += place.num_sharing_replicas * max_tokens * _expert_bytes(plan)
        total += 4 * min(max_tokens, max_logit_rows(plan.cache)) * vocab_size
    return total + 4 * _TEMPORARIES * max(max_tokens * widest, ROWS_AT_ONCE * vocab_size)


def _expert_bytes(plan: Plan) -> int:
    """For one token: each chosen expert's inputs and outputs."""
    choices = max((routing.top_k for routing in arguments_of(plan.graph, Routing)), default=0)
    experts = (one for one in plan.weights if isinstance(one, LinearWeight) and one.num_experts)
    return 2 * choices * max(((one.in_features + one.out_features) * one.dtype.itemsize for one in experts), default=0)


def _buffers(part: RangePlan) -> list[Slot]:
    """Enough even if a buffer is reused only for activations of its own shape."""
    lifetimes = Lifetimes(part.graph)
    buffers: list[Slot] = []
    idle: list[Slot] = []
    for node, released in lifetimes.releases.items():
        for slot in lifetimes.results[node]:
            if twin := next((one for one in idle if one.spec == slot.spec), None):
                idle.remove(twin)
            else:
                buffers.append(slot)
        idle += released
    return buffers
