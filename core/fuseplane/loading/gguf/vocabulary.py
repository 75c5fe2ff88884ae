"""A GGUF file's tokenizer, chat templates and end tokens."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from fuseplane.errors import CheckpointError
from fuseplane.loading.gguf.pre_tokenizers import RULES

_SPACE = "▁"
_ADDED = {TokenType.UNKNOWN.value: True, TokenType.CONTROL.value: True, TokenType.USER_DEFINED.value: False}  # special
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# GGUF keeps one of a model's end tokens, or at most three. As in llama.cpp, the others are known by their spelling.
_ENDS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>"}
_ENDS |= {"<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|observation|>", "[EOS]", "[EOT]", "[e~["}
_ENDS |= {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"}
_CONTROL = re.compile(r"<\|\w+\|>|<(start|end)_of_turn>")
_REMEDY = "name the original model with the tokenizer setting"


class Vocabulary:
    def __init__(self, name: str, metadata: Mapping[str, Any]) -> None:
        self._name, self._metadata = name, metadata

    def end_ids(self) -> list[int]:
        added = {self._tokens[token_id]: token_id for token_id in self._added}
        ends = _ENDS & added.keys()
        if ends & {"<|call|>", "<|calls|>"}:  # in Harmony, <|end|> closes only one message of a turn
            ends.discard("<|end|>")
        named = (self._get(f"{kind}_token_id") for kind in ("eos", "eot", "eom"))
        return sorted({*(added[token] for token in ends), *(one for one in named if one is not None)})

    def settings(self) -> dict[str, Any]:
        """As in `tokenizer_config.json`."""
        prefix = "tokenizer.chat_template"
        templates = [
            {"name": key.removeprefix(prefix)[1:] or "default", "template": value}
            for key, value in self._metadata.items()
            if key == prefix or key.startswith(f"{prefix}.")
        ]
        named = {name: token for name, kind in _NAMED.items() if (token := self._named(kind))}
        return named | {"chat_template": templates}

    def tokenizer(self) -> Tokenizer:
        kind, rule = self._get("model"), RULES.get(self._get("pre"))
        if kind in ("llama", "gemma4") or (kind == "gpt2" and self._get("pre") == "gemma4"):
            tokenizer, adds_bos = self._sentencepiece(self._get("add_space_prefix", kind == "llama")), True
        elif kind == "gpt2" and rule:
            tokenizer = Tokenizer(models.BPE(self._ids(), self._merges(), ignore_merges=rule.takes_whole_words))
            splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            tokenizer.normalizer = normalizers.NFC() if rule.composes else None
            tokenizer.pre_tokenizer, tokenizer.decoder = (
                pre_tokenizers.Sequence([*splits, as_bytes]),
                decoders.ByteLevel(),
            )
            adds_bos = rule.adds_bos
        else:
            what = f"pre-tokenizer {self._get('pre')!r:.40}" if kind == "gpt2" else f"tokenizer {kind!r:.40}"
            raise CheckpointError(f"{self._name} has the {what}, which is not supported; {_REMEDY}")
        # Phi-3's control tokens take the white space after them, which GGUF does not record.
        strips = kind == "llama" and self._metadata.get("general.architecture") == "phi3"
        added = []
        for token_id, is_special in self._added.items():
            token = self._tokens[token_id]
            rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=is_special, normalized=False, rstrip=rstrip))
        tokenizer.add_tokens(added)
        self._surround(tokenizer, adds_bos)
        return tokenizer

    def _sentencepiece(self, adds_space: bool) -> Tokenizer:
        ids = self._ids()
        merges = self._merges() if self._get("model") != "llama" else self._merges_by_score(ids)
        unknown = self._named("unknown")
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        spaces = [normalizers.Prepend(_SPACE)] * adds_space + [normalizers.Replace(" ", _SPACE)]
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.normalizer = normalizers.Sequence(spaces)
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * adds_space)
        return tokenizer

    def _merges_by_score(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins any two neighbours that make a piece, and the piece of the highest score first."""
        scores, tokens, added = self._get("scores") or [0] * len(self._tokens), self._tokens, self._added
        best_first = sorted(range(len(tokens)), key=scores.__getitem__, reverse=True)
        pieces = [tokens[token_id] for token_id in best_first if not added.get(token_id)]
        return [
            (piece[:cut], piece[cut:])
            for piece in pieces
            for cut in range(1, len(piece))
            if piece[cut:] in ids and piece[:cut] in ids
        ]

    def _merges(self) -> list[tuple[str, str]]:
        return [tuple(merge.split(" ", 1)) for merge in self._metadata["tokenizer.ggml.merges"]]

    def _surround(self, tokenizer: Tokenizer, adds_bos: bool) -> None:
        wanted = {"bos": self._get("add_bos_token", adds_bos), "eos": self._get("add_eos_token", False)}
        ends = {kind: self._get(f"{kind}_token_id") for kind in wanted if wanted[kind] and self._named(kind)}
        special = [{"id": kind, "ids": [one], "tokens": [self._tokens[one]]} for kind, one in ends.items()]
        template = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in ends]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=special)

    def _ids(self) -> dict[str, int]:
        return dict(zip(self._tokens, range(len(self._tokens)), strict=True))

    def _named(self, kind: str) -> str | None:
        token_id = self._get(f"{kind}_token_id", -1)
        return self._tokens[token_id] if 0 <= token_id < len(self._tokens) else None

    @cached_property
    def _tokens(self) -> list[str]:
        """Without those at the end that only pad the embedding."""
        tokens, kinds = list(self._get("tokens", ())), self._get("token_type")
        while kinds and tokens and kinds[len(tokens) - 1] == TokenType.UNUSED:
            tokens.pop()
        return tokens

    @cached_property
    def _added(self) -> dict[int, bool]:
        """The tokens that are found in a text before it is divided, and whether each is special."""
        # Some converters mark control tokens as ordinary ones, which no text would then give.
        marked = {token_id: True for token_id, token in enumerate(self._tokens) if _CONTROL.fullmatch(token)}
        kinds = enumerate(self._get("token_type", ()))
        return marked | {token_id: _ADDED[kind] for token_id, kind in kinds if kind in _ADDED}

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)
