"""A tiny tokenizer in the manner of SentencePiece. It has what byte-level ones lack: a BOS, byte fallback, two ends."""

import json
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

_SPECIAL = ["<unk>", "<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]
_WORDS = ["the", "cat", "sat", "on", "mat", "and", "dog", "ran", "to", "it"]
_MERGES = [(f"▁{word}"[: end + 1], word[end]) for word in _WORDS for end in range(len(word))]
_MERGES = list(dict.fromkeys(_MERGES))
_PIECES = [
    *_SPECIAL,
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *("▁" + string.ascii_letters + string.digits + ".,!?"),
    *(left + right for left, right in _MERGES),
]

TOKEN_IDS = {piece: token_id for token_id, piece in enumerate(_PIECES)}
VOCAB_SIZE = 384  # the last few ids only pad the embedding, as in many real models
BOS, EOS_IDS = 1, (2, 7)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def byte_ids(data):
    return [TOKEN_IDS[f"<0x{byte:02X}>"] for byte in data]


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE(TOKEN_IDS, _MERGES, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
