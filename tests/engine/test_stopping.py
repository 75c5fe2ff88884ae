"""When an output ends, and what its text then holds."""

import pytest

from fuseplane import SamplingParams
from support.logits import random_ids, recorded_logits
from support.models import copy_model
from support.requests import complete, greedy, tokens
from support.tokenizer import TOKEN_IDS

CAT = TOKEN_IDS["▁cat"]


def forcing(token, **more):
    return SamplingParams(**{"temperature": 0, "max_tokens": 5, "logit_bias": {token: 100}} | more)


def saying(llm, text, **settings):
    """The completion of a model that goes on from "it" with `text`, a token for each word."""
    ids = llm.get_tokenizer().encode(f"it{text}")
    with recorded_logits(llm, forced=ids):
        return complete(llm, "it", SamplingParams(max_tokens=len(ids) - 2, **settings))


@pytest.mark.parametrize("eos", [2, 7])
def test_each_end_token_stops_and_ignore_eos_lifts_both(llm, eos):
    output = complete(llm, "the", forcing(eos))
    assert (output.token_ids, output.text, output.finish_reason, output.stop_reason) == ([eos], "", "stop", None)
    output = complete(llm, "the", forcing(eos, ignore_eos=True))
    assert (output.token_ids, output.text, output.finish_reason) == ([eos] * 5, "", "length")


def test_end_tokens_come_from_the_config_the_generation_config_and_the_tokenizer(make_llm, tiny_llama, tmp_path):
    edits = {"config": {"eos_token_id": 5}, "generation_config": {"eos_token_id": [6]}}
    llm = make_llm(copy_model(tiny_llama, tmp_path / "model", **edits))
    assert [eos for eos in range(8) if complete(llm, "the", forcing(eos)).finish_reason == "stop"] == [2, 5, 6]


def test_stop_token_ids_hold_even_with_ignore_eos(llm):
    output = complete(llm, "the", forcing(CAT, stop_token_ids=[CAT], ignore_eos=True))
    assert (output.token_ids, output.text, output.finish_reason, output.stop_reason) == ([CAT], "", "stop", CAT)
    assert complete(llm, "the", forcing(CAT, stop_token_ids=[CAT], include_stop_str_in_output=True)).text == " cat"


@pytest.mark.parametrize("token", [7, CAT])
def test_min_tokens_bans_the_stop_tokens_until_it_is_met(llm, token):
    output = complete(llm, "the", forcing(token, min_tokens=3, stop_token_ids=[CAT]))
    assert (output.token_ids.index(token), len(output.token_ids), output.finish_reason) == (3, 4, "stop")


def test_special_tokens_can_be_shown(llm):
    assert complete(llm, "the", forcing(4, max_tokens=2, skip_special_tokens=False)).text == "<|user|><|user|>"


def test_an_id_that_only_pads_the_embedding_has_no_text(llm):
    output = complete(llm, "the", forcing(383, logprobs=0))
    assert (output.token_ids, output.text, output.logprobs[0][383].decoded_token) == ([383] * 5, "", "")


@pytest.mark.parametrize(
    ("settings", "text", "length", "stop_reason"),
    [
        ({"stop": "t sat o"}, " the ca", 4, "t sat o"),
        ({"stop": "t sat o", "include_stop_str_in_output": True}, " the cat sat o", 4, "t sat o"),
        ({"stop": ["mat", "sat"]}, " the cat ", 3, "sat"),
        ({"stop": " the"}, "", 1, " the"),
        ({"stop": "mat"}, " the cat sat on the ", 6, "mat"),
        ({"stop": "the mat and"}, " the cat sat on the mat", 6, None),
        ({"stop": "it the"}, " the cat sat on the mat", 6, None),
        ({"stop": "the", "min_tokens": 2}, " the cat sat on ", 5, "the"),
        ({"stop": ["cat", "the cat ran"], "min_tokens": 2}, " the cat sat on the mat", 6, None),
    ],
    ids=str,
)
def test_stop_strings(llm, settings, text, length, stop_reason):
    output = saying(llm, " the cat sat on the mat", **settings)
    assert (output.text, len(output.token_ids), output.stop_reason) == (text, length, stop_reason)
    assert output.finish_reason == ("stop" if stop_reason else "length")


def test_the_output_ends_with_the_context_or_the_cache(make_llm):
    prompt = tokens(random_ids(30))
    for max_tokens in (None, 100):
        output = complete(make_llm(max_model_len=40), prompt, greedy(max_tokens))
        assert (len(output.token_ids), output.finish_reason) == (10, "length")
    assert len(complete(make_llm(num_gpu_blocks_override=2), prompt, greedy(None)).token_ids) == 3
