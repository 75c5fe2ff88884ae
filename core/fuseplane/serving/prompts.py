"""From a request's fields to the engine's prompts and parameters."""

from typing import Any

from fuseplane.engine.intake import Intake
from fuseplane.inputs import Prompt
from fuseplane.sampling_params import SamplingParams
from fuseplane.serving.errors import ApiError
from fuseplane.serving.protocol import CompletionRequest, Conversation, GenerationRequest, Message, Sampling
from fuseplane.text.chat import ChatPrompt

_TEMPLATE_ARGUMENTS = {"self", "messages", "chat_template", "tools", "add_generation_prompt", "continue_final_message"}


def sampling_params(body: GenerationRequest, **overrides: Any) -> SamplingParams:
    """Only what the request gives is set, so the model's own defaults fill in the rest."""
    values = {name: getattr(body, name) for name in body.model_fields_set & Sampling.model_fields.keys()}
    if body.structured_outputs:
        values["structured_outputs"] = body.structured_outputs.model_dump(by_alias=True, exclude_unset=True)
    if (form := body.response_format) and form.type != "text":
        if body.structured_outputs:
            raise ApiError("response_format and structured_outputs are both given; keep one", param="response_format")
        values["structured_outputs"] = {"json": form.json_schema.schema_} if form.json_schema else {"json_object": True}
    return SamplingParams(**values | overrides)


def listed_prompts(body: CompletionRequest) -> list[str | list[int]]:
    given: Any = body.prompt
    return given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]


def completion_prompt(
    given: str | list[int], add_special_tokens: bool, intake: Intake, limit: int | None = None
) -> Prompt:
    if not isinstance(given, str):
        return {"prompt_token_ids": given}
    if add_special_tokens:
        return given
    token_ids = intake.require_tokenizer("a text prompt").encode(given, False, limit=limit)
    return {"prompt": given, "prompt_token_ids": token_ids}


def chat_prompt(
    body: Conversation, messages: list[Message], intake: Intake, limit: int | None, add_special_tokens: bool = False
) -> ChatPrompt:
    plain, options = _conversation(body, messages, intake)
    tokenizer = intake.require_tokenizer("chat")
    return tokenizer.encode_chat(plain, options, limit=limit, add_special_tokens=add_special_tokens)


def chat_text(body: Conversation, messages: list[Message], intake: Intake) -> str:
    plain, options = _conversation(body, messages, intake)
    return intake.require_tokenizer("chat").chat_template.render(plain, **options)


def _conversation(body: Conversation, messages: list[Message], intake: Intake) -> Any:
    template = intake.require_tokenizer("chat").chat_template
    variables = dict(body.chat_template_kwargs)
    for name in variables.keys() & _TEMPLATE_ARGUMENTS:
        raise ApiError(f"chat_template_kwargs may not set {name}; leave it out", param="chat_template_kwargs")
    source = template.require()
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in source:
            raise ApiError("this model's chat template has no reasoning_effort; leave it out", param="reasoning_effort")
        variables["reasoning_effort"] = body.reasoning_effort
    plain = [message.model_dump(exclude_unset=True) for message in messages]
    for message in plain:
        if message["role"] == "developer" and "developer" not in source:
            message["role"] = "system"
        if message["role"] == "assistant":
            message.setdefault("content", "")
    adds_prompt = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    return plain, dict(
        add_generation_prompt=adds_prompt,
        continue_final_message=body.continue_final_message,
        tools=plain_tools(body),
        **variables,
    )


def plain_tools(body: Conversation) -> list[dict[str, Any]] | None:
    return [tool.model_dump(exclude_unset=True) for tool in body.tools] if body.tools else None
