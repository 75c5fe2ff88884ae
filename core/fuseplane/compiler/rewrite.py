"""The driver that applies fusions, and accounts for every site that it finds."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from torch import fx

from fuseplane.backend import Fusion
from fuseplane.compiler.graph import Recorder, Value, describe
from fuseplane.compiler.patterns import Match, Pattern
from fuseplane.compiler.selection import REFERENCE, Selector
from fuseplane.ops import Op


@dataclass(frozen=True)
class SiteReport:
    fusion: str
    layer: int | None
    outcome: Literal["fused", "declined"]
    kernel: str | None = None
    reason: str | None = None


class _DeclinedError(Exception):
    """Carries the reason. The graph is as it was."""


def rewrite(graph: fx.Graph, fusions: Iterable[Fusion], selector: Selector) -> list[SiteReport]:
    """Apply each fusion in turn, in place."""
    reports = []
    for fusion in fusions:
        pattern = Pattern(fusion.before)
        gone: set[fx.Node] = set()
        for node in list(graph.nodes):
            if node in gone or (match := pattern.match(node)) is None:
                continue
            layer = node.meta["layer"]
            try:
                kernel = _replace(graph, fusion, match, selector)
            except _DeclinedError as declined:
                reports.append(SiteReport(fusion.flag, layer, "declined", reason=str(declined)))
            else:
                gone |= match.calls
                reports.append(SiteReport(fusion.flag, layer, "fused", kernel=kernel))
    return reports


def _replace(graph: fx.Graph, fusion: Fusion, match: Match, selector: Selector) -> str:
    """Put `after` in the match's place, and return the names of the kernels that take it."""
    place = _place(match)
    if reason := fusion.declines({name: describe(arg) for name, arg in match.parameters.items()}):
        raise _DeclinedError(reason)

    recorder = Recorder(graph, match.results[-1].meta["layer"])
    args = {name: Value(arg, recorder) if isinstance(arg, fx.Node) else arg for name, arg in match.parameters.items()}
    with graph.inserting_before(place):
        made = fusion.after(**args)
    try:
        kernels = _kernels(recorder.recorded, selector)
    except _DeclinedError:
        _erase(graph, recorder.recorded)
        raise

    for old, new in zip(match.results, made if isinstance(made, tuple) else (made,), strict=True):
        assert old.meta["spec"] == new.spec, f"{fusion.flag} changes the shape or type of {old}"
        old.replace_all_uses_with(new.node)
    _erase(graph, [*match.calls, *_unread_results(match)])
    return ", ".join(kernels)


def _place(match: Match) -> fx.Node:
    """The node before which the replacement goes: after all that it reads, and before all that read it."""
    inside = match.calls | _unread_results(match)
    for node in sorted(match.calls.difference(match.results)):
        if outsider := next((user for user in node.users if user not in inside), None):
            raise _DeclinedError(f"{node.name} has another consumer, {outsider.name}")
    readers = [user for result in match.results for user in result.users if user not in inside]
    place = min([max(match.calls), *readers])
    inputs = [arg for arg in match.parameters.values() if isinstance(arg, fx.Node)]
    if late := next((node for node in inputs if node in inside or not node < place), None):
        raise _DeclinedError(f"its input {late.name} is not ready before its first result is needed")
    return place


def _unread_results(match: Match) -> set[fx.Node]:
    users = {user for node in match.calls for user in node.users}
    return {user for user in users - match.calls if user.target is operator.getitem and not user.users}


def _kernels(nodes: list[fx.Node], selector: Selector) -> list[str]:
    names = []
    for node in nodes:
        if isinstance(op := node.target, Op) and op.is_fused:
            choice = selector.kernel(selector.site(node, op), op)
            if choice.chosen.name == REFERENCE:
                reasons = "; ".join(f"{name}: {reason}" for name, reason in choice.passed_over.items())
                raise _DeclinedError(reasons or f"no kernel for {op.name} is installed")
            names.append(choice.chosen.name)
    return names


def _erase(graph: fx.Graph, nodes: Iterable[fx.Node]) -> None:
    for node in sorted(nodes, reverse=True):
        graph.erase_node(node)
