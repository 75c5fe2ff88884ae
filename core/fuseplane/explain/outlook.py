"""Whether a model fits, how fast it could be, and which of its kernels have run on hardware, as plain data."""

from collections.abc import Iterator
from typing import Any

from fuseplane.compiler.plan import Plan
from fuseplane.compiler.selection import REFERENCE
from fuseplane.explain import roofline
from fuseplane.explain.evidence import hardware_runs
from fuseplane.explain.fit import Deployment, Fit
from fuseplane.explain.ranks import ranks
from fuseplane.explain.remedies import MAX_RANKS, USUAL_HOST, can_add_ranks, can_quantize, remedies
from fuseplane.graph import op_nodes

_USUAL_OVERHEAD = 2 << 30  # of a device, outside any plan: the driver's context, kernels' code and libraries' buffers


def outlook(deployment: Deployment, plan: Plan) -> dict[str, Any]:
    fit = deployment.fit(plan)
    changes = [
        {"settings": one.settings, "memory": _memory(one.fit), "roofline": _roofline(one.fit)}
        for one in remedies(deployment, fit)
    ]
    cells = deployment.plugins.collect("fuseplane_fusion_support", deployment.device)
    return {
        "memory": _memory(fit),
        "ranks": list(ranks(deployment, fit)),
        "remedies": {"changes": changes, "notes": list(_remedy_notes(deployment, fit, changes))},
        "roofline": _roofline(fit),
        "hardware_runs": hardware_runs(_kernel_names(plan), cells, deployment.device.platform),
    }


def _memory(fit: Fit) -> dict[str, Any]:
    memory, settings = fit.memory, fit.plan.settings
    return {
        "fits": fit.refusal is None,
        "refusal": fit.refusal,
        "ranks": settings.tensor_parallel_size * settings.pipeline_parallel_size * settings.data_parallel_size,
        "device_bytes": fit.device.memory_bytes,
        "gpu_memory_utilization": settings.gpu_memory_utilization,
        "budget_bytes": memory.budget_bytes,
        "weight_bytes": memory.weight_bytes,
        "step_bytes": memory.step_bytes,
        "draft_bytes": fit.draft_bytes,
        "cache_bytes": memory.num_blocks * memory.bytes_per_block,
        "bytes_per_token": memory.bytes_per_block // settings.block_size,
        "cache_tokens": fit.cache_tokens,
        "state_slots": memory.num_state_slots,
        "bytes_per_state": memory.bytes_per_state,
        "max_model_len": fit.max_model_len,
        "requests_at_max_model_len": fit.num_requests,
        "longest_request": min(fit.longest_request, fit.max_model_len),
        "max_num_seqs": settings.max_num_seqs,
        "notes": list(_memory_notes(fit)),
    }


def _memory_notes(fit: Fit) -> Iterator[str]:
    if fit.caveat:
        yield f"{fit.caveat}."
    if fit.refusal:
        return
    if any(fit.memory.windows):
        yield "A sliding window frees what it has passed, so a long request takes less of the cache than its length."
    if fit.memory.num_state_slots:
        yield "Each running request takes a slot of recurrent state, and a quarter of the slots is left to snapshots."
    if fit.device.uses_host_memory:
        if fit.memory.cache_bytes <= fit.memory.spare_bytes // 2 and not _is_sized(fit):
            yield "In host memory the cache takes half of what is left, unless gpu_memory_utilization is given."
    elif fit.device.memory_bytes - fit.memory.budget_bytes < _USUAL_OVERHEAD:
        yield "So little is outside the budget that a start, which measures what is free, may get less."


def _is_sized(fit: Fit) -> bool:
    return bool(fit.plan.settings.kv_cache_memory_bytes or fit.plan.settings.num_gpu_blocks_override)


def _remedy_notes(deployment: Deployment, fit: Fit, changes: list[dict[str, Any]]) -> Iterator[str]:
    """Why a kind of change is not among them."""
    if fit.num_requests:
        return
    if fit.device.uses_host_memory:
        yield "The budget is a share of the host memory that is available at this moment."
    if _is_sized(fit):
        yield "Without kv_cache_memory_bytes and num_gpu_blocks_override, the cache takes what the budget has left."
    if any(one["memory"]["ranks"] > USUAL_HOST for one in changes):
        yield "Ranks on more than one host need --distributed-executor-backend ray."
    alone = {name for one in changes if len(one["settings"]) == 1 for name in one["settings"]}
    if "tensor_parallel_size" not in alone and can_add_ranks(deployment, fit):
        yield f"No -tp is enough, of those up to {MAX_RANKS} that divide this model."
    stored = deployment.model.checkpoint_format
    if stored and not can_quantize(deployment):
        yield f"The checkpoint is already quantised, as {stored.names[0]}, so --quantization cannot make it smaller."
    elif "quantization" not in alone and "dtype" not in alone:
        yield f"No --quantization is enough alone{'' if fit.refusal else ' for a whole request'}."


def _roofline(fit: Fit) -> dict[str, Any]:
    reason, peaks = roofline.why_unknown(fit), fit.device.peaks
    steps = [] if reason or not peaks else [roofline.pipelined(fit, peaks, one) for one in roofline.workloads(fit)]
    notes = []
    if any(weight.num_experts for stage in fit.stages for weight in stage.plan.linear_weights):
        notes.append("Only the chosen experts are read. Each is taken to be as likely as any other.")
    if top_k := max((layer.top_k or 0 for layer in fit.plan.cache.layers), default=0):
        notes.append(f"Attention reads at most {top_k:,} tokens. Each indexer reads its key of every token.")
    if fit.plan.stage:
        notes.append("The stages share the requests. Sizes and times are of one batch, in the slowest stage.")
    if fit.plan.settings.data_parallel_size > 1:
        notes.append("Requests and tokens are one replica's.")
    if fit.plan.settings.speculative_config:
        notes.append("Speculative decoding is not counted, and may pass the bound.")
    return {
        "why_unknown": reason,
        "peak_bytes_per_second": peaks and peaks.bytes_per_second,
        "peak_flops": peaks and dict(peaks.flops),
        "steps": steps,
        "notes": notes if steps else [],
    }


def _kernel_names(plan: Plan) -> list[str]:
    """With those that own the weights and the cache, which a fused op may call."""
    nodes = (pair for part in plan.ranges for pair in op_nodes(part.graph))
    names = {plan.selector.runner(node, op).chosen.name for node, op in nodes if not op.is_view}
    names |= {plan.selector.linear(weight).chosen.name for weight in plan.linear_weights}
    names |= {choice.chosen.name for choice in plan.selector.attention}
    return sorted(names - {REFERENCE}, key=str.lower)
