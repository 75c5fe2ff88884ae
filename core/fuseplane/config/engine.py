"""The engine's settings. Names are vLLM's wherever it has the setting."""

from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from fuseplane.config import vllm
from fuseplane.config.base import comma_separated, path_as_text
from fuseplane.config.compilation import CompilationConfig, KernelConfig, nested_settings
from fuseplane.config.pooler import PoolerConfig
from fuseplane.config.speculative import SpeculativeConfig

# What the renderer of a chat template takes, besides the template's own variables.
TEMPLATE_ARGUMENTS = {
    *("self", "messages", "conversations", "chat_template", "tools", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
}


class EngineSettings(vllm.VllmSettings):
    absent: ClassVar = vllm.ENGINE_AND_SERVER
    absent_values: ClassVar = vllm.ENGINE_VALUES
    renamed: ClassVar = {"device": "platform", "override_pooler_config": "pooler_config"}

    # The model.
    model: str = Field(min_length=1, description="a folder, a GGUF file, or a hub name, as NAME or NAME:Q4_K_M")
    revision: str | None = Field(None, description="branch, tag or commit on the hub")
    download_dir: str | None = Field(None, description="where downloads are kept; by default the hub's own cache")
    tokenizer: str | None = Field(None, description="folder or hub name of the tokenizer; by default the model's")
    skip_tokenizer_init: bool = Field(False, description="load no tokenizer: token ids in, token ids out")
    chat_template: str | None = Field(None, description="a Jinja template, or its file, in place of the model's")
    default_chat_template_kwargs: dict[str, Any] = Field(
        {}, description="variables for the chat template, where a request gives them no value"
    )
    chat_template_content_format: Literal["auto", "string", "openai"] = Field(
        "auto", description="string joins a message's text parts; otherwise a template that reads parts gets them"
    )
    tool_call_parser: str | None = Field(
        None, description="the format of tool calls, by vLLM's name, or none; by default it is found from the model"
    )
    reasoning_parser: str | None = Field(None, description="the same for reasoning")
    trust_remote_code: bool = Field(False, description="allow code that comes with the checkpoint to run")
    model_impl: Literal["auto", "vllm", "transformers"] = Field(
        "auto", description="transformers runs even a built-in architecture on that backend; vllm is the same as auto"
    )
    runner: Literal["auto", "generate", "pooling"] = Field(
        "auto", description="pooling gives embeddings or scores; by default an encoder or a model with such a head does"
    )
    convert: Literal["auto", "none", "embed", "classify"] = Field(
        "auto", description="embed pools the hidden states, and classify then applies the checkpoint's head"
    )
    pooler_config: dict[str, Any] | None = Field(
        None,
        description="pooling_type (CLS, MEAN, MAX or LAST), use_activation and dimensions, in place of the model's",
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="type of weights, activations and cache; auto is the checkpoint's"
    )
    quantization: str | None = Field(
        None, description="fp8, int8, int4, w4a16 or int4_mixed quantises a 16-bit checkpoint as it loads"
    )
    load_format: Literal["auto", "safetensors", "dummy"] = Field("auto", description="dummy makes random weights")
    max_model_len: int | None = Field(
        None,
        ge=2,
        description="most tokens in a sequence, as 4096 or 4K; by default the model's limit; auto fits the cache",
    )
    fit_max_model_len: bool = Field(False, exclude=True, description="max_model_len was auto: the cache may lower it")
    hf_overrides: dict[str, Any] = Field({}, description="values that replace those in the model's config.json")
    generation_config: Literal["auto", "vllm"] = Field(
        "auto", description="auto takes sampling defaults from generation_config.json; vllm takes none"
    )
    seed: int | None = Field(None, description="makes requests without a seed of their own repeatable")
    max_logprobs: int = Field(20, ge=0, description="most logprobs that a request may ask for at each position")
    enable_return_hidden_states: bool = Field(False, description="let a request ask for the final hidden states")

    # Memory.
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="share of the device's memory for weights, the largest step and the cache"
    )
    kv_cache_memory_bytes: int | None = Field(None, ge=1, description="the cache's size, instead of what is left over")
    num_gpu_blocks_override: int | None = Field(None, ge=1, description="the cache's size in blocks")
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = Field("auto", description="fp8 halves a 16-bit cache")
    block_size: Literal[8, 16, 32, 64, 128, 256, 512, 1024] = Field(16, description="tokens in a cache block")
    enable_prefix_caching: bool = Field(True, description="reuse the cache of prompts that begin alike")
    preemption_mode: Literal["recompute", "swap"] = Field(
        "recompute", description="whether a preempted sequence's KV cache is recomputed, or swapped to the host"
    )
    swap_space: float = Field(4, ge=0, le=1 << 20, description="GiB of host memory for swapped blocks")
    weight_cache_space: float | None = Field(
        None, ge=0, le=1 << 20, description="GiB of disk for repacked weights; by default a tenth of it; 0 keeps none"
    )

    # Batching.
    max_num_seqs: int = Field(256, ge=1, le=1 << 16, description="most sequences running at once")
    max_num_batched_tokens: int = Field(2048, ge=1, le=1 << 24, description="most tokens in a step")
    enable_chunked_prefill: bool = Field(True, description="split a long prompt's prefill over several steps")
    scheduling_policy: Literal["fcfs", "priority"] = Field(
        "fcfs", description="priority runs requests with a lower `priority` first, and preempts others for them"
    )
    scheduler_delay_factor: float = Field(
        0.0, ge=0, description="while others decode, delay a prefill by this fraction of the last prefill's time"
    )
    async_scheduling: bool = Field(True, description="on a GPU, schedule each step while the one before it runs")
    engine_process: bool | None = Field(
        None, description="run the engine in a process of its own; by default when AsyncLLM or a server uses a GPU"
    )
    speculative_config: dict[str, Any] | None = Field(
        None,
        description='speculative decoding: {"method": "ngram" or "mtp"}, or {"model": a draft model or EAGLE-3 head}',
    )

    # LoRA.
    enable_lora: bool = Field(False, description="let each request choose a LoRA adapter")
    max_loras: int = Field(1, ge=1, le=1024, description="most adapters on the device, and so in one step")
    max_lora_rank: int = Field(16, ge=1, le=1024, description="the largest rank that an adapter may have")
    max_cpu_loras: int | None = Field(
        None, ge=1, description="most adapters of LoRARequests that stay checked and copied; by default 32 or max_loras"
    )
    lora_target_modules: list[str] = Field(
        [], description="the only modules that adapters may change, such as q_proj; by default all"
    )

    # Platform and kernels.
    platform: str | None = Field(None, description="a name from `fuseplane backends`; by default detected")
    emulate: bool | Literal["kernels"] = Field(
        False, description="run the platform's plan on this machine, on reference kernels; or on its own, interpreted"
    )
    without: list[str] = Field([], description="vendor libraries to treat as not installed")
    tensor_parallel_size: int = Field(1, ge=1, le=1024, description="devices that share the model, each with a process")
    pipeline_parallel_size: int = Field(1, ge=1, le=256, description="stages that each run a part of the layers")
    pipeline_layer_partition: list[PositiveInt] = Field(
        [], description="the number of layers in each stage; by default their weights are balanced"
    )
    data_parallel_size: int = Field(1, ge=1, le=1024, description="replicas of the model, which share the requests")
    enable_expert_parallel: bool = Field(False, description="give each rank whole experts, not a slice of every one")
    distributed_executor_backend: Literal["mp", "ray"] = Field(
        "mp", description="where those run: this machine, or a Ray cluster"
    )
    worker_timeout: float = Field(
        10, ge=1, description="seconds for which a rank may stall a step before it counts as hung"
    )
    attention_backend: str | None = Field(None, description="one that `fuseplane explain` names; by default the best")
    batch_invariant: bool | None = Field(
        None, description="a request's logits are the same bits in any batch; by default, if the best kernels allow it"
    )
    disabled_kernels: list[str] = Field([], description="kernels to skip, by name or pattern, such as 'cpu_*'")
    additional_config: dict[str, dict[str, Any]] = Field({}, description="backends' own settings, by namespace")

    # Optimisation.
    optimization_level: int = Field(2, ge=0, le=3, description="a preset of the settings below; yours always win")
    compilation_config: CompilationConfig = Field(
        default_factory=CompilationConfig, description="as JSON, or one at a time: -cc.pass_config.fuse_norm_quant=True"
    )
    kernel_config: KernelConfig = Field(
        default_factory=KernelConfig, description="as JSON, or one at a time: --kernel-config.NAME=VALUE"
    )
    enforce_eager: bool = Field(False, description="sets mode and cudagraph_mode to NONE: kernels run one by one")

    # Reporting.
    disable_log_stats: bool = Field(False, description="log no throughput and cache figures")

    _counts = field_validator("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes", mode="before")(
        vllm.count
    )
    _paths = field_validator("model", "tokenizer", "download_dir", "chat_template", mode="before")(path_as_text)
    _lists = field_validator("disabled_kernels", "without", "lora_target_modules", mode="before")(comma_separated)
    _partition = field_validator("pipeline_layer_partition", mode="before")(comma_separated)
    _groups = field_validator("kernel_config", mode="before")(nested_settings)

    @model_validator(mode="before")
    @classmethod
    def _automatic_length(cls, values: Any) -> Any:
        if isinstance(values, dict) and str(values.get("max_model_len")).strip().lower() in ("auto", "-1"):
            return values | {"max_model_len": None, "fit_max_model_len": True}
        return values

    @field_validator("dtype", "load_format", "quantization", "distributed_executor_backend", "platform", mode="before")
    @classmethod
    def _translated(cls, value: Any, field: ValidationInfo) -> Any:
        name = str(field.field_name)
        return vllm.translated(name, str(value).removeprefix("torch.") if name == "dtype" else value)

    @field_validator("default_chat_template_kwargs")
    @classmethod
    def _only_variables(cls, value: dict[str, Any]) -> dict[str, Any]:
        if reserved := value.keys() & TEMPLATE_ARGUMENTS:
            raise ValueError(f"default_chat_template_kwargs may not set {min(reserved)}; leave it out")
        return value

    @field_validator("pipeline_layer_partition")
    @classmethod
    def _one_for_each_stage(cls, value: list[int], field: ValidationInfo) -> list[int]:
        if value and len(value) != field.data.get("pipeline_parallel_size", len(value)):
            raise ValueError(f"pipeline_layer_partition lists {len(value)} stages; set pipeline_parallel_size to that")
        return value

    @field_validator("block_size", mode="before")
    @classmethod
    def _number(cls, value: Any) -> Any:
        return int(value) if isinstance(value, str) and value.isdecimal() else value

    @field_validator("compilation_config", mode="before")
    @classmethod
    def _group_or_mode(cls, value: Any) -> Any:
        value = nested_settings(value)
        return {"mode": value} if isinstance(value, int) else value

    @model_validator(mode="before")
    @classmethod
    def _task(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "task" not in values:
            return values
        return vllm.task_settings(values["task"]) | {name: one for name, one in values.items() if name != "task"}

    @field_validator("pooler_config", mode="before")
    @classmethod
    def _pooler(cls, value: Any) -> Any:
        value = PoolerConfig(**value) if isinstance(value, dict) else value
        return value.model_dump(exclude_none=True) if isinstance(value, PoolerConfig) else value

    @field_validator("speculative_config")
    @classmethod
    def _speculative(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        return None if value is None else SpeculativeConfig(**value).model_dump(exclude_unset=True)


def without_nones(settings: dict[str, Any]) -> dict[str, Any]:
    """vLLM's scripts pass None to mean the default."""
    known = EngineSettings.model_fields
    return {name: value for name, value in settings.items() if value is not None or name not in known}
