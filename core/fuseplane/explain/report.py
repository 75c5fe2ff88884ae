"""A plan as plain data. This is the JSON form, and the other two are made from it."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from fuseplane.backend import row_counts
from fuseplane.compiler.plan import Plan, RangePlan
from fuseplane.compiler.resolve import UNTRACED
from fuseplane.config import EngineSettings
from fuseplane.config.levels import PASSES
from fuseplane.explain.fit import Deployment
from fuseplane.explain.outlook import outlook
from fuseplane.graph import op_nodes, output_specs

Report = dict[str, Any]
_FIRST_STAGE = "the kernels and fusions here are those of the first pipeline stage"


def explain(settings: EngineSettings, with_outlook: bool = False) -> tuple[Report, Plan]:
    """Reads the model's configuration, and no weight. The outlook imports the cache's code, and may make more plans."""
    deployment = Deployment.of(settings)
    model, device, plan = deployment.model, deployment.device, deployment.plan(every_site=True)
    passes = {name.removeprefix(PASSES): one.value for name, one in plan.origins.items() if name.startswith(PASSES)}
    shallow_first = sorted(plan.origins, key=lambda name: (name.count("."), name))
    report = {
        "model": settings.model,
        "dtype": str(model.dtype).removeprefix("torch."),
        "platform": device.platform,
        "device": {"name": device.name, "architecture": device.architecture, "libraries": sorted(device.libraries)},
        "is_traced": plan.is_traced,
        "notes": [*device.warnings, *[UNTRACED] * (not plan.is_traced), *[_FIRST_STAGE] * bool(plan.stage)],
        "warnings": list(plan.warnings()),
        **(outlook(deployment, plan) if with_outlook else {}),
        "settings": {name: asdict(plan.origins[name]) for name in shallow_first},
        "attention_backend": plan.selector.attention[0].chosen.name,
        "cache_groups": [
            {"layers": len(spec.layers), "window": spec.window, "attention_backend": choice.chosen.name}
            for spec, choice in zip(plan.selector.groups.specs, plan.selector.attention, strict=True)
        ],
        "kernels": _kernels(plan),
        "fusions": [
            {"fusion": flag, "is_on": value, "reason": plan.why_unfused(flag)}
            for flag, value in passes.items()
            if isinstance(value, bool)
        ],
        "ranges": [_totals(plan, part) for part in plan.ranges],
        "sites": [asdict(site) for site in plan.sites],
    }
    return report, plan


def _kernels(plan: Plan) -> list[dict[str, Any]]:
    """Each count is that of the token range in which it is largest."""
    counts: Counter[tuple[str, str, tuple[tuple[str, str], ...]]] = Counter()
    for part in plan.ranges:
        choices = ((op, plan.selector.runner(node, op)) for node, op in op_nodes(part.graph) if not op.is_view)
        counts |= Counter((op.name, one.chosen.name, tuple(one.passed_over.items())) for op, one in choices)
    return [
        {"op": op, "kernel": kernel, "sites": count, "passed_over": dict(passed_over)}
        for (op, kernel, passed_over), count in counts.items()
    ]


def _totals(plan: Plan, part: RangePlan) -> dict[str, Any]:
    """Of the range's longest step. An op is one launch; what Inductor then merges is not counted."""
    assert plan.unfused is not None
    longest, place = part.tokens[1], plan.target.planned.placement
    counts = row_counts(longest, min(longest, plan.cache.max_seqs), place.size, place.num_sharing_replicas)
    launches, written = {}, {}
    for when, graph in (("before", plan.unfused), ("after", part.graph)):
        calls = [node for node, op in op_nodes(graph) if not op.is_view]
        launches[when] = len(calls)
        written[when] = sum(spec.num_bytes(counts) for node in calls for spec in output_specs(node))
    return {"tokens": part.tokens, "launches": launches, "activation_bytes": written}
