"""A request whose logits are not finite fails with the cause, and every other gets its usual answer."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from fuseplane import BeamSearchParams
from support.models import copy_model
from support.requests import complete, generated_ids, greedy, tokens
from support.serving import COMPLETIONS, Served

HUGE = 77  # in float16, this token's embedding overflows
PREFIX = list(range(10, 42))
BAD, CLEAN = tokens([*PREFIX, HUGE]), tokens([*PREFIX, 50, 51])
AVOIDING = {"logit_bias": {HUGE: -100}}


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    folder = copy_model(tiny_llama, tmp_path_factory.mktemp("nan") / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][HUGE] = 1e6
    save_file(tensors, folder / "model.safetensors")
    return folder


def assert_failed(output):
    assert output.finish_reason == "error" and "NaN" in output.stop_reason and "bfloat16" in output.stop_reason


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimization_level": 0, "disabled_kernels": ["cpu_*"]},
        {"max_num_batched_tokens": 20},
        {"speculative_config": {"method": "ngram"}},
        {"kv_cache_dtype": "fp8"},
        {"quantization": "int8"},
        {"num_gpu_blocks_override": 4, "preemption_mode": "swap"},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_shared_prefix_is_not_spoiled(make_llm, model, settings):
    llm, params = make_llm(model, dtype="float16", **settings), greedy(**AVOIDING)
    usual = complete(llm, CLEAN, params).token_ids
    for prompts in ([BAD, CLEAN], [CLEAN, BAD, CLEAN], [BAD]):
        llm.reset_prefix_cache()
        for prompt, output in zip(prompts, llm.generate(prompts, params, use_tqdm=False), strict=True):
            if prompt is BAD:
                assert_failed(output.outputs[0])
            assert output.outputs[0].token_ids == ([] if prompt is BAD else usual)
        assert complete(llm, CLEAN, params).token_ids == usual
        assert not llm.get_stats().num_held_blocks


@pytest.mark.parametrize("more", [{"n": 3, "temperature": 1, "top_p": 0.5}, {"prompt_logprobs": 2}, {"max_tokens": 0}])
def test_every_kind_of_request_fails(make_llm, model, more):
    (output,) = make_llm(model, dtype="float16").generate(tokens([*PREFIX, HUGE, 9]), greedy(**more), use_tqdm=False)
    assert len(output.outputs) == more.get("n", 1)
    for one in output.outputs:
        assert_failed(one)


def test_an_output_keeps_its_tokens_up_to_the_one_that_overflows(make_llm, model):
    output = complete(make_llm(model, dtype="float16"), CLEAN, greedy(logit_bias={HUGE: 100}))
    assert_failed(output)
    assert output.token_ids == [HUGE]


def test_a_beam_search_fails_alone(make_llm, model):
    llm, params = make_llm(model, dtype="float16"), BeamSearchParams(beam_width=2, max_tokens=1)
    usual = llm.beam_search([CLEAN], params)
    llm.reset_prefix_cache()
    bad, clean = llm.beam_search([BAD, CLEAN], params)
    assert_failed(bad.sequences[0])
    assert [clean] == usual


def test_the_advice_is_true(make_llm, model):
    assert len(generated_ids(make_llm(model, dtype=torch.bfloat16).generate(BAD, greedy(), use_tqdm=False))[0][0]) == 8


@pytest.mark.slow
def test_the_server_answers_500(model):
    with Served(model, "--dtype", "float16") as server:
        whole, streamed = (
            server.ask(COMPLETIONS, {"prompt": BAD["prompt_token_ids"], "stream": on}) for on in (False, True)
        )
        assert whole.status == 500 and whole.body == streamed.body[-1] and "NaN" in whole.body["error"]["message"]
        assert server.ask(COMPLETIONS, {"prompt": CLEAN["prompt_token_ids"], **AVOIDING}).status == 200
