"""Tiny encoders and folders of sentence-transformers, and what transformers makes of them."""

import json
import random

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support.models import lively_model

WORDS = [f"w{number}" for number in range(40)]
_VOCABULARY = {token: index for index, token in enumerate(["[CLS]", "[PAD]", "[SEP]", "[UNK]", "query", *WORDS])}
_SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"vocab_size": len(_VOCABULARY), "max_position_embeddings": 200, "pad_token_id": 1}


def texts_of(*lengths, seed=0):
    pick = random.Random(seed).choices
    return [" ".join(pick(WORDS, k=length)) for length in lengths]


TEXTS = texts_of(5, 0, 150, 14, 1, 31, 70)


def word_tokenizer(max_length=None, side="right"):
    tokenizer = Tokenizer(models.WordLevel(_VOCABULARY, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    if max_length:
        tokenizer.enable_truncation(max_length, direction=side)
    return tokenizer


def save(folder, class_name, **changes):
    """Gives transformers' model."""
    kind = getattr(transformers, class_name)
    model = lively_model(kind.config_class(**_SIZES | changes), model_class=kind)
    model.save_pretrained(folder)
    word_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return model


def add_modules(folder, *modules, **settings):
    """Each module is its class, its config, and any weights."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, *weights) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (own := folder / listed[-1]["path"]).mkdir(exist_ok=True)
        (own / "config.json").write_text(json.dumps(config))
        for tensors in weights:
            save_file(tensors, own / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    first = {name: settings.pop(name) for name in ("max_seq_length", "do_lower_case") if name in settings}
    (folder / "sentence_bert_config.json").write_text(json.dumps(first))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))


@torch.no_grad()
def run(model, *texts):
    """transformers' output for one text or one pair, alone."""
    found = word_tokenizer().encode(*texts)
    types = (
        {"token_type_ids": torch.tensor([found.type_ids])} if getattr(model.config, "type_vocab_size", 1) > 1 else {}
    )
    return model(torch.tensor([found.ids]), **types)[0][0]


POOLS = {
    "CLS": lambda rows: rows[0],
    "MEAN": lambda rows: rows.mean(0),
    "MAX": lambda rows: rows.amax(0),
    "LAST": lambda rows: rows[-1],
}


def embeddings(model, texts, pooling_type, normalize=True):
    vectors = torch.stack([POOLS[pooling_type](run(model.base_model, text)) for text in texts])
    return torch.nn.functional.normalize(vectors) if normalize else vectors


def data(outputs):
    return torch.stack([output.outputs.data for output in outputs])


def assert_close(outputs, expected, tolerance=2e-5):
    torch.testing.assert_close(data(outputs), expected, atol=tolerance, rtol=tolerance)
