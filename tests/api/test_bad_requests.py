"""Bad prompts, parameters and settings are refused with their cause, and nothing is lost."""

import math

import pytest

from fuseplane import BeamSearchParams, SamplingParams
from fuseplane.errors import RequestError, SettingsError
from support.cache import assert_idle
from support.requests import complete, greedy, tokens


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        *(({name: bad}, name) for name in ("temperature", "top_p", "min_p") for bad in (math.nan, math.inf, -0.1)),
        ({"best_of": 3}, "best_of=3 .*cumulative_logprob"),
        ({"logits_processors": [abs], "use_beam_search": True}, "logits_processors.*use_beam_search"),
        ({"bad_words": [""]}, "bad_words"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"logprob_token_ids": list(range(129))}, "logprob_token_ids"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"top_k": -2}, "top_k"),
        ({"top_k": 1.5}, "top_k"),
        ({"n": 0}, "n=0"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"frequency_penalty": math.nan}, "frequency_penalty"),
        ({"logit_bias": {1: math.nan}}, "logit_bias"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"stop": [""]}, "stop"),
        ({"stop": "a", "detokenize": False}, "detokenize"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens=9 exceeds"),
        ({"temprature": 1}, "did you mean temperature"),
    ],
    ids=str,
)
def test_bad_parameters(values, cause):
    with pytest.raises(SettingsError, match=cause) as caught:
        SamplingParams(**values)
    assert "\n" not in str(caught.value)


def test_a_bad_assignment_changes_nothing():
    params = SamplingParams(max_tokens=4)
    for name, value in (("temperature", math.nan), ("min_tokens", 5), ("max_token", 1)):
        with pytest.raises(SettingsError, match=name):
            setattr(params, name, value)
    assert (params, params.model_fields_set) == (SamplingParams(max_tokens=4), {"max_tokens"})


@pytest.mark.parametrize(
    ("prompt", "values", "cause"),
    [
        ("", {}, "empty"),
        (tokens([]), {}, "empty"),
        ("a\ud800", {}, "surrogate"),
        (None, {}, "not a prompt"),
        (b"the", {}, "not a prompt"),
        ([9, 10], {}, "prompt_token_ids"),
        ({"prompt_tokens": [9]}, {}, "not a prompt"),
        ({"prompt": "the", "cache_salt": 7}, {}, "cache_salt"),
        ({"prompt": "the", "multi_modal_data": {"image": b""}}, {}, "only text"),
        (tokens([1.5]), {}, "integers"),
        ({"prompt_token_ids": "9"}, {}, "integers"),
        ({"prompt_token_ids": 9}, {}, "integers"),
        (tokens([9] * 512), {}, "maximum context length"),
        *((tokens([9, bad]), {}, f"{bad} in the prompt") for bad in (384, -1, 1 << 70)),
        *(("the", {"logit_bias": {bad: 1}}, f"{bad} in logit_bias") for bad in (384, -1)),
        *(("the", {"stop_token_ids": [bad]}, f"{bad} in stop_token_ids") for bad in (384, -1)),
        ("the", {"logprobs": 21}, "max_logprobs"),
        ("the", {"prompt_logprobs": 21}, "max_logprobs"),
        ("the", {"min_tokens": 1, "stop_token_ids": list(range(384))}, "every token"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_named_and_none_is_started(llm, prompt, values, cause):
    with pytest.raises(RequestError, match=f"prompt 1: .*{cause}"):
        llm.generate(["the cat", prompt], [greedy(), SamplingParams(**values)])
    assert llm.get_stats().num_steps == 0
    assert len(complete(llm, "the cat", greedy(3)).token_ids) == 3
    assert_idle(llm)


def test_parameters_of_the_wrong_kind_or_number(llm):
    with pytest.raises(RequestError, match="one each"):
        llm.generate(["a", "b", "c"], [greedy(), greedy()])
    for params in ({"temperature": 0}, 0.5, BeamSearchParams(beam_width=2, max_tokens=2)):
        with pytest.raises(RequestError, match="give a SamplingParams"):
            llm.generate("a", params)
    with pytest.raises(RequestError, match="BeamSearchParams"):
        llm.beam_search("a", greedy())


def test_parameters_spoilt_in_place_are_checked_again(llm):
    params = SamplingParams(logit_bias={9: 1})
    params.logit_bias[9] = math.nan
    with pytest.raises(SettingsError, match="logit_bias"):
        llm.generate("the", params)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"block_size": 12}, "8, 16, 32, 64, 128, 256, 512 or 1024"),
        ({"dtype": "int8"}, "bfloat16"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_num_seq": 1}, "did you mean max_num_seqs"),
        ({"max_num_seq": None}, "did you mean max_num_seqs"),
        ({"max_model_len": 513}, "512"),
        ({"scheduler_delay_factor": math.inf}, "scheduler_delay_factor"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "raise max_num_batched_tokens"),
        ({"disabled_kernels": "cpu_liner"}, "did you mean cpu_linear"),
        ({"platform": "cpus"}, "did you mean cpu"),
        ({"additional_config": {"cpu": {"threads": 1}}}, "did you mean num_threads"),
    ],
    ids=str,
)
def test_bad_settings(make_llm, settings, cause):
    with pytest.raises(SettingsError, match=cause):
        make_llm(**settings)
