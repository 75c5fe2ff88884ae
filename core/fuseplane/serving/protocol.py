"""What a request may hold: OpenAI's fields, and vLLM's additions. `config.vllm` lists those that are refused."""

from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from fuseplane.sampling_params import MAX_BAD_WORD_CHARACTERS, MAX_BAD_WORDS, MAX_LOGPROB_TOKEN_IDS

MAX_N = 128
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1024
MAX_TOKEN_SETTINGS = 1024  # entries of logit_bias or of stop_token_ids

_T = TypeVar("_T")
List: TypeAlias = Annotated[list[_T], Field(fail_fast=True)]  # or a million bad entries give a million errors
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_BadWord = Annotated[str, Field(min_length=1, max_length=MAX_BAD_WORD_CHARACTERS)]
_Count = Annotated[int, Field(ge=0, lt=1 << 63)]
_Schema = dict[str, Any]


class Body(BaseModel):
    model_config = ConfigDict(extra="ignore", strict=True, allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _plain(cls, given: Any) -> Any:
        """A field that is null is as if absent, and 5.0 is an integer."""
        if not isinstance(given, dict):
            return given
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53 else value
            for name, value in given.items()
            if value is not None
        }


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: _Schema = Field(alias="schema")
    strict: bool | None = Field(None, description="a schema is always enforced")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("response_format's type json_schema and its field json_schema go together; give both")
        return self


class StructuredOutputs(Body):
    json_: _Schema | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class UnloadLoraRequest(Body):
    lora_name: str = Field(min_length=1, max_length=256)


class LoadLoraRequest(UnloadLoraRequest):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = Field(False, description="replace an adapter of the same name")


class ModelRequest(Body):
    model: str | None = None


class Sampling(Body):
    """The fields that `SamplingParams` has under the same name and meaning."""

    n: int | None = Field(None, ge=1, le=MAX_N)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)
    logit_bias: dict[str, float] | None = Field(None, max_length=MAX_TOKEN_SETTINGS)
    allowed_token_ids: List[int] | None = Field(None, min_length=1)
    bad_words: List[_BadWord] | None = Field(None, max_length=MAX_BAD_WORDS)
    stop: _Stop | Annotated[List[_Stop], Field(max_length=MAX_STOPS)] | None = None
    stop_token_ids: List[int] | None = Field(None, max_length=MAX_TOKEN_SETTINGS)
    ignore_eos: bool | None = None
    min_tokens: _Count | None = None
    max_tokens: _Count | None = None
    prompt_logprobs: _Count | None = None
    logprob_token_ids: List[int] | None = Field(None, max_length=MAX_LOGPROB_TOKEN_IDS)
    truncate_prompt_tokens: int | None = Field(None, ge=-1, lt=1 << 63)
    truncation_side: Literal["left", "right"] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None


class GenerationRequest(Sampling, ModelRequest):
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False
    priority: int = Field(
        0, ge=-(1 << 63), lt=1 << 63, description="with --scheduling-policy priority, lower goes first"
    )
    request_id: str | None = Field(None, max_length=256, description="ends the response's id; need not be unique")
    cache_salt: str | None = Field(None, min_length=1, max_length=1024, description="divides the prefix cache")


class CompletionRequest(GenerationRequest):
    prompt: str | List[int] | List[str] | List[List[int]]
    echo: bool = False
    logprobs: _Count | None = None
    add_special_tokens: bool = True


class Part(Body):
    """Its text is in the field that its type names, or else in `text`."""

    type: Literal["text", "input_text", "output_text", "refusal", "thinking"] = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None

    @property
    def words(self) -> str | None:
        return {"refusal": self.refusal, "thinking": self.thinking}.get(self.type, self.text)

    @model_validator(mode="after")
    def _has_words(self) -> Self:
        if self.words is None:
            raise ValueError(f"a part of type {self.type} has no text; give it some")
        return self


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    model_config = ConfigDict(extra="allow")  # a template may read fields of its own

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[Part | str] | None = None
    name: str | None = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="another name for reasoning_content")


class Function(Body):
    name: str
    description: str | None = None
    parameters: _Schema | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function
    _as_sent: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, given: Any, validate: Any) -> Self:
        """Templates print a tool as JSON, so the order of its fields decides the prompt."""
        tool: Self = validate(given)
        function = {name: value for name, value in given["function"].items() if value is not None}
        fields = {"type": "function", "function": function}
        tool._as_sent = {name: fields[name] for name in given if name in fields} if "type" in given else fields
        return tool

    def as_sent(self) -> dict[str, Any]:
        return self._as_sent


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class Conversation(Body):
    """What the chat template reads, besides the messages."""

    tools: List[Tool] | None = None
    documents: List[dict[str, Any]] | None = Field(None, description="for a chat template that shows them")
    add_generation_prompt: bool | None = Field(None, description="by default on, unless the last message is continued")
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = Field(None, description="none, or a level for a chat template that reads one")


class ChatRequest(GenerationRequest, Conversation):
    messages: List[Message] = Field(min_length=1)
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Count | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    add_special_tokens: bool = False


class TokenizeRequest(ModelRequest, Conversation):
    prompt: str | None = None
    messages: List[Message] | None = None
    add_special_tokens: bool | None = Field(None, description="by default on for a prompt, and off for messages")
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: List[int]
