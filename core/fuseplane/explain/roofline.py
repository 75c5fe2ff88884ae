"""The least time that a step could take: its reads at the peak bandwidth, or its arithmetic at the peak rate."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fuseplane.backend import AttentionLayer, HeadWeight, LinearWeight, Parameter, Peaks, Placement
from fuseplane.compiler.plan import Plan
from fuseplane.explain.fit import Fit
from fuseplane.graph import arguments_of
from fuseplane.ops import Routing

USUAL_CONTEXT = 1024  # tokens


@dataclass(frozen=True)
class Workload:
    """One step, in which each request gets one token or its whole prompt."""

    phase: str  # decode or prefill
    requests: int
    context: int  # each request's tokens

    @property
    def tokens(self) -> int:
        return self.requests * (1 if self.phase == "decode" else self.context)


@dataclass
class Work:
    """Of one rank. Activations, collectives and launches are left out."""

    weight_bytes: float = 0
    cache_bytes: float = 0
    flops: Counter[str] = field(default_factory=Counter)  # by the keys of `Peaks.flops`


def workloads(fit: Fit) -> list[Workload]:
    """One request, a full batch, a full cache of the longest requests, and the longest prompt that is one step."""
    longest = min(fit.max_model_len, fit.longest_request)
    usual, most = min(USUAL_CONTEXT, longest), min(fit.plan.cache.max_seqs, fit.plan.cache.max_tokens)
    batches = [Workload("decode", min(fit.requests_of(context), most), context) for context in (usual, longest)]
    prompt = Workload("prefill", 1, min(fit.plan.cache.max_tokens, longest))
    return list(dict.fromkeys([Workload("decode", 1, usual), *batches, prompt]))


def why_unknown(fit: Fit) -> str | None:
    """Why there is no roofline."""
    device = fit.device
    if fit.plan.target.notice:
        return "the device is emulated"
    if device.peaks is None:
        return f"backend {device.platform} has no figures for this device; a backend gives them as `Device.peaks`"
    if lacking := work_of(fit.plan, Workload("decode", 1, 1)).flops.keys() - device.peaks.flops.keys():
        return f"backend {device.platform} has no figure for {min(lacking)} arithmetic in its `Device.peaks`"
    return "the model does not fit" if fit.refusal else None


def pipelined(fit: Fit, peaks: Peaks, step: Workload) -> dict[str, Any]:
    """Each batch passes through every stage, and each stage runs every batch."""
    batches = min(len(fit.stages), step.requests)
    batch = Workload(step.phase, step.requests // batches, step.context)
    bounds = [bound(stage.plan, peaks, batch) for stage in fit.stages]
    times = [max(one["memory_seconds"], one["arithmetic_seconds"]) for one in bounds]
    rate = step.tokens / max(sum(times), batches * max(times))
    return bounds[times.index(max(times))] | vars(step) | {"tokens_per_second": rate}


def bound(plan: Plan, peaks: Peaks, step: Workload) -> dict[str, Any]:
    work = work_of(plan, step)
    reading = (work.weight_bytes + work.cache_bytes) / peaks.bytes_per_second
    arithmetic = sum(count / peaks.flops[kind] for kind, count in work.flops.items())
    return {
        **vars(step),
        "weight_bytes": round(work.weight_bytes),
        "cache_bytes": round(work.cache_bytes),
        "flops": dict(work.flops),
        "memory_seconds": reading,
        "arithmetic_seconds": arithmetic,
        "tokens_per_second": step.tokens / max(reading, arithmetic),
    }


def work_of(plan: Plan, step: Workload) -> Work:
    graph = next(part.graph for part in plan.ranges if step.tokens <= part.tokens[1])
    plain, work = "float32" if plan.cache.dtype.itemsize == 4 else "16", Work()
    top_k = max((routing.top_k for routing in arguments_of(graph, Routing)), default=0)
    per_head = arguments_of(graph, HeadWeight)  # MLA's expansion

    for weight, rows, share in _uses(arguments_of(graph, LinearWeight), step, top_k, plan.target.planned.placement):
        scheme = plan.selector.linear(weight).chosen.consumes(weight)
        work.weight_bytes += share * weight.num_bytes
        work.flops[scheme.element if scheme else plain] += 2 * rows * weight.in_features * weight.out_features
    for one in per_head:
        work.weight_bytes += one.num_bytes
        work.flops[plain] += 2 * step.tokens * one.num_heads * one.num_rows * one.weight.in_features
    work.weight_bytes += sum(one.num_bytes for one in arguments_of(graph, Parameter))

    expanded_size = per_head[0].weight.out_features // per_head[0].num_heads if per_head else None
    for layer in plan.cache.layers:
        reach = _reach(layer, step.context)
        cached = reach if step.phase == "decode" else step.context  # read, or written
        work.cache_bytes += (
            step.requests * cached * layer.cached_width * (1 if plan.cache.fp8 else plan.cache.dtype.itemsize)
        )
        work.flops[plain] += step.requests * _attention_flops(layer, step, reach, expanded_size)
    # Recurrent state is read and written. A prompt starts from none.
    work.cache_bytes += step.requests * plan.cache.bytes_per_state * (2 if step.phase == "decode" else 1)
    return work


def _uses(
    weights: list[LinearWeight], step: Workload, top_k: int, place: Placement
) -> Iterator[tuple[LinearWeight, int, float]]:
    """Each weight, the rows that it multiplies, and the share of it that is read."""
    heads = [one for one in weights if one.role == "head"] or [one for one in weights if one.role == "embedding"][:1]
    for weight in weights:
        if place.pipeline.is_last and weight in heads:  # a tied embedding is also the output layer
            yield weight, step.requests, 1
        elif weight.role == "embedding":
            yield weight, 0, min(1, step.tokens / weight.out_features)
        elif weight.num_experts:  # the experts that some token chooses, if all are as likely
            total = weight.total_experts or weight.num_experts
            tokens = step.tokens * (place.data.size if weight.total_experts else 1)
            yield weight, tokens * top_k * weight.num_experts // total, 1 - (1 - top_k / total) ** tokens
        else:
            yield weight, step.tokens, 1


def _reach(layer: AttentionLayer, context: int) -> int:
    """How many cached tokens the last one reads. An indexer reads them all, unless it would pick them all."""
    if layer.is_indexer:
        return context if context > (layer.top_k or 0) else 0
    return min(context, layer.window or layer.top_k or context)


def _attention_flops(layer: AttentionLayer, step: Workload, reach: int, expanded_size: int | None) -> int:
    """For one request. An MLA prompt is cheaper in the expanded form, whose key and value have `expanded_size`."""
    size = layer.head_size + (0 if layer.is_indexer else layer.value_size)
    if step.phase == "decode":
        return 2 * layer.num_heads * size * reach
    if layer.latent_size and expanded_size and not layer.is_indexer:
        size = min(size, expanded_size + layer.head_size - layer.latent_size)
    pairs = step.context * reach - reach * (reach - 1) // 2
    if layer.is_indexer and layer.top_k and reach:
        pairs -= layer.top_k * (layer.top_k + 1) // 2
    return 2 * layer.num_heads * size * pairs
