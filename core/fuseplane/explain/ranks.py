"""What each of several ranks holds, and the bytes that it sends in a step."""

from collections.abc import Iterator
from typing import Any

from fuseplane.backend import TOKEN_SHARD, Placement, row_counts
from fuseplane.compiler.plan import Plan
from fuseplane.explain.fit import Deployment, Fit
from fuseplane.graph import describe, op_nodes, output_specs


def ranks(deployment: Deployment, fit: Fit) -> Iterator[dict[str, Any]]:
    """A row for each rank. Replicas that share no experts are alike, so the first stands for all."""
    settings, cache = deployment.settings, fit.plan.cache
    stages, size = settings.pipeline_parallel_size, settings.tensor_parallel_size
    replicas = settings.data_parallel_size if settings.enable_expert_parallel else 1
    decoding = -(-min(cache.max_seqs, cache.max_tokens) // stages)
    steps = {"decode": (decoding, decoding), "prefill": (cache.max_tokens, 1)}  # tokens, and rows of logits
    for rank in range(replicas * stages * size) if replicas * stages * size > 1 else ():
        place = Placement.of(settings, rank)
        own = fit.stages[place.pipeline.rank]
        if rank != place.pipeline.rank * size and not _is_even(own.plan):
            own = deployment.fit_of_rank(deployment.changed().plan(rank))
        plan, memory = own.plan, own.memory
        yield {
            "rank": rank,
            "replica": place.data.rank,
            "stage": place.pipeline.rank,
            "layers": plan.stage and [plan.stage.layers[0], plan.stage.layers[-1]],
            "experts": max((weight.num_experts for weight in plan.linear_weights), default=0),
            "weight_bytes": memory.weight_bytes,
            "cache_bytes": fit.memory.num_blocks * memory.bytes_per_block
            + fit.memory.num_state_slots * memory.bytes_per_state,
            "step_bytes": memory.step_bytes,
            "sends": [
                {"phase": phase, "tokens": tokens, "bytes": sent_bytes(plan, tokens, rows)}
                for phase, (tokens, rows) in steps.items()
            ],
        }


def _is_even(plan: Plan) -> bool:
    """Whether the other ranks of its stage hold as much. The first has the largest part of anything."""
    place, weights = plan.target.planned.placement, plan.linear_weights
    cuts = [cut for weight in weights for cut in weight.cuts]
    parts = [(cut.num_rows, cut.whole[0]) for cut in cuts] + [(len(c.columns), c.whole[1]) for c in cuts if c.columns]
    is_sliced_evenly = all(whole % own == 0 == own * place.size % whole for own, whole in parts)
    return is_sliced_evenly and not any(weight.total_experts % place.expert.size for weight in weights)


def sent_bytes(plan: Plan, tokens: int, logit_rows: int) -> dict[str, int]:
    """Along each axis. A sum is taken to go round a ring, in the activations' type."""
    place = plan.target.planned.placement
    counts = row_counts(tokens, logit_rows, place.size)
    graph = next(part.graph for part in plan.ranges if tokens <= part.tokens[1])
    to_each_rank = to_each_replica = 0
    for node, op in op_nodes(graph):
        inputs, outputs = [spec for spec in map(describe, node.all_input_nodes) if spec], output_specs(node)
        if op.name.startswith("all_reduce"):
            to_each_rank += 2 * outputs[0].num_bytes(counts) // place.size
        elif op.name.endswith("reduce_scatter"):
            to_each_rank += outputs[0].num_bytes(counts)
        elif op.name.startswith("all_gather"):
            to_each_rank += sum(spec.num_bytes(counts) for spec in inputs if spec.rows == TOKEN_SHARD)
        elif op.name == "gather_columns":
            to_each_rank += inputs[0].with_width(max(describe(node.kwargs["widths"]))).num_bytes(counts)
        elif op.name in ("dispatch", "combine"):
            to_each_replica += sum(spec.num_bytes(counts) for spec in (inputs if op.name == "dispatch" else outputs))
    return {
        "tensor": (place.size - 1) * to_each_rank,
        "pipeline": sum(spec.num_bytes(counts) for spec in plan.stage.sent.values()) if plan.stage else 0,
        "data": (place.data.size - 1) * to_each_replica,
    }
