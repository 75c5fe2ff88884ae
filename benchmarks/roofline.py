"""The least time in which a workload could run: the work in an engine's own plan, at this machine's measured peaks."""

import json
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from agent import Requests

Limits = dict[str, float]  # bytes a second as "bandwidth", and operations a second by the type of their operands
INTEGER_KERNELS = {"cpu_linear_int": "int8", "cpu_linear_fixed": "int16"}


def machine_limits() -> Limits | None:
    """None where limits.c does not build."""
    source = str(Path(__file__).with_name("limits.c"))
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", f"{folder}/limits"]).returncode:
            return None
        return json.loads(subprocess.check_output([f"{folder}/limits"]))


@dataclass
class Costs:
    """What a model cannot do without. Operations are by their operands' type, where "float" is the fastest there is."""

    weight_bytes: float = 0  # that every step reads; of experts, only one token's
    token_operations: dict[str, int] = field(default_factory=dict)
    output_operations: dict[str, int] = field(default_factory=dict)  # for a token whose logits are wanted
    attention: list[tuple[int | None, int, int]] = field(default_factory=list)  # window; a key's operations and bytes
    state_bytes: int = 0  # of one sequence's recurrent state


def costs_of(plan: Any) -> Costs | None:
    """None where the kernels use instructions that limits.c does not time."""
    from fuseplane.backend import LOGIT_ROWS, LinearWeight
    from fuseplane.graph import arguments, arguments_of, op_nodes, output_specs
    from fuseplane.ops import Routing, embedding

    if plan.target.device.platform != "cpu" or "amx" in plan.target.device.architecture:
        return None
    costs, cache = Costs(state_bytes=plan.cache.bytes_per_state), plan.cache
    top_k = max((routing.top_k for routing in arguments_of(plan.graph, Routing)), default=0)
    for node, op in op_nodes(plan.graph):
        operations = costs.output_operations if output_specs(node)[0].rows == LOGIT_ROWS else costs.token_operations
        for weight in arguments(node):
            if isinstance(weight, LinearWeight) and op is not embedding:
                kind = INTEGER_KERNELS.get(kernel := plan.linear_kernel(weight).name, "float")
                num_bytes = weight.num_bytes * (12 / 16 if kernel == "cpu_linear_12_bits" else 1)
                count = top_k if weight.num_experts else 1
                operations[kind] = operations.get(kind, 0) + 2 * count * weight.in_features * weight.out_features
                costs.weight_bytes += count * num_bytes / max(weight.num_experts, 1)
    for layer in cache.layers:
        key_bytes = layer.cached_width * (1 if cache.fp8 else cache.dtype.itemsize)
        key_operations = 2 * layer.num_heads * (layer.expanded_size or layer.head_size + layer.value_size)
        if not layer.is_indexer:
            costs.attention.append((layer.window or layer.top_k, key_operations, key_bytes))
    return costs


def least_seconds(requests: Requests, costs: Costs, limits: Limits, max_seqs: int) -> float:
    """No schedule beats all the arithmetic, all the reads, or the steps that one request takes in turn."""
    peaks = limits | {"float": max(limits["float32"], limits.get("bfloat16", 0))}
    columns = zip(*(ids for ids, _ in requests), strict=False)
    common = len(list(takewhile(lambda column: len(set(column)) == 1, columns))) if len(requests) > 1 else 0

    def arithmetic(start: int, stop: int, num_outputs: int) -> float:
        operations = Counter({kind: (stop - start) * count for kind, count in costs.token_operations.items()})
        operations.update({kind: num_outputs * count for kind, count in costs.output_operations.items()})
        for window, per_key, _ in costs.attention:
            operations["float"] += per_key * sum(min(length, window or length) for length in range(start + 1, stop + 1))
        return sum(count / peaks[kind] for kind, count in operations.items())

    def cache_reads(prompt: int, count: int) -> float:
        """Of a sequence's decode steps. A shared prefix may stay in the processor's cache."""
        lengths = range(prompt - common + 1, prompt - common + count)
        keys = sum(size * min(length, window or length) for window, _, size in costs.attention for length in lengths)
        return (keys + 2 * costs.state_bytes * len(lengths)) / limits["bandwidth"]

    sizes, step = [(len(ids), count) for ids, count in requests], costs.weight_bytes / limits["bandwidth"]
    computing = arithmetic(0, common, 0) + sum(arithmetic(common, prompt + count - 1, count) for prompt, count in sizes)
    reading = step * sum(count for _, count in sizes) / max_seqs + sum(cache_reads(*size) for size in sizes)
    in_turn = (
        max(step, arithmetic(0, prompt, 1)) + (count - 1) * step + cache_reads(prompt, count) for prompt, count in sizes
    )
    return max(computing, reading, *in_turn)
