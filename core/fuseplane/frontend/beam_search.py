"""Beam search. Each beam is a one-token request that forks from its parent's blocks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fuseplane.frontend.llm_engine import LLMEngine
from fuseplane.frontend.request import Request
from fuseplane.inputs import Prompt
from fuseplane.outputs import BeamSearchOutput, BeamSearchSequence, FinishReason, Logprobs
from fuseplane.sampling_params import BeamSearchParams, SamplingParams

if TYPE_CHECKING:
    from fuseplane.frontend.lora import LoadedLora


class BeamSearch:
    """One prompt's search. Making one only checks the prompt."""

    def __init__(
        self, engine: LLMEngine, prompt: Prompt, params: BeamSearchParams, lora: "LoadedLora | None" = None
    ) -> None:
        self._engine, self._params = engine, params
        self._whole = engine.inputs.make_request(
            prompt, SamplingParams(max_tokens=params.max_tokens, ignore_eos=params.ignore_eos), lora=lora
        )
        if self._whole.limit_error:  # some beam always goes on to the last step
            raise self._whole.limit_error
        self._beams = [BeamSearchSequence(self._whole.prompt_token_ids)]
        self._ended: list[BeamSearchSequence] = []

    def steps(self) -> Iterator[None]:
        """Each adds requests to the engine. Run it dry before the next."""
        parents: list[int | None] = [None]
        requests: list[Request] = []
        for _ in range(self._whole.new.max_tokens):
            finished, requests = requests, list(map(self._submit, self._beams, parents))
            self._release(finished)
            yield
            if not (parents := self._advance(requests)):
                break
        self._release(requests)

    def output(self) -> BeamSearchOutput:
        best = sorted(self._ended + self._beams, key=self._score, reverse=True)[: self._params.beam_width]
        if tokenizer := self._engine.tokenizer:
            for beam in best:
                beam.text = tokenizer.decode(beam.tokens)
        return BeamSearchOutput(best)

    def _submit(self, beam: BeamSearchSequence, parent: int | None) -> Request:
        # Twice the width leaves a full set of beams even if every beam's best token ends it.
        count = 2 * self._params.beam_width + len(self._suppressed(beam))
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=count, detokenize=False)
        request = self._engine.inputs.make_request(
            {"prompt_token_ids": beam.tokens},
            params,
            max_logprobs=count,
            cache_salt=self._whole.new.cache_salt,
            lora=self._whole.lora,
        )
        request.new.keeps_blocks, request.new.parent = True, parent
        self._engine.add(request)
        return request

    def _advance(self, requests: list[Request]) -> list[int | None]:
        """Chooses the next beams. Returns the request that each continues, or none if the search is over."""
        if error := next(filter(None, (request.completions[0].error for request in requests)), None):
            # Without one beam's scores the best beams are unknown, so the whole search fails.
            self._ended = []
            for beam in self._beams:
                beam.finish_reason, beam.stop_reason = "error", str(error)
            return []
        candidates = []
        for beam, request in zip(self._beams, requests, strict=True):
            scores, suppressed = request.completions[0].logprobs[0], self._suppressed(beam)
            candidates += [
                (beam.cum_logprob + one.logprob, token, scores, beam, request.new.number)
                for token, one in scores.items()
                if one.rank <= (request.params.logprobs or 0) and token not in suppressed
            ]
        parents: list[int | None] = []
        self._beams = []
        for _, token, scores, beam, parent in sorted(candidates, key=lambda candidate: -candidate[0]):
            if token in self._whole.eos_token_ids:
                self._ended.append(_extended(beam, token, scores, "stop"))
            elif len(self._beams) < self._params.beam_width:
                self._beams.append(_extended(beam, token, scores, "length"))
                parents.append(parent)
        return parents

    def _suppressed(self, beam: BeamSearchSequence) -> frozenset[int]:
        suppression = self._whole.new.suppression
        return suppression.always | suppression.after(beam.tokens, not beam.logprobs)

    def _score(self, beam: BeamSearchSequence) -> float:
        """vLLM's: the length counts the prompt, and not an end-of-text token."""
        length = len(beam.tokens) - (beam.finish_reason == "stop")
        return float(beam.cum_logprob / length**self._params.length_penalty)

    def _release(self, requests: list[Request]) -> None:
        for request in requests:
            self._engine.abort(request)


def _extended(beam: BeamSearchSequence, token: int, scores: Logprobs, reason: FinishReason) -> BeamSearchSequence:
    total = beam.cum_logprob + scores[token].logprob
    return BeamSearchSequence([*beam.tokens, token], [*beam.logprobs, scores], total, finish_reason=reason)
