"""vLLM's arguments work wherever they ask for what Fuseplane does."""

import pytest

from fuseplane import BeamSearchParams, SamplingParams
from fuseplane.errors import RequestError
from support.requests import complete, generated_ids, greedy

CHAT = [{"role": "user", "content": "the cat"}]
BEAMS = BeamSearchParams(beam_width=2, max_tokens=2)


def test_defaults_change_nothing(llm):
    defaults = {"lora_request": None, "tokenization_kwargs": {}, "mm_processor_kwargs": None}
    params = greedy(best_of=None, bad_words=[], spaces_between_special_tokens=True, logits_processors=None)
    assert params == greedy()
    assert greedy(n=2, best_of=2) == greedy(n=2)
    prompt = {"prompt": "the", "multi_modal_data": None}
    assert llm.generate(prompt, params, priority=[3], **defaults)[0].outputs == [complete(llm, "the", params)]
    chatted = llm.chat(CHAT, params, chat_template_content_format="auto", **defaults)
    assert generated_ids(chatted) == generated_ids(llm.chat(CHAT, params))
    assert llm.beam_search("the", BEAMS, lora_request=[None], concurrency_limit=1) == llm.beam_search("the", BEAMS)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"lora_request": object()}, "is invalid; give a LoRARequest"),
        ({"prompt_text": "a", "tokenization_kwargs": {"truncation": True}}, "prompt_text.*tokenization_kw"),
        ({"lora_requests": None}, "did you mean lora_request"),
        ({"temperature": 0}, "go in SamplingParams"),
    ],
)
def test_other_values_are_refused_with_the_cause(llm, given, cause):
    for call, *args in ((llm.generate, "the"), (llm.chat, CHAT), (llm.beam_search, "the", BEAMS)):
        with pytest.raises(RequestError, match=cause):
            call(*args, **given)


def test_a_top_p_of_0_takes_the_likeliest_token(llm):
    params = SamplingParams(top_p=0, temperature=5, max_tokens=8, ignore_eos=True)
    assert complete(llm, "the cat", params) == complete(llm, "the cat", greedy())
