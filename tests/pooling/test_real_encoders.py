"""Published models against transformers, which is all that sentence-transformers runs before it pools."""

import pytest
import torch
import transformers

from support.pooling import assert_close

pytestmark = pytest.mark.slow
TEXTS = ["How many people live in Berlin?", "", "  Grüße aus 東京! 🙂\n", "Berlin has 3,520,031 inhabitants. " * 90]


@pytest.mark.parametrize(
    ("name", "length", "normalizes"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 256, True),
        ("intfloat/e5-small-v2", 512, True),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128, False),
    ],
)
@torch.no_grad()
def test_embeddings(make_llm, name, length, normalizes):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    inputs = (tokenizer(text, truncation=True, max_length=length, return_tensors="pt") for text in TEXTS)
    expected = torch.cat([model(**one).last_hidden_state.mean(1) for one in inputs])
    expected = torch.nn.functional.normalize(expected) if normalizes else expected
    assert_close(make_llm(name).embed(TEXTS, truncate_prompt_tokens=-1), expected)


@torch.no_grad()
def test_scores(make_llm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := "cross-encoder/ms-marco-MiniLM-L6-v2")
    inputs = tokenizer(TEXTS[:1] * len(TEXTS), TEXTS, truncation=True, padding=True, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits
    assert_close(make_llm(name).score(TEXTS[0], TEXTS, truncate_prompt_tokens=-1), expected)
