"""`embed`, `score` and `classify`, in Python, over HTTP and in a batch."""

import asyncio
import base64
import json
import sys

import numpy as np
import pytest
import torch
from openai.types import CreateEmbeddingResponse

from fuseplane import LLM, AsyncLLM, PoolingParams
from fuseplane.config import PoolerConfig
from fuseplane.errors import FuseplaneError, RequestError
from fuseplane.serving.api import Api
from fuseplane.serving.errors import ApiError
from fuseplane.serving.settings import ApiSettings
from support.pooling import TEXTS, assert_close, data, embeddings, run, texts_of, word_tokenizer
from support.serving import Served, strictly

(LONG,) = texts_of(170)


@pytest.fixture(scope="module")
def embedder(bert):
    with LLM(bert[0]) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(bert):
    return embeddings(bert[1], TEXTS, "MEAN")


@pytest.fixture(scope="module")
def ask(bert, cross_encoder):
    """The reply of a route, without HTTP."""
    with AsyncLLM(bert[0]) as first, AsyncLLM(cross_encoder[0]) as second:
        apis = [Api(llm, ApiSettings(served_model_name=["it"], max_reply_bytes=1 << 20)) for llm in (first, second)]
        yield lambda url, is_cross=False, **body: asyncio.run(apis[is_cross].answer(url, body, 0))


def test_dimensions_prompts_and_token_ids(embedder, bert, expected):
    each = [PoolingParams(dimensions=8), PoolingParams(normalize=False), PoolingParams(prompt_name="query")]
    cut, raw, prompted = embedder.embed([TEXTS[0]] * 3, pooling_params=each)
    assert_close([cut], torch.nn.functional.normalize(expected[:1, :8]))
    assert_close([raw], embeddings(bert[1], TEXTS[:1], "MEAN", normalize=False))
    assert_close([prompted], embeddings(bert[1], [f"query {TEXTS[0]}"], "MEAN"))
    assert_close(embedder.encode({"prompt_token_ids": raw.prompt_token_ids}), expected[:1])
    assert cut.outputs.embedding == cut.outputs.data.tolist() and embedder.embed([]) == []


def test_the_score_of_two_embeddings_is_their_cosine(embedder, expected):
    assert_close(embedder.score(TEXTS[0], TEXTS, use_activation=False), expected @ expected[:1].T)
    assert_close(embedder.score(TEXTS, TEXTS[::-1]), (expected * expected.flip(0)).sum(1, keepdim=True))


def test_vllms_older_settings(make_llm, cross_encoder):
    llm = make_llm(
        cross_encoder[0], task="embed", override_pooler_config=PoolerConfig(pooling_type="MAX", normalize=False)
    )
    assert_close(llm.embed(TEXTS), embeddings(cross_encoder[1], TEXTS, "MAX", normalize=False))


@pytest.mark.parametrize("side", ["right", "left"])
def test_truncation_is_the_tokenizers_own(embedder, make_llm, cross_encoder, side):
    for count, length in ((-1, 160), (9, 9)):
        outputs = embedder.embed([LONG, *TEXTS], truncate_prompt_tokens=count, truncation_side=side)
        theirs = word_tokenizer(length, side).encode_batch([LONG, *TEXTS])
        assert [one.prompt_token_ids for one in outputs] == [one.ids for one in theirs]
    pairs = [(first, second) for first in texts_of(2, 8, 9, 30) for second in texts_of(3, 9, 14, seed=1)]
    outputs = make_llm(cross_encoder[0]).score(
        *zip(*pairs, strict=True), truncate_prompt_tokens=18, truncation_side=side
    )
    assert [one.prompt_token_ids for one in outputs] == [
        one.ids for one in word_tokenizer(18, side).encode_batch(pairs)
    ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.embed(["w1", LONG]), "prompt 1: the input has 172 tokens.* of 160.*truncate_prompt_tokens"),
        (lambda llm: llm.embed("w1 " * 300_000), "maximum context length"),
        (lambda llm: llm.embed("w1", truncate_prompt_tokens=161), "exceeds the model's limit"),
        (lambda llm: llm.embed("w1", truncate_prompt_tokens=2), "no room for the text"),
        (lambda llm: llm.embed("w1", dimensions=49), "choose from 1 to 48"),
        (lambda llm: llm.embed("w1", prompt_name="querry"), "did you mean query"),
        (lambda llm: llm.embed("w1", temperature=0), "not an argument"),
        (lambda llm: llm.embed([[1, 2]]), "is not a text"),
        (lambda llm: llm.embed({"prompt_token_ids": [45]}), "outside the vocabulary"),
        (lambda llm: llm.embed("w1", pooling_params=[{}]), "give a PoolingParams"),
        (lambda llm: llm.score(["w1", "w2"], ["w3"] * 3), "give one, or one each"),
        (lambda llm: llm.classify("w1"), "cannot classify; use embed"),
        (lambda llm: llm.generate("w1"), "cannot generate text; use embed"),
        (lambda llm: llm.chat([{"role": "user", "content": "w1"}]), "cannot generate text; use embed"),
    ],
)
def test_a_bad_call_is_refused(embedder, call, cause):
    with pytest.raises(FuseplaneError, match=cause):
        call(embedder)


def test_a_model_that_generates_says_how_to_embed(llm):
    with pytest.raises(RequestError, match=r"cannot give embeddings; use generate.*runner=pooling"):
        llm.embed("the cat")


def test_async_llm(bert, expected):
    async def calls(llm):
        (one,) = [output async for output in llm.encode(TEXTS[2], PoolingParams(), "mine")]
        return one, *await asyncio.gather(llm.embed(TEXTS), llm.score(TEXTS[0], TEXTS))

    with AsyncLLM(bert[0]) as llm:
        one, many, scores = asyncio.run(calls(llm))
    assert one.request_id == "mine"
    assert_close([one, *many], expected[[2, *range(len(TEXTS))]])
    assert_close(scores, expected @ expected[:1].T)


def test_the_embeddings_route(ask, embedder):
    outputs = embedder.embed(TEXTS, dimensions=12)
    reply = ask("/v1/embeddings", model="it", input=TEXTS, dimensions=12, user="me")
    parsed = strictly(CreateEmbeddingResponse, reply, besides=("id", "created", "completion_tokens"))
    assert [(one.index, one.embedding) for one in parsed.data] == list(enumerate(data(outputs).tolist()))
    assert parsed.usage.prompt_tokens == parsed.usage.total_tokens == sum(len(one.prompt_token_ids) for one in outputs)
    for options, kind in (({}, "<f4"), ({"embed_dtype": "float16", "endianness": "big"}, ">f2")):
        reply = ask(
            "/v1/embeddings", input=outputs[0].prompt_token_ids, dimensions=12, encoding_format="base64", **options
        )
        assert base64.b64decode(reply["data"][0]["embedding"]) == data(outputs)[0].numpy().astype(kind).tobytes()


def test_the_routes_of_scores_and_labels(ask, cross_encoder):
    scores = [float(run(cross_encoder[1], TEXTS[0], text).sigmoid()) for text in TEXTS]
    for names in (("text_1", "text_2"), ("queries", "documents")):
        reply = ask("/score", True, **dict(zip(names, (TEXTS[0], TEXTS), strict=True)))
        assert [one["score"] for one in reply["data"]] == pytest.approx(scores, abs=1e-5)
    reply = ask("/v1/rerank", True, query=TEXTS[0], documents=[{"text": TEXTS[0]}, *TEXTS[1:]], top_n=3)
    assert reply["results"] == [
        {"index": at, "relevance_score": pytest.approx(scores[at], abs=1e-5), "document": {"text": TEXTS[at]}}
        for at in np.argsort(scores)[::-1][:3]
    ]
    probs = pytest.approx(run(cross_encoder[1], "w1").tolist(), abs=1e-5)
    reply = ask("/classify", True, input="w1", activation=False)
    assert reply["data"] == [{"index": 0, "label": "LABEL_0", "probs": probs, "num_classes": 1}]


@pytest.mark.parametrize(
    ("url", "body", "cause"),
    [
        ("/v1/embeddings", {}, "input is missing"),
        ("/v1/embeddings", {"input": []}, "the prompt is empty"),
        ("/v1/embeddings", {"input": LONG}, "maximum context length"),
        ("/v1/embeddings", {"input": "w1", "dimensions": 0}, "dimensions=0 is invalid"),
        ("/v1/embeddings", {"input": "w1", "dimension": 8}, "did you mean dimensions"),
        ("/v1/embeddings", {"input": "w1", "encoding_format": "bytes"}, "is not supported"),
        ("/v1/embeddings", {"input": "w1", "model": "other"}, "does not exist"),
        ("/v1/embeddings", {"input": ["w1"] * 2049}, "more than 2048 inputs"),
        ("/v1/embeddings", {"input": ["w1"] * 400}, "max-reply-bytes"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "w1"}]}, "send the texts as input"),
        ("/v1/embeddings", {"is_cross": True, "input": "w1"}, "cannot give embeddings; use classify .* or score"),
        ("/v1/rerank", {"query": "w1", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "w1", "documents": ["w2"], "max_tokens_per_doc": 9}, "truncate_prompt_tokens"),
        ("/v1/completions", {"prompt": "w1"}, "cannot generate text; use embed"),
        ("/v1/responses", {"input": "w1"}, "cannot generate text; use embed"),
    ],
)
def test_a_bad_request_is_refused(ask, url, body, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        ask(url, **body)
    assert caught.value.status in (400, 404)


def test_run_batch(command, bert, expected, tmp_path):
    lines = [{"url": "/v1/embeddings", "body": {"input": TEXTS}}, {"input": LONG}, {"query": "w1", "documents": TEXTS}]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command("run-batch", bert[0], "-i", source, "-o", target := tmp_path / "out.jsonl")
    good, long, ranked = (json.loads(line)["response"] for line in target.read_text().splitlines())
    torch.testing.assert_close(torch.tensor([one["embedding"] for one in good["body"]["data"]]), expected)
    assert long["body"]["error"]["code"] == "context_length_exceeded" and len(ranked["body"]["results"]) == len(TEXTS)


@pytest.mark.slow
def test_a_server_answers_openais_client(bert, expected):
    with Served(bert[0], "--runner", "pooling", launcher=[sys.executable, "-m", "fuseplane"]) as server:
        reply = server.client().embeddings.create(model=str(bert[0]), input=TEXTS)  # it asks for base64
        torch.testing.assert_close(torch.tensor([one.embedding for one in reply.data]), expected)
        assert server.ask("/v2/rerank", {"query": TEXTS[3], "documents": TEXTS}).body["results"][0]["index"] == 3
        assert server.ask("/classify", {"input": "w1"}).status == 400
        assert server.wait_until_idle()["prompt_tokens_total"] > reply.usage.prompt_tokens
