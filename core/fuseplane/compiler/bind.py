"""Turning a plan into a program: loading each site's kernel, and working out how long each activation lives."""

import operator
from collections.abc import Mapping
from typing import Any, cast

from torch import fx

from fuseplane.backend import Call, CUDAGraphMode, Group, InputScale, KVCache, Program, Runtime, Slot, Step
from fuseplane.compiler.cache_groups import GroupedCache
from fuseplane.compiler.plan import Plan, RangePlan
from fuseplane.config.compilation import op_name
from fuseplane.graph import op_nodes, output_specs, parts_of
from fuseplane.loading.weights import Weight


class Lifetimes:
    """A slot for each activation in a graph, and the call after which it is dead."""

    def __init__(self, graph: fx.Graph) -> None:
        self.results: dict[fx.Node, tuple[Slot, ...]] = {}
        self.releases: dict[fx.Node, list[Slot]] = {}
        bases: dict[Slot, list[Slot]] = {}  # what a view keeps alive
        last_use: dict[Slot, fx.Node] = {}
        for node in graph.nodes:
            if node.target is operator.getitem:
                self.results[node] = (self.results[node.args[0]][node.args[1]],)
                continue
            read = [slot for source in node.all_input_nodes for slot in self.results[source]]
            read += [base for slot in read for base in bases.get(slot, ())]
            made = tuple(Slot(spec) for spec in output_specs(node)) if node.meta.get("spec") is not None else ()
            if getattr(node.target, "is_view", False):
                bases.update(dict.fromkeys(made, read))
            last_use.update(dict.fromkeys((*read, *made), node))
            self.results[node], self.releases[node] = made, []
        for slot, node in last_use.items():
            self.releases[node].append(slot)


def bind(
    plan: Plan,
    part: RangePlan,
    weights: Mapping[Weight, Any],
    cache: KVCache,
    step: Step,
    runtime: Runtime,
    group: Group | None,
    other_inputs: Mapping[str, Any] | None = None,
) -> Program:
    graph, config = part.graph, plan.settings.compilation_config
    splitting_ops = set(map(op_name, config.splitting_ops or ()))
    lifetimes = Lifetimes(graph)
    slots = {node: results[0] for node, results in lifetimes.results.items() if results}
    groups = {"group": group, "data_group": group and group.data}
    by_name: dict[Any, Any] = vars(step) | {"cache": cache, **groups, **(other_inputs or {})}
    given = {node: by_name[node.target] for node in graph.find_nodes(op="placeholder")}

    def resolve(arg: Any) -> Any:
        if isinstance(arg, InputScale):
            return weights[arg] * arg.factor
        return given[arg] if isinstance(arg, fx.Node) else weights[arg] if isinstance(arg, Weight) else arg

    calls = []
    for node, op in op_nodes(graph):
        site = plan.selector.site(node, op)
        kernel = plan.selector.kernel(site, op).chosen
        inputs = {name: slots[arg] for name, arg in node.kwargs.items() if isinstance(arg, fx.Node) and arg in slots}
        constants = {name: resolve(arg) for name, arg in node.kwargs.items() if name not in inputs}
        if isinstance(cache, GroupedCache) and site.args.get("cache", cache.spec) != cache.spec:
            constants.update(cache=cache.caches[plan.selector.group_of(node)], layer=site.args["layer"])
        calls.append(
            Call(
                site=site,
                kernel=kernel.name,
                run=plan.target.kernel(kernel, op).load(site, runtime),
                inputs=inputs,
                constants=constants,
                outputs=lifetimes.results[node],
                is_view=op.is_view,
                releases=tuple(lifetimes.releases[node]),
                is_split=not splitting_ops.isdisjoint((op.name, *(one.op for one in parts_of(node)))),
            )
        )
    return Program(
        step=step,
        inputs={slots[node]: tensor for node, tensor in given.items() if node in slots},
        calls=tuple(calls),
        outputs=tuple(slots[node] for node in graph.output_node().all_input_nodes),
        cache=cache,
        group=group,
        capture_mode=config.cudagraph_mode or CUDAGraphMode.NONE,
        tokens=part.tokens,
        output_names=tuple(cast(dict[str, fx.Node], graph.output_node().args[0])),
    )
