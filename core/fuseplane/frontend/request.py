"""A request and its completions: the text that they have produced, and their outputs."""

import time
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from fuseplane.engine.messages import NewRequest, Update
from fuseplane.errors import RequestError
from fuseplane.outputs import CompletionOutput, FinishReason, Logprobs, RequestMetrics, RequestOutput
from fuseplane.structured.grammar import Grammar
from fuseplane.text.stream import TextStream
from fuseplane.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from fuseplane.frontend.lora import LoadedLora
    from fuseplane.parsing.parser import Reading


class Mark(NamedTuple):
    """How far a completion had come at the end of a step."""

    num_tokens: int = 0
    num_pieces: int = 0
    cumulative_logprob: float = 0.0
    finish_reason: FinishReason | None = None


class Progress(NamedTuple):
    marks: tuple[Mark, ...] = ()
    finished: bool = False


@dataclass(eq=False)
class Request:
    """A request that has passed every check. The engine knows it by its number, so its id need not be unique."""

    request_id: str
    prompt: str | None
    new: NewRequest  # what the engine is given
    eos_token_ids: Set[int]  # empty with ignore_eos
    grammar: Grammar | None = None
    lora: "LoadedLora | None" = None  # it keeps the file that the engine reads
    starts_reply: bool = False  # the output is decoded as a text of its own
    reading: "Reading | None" = None  # for a chat
    markup: Mapping[str, int] = field(default_factory=dict)  # special tokens that stay in the text, for the parser
    # If the cache or a server's limit has set max_tokens: the error that ends an output which gets that far.
    limit_error: RequestError | None = None
    metrics: RequestMetrics = field(default_factory=lambda: RequestMetrics(time.monotonic()))
    scheduled_time: float | None = None
    completions: list["Completion"] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])
    num_cached_tokens: int = 0
    num_finished: int = 0

    def __post_init__(self) -> None:
        self.params, self.prompt_token_ids = self.new.params, self.new.prompt_token_ids

    @property
    def finished(self) -> bool:
        return self.metrics.finished_time is not None

    def progress(self) -> Progress:
        return Progress(tuple(completion.mark() for completion in self.completions), self.finished)

    def output(self, now: Progress, since: Progress | None = None) -> RequestOutput:
        """Up to `now`: everything, or what is new `since` an earlier output. Another thread may be adding more."""
        outputs = []
        for index, end in enumerate(now.marks):
            start = since.marks[index] if since and index < len(since.marks) else Mark()
            if not since or end != start:
                outputs.append(self.completions[index].output(start, end))
        has_prompt_logprobs = self.params.prompt_logprobs is not None and not (since and since.marks)
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=self.prompt_logprobs if has_prompt_logprobs else None,
            outputs=outputs,
            finished=now.finished,
            metrics=self.metrics,
            num_cached_tokens=self.num_cached_tokens,
        )


class Completion:
    """One of a request's `n` outputs. Its lists only grow."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        params = request.params
        self.request = request
        self.index = len(request.completions)
        self.stream: TextStream | None = None
        if tokenizer is not None and params.detokenize:
            self.stream = TextStream(
                tokenizer,
                () if request.starts_reply else request.prompt_token_ids,
                params.stop,
                keep_stop=params.include_stop_str_in_output,
                skip_special=params.skip_special_tokens,
                keep_space=request.grammar is not None,
                markup=set(request.markup.values()) - request.new.stop_ids,
            )
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.hidden_states: list[list[float]] = []
        self.pooled: Any = None
        self.cumulative_logprob = 0.0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.error: RequestError | None = None  # with the finish reason "error"
        self.is_checked = False  # against its JSON schema

    def update(self, update: Update) -> None:
        """A stop string can end it before the update's last token."""
        self.pooled = update.pooled
        for place, token in enumerate(update.token_ids):
            if update.logprobs:
                self.logprobs.append(update.logprobs[place])
                self.cumulative_logprob += update.logprobs[place][token].logprob
            if update.hidden_states:
                self.hidden_states.append(update.hidden_states[place])
            self._append(token)
            if self.finish_reason:
                return
        if error := update.error or (self.request.limit_error if update.finish_reason == "length" else None):
            self.error = error
            self.finish("error", str(error))
        elif update.finish_reason:
            self.finish(update.finish_reason)

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        self.request.num_finished += 1
        if self.stream:
            self.stream.close()

    def mark(self) -> Mark:
        num_pieces = len(self.stream.pieces) if self.stream else 0
        return Mark(len(self.token_ids), num_pieces, self.cumulative_logprob, self.finish_reason)

    def output(self, start: Mark, end: Mark) -> CompletionOutput:
        params, tokens = self.request.params, slice(start.num_tokens, end.num_tokens)
        return CompletionOutput(
            index=self.index,
            text="".join(self.stream.pieces[start.num_pieces : end.num_pieces]) if self.stream else "",
            token_ids=self.token_ids[tokens],
            cumulative_logprob=None if params.logprobs is None else end.cumulative_logprob,
            logprobs=None if params.logprobs is None else self.logprobs[tokens],
            finish_reason=end.finish_reason,
            stop_reason=self.stop_reason if end.finish_reason else None,
            hidden_states=self.hidden_states[tokens] if params.return_hidden_states else None,
        )

    def _append(self, token: int) -> None:
        request, stream = self.request, self.stream
        self.token_ids.append(token)
        may_stop = len(self.token_ids) > request.params.min_tokens
        if may_stop and token in request.new.stop_ids:
            if stream and request.params.include_stop_str_in_output:
                stream.push(token, may_stop=False)
            self.finish("stop", None if token in request.eos_token_ids else token)
        elif stream and (stop := stream.push(token, may_stop)) is not None:
            self.finish("stop", stop)
