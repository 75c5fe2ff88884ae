"""What an engine takes and gives. It is all plain data, so that the engine can be in another process."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from fuseplane.config import EngineSettings
from fuseplane.engine.token_filter import TokenFilter
from fuseplane.errors import RequestError
from fuseplane.outputs import FinishReason, Logprobs
from fuseplane.sampling_params import SamplingParams


class EngineInfo(NamedTuple):
    settings: EngineSettings  # with the level's and the platform's values
    max_context: int
    cache_tokens: int  # of the longest sequence that the cache can hold
    step_sizes: list[int]  # the shortest step of each token range


class TokenGrammar(NamedTuple):
    """A grammar at its start. Only its definition crosses to another process, which compiles it again."""

    definition: str
    matcher: Any = None  # llguidance's. Requests share it, so each completion works on a copy
    first_mask: bytes = b""


@dataclass(frozen=True)
class Suppression:
    """The tokens that a model's `generation_config.json` forbids."""

    always: frozenset[int] = frozenset()
    first: frozenset[int] = frozenset()  # as the output's first token
    bad_words: tuple[tuple[int, ...], ...] = ()  # each of several tokens: the last may not follow the others

    def __len__(self) -> int:
        """The most tokens that it bans."""
        return len(self.always) + len(self.first) + len(self.bad_words)

    def after(self, token_ids: Sequence[int], is_first: bool) -> frozenset[int]:
        """The tokens that may not come next, besides those that never may."""
        endings = (word[-1] for word in self.bad_words if tuple(token_ids[1 - len(word) :]) == word[:-1])
        return frozenset(endings) | self.first if is_first else frozenset(endings)


class LoraFile(NamedTuple):
    """A checked copy of a LoRA adapter, on the engine's machine."""

    name: str
    path: str
    key: str  # it differs if the name or the weights do


@dataclass
class NewRequest:
    """It has passed every check."""

    number: int  # by which the engine knows it
    prompt_token_ids: list[int]
    params: SamplingParams  # with the model's defaults filled in
    max_tokens: int  # within the context and the cache
    seed: int
    stop_ids: Set[int]  # the end-of-text tokens, unless they are ignored, and stop_token_ids
    suppression: Suppression
    arrival_time: float = 0.0
    grammar: TokenGrammar | None = None
    token_filter: TokenFilter | None = None
    priority: int = 0  # the lower, the more urgent
    cache_salt: str | None = None
    lora: LoraFile | None = None
    token_type_ids: list[int] | None = None  # for an encoder's pair of texts; otherwise all are 0
    keeps_blocks: bool = False  # after it finishes, until it is aborted, so that other requests can fork from it
    parent: int | None = None  # a finished request that keeps its blocks, and which this prompt continues
    replica: int | None = None  # with data parallelism: the one that it asks for, and then the one that it was sent to


class Prefill(NamedTuple):
    """A request's prompt has been computed."""

    scheduled_time: float
    num_cached_tokens: int
    logprobs: list[Logprobs]  # from the prompt's second token


class Update(NamedTuple):
    """What a completion has gained in one step."""

    number: int
    completion: int
    token_ids: list[int]
    finish_reason: FinishReason | None
    error: RequestError | None = None
    prefill: Prefill | None = None  # with a request's first token
    logprobs: list[Logprobs] | None = None
    hidden_states: list[list[float]] | None = None
    pooled: Any = None  # a pooling model's float32 array, which is its only output
