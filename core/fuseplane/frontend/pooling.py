"""Embeddings, labels and scores: texts become requests, and their vectors become outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from fuseplane.config.pooler import PoolingParams
from fuseplane.config.vllm import check_call
from fuseplane.errors import NonFiniteLogitsError, RequestError, suggest
from fuseplane.frontend.request import Request
from fuseplane.inputs import listed, one_each
from fuseplane.loading.description import ModelDescription
from fuseplane.outputs import PoolingOutput, PoolingRequestOutput
from fuseplane.sampling_params import SamplingParams
from fuseplane.text.tokenizer import Tokenizer

Vector = NDArray[np.float32]
_TEXTS_AT_ONCE = 256  # that the tokenizer's threads share
_NO_OUTPUT = SamplingParams(max_tokens=0, temperature=0, seed=0, ignore_eos=True, detokenize=False)


class _Inputs(Protocol):
    @property
    def make_request(self) -> Callable[..., Request]: ...
    def lora_for(self, request: Any) -> Any: ...
    def require_tokenizer(self, purpose: str) -> Tokenizer: ...


@dataclass
class Job:
    """One call's requests. Each output comes from one of them, or is the cosine of two."""

    requests: list[Request]
    finishes: list[Callable[[Vector], Vector]]  # for each request
    pairs: list[tuple[int, int]] | None = None

    def outputs(self) -> list[PoolingRequestOutput]:
        """Once every request has finished."""
        vectors = [finish(self._vector(index)) for index, finish in enumerate(self.finishes)]
        if self.pairs is None:
            return [_output(vector, request) for vector, request in zip(vectors, self.requests, strict=True)]
        units, requests = list(map(_normalized, vectors)), self.requests
        return [_output((units[a] @ units[b])[None], requests[a], requests[b]) for a, b in self.pairs]

    def _vector(self, index: int) -> Vector:
        completion, place = self.requests[index].completions[0], f"prompt {index}: " * (len(self.requests) > 1)
        if completion.finish_reason == "abort":
            raise RequestError(f"{place}the request was aborted; send it again")
        if completion.error:
            raise type(completion.error)(f"{place}{completion.error}")
        if not np.isfinite(completion.pooled).all():
            raise NonFiniteLogitsError(f"{place}the output is not finite; check the weights, or use dtype=float32")
        return completion.pooled


class Pooler:
    """It checks a call's inputs, and starts nothing. Any thread may use it."""

    def __init__(self, inputs: _Inputs, model: ModelDescription) -> None:
        assert model.pooling
        self._inputs, self._pooling, self._limit = inputs, model.pooling, model.max_context
        self._has_types = getattr(model.config, "type_vocab_size", 1) > 1
        self._frame = cache(lambda count: self._tokenizer.frame(count))

    def job(self, inputs: Sequence[Any], given: Any, options: Mapping[str, Any]) -> Job:
        """`inputs` has the prompts, or else the queries and the documents. One query goes with every document."""
        *asked, documents = map(listed, inputs)
        each, extras = self._params(given, options, len(documents))
        if not asked:
            return self._job([(prompt,) for prompt in documents], each, extras)
        (queries,) = asked
        if len(queries) not in (1, len(documents)):
            raise RequestError(f"{len(documents)} documents have {len(queries)} queries; give one, or one each")
        pairs = [(index % len(queries), index) for index in range(len(documents))]
        if self._pooling.labels:
            return self._job([(queries[query], documents[document]) for query, document in pairs], each, extras)
        if len({params.dimensions for params in each}) > 1:
            raise RequestError("the scores of one call differ in dimensions; give them the same")
        queries = queries[: len(documents)]
        each = [*each[: len(queries)], *(params.model_copy(update={"prompt_name": None}) for params in each)]
        job = self._job([(prompt,) for prompt in (*queries, *documents)], each, extras)
        job.pairs = [(query, len(queries) + document) for query, document in pairs]
        return job

    def _params(self, given: Any, options: Mapping[str, Any], count: int) -> tuple[list[PoolingParams], dict[str, Any]]:
        """Each input's, with the call's keywords laid over them, and the keywords that are for the scheduler."""
        extras = {name: value for name, value in options.items() if value is not None}
        changes = dict(extras.pop("tokenization_kwargs", {}))
        changes |= {name: extras.pop(name) for name in (*PoolingParams.model_fields, "normalize") if name in extras}
        kept: dict[str, Any] = {name: extras.pop(name) for name in ("priority", "cache_salt", "lora") if name in extras}
        if "lora_request" in extras:
            kept["lora"] = self._inputs.lora_for(extras.pop("lora_request"))
        check_call(extras)
        each, checked = one_each(PoolingParams() if given is None else given, count, "sets of parameters"), {}
        for params in {id(one): one for one in each}.values():
            if not isinstance(params, PoolingParams):
                raise RequestError(f"{params!r:.60} is not a set of pooling parameters; give a PoolingParams")
            checked[id(params)] = self._checked(PoolingParams(**params.model_dump(exclude_none=True) | changes))
        return [checked[id(params)] for params in each], kept

    def _checked(self, params: PoolingParams) -> PoolingParams:
        pooling, size = self._pooling, params.dimensions
        if size and pooling.labels:
            raise RequestError("dimensions is for embeddings, and this model gives scores; leave it out")
        if size and (size > pooling.width or size not in (*(pooling.allowed_dimensions or [size]), pooling.width)):
            allowed = ", ".join(map(str, pooling.allowed_dimensions)) or f"1 to {pooling.width}"
            raise RequestError(f"dimensions={size} does not suit this model; choose from {allowed}")
        if (name := params.prompt_name) is not None and name not in pooling.prompts:
            remedy = suggest(name[:60], pooling.prompts) if pooling.prompts else "it has none, so leave it out"
            raise RequestError(f"the model has no prompt named {name!r:.60}; {remedy}")
        if (count := params.truncate_prompt_tokens or 0) > self._limit:
            raise RequestError(
                f"truncate_prompt_tokens={count} exceeds the model's limit; choose {self._limit} or less"
            )
        return params

    def _job(self, inputs: list[tuple[Any, ...]], each: Sequence[PoolingParams], extras: dict[str, Any]) -> Job:
        """An input is one prompt, or the two texts of a pair."""
        requests: list[Request] = []
        prepare = lru_cache(2)(self._prepare)  # one query may go with many documents
        for start in range(0, len(inputs), _TEXTS_AT_ONCE):
            texts: dict[int, list[str]] = {}
            try:
                for index in range(start, min(start + _TEXTS_AT_ONCE, len(inputs))):
                    texts[index] = self._texts(inputs[index], each[index], prepare)
                distinct = list({text for some in texts.values() for text in some})
                encoded = dict(zip(distinct, self._tokenizer.encode_many(distinct) if distinct else (), strict=True))
                for index, some in texts.items():
                    requests.append(
                        self._request(inputs[index][0], [encoded[one] for one in some], each[index], extras)
                    )
            except RequestError as error:
                raise type(error)(f"prompt {index}: {error}" if len(inputs) > 1 else str(error)) from None
        return Job(requests, [partial(self._finish, params) for params in each])

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._inputs.require_tokenizer("a text prompt")

    def _texts(self, parts: tuple[Any, ...], params: PoolingParams, prepare: Callable[..., str]) -> list[str]:
        """As they are to be tokenised. A prompt of token ids has none."""
        if len(parts) == 1 and _fields(parts[0]).get("prompt_token_ids") is not None:
            return []
        pooling, texts = self._pooling, [_fields(part).get("prompt") for part in parts]
        for text, part in zip(texts, parts, strict=True):
            if not isinstance(text, str):
                raise RequestError(f"{part!r:.60} is not a text; give a string")
        prefix = pooling.prompts.get(params.prompt_name or pooling.default_prompt_name or "", "")
        if prefix and not pooling.pools_prompt:
            raise RequestError("this model has include_prompt=false, which is not supported; use no prompt")
        limit = None if params.truncate_prompt_tokens else self._limit
        return [prepare(before, text, limit) for before, text in zip((prefix, ""), texts, strict=False)]

    def _prepare(self, prefix: str, text: str, limit: int | None) -> str:
        text = (prefix + text).lower() if self._pooling.lowercases else prefix + text
        self._tokenizer.check(text, limit)
        return text

    def _request(self, prompt: Any, pieces: list[list[int]], params: PoolingParams, extras: dict[str, Any]) -> Request:
        """`pieces` has the ids of each of its texts."""
        wanted, fields, types = params.truncate_prompt_tokens, _fields(prompt), None
        limit = self._limit if wanted == -1 else wanted
        if pieces:
            token_ids, types = self._framed(pieces, params, limit)
        else:
            token_ids = _cut(given := listed(fields["prompt_token_ids"]), limit or len(given), params)
        if len(token_ids) > self._limit:
            raise RequestError(
                f"the input has {len(token_ids)} tokens, more than this model's maximum context length of "
                f"{self._limit}; shorten it, or set truncate_prompt_tokens=-1"
            )
        request = self._inputs.make_request({**fields, "prompt_token_ids": token_ids}, _NO_OUTPUT, pools=True, **extras)
        request.new.token_type_ids = types if self._has_types and len(pieces) > 1 else None
        return request

    def _framed(self, pieces: list[list[int]], params: PoolingParams, limit: int | None) -> tuple[list[int], list[int]]:
        """The ids and their types. Truncation keeps the tokenizer's own tokens, and shortens the longer text first."""
        frame = [
            (token, kind) for token, kind in self._frame(len(pieces)) if token is None or params.add_special_tokens
        ]
        if limit:
            if (room := limit - len(frame) + len(pieces)) < len(pieces):
                raise RequestError(f"truncate_prompt_tokens={limit} leaves no room for the text; raise it")
            shares = [room]
            if len(pieces) > 1:
                least = min(*map(len, pieces), room // 2)
                shares = [least, room - least] if len(pieces[0]) <= len(pieces[1]) else [room - least, least]
            pieces = [_cut(piece, share, params) for piece, share in zip(pieces, shares, strict=True)]
        token_ids: list[int] = []
        types: list[int] = []
        remaining = iter(pieces)
        for token, kind in frame:
            token_ids += next(remaining) if token is None else [token]
            types += [kind] * (len(token_ids) - len(types))
        return token_ids, types

    def _finish(self, params: PoolingParams, vector: Vector) -> Vector:
        pooling = self._pooling
        vector = vector[: params.dimensions or pooling.dimensions]
        is_on = pooling.use_activation if params.use_activation is None else params.use_activation
        if not is_on or pooling.activation == "identity":
            return vector.copy()  # a view would keep its whole step's vectors
        if pooling.activation == "normalize":
            return _normalized(vector)
        logits = torch.from_numpy(vector)
        return (logits.sigmoid() if pooling.activation == "sigmoid" else logits.softmax(0)).numpy()


def _fields(prompt: Any) -> Mapping[str, Any]:
    return prompt if isinstance(prompt, Mapping) else {"prompt": prompt}


def _cut(token_ids: list[int], count: int, params: PoolingParams) -> list[int]:
    return token_ids[max(len(token_ids) - count, 0) :] if params.truncation_side == "left" else token_ids[:count]


def _normalized(vector: Vector) -> Vector:
    return np.divide(vector, max(float(np.linalg.norm(vector)), 1e-12), dtype=np.float32)


def _output(vector: Vector, *requests: Request) -> PoolingRequestOutput:
    return PoolingRequestOutput(
        request_id="_".join(request.request_id for request in requests),
        outputs=PoolingOutput(torch.from_numpy(vector)),
        prompt_token_ids=[token for request in requests for token in request.prompt_token_ids],
        num_cached_tokens=sum(request.num_cached_tokens for request in requests),
    )
