#!/usr/bin/env python3
"""Output tokens per second at 32 streams: Fuseplane offline, its server, and llama-server, taking turns in one run.

    serving.py --llama-server BIN/llama-server --gguf MODEL.gguf

All get the same prompts, decode greedily and ignore end-of-text. `fuseplane bench serve` is the client of both servers,
and shares their cores. Only one engine is ever alive. A figure is the median over the rounds.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import IO, Any

from race import SMALL_MODEL

from fuseplane.cli.bench_serve import ServeBenchSettings, make_workload

FUSEPLANE = [sys.executable, "-m", "fuseplane"]
LATENCIES = [f"p{rank}_{name}_ms" for name in ("ttft", "tpot") for rank in (50, 95, 99)]
TARGETS = {"offline": 0.9, "llama-server": 1.25}  # the server's tokens per second, over theirs


def offline(engine: dict[str, Any], workload: dict[str, int]) -> dict[str, float]:
    from fuseplane import LLM, SamplingParams

    options = ServeBenchSettings(**workload)
    requests = make_workload(options)
    with LLM(**engine, disable_log_stats=True) as llm:
        for part in (requests[: options.num_warmups], requests[options.num_warmups :]):
            params = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for _, count in part]
            begin = time.perf_counter()
            outputs = llm.generate([prompt for prompt, _ in part], params, use_tqdm=False)
            seconds = time.perf_counter() - begin
    made = sum(len(output.outputs[0].token_ids) for output in outputs)
    return {"output_throughput": made / seconds, "total_output_tokens": made}


def served(command: Sequence[str], workload: dict[str, int], log: IO[str]) -> dict[str, float]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    with (
        subprocess.Popen([*command, *address], stdout=log, stderr=log) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        try:
            while not is_ready(port):
                if server.poll() is not None:
                    raise SystemExit(f"{command[0]} stopped: see {log.name}")
                time.sleep(0.1)
            result = Path(folder, "figures.json")
            client = [*FUSEPLANE, "bench", "serve", *address, *flags(workload), "--result-filename", str(result)]
            subprocess.run(client, stdout=log, check=True)
            return json.loads(result.read_text())
        finally:
            server.terminate()


def is_ready(port: int) -> bool:
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/health").close()
    except OSError:
        return False
    return True


def flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def one_round(args: argparse.Namespace, seed: int, log: IO[str]) -> dict[str, dict[str, float]]:
    context = 256 * ((args.input_len + args.output_len) // 256 + 1)
    engine = {"dtype": "bfloat16", "max_model_len": context, "max_num_seqs": args.streams}
    workload = {"num_prompts": args.num_prompts, "num_warmups": 4, "max_concurrency": args.streams, "seed": seed}
    workload |= {"random_input_len": args.input_len, "random_output_len": args.output_len}
    with ProcessPoolExecutor(1) as process:
        found = {"offline": process.submit(offline, engine | {"model": args.model}, workload).result()}
    found["server"] = served([*FUSEPLANE, "serve", args.model, *flags(engine)], workload, log)
    if args.llama_server:
        sizes = ["-t", str(len(os.sched_getaffinity(0))), "-np", str(args.streams), "-c", str(args.streams * context)]
        found["llama-server"] = served([args.llama_server, "-m", args.gguf, "--cache-ram", "0", *sizes], workload, log)
    for name, figures in found.items():
        if figures["total_output_tokens"] != args.num_prompts * args.output_len:
            raise SystemExit(f"{name} made {figures['total_output_tokens']} tokens, not the number asked for")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--llama-server", help="the program; without it, only Fuseplane runs")
    parser.add_argument("--gguf", help="the same model, for llama-server")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--num-prompts", type=int, default=96)
    parser.add_argument("--input-len", type=int, default=64)
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--log", default="serving.log", help="the servers' own output")
    parser.add_argument("--json", help="also write the figures here")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")

    rounds = []
    with Path(args.log).open("w") as log:
        for seed in range(args.rounds):
            rounds.append(one_round(args, seed, log))
            speeds = {name: round(found["output_throughput"], 1) for name, found in rounds[-1].items()}
            print(f"round {seed + 1}:", speeds, file=sys.stderr)

    columns = ["output_throughput", *LATENCIES]
    figures = {
        name: {column: statistics.median(one[name][column] for one in rounds) for column in columns if column in first}
        for name, first in rounds[0].items()
    }
    print(f"{'':14}{'tokens/s':>13}" + "".join(f"{column:>13}" for column in LATENCIES))
    for name, row in figures.items():
        print(f"{name:14}" + "".join(f"{value:13.1f}" for value in row.values()))
    for name, target in TARGETS.items():
        if name in figures:
            ratio = figures["server"]["output_throughput"] / figures[name]["output_throughput"]
            print(f"server / {name}: {ratio:.2f} (target {target})")
    if args.json:
        Path(args.json).write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
