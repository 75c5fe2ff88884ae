"""A request inside the engine, and the sequences that generate its completions."""

from dataclasses import dataclass, field
from functools import cached_property

from fuseplane.engine.constrained import ConstrainedSampler
from fuseplane.engine.messages import NewRequest
from fuseplane.engine.sampler import SequenceSampler
from fuseplane.engine.sequence import Sequence, root_key
from fuseplane.errors import RequestError
from fuseplane.outputs import FinishReason, Logprobs


@dataclass
class RequestState:
    request: NewRequest
    generations: dict[int, "Generation"] = field(default_factory=dict)  # by index: those that the scheduler has
    num_started: int = 0
    lora_slot: int = -1
    first_token_time: float | None = None
    prompt_logprobs: list[Logprobs] = field(default_factory=list)


class Generation(Sequence):
    """The sequence of one completion. The first computes the prompt for all."""

    def __init__(self, state: RequestState, index: int, vocab_size: int) -> None:
        request = state.request
        params, prompt = request.params, request.prompt_token_ids
        scores_prompt = params.prompt_logprobs is not None and not index
        key = root_key(request.cache_salt, request.lora.key if request.lora else None)
        super().__init__(prompt, request.arrival_time, scores_prompt, key)
        self.state, self.request, self.index = state, request, index
        self.priority, self.lora_slot = request.priority, state.lora_slot
        self.fork_position = len(prompt) - 1 if params.n > 1 else 0
        self.num_generated = 0
        self.reads_outputs = params.logprobs is not None or params.return_hidden_states  # besides its tokens
        self.finish_reason: FinishReason | None = None
        self.error: RequestError | None = None  # with the finish reason "error"
        self._vocab_size = vocab_size
        penalised = prompt if params.repetition_penalty != 1 else ()
        edited = sum(map(len, (params.logit_bias or (), request.stop_ids, penalised, request.suppression)))
        self.num_edits = min(edited, vocab_size)

    @cached_property
    def sampler(self) -> SequenceSampler:
        """It can be as large as the vocabulary, so it is made only for the first token."""
        kind = ConstrainedSampler if self.request.grammar else SequenceSampler
        return kind(self.request, self.index, self.token_ids, self._vocab_size)

    def append(self, token: int) -> None:
        request, sampler = self.request, self.sampler
        if not request.max_tokens:
            self.finish_reason = "length"  # the step that reads a prompt's end always samples a token
            return
        self.token_ids.append(token)
        self.num_generated += 1
        sampler.observe(token)
        self.num_edits = sampler.num_edits
        is_stop_token = token in request.stop_ids and self.num_generated > request.params.min_tokens
        if is_stop_token or sampler.is_complete:
            self.finish_reason = "stop"
        elif sampler.error:
            self.finish_reason, self.error = "error", RequestError(sampler.error)
        elif self.num_generated == request.max_tokens:
            self.finish_reason = "length"
