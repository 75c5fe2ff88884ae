"""Devices that limit their steps, or declare buckets. `examples/jax_platform` runs the buckets."""

import random
from itertools import pairwise

import pytest
from engine.test_scheduler import WINDOWS, Simulation
from plugins.made_up import platform

from fuseplane.backend import Buckets, Device, StepLimits
from fuseplane.backend.limits import StepShapes
from fuseplane.engine.limited_scheduler import LimitedScheduler
from fuseplane.errors import RequestError, SettingsError
from support.logits import random_ids
from support.requests import greedy, tokens


class Limited(Simulation):
    def __init__(self, limits, buckets=None, num_blocks=200, num_swap_blocks=0, windows=(None,), **settings):
        super().__init__(num_blocks, num_swap_blocks, windows=windows, **settings)
        sizes = self.settings.max_num_batched_tokens, self.settings.max_num_seqs, 200
        self.limits, self.shapes = limits, StepShapes(limits, buckets, *sizes)
        sizes = num_blocks, num_swap_blocks, windows
        self.scheduler = LimitedScheduler(self.shapes, self.settings, *sizes, clock=lambda: self.now)

    def _compute(self, chunks):
        super()._compute(chunks)
        if not chunks:
            return
        prefills = sum(len(one.sequence.token_ids) - one.start > 1 for one in chunks)
        assert prefills <= (self.limits.max_prefills or prefills)
        assert self.limits.mixes_prefill or prefills in (0, len(chunks))
        seqs, context = len(chunks), max(one.end for one in chunks)
        if self.shapes.buckets:
            bucket = self.shapes.bucket_for(sum(one.end - one.start for one in chunks), seqs, context)
            assert sum(one.samples + len(one.scored) for one in chunks) <= bucket.logit_rows
            seqs, context = bucket.seqs, bucket.context
        assert seqs * context <= (self.limits.max_batch_context or seqs * context)


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 1000), marks=pytest.mark.slow)], ids=str)
def test_every_step_keeps_to_the_limits_and_every_request_ends(seeds):
    for seed in seeds:
        pick = (rng := random.Random(seed)).choice
        simulation = Limited(
            StepLimits(pick([None, 1, 2]), pick([True, False]), pick([None, 50, 300])),
            pick([None, Buckets(), Buckets((2, 3), (4, 32), (16, 100))]),
            num_blocks=pick([3, 8, 60]),
            num_swap_blocks=pick([0, 30]),
            windows=pick(WINDOWS),
            max_num_seqs=pick([1, 4, 16]),
            max_num_batched_tokens=pick([3, 17, 64]),
            scheduler_delay_factor=pick([0, 0, 3]),
        )
        longest = simulation.scheduler.blocks.longest_sequence(simulation.shapes.max_context)
        stem = rng.choices(range(2), k=longest)
        for _ in range(60):
            holders = [one for one in simulation.final_lengths if one.num_computed_tokens]
            if (action := rng.random()) < 0.25:
                length = rng.randint(1, longest)
                options = {"scores_prompt": rng.random() < 0.2, "priority": pick([0, 0, 1]), "salt": pick([b"", b"a"])}
                simulation.add(stem[:length], rng.randint(1, min(longest + 1 - length, 20)), **options)
            elif action < 0.3 and holders:
                simulation.add((parent := pick(holders)).token_ids[: parent.num_computed_tokens], parent=parent)
            elif action < 0.33 and holders:
                simulation.remove(pick(holders))
            else:
                simulation.step()
        simulation.drain()


@pytest.mark.parametrize("mixes", [False, True])
def test_no_decode_waits_long_behind_prompts_or_shorter_sequences(mixes):
    """The long one soon fits no step with another, and a new prompt arrives at every step."""
    simulation = Limited(StepLimits(1, mixes, 120), max_num_batched_tokens=200, enable_prefix_caching=False)
    long, short, late = simulation.add([0] * 50, 40), simulation.add([1] * 4, 40), []
    steps = []
    while short in simulation.final_lengths or long in simulation.final_lengths:
        late.append(simulation.add([1] * 9))
        steps.append({sequence for sequence, _, _ in simulation.step()})
    for watched in ({long}, {short}):
        turns = [count for count, ran in enumerate(steps) if ran & watched]
        assert max(later - earlier for earlier, later in pairwise(turns)) <= 4
        assert len(turns) == 40
    assert late[0] not in simulation.final_lengths


@pytest.fixture
def install(install_backend):
    return lambda fields, more="": install_backend(
        "acme", platform("acme", f"Device('acme', 'Made-up', 'v1', 'cpu', 1 << 30, {fields})") + more
    )


def test_limits_change_no_answer_and_a_request_past_them_is_refused(install, make_llm):
    install("step_limits=StepLimits(max_prefills=1, mixes_prefill=False, max_batch_context=60)")
    prompts = [tokens(random_ids(length)) for length in (40, 3, 25, 9)]
    limited, free = make_llm(platform="acme", block_size=128), make_llm(platform="cpu")
    ours, theirs = ([one.outputs[0].token_ids for one in llm.generate(prompts, greedy(6))] for llm in (limited, free))
    assert ours == theirs
    assert limited.get_stats().num_steps > 2 * free.get_stats().num_steps
    with pytest.raises(RequestError, match="maximum context length of 60"):
        limited.generate(tokens(random_ids(60)))
    with pytest.raises(SettingsError, match="acme takes sequences of up to 60 tokens"):
        make_llm(platform="acme", max_model_len=61)
    with pytest.raises(SettingsError, match="cannot honour speculative_config"):
        make_llm(platform="acme", speculative_config={"method": "ngram"})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enable_lora": True, "tensor_parallel_size": 2}, "tensor_parallel_size or enable_lora"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"runner": "pooling"}, "no pooling model"),
        ({}, "no kernel for embedding, rms_norm, linear, rotary_embedding, write_kv, attention, silu_and_mul, sample"),
    ],
)
def test_what_a_whole_step_cannot_hold_is_refused_by_name(install, make_llm, settings, cause):
    install("buckets=Buckets()")
    with pytest.raises(SettingsError, match=cause):
        make_llm(platform="acme", **settings)


def test_a_block_size_that_no_backend_takes_is_an_error(install, make_llm):
    backends = """
        @hookimpl
        def fuseplane_attention_backends():
            return [AttentionBackend("small", None), AttentionBackend("large", None, block_sizes=(256,))]
    """
    install("", backends)
    with pytest.raises(SettingsError, match="block_size=128; choose 8, 16, 32, 64 or 256"):
        make_llm(platform="acme", block_size=128)


def test_memory_is_the_hosts_as_declared(install, make_llm):
    """Only there does the cache leave half of what is spare."""
    install("shares_host_memory=False")
    memory = make_llm(platform="acme").engine.local.memory
    assert memory.cache_bytes > 0.99 * memory.spare_bytes
    assert Device("acme", "Made-up", "v1", "mps", 1 << 30, shares_host_memory=True).uses_host_memory
