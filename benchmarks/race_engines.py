"""Each engine of race.py as one function: token ids and lengths in, token ids out."""

import atexit
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from agent import Reply, Requests, Run


class Room(NamedTuple):
    """What an engine is set up for."""

    max_len: int
    max_seqs: int
    keeps_conversations: bool = False  # each call's requests continue those of the last, in order


def vllm_api(package: str, model: str, room: Room, options: Iterable[str]) -> tuple[Run, Any]:
    """Also returns the `LLM`."""
    module = __import__(package)
    sizes = {"max_model_len": room.max_len, "max_num_seqs": room.max_seqs}
    llm = module.LLM(**{"model": model, "dtype": "bfloat16", "enable_prefix_caching": True} | sizes | keywords(options))

    def run(requests: Requests) -> list[Reply]:
        prompts = [{"prompt_token_ids": ids} for ids, _ in requests]
        params = [module.SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for _, n in requests]
        results = llm.generate(prompts, params, use_tqdm=False)
        return [Reply(list(result.outputs[0].token_ids), result.num_cached_tokens) for result in results]

    return run, llm


def transformers_api(model: str, room: Room, options: Iterable[str]) -> Run:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(model)  # the other engines load theirs too
    network = AutoModelForCausalLM.from_pretrained(model, **{"dtype": "bfloat16"} | keywords(options)).eval()

    def run(requests: Requests) -> list[Reply]:
        made = []
        for start in range(0, len(requests), room.max_seqs):
            chunk = requests[start : start + room.max_seqs]
            width, steps = max(len(ids) for ids, _ in chunk), max(n for _, n in chunk)
            padded = torch.tensor([[0] * (width - len(ids)) + ids for ids, _ in chunk])
            output = network.generate(
                padded, attention_mask=(padded != 0).long(), do_sample=False,
                min_new_tokens=steps, max_new_tokens=steps, pad_token_id=0,
            )  # fmt: skip
            made += [Reply(row[width : width + n].tolist()) for row, (_, n) in zip(output, chunk, strict=True)]
        return made

    return run


def llama_cpp_api(room: Room, server: str, gguf: str, *flags: str) -> Run:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    threads = str(len(os.sched_getaffinity(0)))
    command = [server, "-m", gguf, "--host", "127.0.0.1", "--port", str(port), "-t", threads]
    command += ["-np", str(room.max_seqs), "--cache-ram", "0", *(flags or ["-c", str(room.max_seqs * room.max_len)])]
    process = subprocess.Popen(command)
    atexit.register(process.wait)
    atexit.register(process.terminate)  # runs first
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        try:
            opener.open(f"http://127.0.0.1:{port}/health").close()
            break
        except OSError:
            if process.poll() is not None:
                raise SystemExit("llama-server stopped") from None
            time.sleep(0.02)

    def complete(index: int, request: tuple[list[int], int]) -> Reply:
        body = {"prompt": request[0], "n_predict": request[1], "temperature": 0, "top_k": 1, "ignore_eos": True}
        body |= {"cache_prompt": True, "return_tokens": True, "id_slot": index if room.keeps_conversations else -1}
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
            answer = json.load(reply)
        # ik_llama.cpp gives only the number of tokens.
        return Reply(answer.get("tokens") or [0] * answer["tokens_predicted"], answer["timings"].get("cache_n", 0))

    def run(requests: Requests) -> list[Reply]:
        with ThreadPoolExecutor(room.max_seqs) as pool:
            return list(pool.map(complete, range(len(requests)), requests))

    return run


def openvino_api(room: Room, model: str, *options: str) -> Run:
    import numpy
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_seqs, scheduler.enable_prefix_caching = 2, room.max_seqs, True
    scheduler.max_num_batched_tokens = 512
    properties = {"KV_CACHE_PRECISION": "f16"} | keywords(options)
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)

    def run(requests: Requests) -> list[Reply]:
        prompts = [openvino.Tensor(numpy.array([ids], dtype=numpy.int64)) for ids, _ in requests]
        configs = [genai.GenerationConfig(max_new_tokens=n, ignore_eos=True) for _, n in requests]
        return [Reply(list(result.m_generation_ids[0])) for result in pipeline.generate(prompts, configs)]

    return run


def keywords(options: Iterable[str]) -> dict[str, Any]:
    return {key: json.loads(value) for key, value in (option.split("=", 1) for option in options)}
