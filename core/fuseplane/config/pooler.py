"""The settings of a pooling model, and those of one request to it. Names are vLLM's."""

from typing import ClassVar, Literal

from pydantic import Field, field_validator

from fuseplane.config import vllm


class _Activation(vllm.VllmSettings):
    renamed: ClassVar = dict.fromkeys(("normalize", "activation", "softmax"), "use_activation")
    absent: ClassVar = vllm.POOLING

    use_activation: bool | None = Field(
        None, description="normalise an embedding, or turn logits into probabilities; by default as the model says"
    )
    dimensions: int | None = Field(None, ge=1, description="keep an embedding's first values, before normalising it")


class PoolerConfig(_Activation):
    renamed: ClassVar = _Activation.renamed | {"seq_pooling_type": "pooling_type"}

    pooling_type: Literal["CLS", "LAST", "MEAN", "MAX"] | None = Field(None, description="by default the model's")


class PoolingParams(_Activation):
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="cut a longer input to so many tokens; -1 is the model's limit"
    )
    truncation_side: Literal["left", "right"] | None = Field(None, description="where tokens are cut; by default right")
    prompt_name: str | None = Field(None, description="one of the model's prompts, such as query, to put before a text")
    add_special_tokens: bool = Field(True, description="add the tokenizer's own tokens around a text")

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_some(cls, value: int | None) -> int | None:
        if value == 0:
            raise ValueError("truncate_prompt_tokens=0 would keep nothing; give a count, or -1 for the model's limit")
        return value
