"""What the report opens with: whether the model fits, how fast it could be, and which kernels have run on hardware."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from fuseplane.explain.layout import Section, Table
from fuseplane.explain.report import Report
from fuseplane.worker.memory import format_bytes

_FLAGS = {"tensor_parallel_size": "-tp"}
_RUNS = {
    "never": "Never run on hardware",
    "failed": "Failed",
    "changed": "Changed since they passed",
    "passed": "Passed",
}


def sections(report: Report) -> Iterator[Section]:
    yield "Will it fit?", list(_fit(report["memory"]))
    if report["ranks"]:
        yield "What does each rank hold and send?", list(_ranks(report["ranks"]))
    if report["remedies"]["changes"] or report["remedies"]["notes"]:
        yield "What would fit?", list(_remedies(report["remedies"]))
    yield "How fast?", list(_speed(report["roofline"], report["memory"]["ranks"]))
    yield "Have its kernels run on hardware?", list(_runs(report["hardware_runs"]))


def _fit(memory: Report) -> Iterator[str | Table]:
    yield _verdict(memory)
    whole = f"{memory['gpu_memory_utilization']:g} of {format_bytes(memory['device_bytes'])}"
    tokens = f"{memory['cache_tokens']:,} tokens, at {round(memory['bytes_per_token'] / 1024, 1):g} KiB each"
    num_slots, per_state = memory["state_slots"], memory["bytes_per_state"]
    each = format_bytes(per_state) if per_state >= 1 << 20 else f"{per_state / 1024:.0f} KiB"
    slots = f"{num_slots:,} slots, at {each} each"
    rows = [
        ("weights", memory["weight_bytes"], ""),
        *[("KV cache", memory["cache_bytes"], tokens)] * bool(memory["bytes_per_token"]),
        *[("recurrent state", num_slots * per_state, slots)] * bool(per_state),
        ("largest step", memory["step_bytes"], "activations, workspaces and CUDA graphs, at most"),
        *[("of those, the drafter's", memory["draft_bytes"], "its weights, cache and step")]
        * bool(memory["draft_bytes"]),
        ("budget", memory["budget_bytes"], f"{whole} (gpu_memory_utilization)"),
    ]
    heading = "memory" if memory["ranks"] == 1 else f"on the fullest of {memory['ranks']} ranks"
    yield [(heading, "size".rjust(10), ""), *((name, format_bytes(size).rjust(10), more) for name, size, more in rows)]
    yield from memory["notes"]


def _ranks(ranks: list[Report]) -> Iterator[str | Table]:
    """Neighbours that are alike share a row."""

    def cells(rank: Report) -> tuple[str, ...]:
        layers = "{}-{}".format(*rank["layers"]) if rank["layers"] else "all"
        sizes = [rank[f"{part}_bytes"] for part in ("weight", "cache", "step")]
        sizes += [sum(step["bytes"].values()) for step in rank["sends"]]
        return layers, str(rank["experts"] or "none"), *map(format_bytes, sizes)

    rows: Table = [("ranks", "layers", "experts", "weights", "cache", "largest step", "decode sends", "prefill sends")]
    for figures, alike in groupby(ranks, cells):
        first, *others = (rank["rank"] for rank in alike)
        rows.append((f"{first}-{others[-1]}" if others else str(first), *figures))
    yield rows
    decode, prefill = (step["tokens"] for step in ranks[0]["sends"])
    yield (
        f"Each rank sends that much in a decode step of {decode:,} tokens, and in a prefill step of {prefill:,}. "
        "A sum is taken to go round a ring. --json gives the bytes for each axis."
    )


def _verdict(memory: Report) -> str:
    length, count = f"max_model_len ({memory['max_model_len']:,} tokens)", memory["requests_at_max_model_len"]
    if memory["weight_bytes"] > memory["device_bytes"]:
        weights, whole = format_bytes(memory["weight_bytes"]), format_bytes(memory["device_bytes"])
        return f"No, it does not fit: the weights alone take {weights}, and the device has {whole}."
    if memory["refusal"]:
        return f"No, it does not fit: {memory['refusal']}."
    if not memory["bytes_per_token"]:
        return "Yes, it fits. An encoder keeps no cache."
    if not count:
        return (
            f"The weights fit, but not one request of {length}. The engine starts, and a request may have up to "
            f"{memory['longest_request']:,} tokens."
        )
    limit = f", of which max_num_seqs lets {memory['max_num_seqs']:,} run" if count > memory["max_num_seqs"] else ""
    return f"Yes, it fits. The cache holds {_requests(count)} of {length}{limit}."


def _remedies(remedies: Report) -> Iterator[str | Table]:
    rows: Table = [("with", "weights", "cache's tokens", "holds", "decode", "prefill")]
    for one in remedies["changes"]:
        memory, steps = one["memory"], one["roofline"]["steps"]
        flags = (
            f"{_FLAGS.get(name, '--' + name.replace('_', '-'))} {value}" for name, value in one["settings"].items()
        )
        count = memory["requests_at_max_model_len"]
        holds = f"{_requests(count) + ' of' if count else 'only up to'} {memory['longest_request']:,} tokens"
        speeds = (_rate(steps[index]) if steps else "unknown" for index in (0, -1))
        sizes = format_bytes(memory["weight_bytes"]), f"{memory['cache_tokens']:,}"
        rows.append((" ".join(flags), *sizes, holds, *speeds))
    if remedies["changes"]:
        yield rows
        yield "Weights are one rank's. Decode and prefill are upper bounds for one request, in tokens a second."
    yield from remedies["notes"]


def _speed(roofline: Report, num_ranks: int) -> Iterator[str | Table]:
    if roofline["why_unknown"]:
        yield f"Unknown, for {roofline['why_unknown']}."
        return
    used = dict.fromkeys(kind for step in roofline["steps"] for kind in step["flops"])
    names = {kind: "16-bit" if kind == "16" else kind for kind in used}
    rates = " and ".join(f"{roofline['peak_flops'][kind] / 1e12:,.0f} TFLOPS in {names[kind]}" for kind in sorted(used))
    yield "This is a roofline: an upper bound from the maker's figures, and not a measurement. An engine is slower."
    rows: Table = [("step", "tokens/s at most", "weights read", "KV cache", "memory time", "compute time")]
    for step in roofline["steps"]:
        name = f"{step['phase']}, {_requests(step['requests'])} of {step['context']:,} tokens"
        sizes = (format_bytes(step[part]) for part in ("weight_bytes", "cache_bytes"))
        times = (f"{1000 * step[part]:,.3f} ms" for part in ("memory_seconds", "arithmetic_seconds"))
        rows.append((name, _rate(step), *sizes, *times))
    yield [(name, *map(str.rjust, figures, (16, 12, 10, 12, 12))) for name, *figures in rows]
    bandwidth = f"{roofline['peak_bytes_per_second'] / 1e9:,.0f} GB/s"
    yield f"A step takes the longer of its two times, at {bandwidth} and {rates}."
    if num_ranks > 1:
        yield "Sizes and times are one rank's. Collectives between the ranks are not counted."
    yield from roofline["notes"]


def _runs(kernels: list[Report]) -> Iterator[str]:
    if not kernels:
        yield "It has no kernels: PyTorch runs every op."
    for outcome, words in _RUNS.items():
        by_report: defaultdict[str, list[str]] = defaultdict(list)
        for one in kernels:
            if one["outcome"] == outcome:
                by_report[_where(one["report"])].append(one["kernel"])
        yield from (f"{words}{where}: {', '.join(names)}." for where, names in by_report.items())


def _where(report: Report | None) -> str:
    if report is None:
        return ", by the backend's reports of `fuseplane check`"
    commit = f", at commit {report['commit'][:7]}" if report["commit"] else ""
    return f" `fuseplane check` on {report['device']} ({report['architecture']}) on {report['date']}{commit}"


def _requests(count: int) -> str:
    return f"{count:,} request{'s' * (count != 1)}"


def _rate(step: Report) -> str:
    rate = step["tokens_per_second"]
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"
