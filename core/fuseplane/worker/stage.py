"""A pipeline stage's part of a step. Activations pass between stages outside the replay, so no backend knows of it."""

from functools import partial

import torch
from torch import Tensor

from fuseplane.backend import Group, Replay, Runtime, Step
from fuseplane.compiler.plan import Plan
from fuseplane.worker.messages import StepData


def own_step(plan: Plan, data: StepData) -> StepData:
    """With only the stage's cache groups, by the numbers that they have there. Only the last stage samples."""
    numbers, columns = plan.selector.groups.numbers, data.columns
    dropped = ("slots ",) if plan.cache.state_layers else ("slots ", "state_")
    own = {name: column for name, column in columns.items() if not name.startswith(dropped)}
    own |= {f"slots {place}": columns[f"slots {number}"] for place, number in enumerate(numbers)}
    changes = [one._replace(group=numbers.index(one.group)) for one in data.table_changes if one.group in numbers]
    num_sampled = data.num_sampled if plan.target.planned.placement.pipeline.is_last else 0
    return data._replace(columns=own, table_changes=changes, num_sampled=num_sampled)


def pass_along(stages: Group, x: Tensor) -> None:
    """Makes the connections between stages, whose buffers then count as used when the device is measured."""
    if stages.rank:
        stages.receive(x, stages.rank - 1)
    if stages.rank + 1 < stages.size:
        stages.send(x, stages.rank + 1)


class StageLink:
    """A rank's connection to its peers in the stages on either side."""

    def __init__(self, plan: Plan, group: Group | None, step: Step, runtime: Runtime) -> None:
        assert plan.stage and group and group.pipeline
        self._stage, self._stages, self._step = plan.stage, group.pipeline, step
        zeros = partial(torch.zeros, device=runtime.device.torch_device)
        self.inputs = {
            name: zeros(spec.shape(step.capacity), dtype=spec.dtype) for name, spec in plan.stage.received.items()
        }
        self._no_samples = zeros(1, 1), zeros(1, dtype=torch.int32)

    def around(self, replay: Replay, output_names: tuple[str, ...]) -> Replay:
        stages, stage = self._stages, self._stage

        def run() -> tuple[Tensor, ...]:
            counts = self._step.counts
            for name, spec in stage.received.items():
                stages.receive(self.inputs[name][: counts[spec.rows]], stages.rank - 1)
            outputs = replay()
            values = self.inputs | dict(zip(output_names, outputs, strict=True))
            for name, spec in stage.sent.items():
                stages.send(values[name][: counts[spec.rows]], stages.rank + 1)
            return self._no_samples if stage.sent else outputs

        return run
