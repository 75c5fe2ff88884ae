"""Tokenizers from GGUF, against the ids that the original tokenizers gave for llama.cpp's test texts."""

import unicodedata

import pytest
from tokenizers import pre_tokenizers

from fuseplane.loading.gguf.header import read_header
from fuseplane.loading.gguf.pre_tokenizers import RULES
from fuseplane.loading.gguf.vocabulary import Vocabulary
from support.real_templates import published_folder

ENDS = {
    "deepseek-llm": 1,
    "gemma-4": 3,
    "llama-bpe": 2,
    "llama-spm": 1,
    "phi-3": 2,
    "qwen2": 2,
    "qwen35": 2,
    "starcoder": 1,
}
BREAK = "\n__ggml_vocab_test__\n"
TEXT = "I'LL say camelCase 12345 中文字a e\u0301!\n\n  x"
# No published file has these, so the words are worked out from their tokenizers' patterns.
WORDS = {
    "tekken": "I|'LL| say| camel|Case| |1|2|3|4|5| 中文字a| e\u0301|!\n\n| | x",
    "gpt-4o": "I'LL| say| camel|Case| |123|45| 中文字a| e\u0301|!\n\n| | x",
    "kimi-k2": "I'LL| say| camel|Case| |123|45| |中文字|a| e\u0301|!\n\n| | x",
    "deepseek-v3": "I|'LL| say| camelCase| |123|45| |中文字|a| e\u0301|!\n\n| | x",
    "glm4": "I|'LL| say| camelCase| |123|45| 中文字a| e|\u0301!\n\n| | x",
    "seed-coder": "I|'LL| say| camelCase| |1|2|3|4|5| 中文字a| e|\u0301!|\n\n| | x",
}


def vocabulary(**values):
    return Vocabulary("a file", {f"tokenizer.ggml.{key}": value for key, value in values.items()})


@pytest.mark.slow
@pytest.mark.parametrize("name", ENDS)
def test_published_vocabularies(name):
    path = published_folder() / f"ggml-vocab-{name}.gguf"
    own = Vocabulary(name, read_header(path, None).metadata)
    tokenizer = own.tokenizer()
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(BREAK).split(BREAK)
    assert len(texts) > 40 and len(own.end_ids()) == ENDS[name]
    for text, line in zip(texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):  # llama.cpp leaves out Qwen's normalising
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            assert (ids, tokenizer.decode(ids)) == (list(map(int, line.split())), text)


@pytest.mark.parametrize("name", RULES)
def test_every_rule_keeps_the_text(name):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|begin|>", "[PAD257]"]
    given = {"tokens": tokens, "merges": [], "token_type": [1] * 256 + [3, 5], "bos_token_id": 256}
    tokenizer = vocabulary(model="gpt2", pre=name, **given).tokenizer()
    ids = tokenizer.encode(TEXT).ids
    assert tokenizer.decode(ids) == (unicodedata.normalize("NFC", TEXT) if RULES[name].composes else TEXT)
    assert (ids[0] == 256) == RULES[name].adds_bos and tokenizer.id_to_token(257) is None
    if name in WORDS:
        words = (TEXT[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(TEXT))
        assert "|".join(words) == WORDS[name]


def test_a_harmony_turn_goes_on_after_the_end_of_a_message():
    tokens = ["a", "<|end|>", "<|return|>", "<|call|>"]
    assert vocabulary(tokens=tokens, token_type=[1, 3, 3, 3], eos_token_id=2).end_ids() == [2, 3]
