"""A model's tokenizer. `tokenizer.json` is used as it is; only a model without one needs transformers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from fuseplane.errors import CheckpointError, RequestError, brief
from fuseplane.loading.files import ModelFiles
from fuseplane.text.chat import ChatPrompt, ChatTemplate, is_batch

# Byte-level vocabularies spell a printable byte as itself, and the others, in order, as the characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))}
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_LONG_TEXT = 4096
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer(ABC):
    def __init__(self, files: ModelFiles, config: dict[str, Any], template: str | None) -> None:
        self._files = files
        self._template = template
        self._config = config
        self._bytes: dict[int, bytes] = {}
        self.special_ids: frozenset[int] = frozenset()
        self._added_ids: frozenset[int] = frozenset()

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str: ...

    @abstractmethod
    def piece(self, token_id: int) -> str | None:
        """The vocabulary's own spelling. None for an id that only pads the model's embedding."""

    def encode(self, text: str, add_special_tokens: bool = True, *, limit: int | None = None) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the prompt has a lone surrogate at character {error.start}, which is not text; remove it"
            ) from None
        return self._encode(text, add_special_tokens)

    def encode_chat(
        self, messages: Any, options: dict[str, Any], *, limit: int | None = None, add_special_tokens: bool = False
    ) -> ChatPrompt:
        text = self.chat_template.render(messages, **options)
        shows_tools = not options.get("tools") or text != self.chat_template.render(
            messages, **options | {"tools": None}
        )
        token_ids = self.encode(text, add_special_tokens, limit=limit)
        return ChatPrompt(text, token_ids, not options.get("continue_final_message"), shows_tools)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text that has already begun. It may be part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def opening_bytes(self, token_id: int) -> bytes:
        """The same for a text's first token, whose leading space SentencePiece drops."""
        data = self.token_bytes(token_id)
        return data[1:] if data.startswith(b" ") and not self.decode([token_id]).startswith(" ") else data

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """Such as `eos_token`, by name."""
        given = (self._files.read_json("special_tokens_map.json") or {}) | self._config
        contents = {name: token.get("content") if isinstance(token, dict) else token for name, token in given.items()}
        return {name: text for name, text in contents.items() if name.endswith("_token") and isinstance(text, str)}

    @property
    def eos_token(self) -> str | None:
        return self.special_tokens.get("eos_token")

    @property
    def eos_token_id(self) -> int | None:
        ids = self._encode(self.eos_token or "", add_special_tokens=False)
        return ids[0] if len(ids) == 1 else None

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._files, self._config, self.special_tokens, self._template)

    def apply_chat_template(self, conversation: Any, tokenize: bool = True, **options: Any) -> str | list[Any]:
        """As transformers' method of this name: a string or token ids, or a list of them for several conversations."""
        if is_batch(conversation):
            return [self.apply_chat_template(one, tokenize, **options) for one in conversation]
        text = self.chat_template.render(conversation, **options)
        return self.encode(text, add_special_tokens=False) if tokenize else text

    @cached_property
    def _anchor(self) -> list[int]:
        return self._encode("a", add_special_tokens=False)

    @cached_property
    def _is_byte_level(self) -> bool:
        pieces = [self.piece(token) or "" for token in self._encode("a b", add_special_tokens=False)]
        return "\u0120" in "".join(pieces)

    def _spell(self, token_id: int) -> bytes:
        if (piece := self.piece(token_id)) is None:
            return b""
        if self._is_byte_level:
            is_plain = token_id in self._added_ids or not _BYTES.keys() >= set(piece)
            return piece.encode() if is_plain else bytes(_BYTES[character] for character in piece)
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self.decode([*self._anchor, token_id])[len(self.decode(self._anchor)) :].encode()


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path, files: ModelFiles, config: dict[str, Any], template: str | None) -> None:
        import tokenizers

        super().__init__(files, config, template)
        try:
            self._inner = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is damaged ({brief(error)}); download it again") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        try:
            self._inner.add_tokens([tokenizers.AddedToken(**fields) for fields in self._added_only_in_config()])
        except (AttributeError, KeyError, TypeError, ValueError):
            raise CheckpointError(
                f"added_tokens_decoder in {files.name}'s tokenizer_config.json is malformed; repair or remove it"
            ) from None
        added = self._inner.get_added_tokens_decoder()
        self._added_ids = frozenset(added)
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

    def _added_only_in_config(self) -> list[dict[str, Any]]:
        """Some fine-tunes list their new tokens there alone. transformers appends them, in the order of their ids."""
        known = {token.content for token in self._inner.get_added_tokens_decoder().values()}
        listed = self._config.get("added_tokens_decoder") or {}
        missing = [listed[key] for key in sorted(listed, key=int) if listed[key]["content"] not in known]
        return [{name: token[name] for name in _TOKEN_FIELDS if name in token} for token in missing]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > _LONG_TEXT:  # only the batch form lets other threads run meanwhile
            return list(self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        return list(self._inner.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._inner.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def piece(self, token_id: int) -> str | None:
        piece: str | None = self._inner.id_to_token(token_id)
        return piece


class TransformersTokenizer(Tokenizer):
    def __init__(self, files: ModelFiles, config: dict[str, Any], template: str | None, trust: bool) -> None:
        from transformers import AutoTokenizer
        from transformers.utils import is_protobuf_available, is_sentencepiece_available

        super().__init__(files, config, template)
        try:
            self._inner = AutoTokenizer.from_pretrained(files.name, trust_remote_code=trust, **files.hub_arguments)
        except Exception as error:
            # transformers takes a SentencePiece model that it cannot read for another format, and blames that.
            if files.find("tokenizer.model") and not (is_sentencepiece_available() and is_protobuf_available()):
                raise CheckpointError(
                    f"{files.name} has only a SentencePiece tokenizer; run `pip install sentencepiece protobuf`"
                ) from None
            raise CheckpointError(
                f"{files.name}'s tokenizer does not load ({brief(error)}); name another with the tokenizer setting"
            ) from None
        self._added_ids = frozenset(self._inner.added_tokens_decoder)
        self.special_ids = frozenset(self._inner.all_special_ids)
        # The tokenizer's class knows those that its files leave out.
        self.special_tokens = self._inner.special_tokens_map | self.special_tokens

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._inner.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def piece(self, token_id: int) -> str | None:
        return self._inner.convert_ids_to_tokens(token_id) if token_id < len(self._inner) else None


def load_tokenizer(files: ModelFiles, template: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
    config = files.read_json("tokenizer_config.json") or {}
    has_own_code = bool(config.get("auto_map"))
    if not (has_own_code and trust_remote_code) and (path := files.find("tokenizer.json")):
        return JsonTokenizer(path, files, config, template)
    if has_own_code and not trust_remote_code:
        raise CheckpointError(
            f"{files.name}'s tokenizer is code that comes with the checkpoint; read it, then set trust_remote_code"
        )
    if not has_own_code and not any(files.find(name) for name in ("tokenizer.model", "vocab.json", "vocab.txt")):
        raise CheckpointError(
            f"{files.name} has no tokenizer; name one with the tokenizer setting, or set skip_tokenizer_init"
        )
    return TransformersTokenizer(files, config, template, trust_remote_code)
