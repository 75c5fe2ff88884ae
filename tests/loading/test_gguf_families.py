"""Each family's GGUF file, as llama.cpp's converter wrote it, against transformers on the original."""

import pytest

from support.gguf_families import CONVERTED, extract, original
from support.logits import SMALL, assert_logits_close, engine_logits, random_ids, transformers_logits
from support.tokenizer import TOKEN_IDS

IDS = random_ids(45, vocab_size=len(TOKEN_IDS))
SAMPLE = ("llama", "deepseek_v3", "gemma4_moe", "qwen3_5")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return extract(tmp_path_factory.mktemp("converted"))


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=() if one in SAMPLE else pytest.mark.slow) for one in CONVERTED]
)
def test_logits_match_the_original(make_llm, converted, name):
    llm = make_llm(converted / f"{name}.gguf", **SMALL)
    logits, expected = engine_logits(llm, IDS, num_decoded=3), transformers_logits(original(name), IDS)
    assert_logits_close(logits, expected[:, : logits.shape[1]])  # Gemma's converter drops the rows that only pad
