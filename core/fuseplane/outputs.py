"""What a request returns. The names are vLLM's."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # everything, once


@dataclass
class Logprob:
    """A token's score under the model itself: before bias, penalties, temperature and filters."""

    logprob: float
    rank: int
    decoded_token: str | None = None


Logprobs: TypeAlias = dict[int, Logprob]


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None = None  # the stop string or stop token id; None for end-of-text; an error's cause
    hidden_states: list[list[float]] | None = None  # for each token, with `return_hidden_states`
    # For a chat, the fields of the server's message.
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Moments in a request's life, in seconds on `time.monotonic`."""

    arrival_time: float
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int


@dataclass
class PoolingOutput:
    data: Any  # a float32 tensor: an embedding, a value for each label, or one score

    @property
    def embedding(self) -> list[float]:
        return list(self.data.tolist())

    probs = embedding

    @property
    def score(self) -> float:
        return float(self.data)

    @property
    def hidden_size(self) -> int:
        return len(self.data)

    num_classes = hidden_size


@dataclass
class PoolingRequestOutput:
    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


@dataclass
class BeamSearchSequence:
    """One beam. `tokens` and `text` include the prompt; `logprobs` covers the generated tokens."""

    tokens: list[int]
    logprobs: list[Logprobs] = field(default_factory=list)
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | None = None  # an error's cause


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first
