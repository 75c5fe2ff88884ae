import pytest

from fuseplane import SamplingParams
from fuseplane.errors import RequestError
from support.requests import complete, tokens
from support.tokenizer import byte_ids


def test_no_tokens_scores_the_prompt_only(llm):
    scoring = {"prompt_logprobs": 1, "logprobs": 1, "n": 2}
    (output,) = llm.generate("the cat sat", SamplingParams(max_tokens=0, **scoring), use_tqdm=False)
    (usual,) = llm.generate("the cat sat", SamplingParams(max_tokens=1, **scoring), use_tqdm=False)
    assert output.finished and output.prompt_logprobs[0] is None and output.prompt_logprobs == usual.prompt_logprobs
    found = [(one.text, one.token_ids, one.logprobs, one.finish_reason) for one in output.outputs]
    assert found == [("", [], [], "length")] * 2
    assert llm.get_stats().later_tokens == 0
    assert not llm.get_stats().num_held_blocks


@pytest.mark.parametrize("limit", [{"max_model_len": 32}, {"num_gpu_blocks_override": 2}])
def test_a_prompt_that_is_only_scored_may_fill_the_context_or_the_cache(make_llm, limit):
    llm, params = make_llm(**limit), SamplingParams(max_tokens=0, prompt_logprobs=0)
    assert len(llm.generate(tokens(range(32)), params, use_tqdm=False)[0].prompt_logprobs) == 32
    with pytest.raises(RequestError, match=r"maximum context length|whole cache"):
        llm.generate(tokens(range(33)), params)


def test_the_bytes_of_an_emojis_tokens_join_to_its_utf8(llm):
    output = complete(llm, "the", SamplingParams(structured_outputs={"choice": ["🐕"]}))
    assert output.token_ids == byte_ids("🐕".encode())
    assert b"".join(map(llm.get_tokenizer().token_bytes, output.token_ids)) == "🐕".encode()


def test_a_long_text_is_tokenised_as_a_short_one_is(llm):
    encode = llm.get_tokenizer().encode
    assert encode("the cat" + " sat" * 2000) == encode("the cat") + encode("the sat")[-1:] * 2000
