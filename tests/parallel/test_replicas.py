"""Data parallelism, with a process for each replica."""

import asyncio
import os
import signal

import pytest

from fuseplane import LLM, AsyncLLM, BeamSearchParams, SamplingParams, StructuredOutputsParams
from fuseplane.errors import EngineDeadError, SettingsError
from support.logits import random_ids
from support.models import copy_model
from support.processes import assert_gone
from support.requests import complete, greedy, tokens
from support.serving import COMPLETIONS, Served, wait_for


@pytest.fixture(scope="module")
def two(tiny_llama):
    with LLM(tiny_llama, data_parallel_size=2, max_num_seqs=4) as llm:
        yield llm
        pids = pids_of(llm.engine)
    assert_gone(pids)


@pytest.fixture(scope="module")
def endless_llama(tiny_llama, tmp_path_factory):
    return copy_model(tiny_llama, tmp_path_factory.mktemp("endless") / "m", config={"max_position_embeddings": 1 << 17})


def pids_of(engine):
    return [process and process.child.pid for process in engine.replicas.supervisor.live]


def each_stats(llm):
    return llm.engine.replicas.supervisor.stats()


def test_answers_are_one_engine_s(two, make_llm):
    one = make_llm(max_num_seqs=4)
    params = [
        greedy(400, stop=[complete(one, "the cat", greedy(20)).text[12:15]]),
        SamplingParams(n=6, seed=1, logprobs=2, prompt_logprobs=1, stop=["e"], max_tokens=30),
        SamplingParams(seed=2, structured_outputs=StructuredOutputsParams(regex="[a-c]{3}[0-9]"), max_tokens=9),
        greedy(0),
    ]

    def results(llm):
        outputs = llm.generate(["the cat"] * len(params), params, use_tqdm=False)
        prompts = [tokens(random_ids(20, seed)) for seed in range(3)]
        beams = llm.beam_search(prompts, BeamSearchParams(beam_width=3, max_tokens=4))
        return [(output.outputs, output.prompt_logprobs) for output in outputs], beams

    assert results(two) == results(one)
    assert all(stats.generated_tokens for stats in each_stats(two))
    assert two.get_stats().generated_tokens < 400  # the replica heard of the stop string
    assert not two.engine.replicas._routes
    assert [replica.load for replica in two.engine.replicas._router._replicas] == [0, 0]


def test_each_conversation_finds_its_cache_until_that_is_reset(two):
    prompts = [random_ids(40, seed) for seed in range(10, 14)]

    def hits(order):
        return [two.generate(tokens(prompts[one]), greedy(1), use_tqdm=False)[0].num_cached_tokens for one in order]

    assert hits([0, 1, 2, 3, 1, 3, 2, 0]) == [0] * 4 + [32] * 4
    two.engine.core.clear_prefix_cache()
    assert hits([0, 1, 0, 1]) == [0, 0, 32, 32]
    two.reset_prefix_cache()
    assert hits([0, 1]) == [0, 0]


def test_an_abort_reaches_the_replica(two):
    engine = two.engine
    requests = [engine.inputs.make_request("the", greedy(400, n=2)) for _ in range(2)]
    before = two.get_stats().generated_tokens
    for request in requests:
        engine.add(request)
    for request in requests:
        engine.abort(request)
    two.generate(["a", "b"], greedy(2), use_tqdm=False)
    assert two.get_stats().num_running == 0
    assert two.get_stats().generated_tokens - before < 800


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two processors")
def test_each_replica_has_its_own_cores(two):
    from fuseplane_cpu.limits import Limits

    first, second = map(os.sched_getaffinity, pids_of(two.engine))
    assert first.isdisjoint(second) or len(Limits().cores()) < 2


@pytest.mark.slow
def test_adapters_and_embeddings_pass_through(make_llm, forked_workers, tiny_llama, tmp_path):
    from support import adapters, pooling

    adapter = adapters.save_adapter(tiny_llama, tmp_path / "adapter").request
    pooling.save(tmp_path / "bert", "BertModel")

    def results(**settings):
        llm, encoder = make_llm(enable_lora=True, **settings), make_llm(tmp_path / "bert", **settings)
        prompts, requests = [tokens(random_ids(40))] * 4, [adapter, None, adapter, None]
        outputs = llm.generate(prompts, greedy(), lora_request=requests, use_tqdm=False)
        vectors = [one.outputs.embedding for one in encoder.embed(pooling.TEXTS, use_tqdm=False)]
        return [output.outputs for output in outputs], vectors

    (ours, our_vectors), (expected, vectors) = results(data_parallel_size=2), results()
    assert ours == expected
    assert expected[0] != expected[1]
    assert our_vectors == [pytest.approx(one, abs=1e-5) for one in vectors]


@pytest.mark.slow
def test_a_dead_replica_fails_only_what_it_was_running_and_comes_back(endless_llama, llm, tmp_path):
    async def last(outputs):
        return [output async for output in outputs][-1].outputs[0]

    async def run(both, engine):
        running = [both.generate("the", greedy(100_000), str(rank), data_parallel_rank=rank) for rank in range(2)]
        for outputs in running:
            await anext(outputs)
        queued = asyncio.create_task(last(both.generate("the cat", greedy(), data_parallel_rank=0)))
        await asyncio.to_thread(wait_for, lambda: both.get_stats().num_waiting)
        before, pids = both.get_stats().generated_tokens, pids_of(engine)
        os.kill(pids[0], signal.SIGKILL)
        failed = await last(running[0])
        assert failed.finish_reason == "error"
        assert "replica 0 died, because its process was killed by SIGKILL" in failed.stop_reason
        assert (await anext(running[1])).outputs[0].finish_reason is None
        await both.abort("1")
        assert await queued == complete(llm, "the cat", greedy())
        assert both.get_stats().generated_tokens > before
        await asyncio.to_thread(wait_for, lambda: all(pids_of(engine)))
        assert pids_of(engine)[1] == pids[1]

        # One that is stopped counts as dead too, and a request waits while there is no replica at all.
        pids = pids_of(engine)
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        await asyncio.to_thread(wait_for, lambda: not any(pids_of(engine)))
        assert await last(both.generate("the cat", greedy())) == complete(llm, "the cat", greedy())
        assert_gone(pids)

        await asyncio.to_thread(wait_for, lambda: all(pids_of(engine)))
        (model / "config.json").unlink()
        for pid in pids_of(engine):
            os.kill(pid, signal.SIGKILL)
        await asyncio.to_thread(wait_for, lambda: not any(pids_of(engine)))
        with pytest.raises(EngineDeadError, match=r"no replica starts again.*config\.json"):
            await last(both.generate("the", greedy()))

    model = copy_model(endless_llama, tmp_path / "model")
    with AsyncLLM(model, data_parallel_size=2, max_num_seqs=1, worker_timeout=4) as both:
        asyncio.run(run(both, both._thread.engine))


@pytest.mark.slow
def test_a_server_has_metrics_for_each_engine_and_outlives_one(endless_llama):
    import psutil
    from prometheus_client.parser import text_string_to_metric_families

    def by_engine(name):
        samples = (
            one for family in text_string_to_metric_families(server.ask("/metrics").body) for one in family.samples
        )
        return {one.labels["engine"]: one.value for one in samples if one.name == f"vllm:{name}"}

    with Served(endless_llama, "-dp", 2) as server:
        for prompt in ("a", "b", "c"):
            assert server.ask(COMPLETIONS, {"prompt": prompt, "max_tokens": 5, "ignore_eos": True}).status == 200
        assert sorted(by_engine("generation_tokens_total").values()) == [5, 10]
        assert by_engine("request_generation_tokens_sum") == by_engine("generation_tokens_total")
        endless = {"prompt": "the", "max_tokens": 100_000, "ignore_eos": True}
        connections = [server.begin(COMPLETIONS, endless) for _ in range(2)]
        wait_for(lambda: min(by_engine("generation_tokens_total").values()) > 10)
        children = psutil.Process(server.process.pid).children()
        for child in children:
            child.kill()
        for answer in map(server.finish, connections):
            assert (answer.status, answer.body["error"]["code"]) == (503, "replica_died")
        assert server.ask(COMPLETIONS, {"prompt": "a"}).status == 200
        assert min(by_engine("generation_tokens_total").values()) > 10
        children = psutil.Process(server.process.pid).children()
    assert_gone([child.pid for child in children])


@pytest.mark.slow
def test_a_refusal_at_the_start_is_raised_as_it_is(tiny_llama):
    import psutil

    before = psutil.Process().children()
    with pytest.raises(SettingsError, match="num_gpu_blocks_override asks for"):
        LLM(tiny_llama, data_parallel_size=2, num_gpu_blocks_override=1 << 40)
    assert set(psutil.Process().children()) <= set(before)
