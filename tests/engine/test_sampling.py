"""Sampling and logprobs through the whole engine, against plain arithmetic on transformers' logits."""

import random
from collections import Counter

import pytest
import torch

from fuseplane import SamplingParams
from support.logits import random_ids, transformers_logits
from support.models import copy_model
from support.requests import complete, generated_ids, greedy, tokens
from support.sampling import assert_drawn_from

PROMPT = random_ids(12)


@pytest.fixture(params=[None, "*"], ids=["native", "references"])
def either(request, make_llm):
    return make_llm(disabled_kernels=request.param)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.5},
        {"min_p": 0.2},
        {"temperature": 2, "top_k": 30, "top_p": 0.6},
    ],
    ids=str,
)
def test_the_distribution(llm, tiny_reference, settings):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = transformers_logits(tiny_reference, PROMPT)[-1:] / settings.get("temperature", 1)
    for name, warper in (("min_p", MinPLogitsWarper), ("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper)):
        if name in settings:
            logits = warper(settings[name])(None, logits)
    params = SamplingParams(n=4000, seed=0, max_tokens=1, detokenize=False, **settings)
    drawn = [one.token_ids[0] for one in llm.generate(tokens(PROMPT), params)[0].outputs]
    assert_drawn_from(drawn, logits[0].softmax(-1))


def test_each_step_draws_afresh(llm):
    params = SamplingParams(
        seed=0, max_tokens=400, temperature=1e6, top_k=4, logit_bias=dict.fromkeys(range(10, 14), 100)
    )
    drawn = complete(llm, tokens(PROMPT), params).token_ids
    pairs = [4 * (first - 10) + second - 10 for first, second in zip(drawn[::2], drawn[1::2], strict=True)]
    assert_drawn_from(pairs, torch.full((16,), 1 / 16))


@pytest.mark.parametrize(
    "settings",
    [
        {"presence_penalty": 2},
        {"frequency_penalty": -0.4},
        {"repetition_penalty": 3},
        {"repetition_penalty": 0.5, "presence_penalty": -0.5, "frequency_penalty": 0.9},
        {"logit_bias": {20: 6, PROMPT[0]: 7, 21: -50}, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_penalties_and_bias(either, tiny_reference, settings):
    params = greedy(40, **settings)
    output = complete(either, tokens(PROMPT), params).token_ids
    assert output != complete(either, tokens(PROMPT), greedy(40)).token_ids
    for step, scores in enumerate(transformers_logits(tiny_reference, PROMPT + output)[len(PROMPT) - 1 : -1]):
        for token, bias in (params.logit_bias or {}).items():
            scores[token] += bias
        for token in {*PROMPT, *output[:step]}:
            scores[token] *= params.repetition_penalty ** (-1 if scores[token] > 0 else 1)
        for token, count in Counter(output[:step]).items():
            scores[token] -= params.presence_penalty + count * params.frequency_penalty
        assert scores[output[step]] > scores.max() - 1e-3


def test_native_and_reference_kernels_draw_the_same(make_llm):
    rng = random.Random(0)
    each = [
        SamplingParams(seed=seed, top_k=rng.choice([-1, 9]), top_p=rng.choice([1, 0.7]), min_p=rng.choice([0, 0.05]))
        for seed in range(12)
    ]
    native, reference = (make_llm(disabled_kernels=off).generate(["the cat"] * 12, each) for off in (None, "*"))
    assert generated_ids(native) == generated_ids(reference)


def test_four_seeded_choices_differ_and_repeat(make_llm):
    params = SamplingParams(n=4, seed=1, max_tokens=12, logit_bias={7: 4})
    first, second = (make_llm().generate("the cat", params)[0].outputs for _ in range(2))
    assert first == second
    assert [one.index for one in first] == [0, 1, 2, 3]
    assert len({tuple(one.token_ids) for one in first}) == 4
    assert [one.finish_reason for one in first] == [
        "stop" if one.token_ids[-1] in (2, 7) else "length" for one in first
    ]


def test_unseeded_samples_differ_unless_the_engine_has_a_seed(make_llm):
    def run(seed):
        random.seed(0)
        torch.manual_seed(0)
        return generated_ids(make_llm(seed=seed).generate(["the cat"] * 2, SamplingParams(ignore_eos=True)))

    assert run(None) != run(None)
    assert run(0) == run(0) != run(1)
    assert run(0)[0] != run(0)[1]


def assert_scores(scores, token, logits, count):
    logprobs = logits.log_softmax(-1)
    assert set(scores) == {token, *logprobs.topk(count).indices.tolist()}
    for scored, entry in scores.items():
        assert entry.logprob == pytest.approx(float(logprobs[scored]), abs=1e-3)
        assert (logprobs > entry.logprob + 1e-3).sum() < entry.rank <= (logprobs > entry.logprob - 1e-3).sum()


def test_logprobs_are_the_models_own(either, tiny_reference):
    prompts, counts = [random_ids(300), random_ids(300)[:150], [9], PROMPT], [3, 0, 20, None]
    each = [
        SamplingParams(n=2, seed=0, temperature=0.6, top_k=9, logit_bias={30: 4}, logprobs=count, prompt_logprobs=count)
        for count in counts
    ]
    either.generate(tokens(prompts[0]), greedy(1))  # a cached prefix must be scored all the same
    *outputs, unscored = either.generate([tokens(one) for one in prompts], each)
    assert unscored.prompt_logprobs is unscored.outputs[0].logprobs is unscored.outputs[0].cumulative_logprob is None
    for output, prompt, count in zip(outputs, prompts, counts, strict=False):
        assert output.prompt_logprobs[0] is None
        for one in output.outputs:
            ids = prompt + one.token_ids
            rows = transformers_logits(tiny_reference, ids)[:-1]
            for scores, token, logits in zip(output.prompt_logprobs[1:] + one.logprobs, ids[1:], rows, strict=True):
                assert_scores(scores, token, logits, count)
            own = [scores[token].logprob for scores, token in zip(one.logprobs, one.token_ids, strict=True)]
            assert one.cumulative_logprob == pytest.approx(sum(own))


def test_logprobs_carry_each_tokens_text(llm):
    output = llm.generate("the cat sat", greedy(1, prompt_logprobs=0))[0]
    texts = [entry.decoded_token for scores in output.prompt_logprobs[1:] for entry in scores.values()]
    assert texts == [" the", " cat", " sat"]


def test_generation_config_gives_defaults_and_the_request_wins(make_llm, tiny_llama, tmp_path, caplog):
    folder = copy_model(tiny_llama, tmp_path / "model", generation_config={"top_k": 1, "repetition_penalty": 1.5})
    llm, plain = make_llm(folder), make_llm()
    assert "top_k=1" in caplog.text
    assert llm.get_default_sampling_params().top_k == 1
    seeded = SamplingParams(seed=1)
    assert complete(llm, "the", seeded) == complete(plain, "the", SamplingParams(temperature=0, repetition_penalty=1.5))
    assert complete(llm, "the", seeded) != complete(plain, "the", seeded)
    assert complete(llm, "the", SamplingParams(seed=1, top_k=0, repetition_penalty=1)) == complete(plain, "the", seeded)
    assert complete(make_llm(folder, generation_config="vllm"), "the", seeded) == complete(plain, "the", seeded)
