"""Pipeline stages: what each holds, and that requests fare as they do on one rank."""

import functools

import pytest
import torch
from speculation.test_draft_heads import FEW, HEADS, assert_drafts_match, drafting_llm

from fuseplane import BeamSearchParams, SamplingParams
from fuseplane.config import EngineSettings
from fuseplane.errors import SettingsError
from fuseplane.explain.fit import Deployment
from fuseplane.frontend.output_check import final_output
from fuseplane.sampling_params import StructuredOutputsParams
from support.cache import assert_idle
from support.families import FAMILIES, family_config
from support.logits import assert_logits_close, engine_logits, random_ids
from support.models import save_model
from support.pooling import save
from support.requests import generated_ids, greedy, tokens

pytestmark = pytest.mark.usefixtures("forked_workers")
# Stages without attention or without recurrent state, shared keys and values, and tied embeddings.
SAMPLE = ("qwen3_5", "gemma4")
TIGHT = {"block_size": 8, "num_gpu_blocks_override": 10, "max_num_batched_tokens": 20, "max_num_seqs": 6}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_model(family_config(family), tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=() if family in SAMPLE else pytest.mark.slow) for family in FAMILIES]
)
def test_every_family_with_a_stage_for_each_layer(make_llm, saved, family):
    sizes = 1, family_config(family).num_hidden_layers
    llms = (make_llm(saved(family), pipeline_parallel_size=size, max_num_batched_tokens=9) for size in sizes)
    one, several = (engine_logits(llm, random_ids(23), 3) for llm in llms)
    assert one.std() > 0.01
    assert_logits_close(several, one)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"preemption_mode": "swap", "scheduling_policy": "priority"}),
        pytest.param("qwen3_5", {"pipeline_parallel_size": 3}, marks=pytest.mark.slow),
    ],
)
def test_requests_under_pressure_fare_as_on_one_rank(make_llm, saved, family, settings):
    stem = random_ids(30)
    prompts = [tokens(stem[:length] + random_ids(3, length)) for length in (30, 8, 16, 27, 0, 19)]
    kinds = [{"n": 3, "temperature": 0.8, "seed": 1}, {"logprobs": 2, "prompt_logprobs": 1}, {"presence_penalty": 1}]
    params = [greedy(20, **kind) for kind in (*kinds, {}, {})]
    params.append(SamplingParams(seed=2, structured_outputs=StructuredOutputsParams(regex="[a-e]{12}")))
    priorities = {"priority": [3, 2, 1, 0, 2, 1]} if "scheduling_policy" in settings else {}

    def run(llm):
        outputs = llm.generate(prompts, params, use_tqdm=False, **priorities)
        (beams,) = llm.beam_search(prompts[1:2], BeamSearchParams(beam_width=3, max_tokens=4))
        assert llm.get_stats().preemptions
        assert_idle(llm)
        return generated_ids(outputs), [[*row] for row in outputs[1].prompt_logprobs[1:]], beams.sequences[0].tokens

    settings = TIGHT | {"pipeline_parallel_size": 2} | settings
    several, one = (make_llm(saved(family), **settings | own) for own in ({}, {"pipeline_parallel_size": 1}))
    assert run(several) == run(one)


def test_each_stage_has_a_batch_and_an_abort_harms_no_other(make_llm):
    prompts, llm = [tokens(random_ids(9, seed)) for seed in range(6)], make_llm(pipeline_parallel_size=2)
    expected = generated_ids(llm.generate(prompts, greedy(12), use_tqdm=False))
    engine = llm.engine
    requests = [engine.inputs.make_request(prompt, greedy(12)) for prompt in prompts]
    for request in requests:
        engine.add(request)
    for _ in range(4):
        engine.step()
        assert [len(batch.sampled) for batch in engine.core._in_flight] == [3, 3]
    for request in requests[::5]:
        engine.abort(request)
    while engine.has_work:
        engine.step()
    assert generated_ids(map(final_output, requests[1:5])) == expected[1:5]
    assert_idle(llm)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "speculators", "eagle3 on a hybrid"])
def test_a_head_drafts_for_batches_that_take_turns(make_llm, tmp_path, name):
    oracle, prompts = HEADS[name](tmp_path), [tokens(random_ids(5 + 4 * seed, seed)) for seed in range(5)]
    params = greedy(14, logit_bias=FEW)
    llm, seen = drafting_llm(make_llm, oracle, pipeline_parallel_size=2, **TIGHT)
    outputs = [one.generate(prompts, params, use_tqdm=False) for one in (llm, make_llm(oracle.model))]
    assert generated_ids(outputs[0]) == generated_ids(outputs[1])
    assert_drafts_match(seen, oracle)
    assert len(seen) > 10 and llm.get_stats().accepted_tokens
    assert_idle(llm)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_other_proposers(make_llm, saved, method):
    model, prompts = saved("qwen3_5"), [tokens(random_ids(5 + seed, seed)) for seed in range(6)]
    config = {"method": method, "disable_by_batch_size": 999} | ({} if method == "ngram" else {"model": model})
    llm = make_llm(model, speculative_config=config, pipeline_parallel_size=2, **TIGHT)
    llm.engine.core.proposer.cost = 0
    outputs = [one.generate(prompts, greedy(24, logit_bias=FEW), use_tqdm=False) for one in (llm, make_llm(model))]
    assert generated_ids(outputs[0]) == generated_ids(outputs[1])
    assert llm.get_stats().accepted_tokens and llm.get_stats().preemptions
    assert_idle(llm)


@pytest.mark.slow
def test_an_encoder(make_llm, tmp_path):
    save(tmp_path, "BertModel")
    prompts = [tokens(random_ids(length, length, vocab_size=40)) for length in (5, 9, 7)]
    outputs = (make_llm(tmp_path, pipeline_parallel_size=size).embed(prompts, use_tqdm=False) for size in (1, 2))
    assert_logits_close(*(torch.tensor([one.outputs.embedding for one in each]) for each in outputs))


def stages_of(model, **settings):
    deployment = Deployment.of(EngineSettings(model=str(model), platform="cpu", **settings))
    return [deployment.plan(rank) for rank in range(deployment.settings.pipeline_parallel_size)]


def test_a_stage_holds_only_its_layers(saved):
    (whole,) = stages_of(saved("deepseek_v3"))
    first, last = stages_of(saved("deepseek_v3"), pipeline_parallel_size=2, pipeline_layer_partition="1,2")
    assert (len(first.cache.layers), len(last.cache.layers)) == (1, 2)
    assert sorted(map(repr, first.linear_weights + last.linear_weights)) == sorted(map(repr, whole.linear_weights))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pipeline_parallel_size": 3}, "2 layers are too few.*choose from 1 to 2"),
        ({"pipeline_parallel_size": 2, "pipeline_layer_partition": [1, 2]}, "add up to 2"),
        ({"pipeline_layer_partition": [1, 1]}, "lists 2 stages"),
        ({"pipeline_parallel_size": 2, "model_impl": "transformers"}, "use pipeline_parallel_size=1"),
    ],
)
def test_stages_that_cannot_be_made_are_refused(make_llm, settings, cause):
    with pytest.raises(SettingsError, match=cause):
        make_llm(**settings)
