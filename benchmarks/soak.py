"""The server under a crowd, and then under many requests, a tenth of them bad or abandoned.

/health is first timed on the real model. For the rest it is shrunk to one small layer of random weights, so that
the server is what is exercised.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import time
from collections import Counter
from contextlib import closing
from typing import Any

from race import SMALL_MODEL
from served import served

TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
TINY |= {"num_key_value_heads": 1}
QUEUE, CROWD, CLIENTS, ROUNDS = 384, 500, 64, 10
WORDS = ["the", "cat", "sat", "on", "a", "mat", "while", "rain", "fell", "softly", "over", "Zürich"]
REFERENCE = {"prompt": "the cat sat", "seed": 1}
BAD: list[Any] = [
    b'{"prompt": ',
    b"[" * 5000,
    {"prompt": ""},
    {"prompt": [-1]},
    {"prompt": [9] * 9000},
    {"prompt": "a", "n": 1000},
    {"prompt": "a", "suffix": "b"},
    {"prompt": "a", "structured_outputs": {"regex": "("}},
]


class Client:
    def __init__(self, port: int) -> None:
        self.port = port

    async def send(self, path: str, body: Any = None, leave_after: float | None = None) -> tuple[int | None, bytes]:
        data = json.dumps(body).encode() if isinstance(body, dict) else body or b""
        head = f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with closing(writer):
            writer.write(f"{head}content-length: {len(data)}\r\n\r\n".encode() + data)
            if leave_after is not None:
                await asyncio.sleep(leave_after)
                return None, b""
            answer = await reader.read()
            return int(answer[9:12]), answer.partition(b"\r\n\r\n")[2]

    async def metric(self, name: str) -> float:
        _, text = await self.send("/metrics")
        return float(re.findall(rf"^{name}\S* (\S+)$", text.decode(), re.MULTILINE)[0])

    async def reference(self) -> Any:
        return json.loads((await self.send("/v1/completions", REFERENCE))[1])["choices"]


def good_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 60)))
    body: dict[str, Any] = {
        "max_tokens": rng.randint(1, 8),
        "stream": rng.random() < 0.5,
        "temperature": rng.choice([0, 0, 1]),
    }
    body |= rng.choice([{}, {}, {}, {"n": 2}, {"stop": ["the end"]}, {"presence_penalty": 1}])
    if rng.random() < 0.02:
        body["structured_outputs"] = {"regex": f"[a-z]{{{rng.randint(1, 4)}}}"}
    if rng.random() < 0.5:
        return "/v1/completions", {"prompt": text, "logprobs": 2 if rng.random() < 0.1 else None, **body}
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **body}


def is_answered(status: int | None, data: bytes) -> bool:
    return status == 200 and b'"finish_reason":"' in data and b'"error":{' not in data


async def crowd(client: Client) -> bool:
    async def one(index: int) -> tuple[str, float]:
        begin = time.monotonic()
        body = {"prompt": f"client {index}", "max_tokens": 64, "ignore_eos": True, "stream": bool(index % 2)}
        status, data = await client.send("/v1/completions", body)
        outcome = "finished" if is_answered(status, data) else "refused" if status == 429 else "failed"
        return outcome, time.monotonic() - begin

    results = await asyncio.gather(*map(one, range(CROWD)))
    for outcome, count in Counter(outcome for outcome, _ in results).items():
        slowest = max(seconds for own, seconds in results if own == outcome)
        print(f"{CROWD} at once, with a queue of {QUEUE}: {count} {outcome}, the last after {slowest:.2f} s")
    return all(outcome != "failed" for outcome, _ in results)


async def one_client(client: Client, rng: random.Random, work: Any, outcomes: Counter[str]) -> None:
    for _ in work:
        (path, body), luck = good_request(rng), rng.random()
        if luck < 0.05:
            status, _ = await client.send("/v1/completions", rng.choice(BAD))
            outcomes["bad" if status == 400 else "failed"] += 1
        elif luck < 0.1:
            await client.send(path, body | {"max_tokens": 4000, "ignore_eos": True}, rng.choice([0, 0.01, 0.2]))
            outcomes["abandoned"] += 1
        else:
            outcomes["answered" if is_answered(*await client.send(path, body)) else "failed"] += 1


async def soak(client: Client, count: int) -> bool:
    usual, rng, is_well = await client.reference(), random.Random(0), await crowd(client)
    outcomes: Counter[str] = Counter()
    print("requests  resident MiB  open files  cache use  usual answer")
    for _ in range(ROUNDS):
        work = iter(range(count // ROUNDS))
        await asyncio.gather(*(one_client(client, rng, work, outcomes) for _ in range(CLIENTS)))
        await asyncio.sleep(0.5)  # for the last clients' leaving to be noticed
        is_usual = await client.reference() == usual
        names = ("process_resident_memory_bytes", "process_open_fds", "vllm:kv_cache_usage_perc")
        memory, files, cache = [await client.metric(name) for name in names]
        print(f"{outcomes.total():8}{memory / 2**20:14.1f}{files:12.0f}{cache:11.1%}{is_usual!s:>14}", flush=True)
        is_well &= is_usual and not cache
    print(dict(outcomes))
    return is_well and not outcomes["failed"]


async def health_beside_long_work(client: Client) -> None:
    for name, prompt in (("a prefill of 6,000 tokens", [300] * 6000), ("4 MB of text", "the cat sat " * 340_000)):
        work, waits = asyncio.create_task(client.send("/v1/completions", {"prompt": prompt, "max_tokens": 1})), [0.0]
        while not work.done():
            begin = time.monotonic()
            await client.send("/health")
            waits.append(time.monotonic() - begin)
            await asyncio.sleep(0.05)
        print(f"during {name}, the slowest of {len(waits) - 1} calls of /health took {max(waits):.3f} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    args = parser.parse_args()
    with served(SMALL_MODEL) as port:
        asyncio.run(health_beside_long_work(Client(port)))
    # The cache is small, so that every page of it has been touched before memory is first read.
    flags = f"--load-format dummy --num-gpu-blocks-override 2048 --max-num-queued-reqs {QUEUE}".split()
    with served(SMALL_MODEL, *flags, "--hf-overrides", json.dumps(TINY)) as port:
        return 0 if asyncio.run(soak(Client(port), args.requests)) else 1


if __name__ == "__main__":
    sys.exit(main())
