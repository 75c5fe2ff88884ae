"""A drafter's settings, weights and memory, as they follow from the model's plan."""

from dataclasses import dataclass, replace

from fuseplane.backend import Axis, Device, LinearWeight, TensorSpec
from fuseplane.compiler.plan import Plan
from fuseplane.config import EngineSettings
from fuseplane.loading.drafter import Drafter
from fuseplane.loading.weights import Weight
from fuseplane.models.draft_head import DRAFT_HIDDEN
from fuseplane.worker.memory import MemoryPlan

_MOST_STATES = 64  # of a recurrent draft model. Only small batches speculate, and a sequence then needs three


def drafter_setup(drafter: Drafter, target: Plan) -> tuple[EngineSettings, Device]:
    """A head has the model's blocks and steps. A draft model that is not divided runs whole on every rank."""
    names = ("block_size", "max_num_batched_tokens", "max_num_seqs") if drafter.is_head else ()
    settings = drafter.settings.model_copy(update={name: getattr(target.settings, name) for name in names})
    settings.enable_lora = False  # the model checks each draft token with the request's adapter
    # It runs on one replica's last stage. Only an MTP head has the model's experts, and divides them as the model does.
    settings.pipeline_parallel_size = settings.data_parallel_size = 1
    settings.enable_expert_parallel &= drafter.method == "mtp"
    place = target.target.planned.placement
    tensor = Axis(place.rank, place.size) if settings.tensor_parallel_size > 1 else Axis()
    expert = tensor if settings.enable_expert_parallel else Axis()
    place = replace(place, rank=tensor.rank, size=tensor.size, data=Axis(), pipeline=Axis(), expert=expert)
    return settings, replace(target.target.planned, placement=place)


@dataclass(frozen=True)
class DrafterPlan:
    drafter: Drafter
    plan: Plan
    target: Plan

    @property
    def shared_weights(self) -> list[Weight]:
        """They come from the model's checkpoint. A pipeline's last stage may hold them for the drafter alone."""
        ours = (one for one in self.plan.linear_weights if one.role in self.drafter.shared_roles)
        theirs = self.target.stage.model_weights if self.target.stage else self.target.weights
        return [weight for weight in ours if weight in theirs]

    @property
    def hidden_spec(self) -> TensorSpec | None:
        """Of a head's input."""
        inputs = self.plan.graph.find_nodes(op="placeholder", target=DRAFT_HIDDEN)
        return inputs[0].meta["spec"] if inputs else None

    @property
    def windows(self) -> tuple[int | None, ...]:
        return self.plan.selector.groups.windows

    @property
    def num_state_slots(self) -> int:
        return min(_MOST_STATES, 4 * self.plan.cache.max_seqs) if self.plan.cache.state_layers else 0

    @property
    def cost(self) -> float:
        """Of a draft token, as a share of the model's step."""
        place = self.target.target.planned.placement
        # Each replica has all of a head's experts, but they get only its own tokens.
        experts = sum(one.num_bytes for one in self.plan.linear_weights if one.num_experts)
        own = _bytes_read(self.plan) - experts * (1 - 1 / place.num_sharing_replicas)
        return own / (_bytes_read(self.target) * place.pipeline.size)

    def add_memory(self, target: MemoryPlan, own: MemoryPlan) -> MemoryPlan:
        """The sum of two plans that have no blocks yet. The drafter has one block for each of the model's."""
        step_bytes = own.step_bytes + self.num_state_slots * own.bytes_per_state
        if spec := self.hidden_spec:
            step_bytes += self.plan.cache.max_tokens * spec.width * spec.dtype.itemsize
        held_once = sum(one.num_bytes for one in self.shared_weights if one in self.target.weights)
        return replace(
            target,
            weight_bytes=target.weight_bytes + own.weight_bytes - held_once,
            step_bytes=target.step_bytes + step_bytes,
            bytes_per_block=target.bytes_per_block + self._blocks_per_block * own.bytes_per_block,
        )

    def own_memory(self, joint: MemoryPlan) -> MemoryPlan:
        """With the numbers of blocks and slots that the drafter's cache has."""
        return replace(
            joint,
            windows=self.windows,
            num_blocks=joint.num_blocks * self._blocks_per_block,
            num_swap_blocks=joint.num_swap_blocks * self._blocks_per_block if self.drafter.is_head else 0,
            num_state_slots=self.num_state_slots,
        )

    @property
    def _blocks_per_block(self) -> int:
        """A head follows the block table of one cache group, which may name any block of the groups' pool."""
        return len(self.target.selector.groups.windows) if self.drafter.is_head else 1


def _bytes_read(plan: Plan) -> int:
    """By a step. It reads only a few rows of an embedding, unless that is also the output layer."""
    tables = [one for one in plan.weights if isinstance(one, LinearWeight) and one.role == "embedding"]
    is_tied = all(one.role != "head" for one in plan.linear_weights)
    return sum(one.num_bytes for one in plan.weights) - (0 if is_tied else sum(one.num_bytes for one in tables))
