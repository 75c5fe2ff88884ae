"""Data parallelism: prefix hits under routing, and the front end's cost for a token. parallel.py has the speed."""

import argparse
import asyncio
import gc
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from statistics import median
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

from agent import Agents, Reply, Requests
from race import MAX_LEN, SMALL_MODEL

from fuseplane import LLM, AsyncLLM, RequestOutputKind, SamplingParams
from fuseplane.engine.messages import EngineInfo, Update
from fuseplane.engine.stats import EngineStats
from fuseplane.frontend import engine_process

# Hits do not depend on the weights, so a model of one small layer serves.
TINY = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
BATCH, OUTPUT_TOKENS, STEPS_PER_SECOND = 32, 32, 250  # for the stand-ins; the steps are those of all replicas together


def prefix_hits(model: str, count: int) -> float:
    def run(requests: Requests) -> list[Reply]:
        prompts: Any = [{"prompt_token_ids": ids} for ids, _ in requests]
        params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for _, length in requests]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return [Reply(one.outputs[0].token_ids, one.num_cached_tokens) for one in outputs]

    shape = TINY | {"num_key_value_heads": 1, "head_dim": 32}
    with LLM(model, load_format="dummy", hf_overrides=shape, data_parallel_size=count, disable_log_stats=True) as llm:
        return Agents().play(run, 0)


def stand_in(connections: list[Connection]) -> None:
    """Plays every replica's process. They take turns at a step, which gives each of their requests a token."""
    stats = EngineStats(num_blocks=1 << 16)
    tokens_left: dict[Connection, dict[int, int]] = {connection: {} for connection in connections}
    for connection in connections:
        connection.send((EngineInfo(connection.recv()[0], MAX_LEN, MAX_LEN, [1]), stats))
    with suppress(EOFError, OSError):
        while True:
            for connection, left in tokens_left.items():
                time.sleep(1 / STEPS_PER_SECOND)
                while ready := cast(list[Connection], wait(connections, 0)):
                    for one in ready:
                        if (command := one.recv())[0] == "add":
                            tokens_left[one][command[1]["number"]] = command[1]["max_tokens"]
                updates = [Update(one, 0, [300 + n], "length" if n == 1 else None) for one, n in left.items()]
                tokens_left[connection] = {number: n - 1 for number, n in left.items() if n > 1}
                connection.send((updates, stats))


def front_end_microseconds(model: str, count: int, num_requests: int) -> float:
    """This process's CPU time for a streamed token, with its share of checking and routing the request."""
    params = SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True, output_kind=RequestOutputKind.DELTA)

    async def client(numbers: Iterator[int]) -> None:
        for number in numbers:
            async for _ in llm.generate({"prompt_token_ids": [300 + number + at for at in range(64)]}, params):
                pass

    async def run() -> None:
        numbers = iter(range(num_requests))
        await asyncio.gather(*(client(numbers) for _ in range(BATCH * count)))

    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(count)), strict=True)
    process = multiprocessing.get_context("spawn").Process(target=stand_in, args=(list(theirs),), daemon=True)
    process.start()
    for connection in theirs:
        connection.close()
    ending = {"kill": process.kill, "wait": process.join, "ending": lambda timeout: "has exited"}
    with (
        patch.object(
            engine_process, "start_service", side_effect=[SimpleNamespace(connection=one, **ending) for one in ours]
        ),
        AsyncLLM(model, data_parallel_size=count, max_model_len=MAX_LEN) as llm,
    ):
        gc.freeze()  # as a server does
        begin = time.process_time()
        asyncio.run(run())
        return (time.process_time() - begin) / (num_requests * OUTPUT_TOKENS) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["hits", "front-end"], help="hits or front-end")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=5, help="of the front end")
    args = parser.parse_args()
    for count in (1, 2, 4) if "hits" in args.parts else ():
        print(f"agent, {count} replicas: {prefix_hits(args.model, count):.1%} of prompt tokens are hits", flush=True)
    if "front-end" in args.parts:
        counts = 2, 64  # in turn, so that the machine's noise falls on both
        rounds = [[front_end_microseconds(args.model, one, BATCH * 64) for one in counts] for _ in range(args.rounds)]
        for count, times in zip(counts, zip(*rounds, strict=True), strict=True):
            print(f"{count} stand-ins: {median(times):.0f} us a token, from {min(times):.0f} to {max(times):.0f}")


if __name__ == "__main__":
    main()
