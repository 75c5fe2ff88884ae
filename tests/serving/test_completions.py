"""/v1/completions and the small routes, through the `openai` package."""

import openai
import pytest

import fuseplane
from fuseplane import SamplingParams
from support.processes import LOOPBACK, listening
from support.requests import greedy, tokens
from support.serving import CHAT, COMPLETIONS
from support.tokenizer import TOKEN_IDS, byte_ids

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the openai package calls /v1/completions
NO_END = {"ignore_eos": True}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"seed": 1, "n": 4, "top_p": 0.9, "frequency_penalty": 0.5},
        {"seed": 2, "n": 2, "stop": [" c", "t "], "logit_bias": {TOKEN_IDS["▁cat"]: 4}},
    ],
)
def test_streamed_whole_and_offline_agree(client, offline, settings):
    prompts = ["the cat", "a dog ran\n"]
    outputs = offline.generate(prompts, SamplingParams(max_tokens=24, logprobs=2, **settings), use_tqdm=False)
    expected = [completion for output in outputs for completion in output.outputs]
    request = {"model": "tiny", "prompt": prompts, "max_tokens": 24, "logprobs": 2, **settings}
    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})

    assert [choice.index for choice in whole.choices] == list(range(len(expected)))
    assert len({choice.text for choice in whole.choices}) == len(expected) or "stop" in settings
    for choice, completion in zip(whole.choices, expected, strict=True):
        assert (choice.text, choice.finish_reason) == (completion.text, completion.finish_reason)
        assert sum(choice.logprobs.token_logprobs) == pytest.approx(completion.cumulative_logprob, abs=1e-3)
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for column in ("tokens", "text_offset"):
            joined = [value for part in parts for value in getattr(part.logprobs, column)]
            assert joined == getattr(choice.logprobs, column)
    assert not last.choices
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    for usage in (whole.usage, last.usage):
        assert usage.prompt_tokens == sum(len(output.prompt_token_ids) for output in outputs)
        assert usage.completion_tokens == sum(len(completion.token_ids) for completion in expected)
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def test_each_form_of_prompt(client, offline):
    token_ids = offline.get_tokenizer().encode("the cat")
    (expected,) = offline.generate("the cat", greedy(16), use_tqdm=False)[0].outputs
    for prompt, count in [("the cat", 1), (token_ids, 1), (["the cat"] * 2, 2), ([token_ids] * 3, 3)]:
        answer = client.completions.create(model="org/alias", prompt=prompt, temperature=0, extra_body=NO_END)
        assert [choice.text for choice in answer.choices] == [expected.text] * count
        assert answer.model == "org/alias"
    bare = client.completions.create(model="tiny", prompt="the cat", extra_body={"add_special_tokens": False})
    assert bare.usage.prompt_tokens == len(token_ids) - 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_with_no_new_tokens_scores_the_prompt(client, offline, stream, as_ids):
    token_ids = offline.get_tokenizer().encode("the cat sat")
    scores = offline.generate(tokens(token_ids), greedy(1, prompt_logprobs=1), use_tqdm=False)[0].prompt_logprobs
    prompt = token_ids if as_ids else "the cat sat"
    answer = client.completions.create(model="tiny", prompt=prompt, echo=True, logprobs=1, max_tokens=0, stream=stream)
    (choice,) = [choice for chunk in answer for choice in chunk.choices] if stream else answer.choices

    assert (choice.text, choice.finish_reason) == ("the cat sat", "length")
    assert choice.logprobs.tokens == ["<s>", " the", " cat", " sat"]
    assert choice.logprobs.text_offset == [0, 0, 3, 7]
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    expected = [own[token].logprob for token, own in zip(token_ids[1:], scores[1:], strict=True)]
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    best = [max(score.logprob for score in own.values()) for own in scores[1:]]
    assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == pytest.approx(best, abs=1e-4)


def test_echo_comes_before_each_choice_and_names_parts_of_characters(client):
    bias = {TOKEN_IDS["▁cat"]: 100}
    answer = client.completions.create(
        model="tiny", prompt="it é", echo=True, logprobs=0, max_tokens=2, n=2, logit_bias=bias
    )
    for choice in answer.choices:
        assert choice.text == "it é cat cat"
        assert choice.logprobs.tokens == ["<s>", " it", " ", "bytes:\\xc3", "bytes:\\xa9", " cat", " cat"]
        assert choice.logprobs.text_offset == [0, 0, 2, 3, 3, 4, 8]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 4)


def test_two_requests_at_once_with_one_id(server):
    request = {"prompt": "it", "max_tokens": 300, "request_id": "same", **NO_END}
    for connection in [server.begin(COMPLETIONS, request, {"x-request-id": "same"}) for _ in range(2)]:
        answer = server.finish(connection).body
        assert (answer["id"], answer["usage"]["completion_tokens"]) == ("cmpl-same", 300)


def test_models_version_and_health(server, client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        ("tiny", 1 << 17),
        ("org/alias", 1 << 17),
    ]
    assert client.models.retrieve("org/alias").id == "org/alias"
    with pytest.raises(openai.NotFoundError, match="did you mean tiny"):
        client.models.retrieve("tinny")
    assert server.ask("/version").body == {"version": fuseplane.__version__}
    assert server.ask("/health").status == server.ask("/health", method="HEAD").status == 200
    assert server.ask("/docs").status == 404


def test_it_listens_on_loopback_alone(server):
    ((address, port),) = listening(server.process.pid)
    assert address in LOOPBACK
    assert port == server.port


def test_tokenize_and_detokenize(server, offline):
    answer = server.ask("/tokenize", {"prompt": "the é", "return_token_strs": True}).body
    assert answer["tokens"] == [1, TOKEN_IDS["▁the"], TOKEN_IDS["▁"], *byte_ids("é".encode())]
    assert (answer["count"], answer["token_strs"][1]) == (5, "▁the")
    assert server.ask("/detokenize", {"tokens": answer["tokens"][1:]}).body == {"prompt": "the é"}
    messages = [{"role": "user", "content": "hi"}]
    expected = offline.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    assert server.ask("/tokenize", {"messages": messages}).body["tokens"] == expected


def test_counters_equal_the_summed_usage(server, client):
    before, prompt = server.metrics(), "the dog sat on the mat " * 8
    usages = [
        client.completions.create(model="tiny", prompt=prompt, max_tokens=5, extra_body=NO_END).usage,
        client.completions.create(model="tiny", prompt=[prompt, "it"], n=3, seed=0).usage,
        client.completions.create(model="tiny", prompt="it ran", echo=True, max_tokens=0).usage,
        list(
            client.chat.completions.create(
                model="tiny",
                messages=[{"role": "user", "content": "hi"}],
                max_tokens=9,
                n=2,
                stream=True,
                stream_options={"include_usage": True},
            )
        )[-1].usage,
    ]
    gained = {name: value - before[name] for name, value in server.metrics().items()}
    assert gained["prompt_tokens_total"] == sum(usage.prompt_tokens for usage in usages)
    assert gained["prompt_tokens_total"] == gained["request_prompt_tokens_sum"] == gained["prefix_cache_queries_total"]
    assert gained["generation_tokens_total"] == sum(usage.completion_tokens for usage in usages)
    assert gained["prefix_cache_hits_total"] == sum(usage.prompt_tokens_details.cached_tokens for usage in usages) >= 48
    assert gained["request_success_total.length"] + gained["request_success_total.stop"] == 10
    for name in ("time_to_first_token", "e2e_request_latency", "request_queue_time"):
        assert gained[f"{name}_seconds_count"] == 5
        assert gained[f"{name}_seconds_sum"] > 0
    assert gained["inter_token_latency_seconds_count"] >= 4
    assert 'vllm:num_preemptions_total{engine="0",model_name="tiny"} 0.0' in server.ask("/metrics").body


def test_an_echo_that_ends_inside_a_character_gives_the_character(server):
    *start, last = byte_ids("€".encode())
    body = {"prompt": [TOKEN_IDS["a"], *start], "echo": True, "max_tokens": 1, "logit_bias": {str(last): 100}}
    assert server.ask(COMPLETIONS, body).body["choices"][0]["text"] == "a€"


@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_bytes_join_to_its_text_and_its_prompts_ids_stand_beside_the_choices(server, stream):
    messages, forced = [{"role": "user", "content": "hi"}], {str(TOKEN_IDS["▁cat"]): 100}
    body = {"messages": messages, "max_tokens": 2, "logit_bias": forced, "logprobs": True, "return_token_ids": True}
    answer = server.ask(CHAT, body | {"stream": stream}).body
    first, *later = chunks = answer if stream else [answer]
    choices = [chunk["choices"][0] for chunk in chunks]
    assert b"".join(bytes(one["bytes"]) for choice in choices for one in choice["logprobs"]["content"]) == b"cat cat"
    assert "".join(choice["delta" if stream else "message"]["content"] for choice in choices) == "cat cat"
    assert first["prompt_token_ids"] == server.ask("/tokenize", {"messages": messages}).body["tokens"]
    assert not any("prompt_token_ids" in one for one in (*later, *choices))
