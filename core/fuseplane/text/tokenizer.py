"""A model's tokenizer, which gives the token ids that transformers does."""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

from fuseplane.errors import RequestError
from fuseplane.loading.folder import ModelFiles
from fuseplane.text import tokenizer_files
from fuseplane.text.chat import ChatPrompt, ChatTemplate, is_batch
from fuseplane.text.control_tokens import ControlTokens, Escaper, is_markup_of
from fuseplane.text.messages import read_messages, text_of
from fuseplane.text.segments import SegmentCache

# Byte-level vocabularies spell a printable byte as itself, and the others, in order, as the characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))}
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_LONG_TEXT = 4096
_CHUNK = 1 << 16  # characters that are counted at a time
_CHARACTERS_PER_TOKEN = 8  # about twice as many as in prose
_CUT_TOKENS = 128  # more than cutting a text in two can add, apart from the bytes of an added token


class Tokenizer:
    """One that the tokenizers library runs alone."""

    def __init__(self, inner: Any, special_tokens: dict[str, str], template: Callable[[], ChatTemplate]) -> None:
        self._inner = inner
        self._load_template = template
        self._secret = secrets.token_hex(16)
        self._renamed = lru_cache(16)(self._rename)
        self._control_tokens = lru_cache(16)(self._find_control_tokens)
        self._segments: SegmentCache | None = SegmentCache(partial(self._encode, add_special_tokens=False), self._added)
        self.token_bytes = cache(self._token_bytes)
        self.default_chat_options: dict[str, Any] = {}  # for the chat template, where a call gives no value
        self.joins_text_parts = False  # of each message, even for a template that reads lists of them
        self.special_tokens = special_tokens  # such as `eos_token`, by name
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)

    def piece(self, token_id: int) -> str | None:
        """The vocabulary's own spelling. None for an id that only pads the model's embedding."""
        return self._inner.id_to_token(token_id)

    def encode(self, text: str, add_special_tokens: bool = True, *, limit: int | None = None) -> list[int]:
        """A text with far more tokens than `limit`, the context's length, is refused before it is tokenised whole."""
        self.check(text, limit)
        return self._encode(text, add_special_tokens)

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        """Texts that have passed `check`, on several threads, and with no tokens added."""
        return [one.ids for one in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def frame(self, num_texts: int) -> list[tuple[int | None, int]]:
        """The tokens that it puts around one text or a pair, with None for each text. Each comes with its type id."""
        frame, found = [], zip(*self._encode_texts(["a"] * num_texts), strict=True)
        for token, kind, is_added in found:
            frame.append((token if is_added else None, kind))
            for _ in () if is_added else self._anchor[1:]:
                next(found)
        return frame

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._inner.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def encode_chat(
        self,
        messages: Any,
        options: dict[str, Any],
        *,
        limit: int | None = None,
        add_special_tokens: bool = False,
        may_hide_tools: bool = False,
        markup: Mapping[str, str] | None = None,
        cache_salt: str | None = None,
    ) -> ChatPrompt:
        """Control tokens that are typed in the input, other than in the assistant's messages, stay text.

        `markup` has texts that count as the template's own, by the words that stand in for them in the messages.
        With a `cache_salt`, messages that have been tokenised under that salt are not tokenised again.
        """
        if self.joins_text_parts:
            messages = [one | {"content": text_of(one)} if "content" in one else one for one in read_messages(messages)]
        defaults = {name: value for name, value in self.default_chat_options.items() if options.get(name) is None}
        chat = self.chat_template.prepare(messages, **options | defaults)
        chat = replace(chat, markup=markup or {})
        control = self._control_tokens(chat.source + "".join(chat.markup.values()))
        escaper = Escaper(control, repr(chat))
        escaped = chat.with_input(escaper.escape)
        chat = escaped if escaper.has_typed_tokens else chat
        text = chat.render()
        self.check(escaper.unescape(text), limit)
        for option in ("documents",) if may_hide_tools else ("documents", "tools"):
            chat.require_shown(option, text)
        shows_tools = not may_hide_tools or chat.shows("tools", text)
        # Text and the template's own control tokens, in turn.
        pieces = control.pattern.split(escaped.render() if escaper.is_used and chat is not escaped else text)
        own = pieces[1::2]
        token_ids = None if escaper.has_typed_tokens else self._encode_with_only(text, own, control, cache_salt)
        if token_ids is None:
            pieces[::2] = map(escaper.unescape, pieces[::2])
            text, token_ids = "".join(pieces), self._encode_pieces(pieces, control)
        if add_special_tokens:
            around = self._encode("a", add_special_tokens=True)
            start = around.index(self._anchor[0])
            token_ids = [*around[:start], *token_ids, *around[start + len(self._anchor) :]]
        return ChatPrompt(text, token_ids, not options.get("continue_final_message"), shows_tools)

    def opening_bytes(self, token_id: int) -> bytes:
        """`token_bytes` for a text's first token, whose leading space SentencePiece drops."""
        data = self.token_bytes(token_id)
        return data[1:] if data.startswith(b" ") and not self.decode([token_id]).startswith(" ") else data

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    @property
    def eos_token(self) -> str | None:
        return self.special_tokens.get("eos_token")

    @property
    def eos_token_id(self) -> int | None:
        return self._token_id(self.eos_token) if self.eos_token else None

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {token.content: token_id for token_id, token in self._added.items()}

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return self._load_template()

    def apply_chat_template(self, conversation: Any, tokenize: bool = True, **options: Any) -> str | list[Any]:
        """As transformers' method of this name: a string or token ids, or a list of them for several conversations."""
        if is_batch(conversation):
            return [self.apply_chat_template(one, tokenize, **options) for one in conversation]
        prompt = self.encode_chat(conversation, options)
        return prompt.token_ids if tokenize else prompt.text

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return _run(self._inner, text, add_special_tokens)

    def _encode_texts(self, texts: list[str]) -> tuple[list[int], ...]:
        found = self._inner.encode(*texts)
        return found.ids, found.type_ids, found.special_tokens_mask

    def _token_id(self, piece: str) -> int | None:
        return self._inner.token_to_id(piece)

    @cached_property
    def _added(self) -> Mapping[int, Any]:
        """The tokenizers library's `AddedToken`s, by id."""
        return self._inner.get_added_tokens_decoder()

    def check(self, text: str, limit: int | None) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the prompt has a lone surrogate at character {error.start}, which is not text; remove it"
            ) from None
        if limit is not None and len(text) > max(_CHUNK, _CHARACTERS_PER_TOKEN * limit) and self._exceeds(text, limit):
            raise RequestError(
                f"the prompt has more tokens than this model's maximum context length of {limit}; "
                "shorten it, or raise max_model_len"
            )

    def _exceeds(self, text: str, limit: int) -> bool:
        """Counts a chunk at a time, and always too few, because one token may stand for any length of text."""
        slack = _CUT_TOKENS + max((len(token.content.encode()) for token in self._added.values()), default=0)
        swallows_spaces = any(token.lstrip or token.rstrip for token in self._added.values())
        count = start = 0
        while start < len(text) and count <= limit:
            space = text.rfind(" ", start + _CHUNK // 2, start + _CHUNK)
            chunk = text[start : space if space >= 0 else start + _CHUNK]
            found = len(self._encode(chunk.strip() if swallows_spaces else chunk, add_special_tokens=False))
            # A cut inside a word can shift all its tokens, as when digits are taken in threes.
            count += max(found - slack, 0) // (4 if start and chunk[0] != " " else 1)
            start += len(chunk)
        return count > limit

    def _encode_with_only(
        self, text: str, own: list[str], control: ControlTokens, salt: str | None
    ) -> list[int] | None:
        """The usual ids, unless the template or the normaliser has made other control tokens than these."""
        if control.pattern.findall(text) != own:
            return None
        if salt is not None and self._segments:
            token_ids = self._segments.encode(text, control.pattern, salt)
        else:
            token_ids = self._encode(text, add_special_tokens=False)
        found = Counter(filter(control.never_typed.__contains__, token_ids))
        unexpected = found - Counter(control.ids[token] for token in own)
        return token_ids if control.never_typed.isdisjoint(unexpected) else None

    def _encode_pieces(self, pieces: list[str], control: ControlTokens) -> list[int]:
        """The pieces are text, which gives no control token, and control tokens, in turn.

        They are tokenised in one pass, so that spaces at the start of a text and beside a token are treated as usual.
        """
        renamed, true_ids = self._renamed(control)
        text = "".join(self._alias(piece) if place % 2 else piece for place, piece in enumerate(pieces))
        token_ids = []
        for token in _run(renamed, text, add_special_tokens=False):
            token_ids += [true_ids[token]] if token in true_ids else self._as_text(token, control)
        return token_ids

    def _rename(self, control: ControlTokens) -> tuple[Any, dict[Any, int]]:
        """A tokenizer with the same vocabulary, whose control tokens have secret names, and its added tokens' ids."""
        from tokenizers import AddedToken, Tokenizer

        renamed = Tokenizer(self._inner.model)
        renamed.normalizer, renamed.pre_tokenizer = self._inner.normalizer, self._inner.pre_tokenizer
        tokens = {
            token_id: AddedToken(self._alias(token.content), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if token.content in control.ids
            else token
            for token_id, token in self._added.items()
        }
        # New tokens are numbered from the vocabulary's size, which is below its last id if it has gaps.
        vocabulary = renamed.get_vocab()
        renamed.add_tokens([self._alias(f" {gap}") for gap in range(len(vocabulary), max(vocabulary.values()) + 1)])
        renamed.add_tokens(list(tokens.values()))
        return renamed, {renamed.token_to_id(token.content): token_id for token_id, token in tokens.items()}

    def _alias(self, token: str) -> str:
        return f"{self._secret}{token}{self._secret}"

    def _as_text(self, token_id: int, control: ControlTokens) -> list[int]:
        """The vocabulary proper may hold a control token too. That one is spelt a character at a time."""
        if token_id not in control.never_typed:
            return [token_id]
        token_ids = []
        for character in self._added[token_id].content:
            own = self._token_id(character) if character.isascii() else None
            token_ids += self._encode(character, add_special_tokens=False) if own is None else [own]
        return token_ids

    def _find_control_tokens(self, source: str) -> ControlTokens:
        special = self.special_ids | {self._token_id(token) for token in self.special_tokens.values()}
        ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.content.strip() and (token_id in special or is_markup_of(source, token.content))
        }
        return ControlTokens(ids, self.special_tokens.get("unk_token", ""))

    @cached_property
    def _anchor(self) -> list[int]:
        return self._encode("a", add_special_tokens=False)

    @cached_property
    def _is_byte_level(self) -> bool:
        pieces = [self.piece(token) or "" for token in self._encode("a b", add_special_tokens=False)]
        return "\u0120" in "".join(pieces)

    def _token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text that has already begun. It may be part of a character."""
        if (piece := self.piece(token_id)) is None:
            return b""
        if self._is_byte_level:
            is_plain = token_id in self._added or not _BYTES.keys() >= set(piece)
            return piece.encode() if is_plain else bytes(_BYTES[character] for character in piece)
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self.decode([*self._anchor, token_id])[len(self.decode(self._anchor)) :].encode()


class TransformersTokenizer(Tokenizer):
    """One whose class does some of the work in Python."""

    def __init__(self, inner: Any, *common: Any) -> None:
        self._added = inner.added_tokens_decoder
        super().__init__(inner, *common)
        self._segments = None  # its class may read across an added token
        self._backend = Tokenizer(inner.backend_tokenizer, *common) if inner.is_fast else None
        self.special_ids |= frozenset(inner.all_special_ids)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return [self._encode(text, add_special_tokens=False) for text in texts]

    def _encode_texts(self, texts: list[str]) -> tuple[list[int], ...]:
        found = self._inner(*texts, return_token_type_ids=True, return_special_tokens_mask=True)
        return found["input_ids"], found["token_type_ids"], found["special_tokens_mask"]

    def _token_id(self, piece: str) -> int | None:
        token_id: int | None = self._inner.convert_tokens_to_ids(piece)
        return token_id if token_id is not None and self.piece(token_id) == piece else None

    def piece(self, token_id: int) -> str | None:
        exists = token_id in self._added or token_id < len(self._inner)
        return self._inner.convert_ids_to_tokens(token_id) if exists else None

    def _encode_pieces(self, pieces: list[str], control: ControlTokens) -> list[int]:
        if self._backend:
            return self._backend._encode_pieces(pieces, control)
        token_ids = []
        for place, piece in enumerate(pieces):
            if place % 2:
                token_ids.append(control.ids[piece])
            else:
                for token in self._encode(piece, add_special_tokens=False):
                    token_ids += self._as_text(token, control)
        return token_ids


def load_tokenizer(files: ModelFiles, template: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
    config = files.read_json("tokenizer_config.json") or {}
    inner, is_native, special_tokens = tokenizer_files.load(files, config, trust_remote_code)
    kind = Tokenizer if is_native else TransformersTokenizer
    return kind(inner, special_tokens, partial(ChatTemplate, files, config, special_tokens, template))


def _run(native: Any, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) > _LONG_TEXT:  # only the batch form lets other threads run meanwhile
        return list(native.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
    return list(native.encode(text, add_special_tokens=add_special_tokens).ids)
