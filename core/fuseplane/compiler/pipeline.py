"""Pipeline parallelism: one stage's part of the traced graph, and of the cache. No model knows of it."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import Any

from torch import fx

from fuseplane import ops
from fuseplane.backend import AttentionLayer, LinearWeight, StateLayer, TensorSpec
from fuseplane.compiler.cache_groups import CacheGroups
from fuseplane.compiler.selection import Selector
from fuseplane.config import EngineSettings
from fuseplane.errors import SettingsError
from fuseplane.graph import Recorder, arguments, arguments_of, op_nodes

# The output layer runs for each decoded token, and for hardly any of a prompt's.
_HEAD_SHARE = 0.6


@dataclass(frozen=True)
class Stage:
    """Values travel under the names that they have as a graph's inputs and outputs."""

    layers: range
    received: Mapping[str, TensorSpec]  # from the stage before
    sent: Mapping[str, TensorSpec]  # to the next: outputs, and inputs that only pass through
    model_weights: Sequence[LinearWeight]  # of all stages


def cut_stage(graph: fx.Graph, settings: EngineSettings, selector: Selector) -> tuple[fx.Graph, Stage]:
    """The graph of the selector's device. The selector is left with that stage's cache groups."""
    number = selector.device.placement.pipeline.rank
    edges = _edges(_layer_costs(graph), settings)
    stages = _stages_of_calls(graph, edges)
    received, sent = (_crossing(stages, boundary) for boundary in (number, number + 1))

    own = fx.Graph()
    copies = {node: own.node_copy(node) for node in graph.find_nodes(op="placeholder")}
    copies |= {node: Recorder(own).input(node.name, node.meta["spec"]).node for node in received}
    for node in stages:
        if number in _stages_that_run(node, stages):
            copies[node] = own.node_copy(node, copies.__getitem__)
    if number == len(edges) - 2:
        own.node_copy(graph.output_node(), copies.__getitem__)
    else:
        own.output({node.name: copies[node] for node in sent if node not in received})
    _keep_own_cache(own, selector)
    inputs, outputs = ({node.name: node.meta["spec"] for node in nodes} for nodes in (received, sent))
    return own, Stage(range(*edges[number : number + 2]), inputs, outputs, arguments_of(graph, LinearWeight))


def _layer_costs(graph: fx.Graph) -> list[float]:
    """The weights that each layer multiplies by, counted whole so that every rank finds the same cuts."""
    costs: list[float] = []
    for node, op in op_nodes(graph):
        layer = node.meta["layer"]
        costs += [0.0] * (0 if layer is None else layer + 1 - len(costs))
        for weight in arguments(node) if costs and op is not ops.embedding else ():
            if isinstance(weight, LinearWeight):
                size = sum(prod(cut.whole) for cut in weight.cuts) or weight.in_features * weight.out_features
                size *= weight.total_experts or weight.num_experts or 1
                costs[-1] += _HEAD_SHARE * size if layer is None else size
    return costs


def _edges(costs: Sequence[float], settings: EngineSettings) -> list[int]:
    """The first layer of each stage, and then the number of layers."""
    count, given = settings.pipeline_parallel_size, settings.pipeline_layer_partition
    if count > len(costs):
        raise SettingsError(
            f"pipeline_parallel_size={count} does not divide {settings.model} ({len(costs)} layers are too few); "
            f"choose from 1 to {max(len(costs), 1)}"
        )
    if given:
        if sum(given) != len(costs):
            raise SettingsError(f"pipeline_layer_partition has {sum(given)} layers; make it add up to {len(costs)}")
        return [0, *accumulate(given)]
    middles = [end - cost / 2 for end, cost in zip(accumulate(costs), costs, strict=True)]
    edges = [0]
    for stage in range(1, count):
        nearest = bisect_left(middles, sum(costs) * stage / count)
        edges.append(min(max(nearest, edges[-1] + 1), len(costs) - count + stage))
    return [*edges, len(costs)]


def _stages_of_calls(graph: fx.Graph, edges: Sequence[int]) -> dict[fx.Node, int]:
    """A call outside the layers stays with the one before it."""
    stages, stage = {}, 0
    for node in graph.nodes:
        if node.op == "call_function":
            stage = stages[node] = max(stage, bisect_left(edges, (node.meta["layer"] or 0) + 1) - 1)
    # A stage's last all-reduce and residual add go to the next stage, where they can fuse with its first norm.
    for node in stages:
        if node.target is ops.add and all(stages.get(user, 0) > stages[node] for user in node.users):
            sums = [one for one in node.all_input_nodes if one.target is ops.all_reduce and len(one.users) == 1]
            if sums and node.users:
                stages[sums[-1]] = stages[node] = stages[node] + 1
    return stages


def _stages_that_run(node: fx.Node, stages: Mapping[fx.Node, int]) -> set[int]:
    """Layers may attend over an earlier layer's keys and values. Each stage that has such a layer caches them."""
    return {stages[one] for one in (node, *(node.users if node.target is ops.write_kv else ()))}


def _crossing(stages: Mapping[fx.Node, int], boundary: int) -> list[fx.Node]:
    """The values that are made before this stage, and read in it or after it."""

    def last_reader(node: fx.Node) -> int:
        return max((max(_stages_that_run(user, stages)) if user in stages else last for user in node.users), default=0)

    last = max(stages.values())
    made = (node for node, stage in stages.items() if stage < boundary and node.target is not ops.write_kv)
    return [node for node in made if last_reader(node) >= boundary]


def _keep_own_cache(graph: fx.Graph, selector: Selector) -> None:
    """Number the stage's attention layers from 0, and close the gaps between its recurrent states."""
    groups = selector.groups
    # A backend's cache has at least one layer. That takes no more of a block than another stage's does.
    layers = arguments_of(graph, AttentionLayer) or groups.whole.layers[:1]
    own: dict[Any, Any] = {layer: replace(layer, index=index) for index, layer in enumerate(layers)}
    states: list[StateLayer] = []
    for state in arguments_of(graph, StateLayer):
        states.append(own.setdefault(state, replace(state, offset=states[-1].end if states else 0)))
    for node, _ in op_nodes(graph):
        for name, arg in node.kwargs.items():
            if isinstance(arg, AttentionLayer | StateLayer):
                node.update_kwarg(name, own[arg])
    cache = replace(groups.whole, layers=tuple(own[layer] for layer in layers), state_layers=tuple(states))
    members = [tuple(own[layer] for layer in group if layer in own) for group in groups.members]
    numbers = tuple(number for number, group in enumerate(members) if group) or (0,)  # an encoder has no cache
    selector.groups = CacheGroups(cache, tuple(members[number] for number in numbers), groups, numbers)
    selector.attention = [selector.attention[number] for number in numbers]
