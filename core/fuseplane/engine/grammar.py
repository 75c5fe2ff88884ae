"""Compiling structured outputs' constraints with llguidance, which is imported on first use."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseplane.engine import grammar_trial
from fuseplane.errors import RequestError, brief
from fuseplane.sampling_params import StructuredOutputsParams
from fuseplane.text.schema import MAX_GRAMMAR_BYTES, schema_text
from fuseplane.text.tokenizer import Tokenizer

_NUM_KEPT = 32
_NAMES = {"json": "JSON schema", "choice": "list of choices"}


@dataclass(frozen=True)
class Grammar:
    """A constraint at its start. Requests share it, so each completion works on a copy of the matcher."""

    matcher: Any
    first_mask: bytes
    bans: NDArray[np.float32]  # an edit that bans, for each token of the vocabulary


class Grammars:
    """One engine's compiler, with the latest results. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self._vocab_size = vocab_size
        vocabulary = _ModelVocabulary(tokenizer, vocab_size, eos_token_ids)
        self._special_tokens = [tokenizer.token_text(token) for token in vocabulary.special_token_ids[:-1]]
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary))
        self._bans = np.tile(np.array([-np.inf, 1, 0], np.float32), (vocab_size, 1))
        self._kept: dict[tuple[str, str], Grammar | str] = {}  # or why it was refused
        self._lock = threading.Lock()

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        source = kind, text = _source(params)
        name = _NAMES.get(kind, kind)
        if (size := len(text.encode(errors="replace"))) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"the {name} has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}; shorten it")
        with self._lock:
            grammar = self._kept.get(source)
        try:
            grammar = grammar or self._compile(kind, text, name)
        except RequestError as error:
            grammar = str(error)
        with self._lock:
            self._kept.pop(source, None)
            self._kept[source] = grammar
            if len(self._kept) > _NUM_KEPT:
                del self._kept[next(iter(self._kept))]
        if isinstance(grammar, str):
            raise RequestError(grammar)
        return grammar

    def _compile(self, kind: Any, text: str, name: str) -> Grammar:
        from llguidance import grammar_from

        try:
            definition = _any_of(json.loads(text)) if kind == "choice" else grammar_from(kind, text)
        except ValueError as error:
            raise RequestError(f"the {name} is invalid ({brief(error)[:200]}); correct it") from None
        problem = "" if kind == "choice" else self._try(definition, name)
        if not problem:
            matcher = grammar_trial.start_matcher(self._tokenizer, definition)
            mask = matcher.compute_bitmask()
            problem = matcher.get_error()
        if problem:
            raise RequestError(f"the {name} is invalid or unsupported ({explain(problem)}); correct it")
        if not allowed_tokens(mask, self._vocab_size).any():
            raise RequestError(f"the {name} allows only an empty output; correct it")
        return Grammar(matcher, mask, self._bans)

    def _try(self, definition: str, name: str) -> str:
        """llguidance's complaint, if it has one."""
        given = json.dumps([list(map(str, sys.path)), definition, self._special_tokens, self._vocab_size])
        command = [sys.executable, "-I", "-S", grammar_trial.__file__]
        # In a session of its own, a Ctrl-C that is meant for the engine is not taken for the grammar's fault.
        trial = subprocess.run(command, input=given, capture_output=True, text=True, start_new_session=True)
        if trial.returncode or not trial.stdout:
            raise RequestError(
                f"the {name} is too deep, or takes over {grammar_trial.CPU_SECONDS} seconds to compile; simplify it"
            )
        return str(json.loads(trial.stdout))


def allowed_tokens(mask: bytes, vocab_size: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(mask, np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


def explain(problem: str) -> str:
    """The cause in one of llguidance's errors, which have several lines."""
    if problem.startswith("NoExtension"):
        return "no text can satisfy it"
    cause = re.search(r"^error: (.*)", problem, re.MULTILINE)
    return (cause[1] if cause else problem.partition("\n")[0].partition(". Enable")[0])[:200]


def _source(params: StructuredOutputsParams) -> tuple[str, str]:
    """The kind, as llguidance names it, and the text."""
    if params.choice is not None:
        return "choice", json.dumps(params.choice, ensure_ascii=False)
    if params.regex is not None:
        return "regex", params.regex
    if params.grammar is not None:
        return "grammar", params.grammar
    return "json", schema_text({"type": "object"} if params.json_object else params.json)


def _any_of(choices: list[str]) -> str:
    """One terminal, because a rule may have only 2,000 alternatives."""
    from llguidance import LLMatcher

    literals = " | ".join(json.dumps(choice, ensure_ascii=False).replace("\x7f", r"\u007f") for choice in choices)
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {literals}")


class _ModelVocabulary(grammar_trial.Vocabulary):
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> None:
        tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        special = {token for token in tokenizer.special_ids | eos_token_ids if token < vocab_size and tokens[token]}
        super().__init__(tokens, sorted(special))
        self._tokenizer = tokenizer
        self._ids = {data: token for token, data in enumerate(tokens) if token not in special}
        self._plain = frozenset(range(vocab_size)) - special
        self._longest = max(map(len, tokens))

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for text that the grammar forces: the tokenizer's own, if they spell exactly that."""
        token_ids = self._tokenizer.encode(data.decode(errors="replace"), add_special_tokens=False)
        if self._plain.issuperset(token_ids) and b"".join(self.tokens[token] for token in token_ids) == data:
            return token_ids
        # It has added a leading space, normalised a character, or read a special token's name.
        token_ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            if (end := next((end for end in ends if data[start:end] in self._ids), None)) is None:
                break
            token_ids.append(self._ids[data[start:end]])
            start = end
        return token_ids
