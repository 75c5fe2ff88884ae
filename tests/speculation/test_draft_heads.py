"""MTP and EAGLE-3 heads change no output, and propose what an implementation without a cache does."""

from functools import cache, partial
from operator import attrgetter

import pytest
from safetensors.torch import load_file, save_file

from fuseplane.config import EngineSettings
from fuseplane.errors import CheckpointError, SettingsError
from fuseplane.explain.fit import Deployment
from support.cache import assert_idle, poison_free_blocks
from support.draft_heads import deepseek_mtp, eagle3, qwen_mtp
from support.families import FAMILIES, family_config
from support.logits import random_ids
from support.models import copy_model, save_model
from support.requests import complete, generated_ids, greedy, tokens

HEADS = {
    **{family: partial(deepseek_mtp, family) for family in ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa")},
    **{family: partial(qwen_mtp, family) for family in ("qwen3_5_moe", "qwen3_next")},
    "qwen3_5": partial(qwen_mtp, "qwen3_5", is_wrapped=True),
    "eagle3": partial(eagle3, "llama"),
    "speculators": partial(eagle3, "gpt_oss", layout="speculators"),  # which has two cache groups
    "bare": partial(eagle3, "mistral", layout="bare"),
    "eagle3 on a hybrid": partial(eagle3, "qwen3_5"),
    "wide heads": partial(eagle3, "llama", head_dim=64),
}
FEW = dict.fromkeys(range(20, 23), 9.0)  # among these, a random head is often right
TIGHT = {"block_size": 8, "num_gpu_blocks_override": 8, "max_num_batched_tokens": 20, "max_num_seqs": 4}
SWAP, TWO_RANKS = {"preemption_mode": "swap"}, {"tensor_parallel_size": 2}


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    return cache(lambda name: HEADS[name](tmp_path_factory.mktemp("head")))


def drafting_llm(make_llm, oracle, **settings):
    """It drafts whenever it can. Also gives a list that gains each greedy sequence's tokens, drafts and bias."""
    config = oracle.config | {"num_speculative_tokens": 3, "disable_by_batch_size": 10**6}
    llm, seen = make_llm(oracle.model, speculative_config=config, **settings), []
    core, execute = llm.engine.core, llm.engine.core.execute

    def record(batch, sampled):
        results = execute(batch, sampled)
        for one in sampled:
            if one.num_unverified_tokens and not one.sampler.temperature:
                ids, count = one.token_ids.tolist(), one.num_verified_tokens
                seen.append((ids[:count], ids[count:], one.request.params.logit_bias or {}))
        return results

    core.execute, core.proposer.cost = record, 0
    return llm, seen


def assert_drafts_match(seen, oracle):
    assert any(len(drafts) == 3 for _, drafts, _ in seen)
    for token_ids, drafts, bias in seen:
        assert drafts == oracle.drafts(token_ids, len(drafts), bias)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("deepseek_v3", {}),
        ("eagle3", SWAP),
        slow("glm4_moe", SWAP),
        slow("deepseek_v32", SWAP),
        slow("glm_moe_dsa", {}),
        slow("qwen3_5", {}),
        slow("qwen3_next", SWAP),
        slow("speculators", SWAP | {"num_gpu_blocks_override": 5}),
        slow("bare", {"num_gpu_blocks_override": 5}),
        slow("eagle3 on a hybrid", {"batch_invariant": True}),
        slow("deepseek_v3", TWO_RANKS),
        slow("qwen3_5_moe", TWO_RANKS),
        slow("eagle3", TWO_RANKS),
    ],
    ids=str,
)
def test_outputs_are_identical_and_drafts_are_the_oracles(make_llm, oracles, name, settings):
    """Prompts part from each other at a block's edge, where the head's last entry differs, and inside blocks."""
    oracle, stem = oracles(name), random_ids(30)
    prompts = [tokens(stem[:length] + random_ids(2, seed + 1)) for seed, length in enumerate([30, 8, 8, 16, 27, 19, 0])]
    kinds = [{"logit_bias": FEW}, {}, {}, {}, {"temperature": 0.8, "seed": 1, "n": 3, "logit_bias": FEW}]
    kinds += [{"logit_bias": FEW, "logprobs": 1, "prompt_logprobs": 1}, {"logit_bias": FEW, "frequency_penalty": 0.1}]
    params = [greedy(14 if kind else 6, **kind) for kind in kinds]
    expected = make_llm(oracle.model).generate(prompts, params, use_tqdm=False)
    llm, seen = drafting_llm(make_llm, oracle, **TIGHT | settings)
    if settings != TWO_RANKS:
        poison_free_blocks(llm)
    assert generated_ids(llm.generate(prompts, params, use_tqdm=False)) == generated_ids(expected)
    assert_drafts_match(seen, oracle)
    stats = llm.get_stats()
    assert 0 < stats.accepted_tokens < stats.guessed_tokens
    assert stats.preemptions and bool(stats.swaps) == ("preemption_mode" in settings)
    assert stats.prefix_hit_tokens
    assert_idle(llm)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_eagle3_reads_the_residuals_of_any_family(make_llm, tmp_path, family):
    oracle = eagle3(family, tmp_path, depths=[1, 1, family_config(family).num_hidden_layers - 1])
    llm, seen = drafting_llm(make_llm, oracle)
    complete(llm, tokens(random_ids(12)), greedy(5))
    assert_drafts_match(seen, oracle)


def test_a_head_keeps_up_while_speculation_is_off(make_llm, oracles):
    oracle = oracles("eagle3")
    llm, seen = drafting_llm(make_llm, oracle)
    propose = llm.engine.core.proposer.propose
    llm.engine.core.proposer.propose = lambda sampled, num_tokens: (
        propose(sampled, num_tokens) if num_tokens < 2 else {}
    )
    llm.generate([tokens(random_ids(5)), tokens(random_ids(9, 1))], [greedy(20), greedy(15)], use_tqdm=False)
    assert min(len(token_ids) for token_ids, *_ in seen) >= 20
    assert_drafts_match(seen, oracle)


def test_a_head_that_is_right_saves_steps(make_llm, oracles):
    oracle = oracles("eagle3")
    llm = make_llm(oracle.model, speculative_config=oracle.config | {"num_speculative_tokens": 3})
    assert complete(llm, tokens([9]), greedy(100, logit_bias={20: 100})).token_ids == [20] * 100
    assert llm.get_stats().num_steps < 35


@pytest.mark.parametrize(("name", "num_tables"), [("deepseek_v3", 2), ("eagle3", 3), slow("bare", 2)])
def test_the_models_embedding_and_output_layer_count_once(make_llm, oracles, monkeypatch, name, num_tables):
    from fuseplane.loading import weight_cache

    oracle, loaded, load = oracles(name), [], weight_cache.load_weights
    monkeypatch.setattr(
        weight_cache, "load_weights", lambda weights, *more: loaded.extend(weights) or load(weights, *more)
    )
    memory = make_llm(oracle.model, speculative_config=oracle.config).engine.core.memory
    assert sum(getattr(one, "role", None) in ("embedding", "head") for one in loaded) == num_tables
    assert sum(one.num_bytes for one in loaded) == pytest.approx(memory.weight_bytes, rel=0.02)
    found = Deployment.of(EngineSettings(model=oracle.model, speculative_config=oracle.config))
    fit = found.fit(found.plan())
    sizes = attrgetter("weight_bytes", "step_bytes", "bytes_per_block")
    assert sizes(fit.memory) == sizes(memory) and fit.draft_bytes


@pytest.mark.slow
@pytest.mark.job("cuda_sm90")
def test_in_cuda_graphs_on_emulated_kernels(make_llm, oracles):
    oracle = oracles("wide heads")
    settings = {"platform": "cuda_sm90", "emulate": "kernels", "without": ["flashinfer"], "max_model_len": 64}
    settings |= {"max_num_seqs": 2, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 8}
    prompts, params = [tokens(random_ids(9)), tokens(random_ids(2, 1))], [greedy(6, logit_bias=FEW), greedy(5)]
    llm, seen = drafting_llm(make_llm, oracle, **settings)
    expected = generated_ids(make_llm(oracle.model).generate(prompts, params, use_tqdm=False))
    assert generated_ids(llm.generate(prompts, params, use_tqdm=False)) == expected
    assert_drafts_match(seen, oracle)
    assert llm.engine.core.runner.drafter.runtime.graphs.captured


def test_mtp_needs_the_heads_weights(make_llm, tmp_path):
    with pytest.raises(SettingsError, match="of a family that has no MTP head"):
        make_llm(speculative_config={"method": "mtp"})
    with pytest.raises(CheckpointError, match=r"method=mtp cannot be used, for .* lacks the tensor model\.layers\.3\."):
        make_llm(save_model(family_config("deepseek_v3"), tmp_path), speculative_config={"method": "mtp"})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": 1000}, "is for another model than .*: its vocabulary has 1000 tokens"),
        ({"target_hidden_size": 32}, "is for another model than .*: it takes hidden states of 32 values, not 64"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, r"after \[2, 16, 29\] layers, and the model has 4"),
        ({"num_hidden_layers": 2}, "cannot be an EAGLE-3 head, for num_hidden_layers=2"),
        ({"speculators_model_type": "dflash"}, "a head of the kind 'dflash'"),
        ({"norm_before_fc": True}, "method=eagle3 cannot be used, for .* lacks the tensor input_norm"),
        ({}, "has tokens that the model lacks"),
    ],
)
def test_an_eagle3_head_must_fit_the_model(make_llm, oracles, tmp_path, changes, cause):
    oracle = oracles("eagle3")
    head = copy_model(oracle.config["model"], tmp_path / "head", config=changes)
    if not changes:
        tensors = load_file(head / "model.safetensors")
        save_file(tensors | {"d2t": tensors["d2t"] + 100}, head / "model.safetensors")
    with pytest.raises((SettingsError, CheckpointError), match=cause):
        make_llm(oracle.model, speculative_config={"method": "eagle3", "model": head})
