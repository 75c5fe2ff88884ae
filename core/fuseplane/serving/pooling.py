"""Embeddings, labels, scores and reranking: each route's request, and its reply. The shapes are OpenAI's and vLLM's."""

import base64
import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field, model_validator

from fuseplane.config import vllm
from fuseplane.config.pooler import PoolingParams
from fuseplane.outputs import PoolingRequestOutput
from fuseplane.serving.protocol import Body, List, ModelRequest

Json: TypeAlias = dict[str, Any]
Outputs: TypeAlias = Sequence[PoolingRequestOutput]
_Texts: TypeAlias = Annotated[list[str], Field(fail_fast=True, min_length=1)]


class PoolingRequest(ModelRequest):
    task: ClassVar[str]
    id_prefix: ClassVar[str]
    renamed: ClassVar[dict[str, str]] = dict(PoolingParams.renamed)

    use_activation: bool | None = Field(None, description="normalise an embedding, or turn logits into probabilities")
    truncate_prompt_tokens: int | None = Field(None, description="cut longer input to this; -1 is the model's limit")
    truncation_side: Literal["left", "right"] | None = None
    prompt_name: str | None = Field(None, description="one of the model's prompts, to put before each text or query")
    add_special_tokens: bool = True
    priority: int = Field(0, ge=-(1 << 63), lt=1 << 63)
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    @model_validator(mode="before")
    @classmethod
    def _our_names(cls, given: Json) -> Json:
        if cause := vllm.refusal(given, vllm.POOLING_FIELDS):
            raise ValueError(cause)
        return {cls.renamed.get(name, name): value for name, value in given.items() if value is not None}

    @classmethod
    def count(cls, given: Json) -> int:
        """How many requests an unchecked body may put into the queue."""
        lists = (one for name, one in given.items() if cls.renamed.get(name, name) in ("input", "documents"))
        return max((len(one) for one in lists if isinstance(one, list) and one and type(one[0]) is not int), default=1)

    def params(self) -> PoolingParams:
        return PoolingParams(**{name: value for name, value in self if name in PoolingParams.model_fields})

    def reply(self, model: str, outputs: Outputs, labels: Sequence[str]) -> Json:
        count = sum(len(output.prompt_token_ids) for output in outputs)
        return {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": model,
            **self.results(outputs, labels),
            "usage": {"prompt_tokens": count, "total_tokens": count, "completion_tokens": 0},
        }

    @abstractmethod
    def inputs(self) -> tuple[list[Any], ...]:
        """The prompts, or the queries and the documents."""

    @abstractmethod
    def results(self, outputs: Outputs, labels: Sequence[str]) -> Json: ...


class _InputRequest(PoolingRequest):
    input: str | List[int] | List[str] | List[List[int]]

    def inputs(self) -> tuple[list[Any], ...]:
        given: Any = self.input
        each = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        return ([one if isinstance(one, str) else {"prompt_token_ids": one} for one in each],)


class EmbeddingRequest(_InputRequest):
    task, id_prefix = "embed", "embd"

    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = Field("float32", description="of base64")
    endianness: Literal["native", "little", "big"] = Field("native", description="of base64")

    def results(self, outputs: Outputs, labels: Sequence[str]) -> Json:
        def encoded(data: Any) -> Any:
            if self.encoding_format == "float":
                return data.tolist()
            values = data.numpy().astype(self.embed_dtype)
            return base64.b64encode(values.astype(values.dtype.newbyteorder(self.endianness))).decode()

        vectors = (encoded(output.outputs.data) for output in outputs)
        return {"data": [{"index": at, "object": "embedding", "embedding": one} for at, one in enumerate(vectors)]}


class ClassifyRequest(_InputRequest):
    task, id_prefix = "classify", "classify"

    def results(self, outputs: Outputs, labels: Sequence[str]) -> Json:
        return {
            "data": [
                {"index": index, "label": labels[probs.index(max(probs))], "probs": probs, "num_classes": len(probs)}
                for index, probs in enumerate(output.outputs.probs for output in outputs)
            ]
        }


class ScoreRequest(PoolingRequest):
    task, id_prefix = "score", "score"
    renamed = PoolingRequest.renamed | dict.fromkeys(("text_1", "data_1"), "queries")
    renamed |= dict.fromkeys(("text_2", "data_2", "items"), "documents")

    queries: str | _Texts = Field(description="one, or one for each document; also called text_1")
    documents: str | _Texts = Field(description="also called text_2")

    def inputs(self) -> tuple[list[Any], ...]:
        return tuple([one] if isinstance(one, str) else one for one in (self.queries, self.documents))

    def results(self, outputs: Outputs, labels: Sequence[str]) -> Json:
        return {
            "data": [{"index": at, "object": "score", "score": one.outputs.score} for at, one in enumerate(outputs)]
        }


class Document(Body):
    text: str


class RerankRequest(PoolingRequest):
    task, id_prefix = "score", "rerank"

    query: str
    documents: str | Annotated[list[str | Document], Field(fail_fast=True, min_length=1)]
    top_n: int = Field(0, ge=0, description="0 gives all")
    return_documents: bool = True

    def inputs(self) -> tuple[list[Any], ...]:
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        return [self.query], [one if isinstance(one, str) else one.text for one in documents]

    def results(self, outputs: Outputs, labels: Sequence[str]) -> Json:
        scores, texts = [output.outputs.score for output in outputs], self.inputs()[1]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        return {
            "results": [
                {"index": index, "relevance_score": scores[index]}
                | ({"document": {"text": texts[index]}} if self.return_documents else {})
                for index in best
            ]
        }


ROUTES: dict[str, type[PoolingRequest]] = {
    "/v1/embeddings": EmbeddingRequest,
    "/classify": ClassifyRequest,
    **dict.fromkeys(("/score", "/v1/score"), ScoreRequest),
    **dict.fromkeys(("/v1/rerank", "/rerank", "/v2/rerank"), RerankRequest),
}
