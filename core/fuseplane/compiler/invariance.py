"""Batch invariance: whether a token's results are the same bits, whatever else is in the step."""

from dataclasses import replace

from fuseplane.backend import LinearWeight
from fuseplane.compiler.plan import Plan
from fuseplane.compiler.selection import NOT_INVARIANT
from fuseplane.config.levels import Origin
from fuseplane.errors import SettingsError
from fuseplane.graph import arguments, op_nodes


def resolve_invariance(plan: Plan) -> Plan:
    """Where the best kernels are invariant it costs nothing, so it is on unless the user has said otherwise."""
    if plan.settings.batch_invariant is False:
        return plan
    reason = plan.target.why_not_invariant or _why_not_invariant(plan)
    if plan.settings.batch_invariant:
        if reason:
            platform = plan.selector.device.platform
            raise SettingsError(f"batch_invariant cannot be honoured on {platform}, for {reason}; leave it out")
        return plan
    plan.settings.__dict__["batch_invariant"] = reason is None  # assigning would mark it as the user's
    origin = Origin(reason is None, "platform", reason or "every kernel in the plan is invariant")
    return replace(plan, origins=plan.origins | {"batch_invariant": origin})


def _why_not_invariant(plan: Plan) -> str | None:
    selector = plan.selector
    if len(plan.ranges) > 1:
        return "the fusions differ with the length of a step"
    for attention in selector.attention if plan.cache.layers else ():
        if not attention.chosen.is_invariant:
            return f"attention has no invariant kernel{_others(attention.passed_over)}"
    for node, op in op_nodes(plan.graph):
        for weight in arguments(node):
            if isinstance(weight, LinearWeight) and not (linear := selector.linear(weight)).chosen.is_invariant:
                return f"{weight.names[0]} has no invariant linear kernel{_others(linear.passed_over)}"
        if not op.is_view and not (choice := selector.kernel(selector.site(node, op), op)).chosen.is_invariant:
            return f"{op.name} has no invariant kernel{_others(choice.passed_over)}"
    return None


def _others(passed_over: dict[str, str]) -> str:
    reasons = [f"{name}: {reason}" for name, reason in passed_over.items() if reason != NOT_INVARIANT]
    return f" ({'; '.join(reasons)})" if reasons else ""
