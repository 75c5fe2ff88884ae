"""Python's share of a step, how time grows with the work, speed beside a busy neighbour, and the time to start."""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from race import SMALL_MODEL
from roofline import machine_limits

from fuseplane import LLM, AsyncLLM, SamplingParams, TokensPrompt
from fuseplane.frontend.llm_engine import LLMEngine
from fuseplane.outputs import RequestOutputKind

QUIET: dict[str, Any] = {"disable_log_stats": True, "enable_prefix_caching": False}
_FIRST_TOKEN = """
import os, sys
from fuseplane import LLM, SamplingParams
LLM(sys.argv[1]).generate("Hello", SamplingParams(max_tokens=1), use_tqdm=False)
os._exit(0)
"""


def prompts(count: int, length: int) -> list[TokensPrompt]:
    return [{"prompt_token_ids": [300 + (row * 31 + at) % 9000 for at in range(length)]} for row in range(count)]


def seconds(work: Callable[[], object]) -> float:
    begin = time.perf_counter()
    work()
    return time.perf_counter() - begin


def generate(llm: LLM, count: int, length: int, max_tokens: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    return seconds(partial(llm.generate, prompts(count, length), params, use_tqdm=False))


@contextmanager
def native_spans(engine: LLMEngine) -> Iterator[list[tuple[float, float]]]:
    """When each step entered and left its one native call."""
    segments, spans = engine.local.runner.replay.segments, []  # type: ignore[union-attr]
    (native,) = segments

    def timed() -> None:
        begin = time.perf_counter()
        native()
        spans.append((begin, time.perf_counter()))

    segments[0] = timed
    yield spans
    segments[0] = native


def python_share(model: str) -> None:
    async def stream(llm: AsyncLLM, count: int, max_tokens: int) -> None:
        async def one(index: int, prompt: TokensPrompt) -> None:
            async for _ in llm.generate(prompt, params, str(index)):
                pass

        params = SamplingParams(top_p=0.9, max_tokens=max_tokens, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
        await asyncio.gather(*(one(*numbered) for numbered in enumerate(prompts(count, 2))))

    with AsyncLLM(model, **QUIET) as llm:
        for count, max_tokens in ((1, 384), (256, 24)):
            with native_spans(llm._thread.engine) as spans:
                asyncio.run(stream(llm, count, max_tokens))
            steady = spans[len(spans) // 4 : -len(spans) // 4]
            whole, native = steady[-1][0] - steady[0][0], sum(end - begin for begin, end in steady[:-1])
            print(f"batch {count}: {1e3 * whole / (len(steady) - 1):.2f} ms a step, {1 - native / whole:.1%} in Python")


def growth(model: str) -> None:
    with LLM(model, max_num_seqs=8, **QUIET) as llm:
        few, many = (statistics.median(generate(llm, count, 4, 4) for _ in range(3)) for count in (32, 320))
        print(f"ten times the requests: {many / few:.1f} times the time")
        per_token = llm.engine.local.memory.bytes_per_block / llm.engine.settings.block_size
        steps = {}
        for length in (64, 4096):
            with native_spans(llm.engine) as spans:
                generate(llm, 1, length, 128)
            steps[length] = statistics.median(end - begin for begin, end in spans[-120:])
        read = {length: llm.engine.local.memory.weight_bytes + (length + 64) * per_token for length in steps}
        print(
            f"context 64 to 4096: {steps[4096] / steps[64]:.2f} times the time, {read[4096] / read[64]:.2f} the bytes"
        )
    tiny = {"hf_overrides": {"num_hidden_layers": 1, "vocab_size": 9600}, "load_format": "dummy"}
    with LLM(model, skip_tokenizer_init=True, **tiny, **QUIET) as llm:  # so that the scheduler is what is timed
        # Means, for a full garbage collection falls on only some of the short runs.
        few, many = (
            statistics.mean(generate(llm, count, 2, 2) for _ in range(40000 // count)) for count in (2000, 20000)
        )
        print(f"ten times the queue, on a one-layer model: {many / few:.1f} times the time")


def neighbours(model: str) -> None:
    cores = os.sched_getaffinity(0)

    def decode() -> float:
        return statistics.median(generate(llm, 1, 4, 64) for _ in range(3))

    with LLM(model, **QUIET) as llm:
        alone = decode()
        with ExitStack() as stack:
            for count in range(1, len(cores) + 1):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
                if count in (1, len(cores)):
                    fair = len(cores) / (len(cores) + count)
                    print(f"{count} busy neighbours: {alone / decode():.0%} of the speed, on {fair:.0%} of the cores")
        threads = [int(task.name) for task in Path("/proc/self/task").iterdir()]
        for allowed in ({min(cores)}, cores):
            for thread in threads:
                os.sched_setaffinity(thread, allowed)
            if len(allowed) < len(cores):
                print(f"{len(cores)} threads on one core: {alone / decode():.0%} of the speed")
    with LLM(model, additional_config={"cpu": {"num_threads": 2 * len(cores)}}, **QUIET) as llm:
        print(f"{2 * len(cores)} threads on {len(cores)} cores: {alone / decode():.0%} of the speed")


def start(model: str) -> None:
    def process(*words: str, **environment: str) -> float:
        environment["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode, and a clone gains it
        run = partial(subprocess.run, check=True, capture_output=True, env=os.environ | environment)
        return seconds(partial(run, [sys.executable, "-c", *words]))

    rounds = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as empty:
            cold = process(_FIRST_TOKEN, model, FUSEPLANE_CACHE_DIR=empty)
            time.sleep(3)  # a virtual machine gives freed pages back, and taking them again is part of a start
            torch = process("import os, torch; os._exit(0)")
            rounds.append((torch, process(_FIRST_TOKEN, model, FUSEPLANE_CACHE_DIR=empty) - torch, cold - torch))
            time.sleep(3)
    torch, warm, cold = map(statistics.median, zip(*rounds, strict=True))
    print(f"import torch: {torch:.2f} s; first token {warm:.2f} s later when warm, and {cold:.2f} s when cold")


def bandwidth(model: str) -> None:
    for quantization in (None, "int8"):
        with LLM(model, quantization=quantization, **QUIET) as llm:
            shares = []
            for _ in range(5):
                limits, read = machine_limits(), 128 * llm.engine.local.memory.weight_bytes / generate(llm, 1, 1, 128)
                shares.append((read / 1e9, read / limits["bandwidth"] if limits else 0))
            rate, share = map(statistics.median, zip(*shares, strict=True))
            print(
                f"{quantization or '16-bit'} at batch 1 reads its weights at {rate:.1f} GB/s, {share:.0%} of the limit"
            )


PARTS = {part.__name__: part for part in (python_share, growth, neighbours, start, bandwidth)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    for name in args.parts:
        PARTS[name](args.model)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
