"""An answer never depends on the cache's size. Where the cache is the limit, the request gets an error."""

import pytest

from fuseplane import BeamSearchParams, SamplingParams
from fuseplane.errors import CacheTooSmallError
from support.cache import assert_idle
from support.logits import random_ids
from support.models import copy_model
from support.requests import complete, greedy, tokens

PROMPT = tokens(random_ids(40))
SMALL = {"block_size": 8, "num_gpu_blocks_override": 8}  # leaves room for 25 output tokens


def test_an_open_ended_output_fails_only_if_it_reaches_the_end_of_the_cache(make_llm):
    whole = complete(make_llm(), PROMPT, greedy(30)).token_ids
    llm, stop = make_llm(**SMALL), whole[5]
    cut, stopped, counted = llm.generate(
        [PROMPT] * 3, [greedy(None, n=2), greedy(None, stop_token_ids=[stop]), greedy(25)], use_tqdm=False
    )
    for one in cut.outputs:
        assert (one.finish_reason, one.token_ids) == ("error", whole[:25])
        assert "whole cache" in one.stop_reason
    assert (stopped.outputs[0].finish_reason, stopped.outputs[0].token_ids) == ("stop", whole[: whole.index(stop) + 1])
    assert (counted.outputs[0].finish_reason, counted.outputs[0].token_ids) == ("length", whole[:25])
    assert_idle(llm)


def test_the_end_of_the_context_is_no_error_even_where_the_cache_ends_too(make_llm):
    ended = complete(make_llm(**SMALL, max_model_len=65), PROMPT, greedy(None))
    assert (ended.finish_reason, len(ended.token_ids)) == ("length", 25)


@pytest.mark.parametrize(
    ("length", "params"), [(40, greedy(26)), (40, greedy(None, min_tokens=26)), (65, greedy(None)), (65, greedy(0))]
)
def test_a_request_that_asks_for_more_than_the_cache_is_refused_at_once(make_llm, length, params):
    with pytest.raises(CacheTooSmallError, match=r"prompt 1: .*whole cache"):
        make_llm(**SMALL).generate(["the", tokens(random_ids(length))], [greedy(), params])


def test_the_models_own_limit_on_new_tokens_is_open_ended(make_llm, tiny_llama, tmp_path):
    llm = make_llm(copy_model(tiny_llama, tmp_path / "model", generation_config={"max_new_tokens": 100}), **SMALL)
    ended = complete(llm, PROMPT, SamplingParams(temperature=0, ignore_eos=True))
    assert (ended.finish_reason, len(ended.token_ids)) == ("error", 25)
    for max_tokens in (26, 100):
        with pytest.raises(CacheTooSmallError):
            llm.beam_search(PROMPT, BeamSearchParams(beam_width=2, max_tokens=max_tokens))
