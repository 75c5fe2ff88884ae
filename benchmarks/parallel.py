"""Several ranks on the CPU: the shared-memory all-reduce beside Gloo's, two ranks beside one, and idle CPU use."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from race import MAX_LEN, MAX_SEQS, SMALL_MODEL, WORKLOADS, tokens_per_second

from fuseplane import LLM, ops
from fuseplane.backend import TOKENS, Placement, Site, TensorSpec
from fuseplane.plugins import Plugins
from fuseplane.worker.distributed.group import LOOPBACK, join_groups

SHAPES = ((1, 576), (1, 4096), (8, 4096), (32, 4096))  # tokens, and hidden size
AXES = {"TP": "tensor_parallel_size", "PP": "pipeline_parallel_size", "DP": "data_parallel_size"}


def microseconds(call: Callable[[], object], count: int = 200) -> float:
    begin = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - begin) / count * 1e6


def time_all_reduces(rank: int, port: int, listener: socket.socket | None) -> list[tuple[float, float]]:
    """Each is called from Python, as an eager step does. A recorded step saves that call too."""
    plugins, placement = Plugins(), Placement(rank, 2, rank, 2)
    device = replace(plugins.choose_device("cpu", {}), placement=placement)
    runtime = plugins.first("fuseplane_runtime", device)
    with runtime.active():
        group = join_groups(placement, "gloo", (LOOPBACK, port), listener)
    group.all_reduce(torch.zeros(1))  # starts the process group
    (kernel,) = (one for one in plugins.collect("fuseplane_kernels", device) if one.op == ops.all_reduce.name)

    def measure(tokens: int, width: int) -> tuple[float, float]:
        x, spec = torch.zeros(tokens, width, dtype=torch.bfloat16), TensorSpec(TOKENS, (width,), torch.bfloat16)
        shared = kernel.load(Site(kernel.op, {"x": spec, "group": None}, (spec,), None, device, "", None), runtime)
        rounds = [
            (microseconds(lambda: torch.distributed.all_reduce(x)), microseconds(lambda: shared(x=x, group=group)))
            for _ in range(5)
        ]
        return statistics.median(gloo for gloo, _ in rounds), statistics.median(ours for _, ours in rounds)

    return [measure(*shape) for shape in SHAPES]


def compare_all_reduces() -> None:
    with socket.create_server((LOOPBACK, 0)) as listener:
        command = [sys.executable, __file__, "--worker", str(listener.getsockname()[1])]
        with subprocess.Popen([*command, "1", "0"], stdout=subprocess.DEVNULL):
            lines = subprocess.check_output([*command, "0", str(listener.fileno())], pass_fds=[listener.fileno()])
    print(f"{'all-reduce, us':16}{'Gloo':>9}{'shared':>9}{'ratio':>8}")
    for (tokens, width), (gloo, ours) in zip(SHAPES, json.loads(lines.splitlines()[-1]), strict=True):
        print(f"{f'{tokens} x {width}':16}{gloo:9.0f}{ours:9.0f}{gloo / ours:8.1f}")


def cpu_seconds(pids: list[int]) -> float:
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(one[11]) + int(one[12]) for one in fields) / os.sysconf("SC_CLK_TCK")


def compare_engines(model: str, axis: str, workloads: list[str], rounds: int) -> None:
    settings: dict[str, Any] = {"max_model_len": MAX_LEN, "max_num_seqs": MAX_SEQS, "disable_log_stats": True}
    llms = [LLM(model, **settings | {AXES[axis]: size}) for size in (1, 2)]
    for llm in llms:
        tokens_per_second(llm, "warm", 0)
    print(f"{'tokens/s':16}{'1 rank':>9}{f'{axis} 2':>9}{'ratio':>8}")
    for workload in workloads:
        speeds = [[tokens_per_second(llm, workload, seed) for llm in llms] for seed in range(rounds)]
        one, two = map(statistics.median, zip(*speeds, strict=True))
        print(
            f"{workload:16}{one:9.0f}{two:9.0f}{statistics.median(two / one for one, two in speeds):8.2f}", flush=True
        )
    if axis != "TP":
        return
    pids = [os.getpid(), *llms[1].engine.local.runner.workers.launch.pids]  # type: ignore[union-attr]
    time.sleep(1)
    before = cpu_seconds(pids)
    time.sleep(10)
    print(f"idle, both engines and their workers: {(cpu_seconds(pids) - before) / 10:.2%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "prefill", "batch8", "batch32"])
    parser.add_argument("--axis", choices=AXES, default="TP")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--worker", nargs=3, type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        port, rank, descriptor = args.worker
        print(json.dumps(time_all_reduces(rank, port, None if rank else socket.socket(fileno=descriptor))))
    else:
        if args.axis == "TP":
            compare_all_reduces()
        compare_engines(args.model, args.axis, args.workloads, args.rounds)


if __name__ == "__main__":
    main()
