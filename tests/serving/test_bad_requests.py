"""Each is refused in OpenAI's shape, with its cause. The fixtures check that the usual answer follows."""

import json

import openai
import pytest

from support.serving import CHAT, COMPLETIONS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the openai package calls /v1/completions
HI = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "time"}}


def text(**fields):
    return COMPLETIONS, {"prompt": "it"} | fields


def chat(**fields):
    return CHAT, {"messages": HI, "max_tokens": 1} | fields


def schema(value):
    return chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": value}})


def assert_refused(answer, status, cause, is_anthropic=False):
    assert answer.status == status
    assert answer.body["error"].keys() == {"message", "type", *(() if is_anthropic else ("param", "code"))}
    assert cause in answer.body["error"]["message"]
    assert "; " in answer.body["error"]["message"]
    assert len(answer.body["error"]["message"]) < 400


BAD = [
    ((COMPLETIONS, b""), "not valid JSON"),
    ((COMPLETIONS, b'{"prompt": "caf\xe9"}'), "not valid JSON"),
    ((COMPLETIONS, b"null"), "not a JSON object"),
    ((COMPLETIONS, b'{"prompt": "it", "temperature": NaN}'), "NaN"),
    ((COMPLETIONS, b'{"prompt": "it", "temperature": 1e999}'), "temperature"),
    ((COMPLETIONS, b'{"prompt": "it", "seed": ' + b"9" * 5000 + b"}"), "not valid JSON"),
    ((COMPLETIONS, b"[" * 100_000), "nested"),
    (schema(json.loads('{"items":' * 70 + "{}" + "}" * 70)), "nested"),
    ((COMPLETIONS, {}), "prompt is missing"),
    (text(prompt=None), "prompt is missing"),
    (text(max_tokens=1.5), "max_tokens=1.5"),
    (text(prompt=""), "empty"),
    (text(prompt=[]), "empty"),
    (text(prompt=["it", ""]), "prompt 1"),
    (text(prompt=["it", 5]), "prompt["),
    (text(prompt=[True] * 200_000), "prompt[0]"),
    (text(prompt="\ud800"), "surrogate"),
    (text(prompt=[384]), "outside the vocabulary"),
    (text(prompt=[-1], stream=True), "outside the vocabulary"),
    (text(prompt=[9] * (1 << 17)), "maximum context length"),
    (text(prompt=["it"] * 1025), "limit of 1024"),
    (text(prompt=["it"] * 17, n=128), "2048 choices"),
    (text(n=129), "n=129"),
    (text(n="2"), 'n="2"'),
    (text(max_tokens=-1), "max_tokens"),
    (text(max_tokens=2, min_tokens=3), "min_tokens"),
    (text(stop=["a"] * 33), "more than 32"),
    (text(stop="a" * 1025), "1024"),
    (text(stop=[""]), "stop[0]"),
    (text(logit_bias={"cat": 1}), "logit_bias"),
    (text(logit_bias={"384": 1}), "outside the vocabulary"),
    (text(logprobs=21), "limit of 20"),
    (text(temprature=0), "did you mean temperature"),
    (text(suffix="end"), "not supported"),
    (text(best_of=2), "not supported"),
    (text(use_beam_search=True), "not supported"),
    (text(truncate_prompt_tokens=0), "no prompt"),
    (text(allowed_token_ids=[10**6]), "outside the vocabulary"),
    (text(allowed_token_ids=[2], min_tokens=1), "leave no token"),
    (text(bad_words=["a"] * 1025), "1024"),
    (text(logprob_token_ids=[5]), "needs logprobs"),
    (text(stream_options={"include_usage": True}), "needs a stream"),
    (text(structured_outputs={"regex": "("}, stream=True), "regex"),
    (schema({"type": "nope"}), "nope"),
    (schema({"enum": [str(number) for number in range(50_000)]}), "bytes"),
    (chat(response_format={"type": "json_schema"}), "json_schema"),
    (chat(response_format={"type": "yaml"}), "not supported"),
    (chat(messages=[]), "messages"),
    (chat(messages=[{"role": "wizard", "content": "hi"}]), "messages[0].role"),
    (chat(messages=[{"role": "user"}]), "message 0"),
    (chat(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]), "holds an image"),
    (chat(messages=[{"role": "user", "content": [{"text": "hi", "video_url": "data:,"}]}]), "holds a video"),
    (chat(multi_modal_data={"image": "data:,"}), "only text"),
    (chat(top_logprobs=2), "needs logprobs"),
    (chat(functions=[{"name": "time"}]), "not supported"),
    (chat(reasoning_effort="low"), "reasoning_effort"),
    (chat(chat_template="{{ 1 }}"), "not supported"),
    (chat(chat_template_kwargs={"chat_template": "{{ 1 }}"}), "may not set"),
    (chat(tool_choice="required"), "tool"),
    (chat(tools=[TOOL], tool_choice="always"), "not supported"),
    (chat(tools=[{"type": "web_search"}]), "tools[0].type"),
    (chat(tools=[TOOL], tool_choice={"type": "function", "function": {"name": "date"}}), "date"),
    (("/tokenize", {}), "prompt or messages"),
    (("/detokenize", {"tokens": [-1]}), "outside the vocabulary"),
]


@pytest.mark.parametrize(("sent", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_request(server, sent, cause):
    before = server.metrics()["prefix_cache_queries_total"]
    assert_refused(server.ask(*sent), 400, cause)
    assert server.metrics()["prefix_cache_queries_total"] == before  # nothing was scheduled


def test_the_package_raises_its_own_errors(client):
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model="other", prompt="it")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="tiny", prompt=[9] * (1 << 17))
    assert (caught.value.code, caught.value.type) == ("context_length_exceeded", "invalid_request_error")


def test_a_route_that_is_not_served(server):
    assert_refused(server.ask("/v1/images", {"input": "it"}), 404, "/v1/images")
    assert_refused(answer := server.ask(COMPLETIONS), 405, "GET")
    assert answer.headers["allow"] == "POST"


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_that_is_too_large(guarded, is_chunked):
    parts = [b'{"prompt": "', *[b"a" * 100_000] * 5, b'"}']
    assert_refused(guarded.ask(COMPLETIONS, iter(parts) if is_chunked else b"".join(parts)), 413, "500000 bytes")


def test_every_route_but_health_needs_the_key(guarded):
    paths = {*guarded.ask("/openapi.json").body["paths"], "/openapi.json", "/health/", "/nowhere"} - {"/health"}
    assert len(paths) > 10
    for path in paths:
        for method in ("GET", "POST"):
            for value in ("", "Bearer", "Bearer sk-firs", "Basic sk-first", "Bearer é"):
                headers = {"authorization": value} if value else {}
                answer = guarded.ask(path, method=method, headers=headers)
                assert_refused(answer, 401, "API key", is_anthropic=path.startswith("/v1/messages"))
    assert guarded.ask("/health", headers={}).status == 200
    assert guarded.ask("/version", headers={"authorization": "bearer sk-second"}).status == 200


def test_the_log_tells_of_the_start_and_holds_no_prompt_or_key(guarded):
    guarded.ask(*text(prompt="a secret", stop="secret"))
    guarded.ask(*chat(messages=[{"role": "secret", "content": "a secret"}]))
    guarded.ask("/secret/sk-first?key=sk-second")
    guarded.ask("/version?key=sk-second", headers={"authorization": "Bearer sk-wrong"})
    guarded.ask("/v1/models/secret")
    for fact in ("platform cpu", "kernels:", "fusions at", "of cache", "load", "warm-up", f"POST {CHAT}: 400"):
        assert fact in guarded.log
    assert "secret" not in guarded.log
    assert "sk-" not in guarded.log
