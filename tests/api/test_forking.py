"""A forked child gets a clear error where it would hang, and its parent goes on."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, os, signal, sys
from fuseplane import LLM, AsyncLLM, FuseplaneError, SamplingParams

params = SamplingParams(temperature=0)
llm, served = LLM(sys.argv[1], tensor_parallel_size=int(sys.argv[2])), AsyncLLM(sys.argv[1])

async def stream():
    return [output async for output in served.generate("the", params)][-1].outputs[0].text

def generate():
    return llm.generate("the", params, use_tqdm=False)[0].outputs[0].text

usual = generate(), asyncio.run(stream())
if not (child := os.fork()):
    signal.alarm(60)
    for call in (generate, llm.reset_prefix_cache, lambda: asyncio.run(stream()), lambda: LLM(sys.argv[1])):
        try:
            call()
        except FuseplaneError as error:
            print(error, flush=True)
    llm.close()
    served.shutdown()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
assert (generate(), asyncio.run(stream())) == usual
"""


@pytest.mark.slow
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_a_forked_child_is_told_to_spawn(tiny_llama, num_ranks):
    words = [sys.executable, "-c", SCRIPT, tiny_llama, str(num_ranks)]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
    assert done.returncode == 0, done.stderr
    assert ["spawn" in line for line in done.stdout.splitlines()] == [True] * 4
