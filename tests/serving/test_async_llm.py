import asyncio
import gc
import threading

import pytest

from fuseplane import AsyncEngineArgs, AsyncLLM, RequestOutputKind, SamplingParams
from fuseplane.engine.engine import Engine
from fuseplane.errors import CheckpointError, EngineDeadError, RequestError
from support.requests import greedy
from support.serving import wait_for

ENDLESS = greedy(120_000)


@pytest.fixture
def engine(long_llama):
    with AsyncLLM.from_engine_args(AsyncEngineArgs(model=long_llama, max_model_len=None)) as engine:
        yield engine


async def collect(outputs):
    return [output async for output in outputs]


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_adds_up_to_the_offline_one(engine, offline, kind):
    params = SamplingParams(
        n=2, seed=3, max_tokens=40, ignore_eos=True, logprobs=1, prompt_logprobs=0, output_kind=kind
    )
    (expected,) = offline.generate("the cat", params, use_tqdm=False)
    outputs = asyncio.run(collect(engine.generate("the cat", params, "mine")))
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert len(outputs) == 1 or kind is not RequestOutputKind.FINAL_ONLY
    assert outputs[0].request_id == "mine"
    assert len(outputs[0].prompt_logprobs) == len(expected.prompt_token_ids)
    for completion in expected.outputs:
        counted = outputs if kind is RequestOutputKind.DELTA else outputs[-1:]
        parts = [part for output in counted for part in output.outputs if part.index == completion.index]
        assert "".join(part.text for part in parts) == completion.text
        assert [token for part in parts for token in part.token_ids] == completion.token_ids
        assert sum(len(part.logprobs) for part in parts) == 40
        assert parts[-1].cumulative_logprob == pytest.approx(completion.cumulative_logprob, abs=1e-2)


def test_abort_ends_every_request_with_that_id_and_no_other(engine):
    async def main():
        first, second, other = (engine.generate("it", ENDLESS, name) for name in ("a", "a", "b"))
        for outputs in (first, second, other):
            await anext(outputs)
        assert not await engine.reset_prefix_cache()
        await engine.abort("a")
        for outputs in (first, second):
            assert (await collect(outputs))[-1].outputs[0].finish_reason == "abort"
        assert not (await anext(other)).finished
        await other.aclose()
        while not await engine.reset_prefix_cache():
            await asyncio.sleep(0.01)

    asyncio.run(main())
    assert engine.get_stats().num_held_blocks == 0


def test_a_cancelled_task_and_a_closed_loop_free_their_blocks(engine):
    async def cancel():
        task = asyncio.create_task(collect(engine.generate("it", ENDLESS)))
        while not engine.get_stats().num_running:
            await asyncio.sleep(0.01)
        task.cancel()

    asyncio.run(cancel())
    wait_for(lambda: not engine.get_stats().num_held_blocks)
    loop, outputs = asyncio.new_event_loop(), engine.generate("it", ENDLESS)
    loop.run_until_complete(anext(outputs))
    assert engine.get_stats().num_held_blocks
    loop.close()
    wait_for(lambda: not engine.get_stats().num_held_blocks)


def test_a_refused_request_leaves_the_engine_well(engine):
    with pytest.raises(RequestError, match="empty"):
        asyncio.run(collect(engine.generate("")))
    asyncio.run(engine.check_health())
    assert asyncio.run(collect(engine.generate("it", greedy(3))))[-1].finished


def test_a_step_that_raises_kills_the_engine_and_logs_no_prompt(engine, monkeypatch, caplog):
    secret = "a secret"

    def fail(self):
        raise KeyError(secret)

    monkeypatch.setattr(Engine, "step", fail)
    for call in (collect(engine.generate(secret)), collect(engine.generate("it")), engine.check_health()):
        with pytest.raises(EngineDeadError, match="KeyError"):
            asyncio.run(call)
    assert engine.errored
    assert "in fail" in caplog.text
    assert secret not in caplog.text


def test_shutdown_fails_what_is_running(engine):
    async def main():
        outputs = engine.generate("it", ENDLESS)
        await anext(outputs)
        engine.shutdown()
        await collect(outputs)

    with pytest.raises(EngineDeadError, match="shut down"):
        asyncio.run(main())


def test_no_thread_outlives_an_engine_that_is_dropped_or_does_not_start(tiny_llama):
    before = set(threading.enumerate())
    AsyncLLM(tiny_llama)
    gc.collect()
    with pytest.raises(CheckpointError):
        AsyncLLM("/no/such/model")
    wait_for(lambda: not [one for one in set(threading.enumerate()) - before if one.name == "engine"])
