"""Where vLLM's spellings differ from ours: its other names and values, and all that it takes and Fuseplane lacks.

One rule holds for settings, Python's arguments and requests' fields. A name that Fuseplane lacks is accepted if it
changes no answer, or if its value asks for nothing. Otherwise it is refused, with what to do instead.
"""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, ClassVar, NamedTuple

from pydantic import PrivateAttr

from fuseplane.config.base import Settings
from fuseplane.errors import RequestError, SettingsError, suggest


class Absent(NamedTuple):
    remedy: str | None = None  # None if no value changes an answer
    harmless: tuple[Any, ...] = ()  # the values that ask for nothing, besides None, `default` and the empty ones
    default: bool = False
    is_switch: bool = False  # as a flag, it takes no value

    def accepts(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(self.accepts, value))
        value = value.lower() if isinstance(value, str) else value
        return self.remedy is None or value is self.default or value in (None, "", *self.harmless)


def refusals(given: Mapping[str, Any], absent: Mapping[str, Absent]) -> Iterator[tuple[str, str]]:
    """Each name that is refused, and the sentence that says so. Only numbers are quoted, for text may be a secret."""
    for name, value in given.items():
        if name in absent and not absent[name].accepts(value) and not _is_implied(name, value, given):
            shown = f"={value!r:.60}" if type(value) in (int, float) else ""
            yield name, f"{name}{shown} is not supported by Fuseplane; {absent[name].remedy}"


def _is_implied(name: str, value: Any, given: Mapping[str, Any]) -> bool:
    """Whether the other values ask for the same. Ray places replicas where there is room."""
    if name == "data_parallel_size_local":
        return given.get("distributed_executor_backend") == "ray" or str(value) == str(
            given.get("data_parallel_size", 1)
        )
    return (name, value) == ("best_of", given.get("n"))


def refusal(given: Mapping[str, Any], absent: Mapping[str, Absent]) -> str:
    """One message for all that is refused, or an empty one."""
    return ". ".join(sentence for _, sentence in refusals(given, absent))


def _names(names: str, remedy: str | None = None, *harmless: Any) -> dict[str, Absent]:
    return dict.fromkeys(names.split(), Absent(remedy, harmless))


def _flags(names: str, remedy: str | None = None, *harmless: Any) -> dict[str, Absent]:
    """A name that ends in = takes a value. That may come as a word, from a command line or a file."""
    harmless += (0, {}, "0", "none", "null", "false", "no", "off")
    return {
        name.rstrip("=").replace("-", "_"): Absent(remedy, harmless, is_switch=not name.endswith("="))
        for name in names.split()
    }


_LEAVE_OUT = "leave it out"
_USE_RAY = "to span several hosts, use distributed_executor_backend=ray"
_TEXT_ONLY = "send only text"
_NO_PROCESSORS = "logit_bias, bad_words, allowed_token_ids or structured_outputs"

# Settings.
ENGINE_AND_SERVER = {
    **_flags("""
        all2all-backend= allowed-local-media-path= allowed-media-domains= api-server-count= attention-config=
        collect-detailed-traces= cudagraph-capture-sizes= cudagraph-metrics cuda-graph-sizes= data-parallel-address=
        data-parallel-rpc-port= disable-async-output-proc disable-cascade-attn
        disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs disable-frontend-multiprocessing
        disable-hybrid-kv-cache-manager disable-log-requests disable-mm-preprocessor-cache disable-sliding-window
        enable-dbo enable-eplb enable-log-outputs enable-log-requests
        enable-mm-embeds enable-prompt-adapter enable-prompt-embeds enable-prompt-tokens-details
        enable-request-id-headers enable-server-load-tracking enable-sleep-mode enable-ssl-refresh
        enable-tokenizer-info-endpoint eplb-config= expert-placement-strategy= fully-sharded-loras
        gdn-prefill-backend= guided-decoding-backend= h11-max-header-count= h11-max-incomplete-event-size=
        ignore-patterns= interleave-mm-strings kv-cache-metrics kv-offloading-backend= kv-offloading-size=
        kv-sharing-fast-prefill language-model-only limit-mm-per-prompt= log-config-file= log-error-stack
        logits-processor-pattern= long-prefill-token-threshold= lora-dtype= mamba-block-size= mamba-cache-dtype=
        mamba-cache-mode= mamba-ssm-cache-dtype= master-addr= master-port= max-cudagraph-capture-size=
        max-log-len= max-long-partial-prefills= lora-extra-vocab-size= specialize-active-lora max-num-partial-prefills=
        max-num-queued-tokens= max-parallel-loading-workers= max-seq-len-to-capture= media-io-kwargs=
        mm-encoder-attn-backend= mm-encoder-tp-mode= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-kwargs= model-loader-extra-config= moe-backend= num-lookahead-slots=
        num-scheduler-steps= otlp-traces-endpoint= override-attention-dtype= performance-mode=
        prefix-caching-hash-algo= profiler-config= pt-load-map-location= ray-workers-use-nsight
        safetensors-load-strategy= show-hidden-metrics-for-version= skip-mm-profiling
        stream-interval= trust-request-chat-template use-tqdm-on-load use-v2-block-manager uvicorn-log-level="""),
    **_flags(
        "decode-context-parallel-size= prefill-context-parallel-size=",
        "there is no context parallelism, so use tensor_parallel_size",
        *(1, "1"),
    ),
    **_flags("nnodes=", _USE_RAY, 1, "1"),
    **_flags("data-parallel-backend=", "choose mp or ray", "mp"),
    **_flags("data-parallel-size-local= data-parallel-start-rank= node-rank= headless", _USE_RAY),
    **_flags(
        "data-parallel-rank= data-parallel-hybrid-lb data-parallel-external-lb",
        "one server routes among all of its replicas, so start whole servers behind a load balancer of your own",
    ),
    **_flags("cpu-offload-gb=", "weights stay on the device; use quantization or tensor_parallel_size to make room"),
    **_flags("default-mm-loras= enable-tower-connector-lora", "only adapters of a text model are served"),
    **_flags("io-processor-plugin= omni", "only models that take text are served"),
    # Mistral's own files are another copy of the model whose files in transformers' format lie beside them.
    **_flags("config-format=", "only transformers' config.json is read", "auto", "hf", "mistral"),
    **_flags(
        "tokenizer-mode=",
        "no model has a chat encoder built in, so give a chat_template in its place",
        *("auto", "hf", "slow", "mistral"),
    ),
    **_flags("override-generation-config=", "send those values with each request, or edit generation_config.json"),
    **_flags("rope-scaling= rope-theta= hf-config-path=", "use hf_overrides"),
    **_flags("tokenizer-revision= code-revision=", "download that revision, and name its folder", "main"),
    **_flags("hf-token=", "set HF_TOKEN in the environment", True, "true"),
    **_flags("logprobs-mode=", "logprobs are always the model's own", "raw_logprobs"),
    **_flags("response-role=", "a reply's role is always assistant", "assistant"),
    **_flags("enable-force-include-usage", "send stream_options.include_usage with each request"),
    **_flags("return-tokens-as-token-ids", "send return_token_ids with each request"),
    **_flags("exclude-tools-when-tool-choice-none", "leave the tools out of those requests"),
    **_flags("enable-reasoning"),
    **_flags("reasoning-parser-plugin=", "a format is added by the hook fuseplane_output_formats"),
    **_flags("logits-processors=", "there are no custom logits processors, so use " + _NO_PROCESSORS),
    **_flags("tool-server=", "the server runs no tools itself, so send them with each request and run them there"),
    **_flags("calculate-kv-scales", "an FP8 cache takes its scales from the checkpoint"),
    **_flags(
        "middleware= root-path= uds= ssl-ca-certs= ssl-cert-reqs= ssl-ciphers=", "put a proxy in front of the server"
    ),
    **_flags(
        """kv-events-config= kv-transfer-config= scheduler-cls= structured-outputs-config= tokens-only
        tool-parser-plugin= worker-cls= worker-extension-cls=""",
        _LEAVE_OUT,
        *("auto", *({"backend": name} for name in ("auto", "guidance", "outlines", "xgrammar"))),
    ),
}
# Values of our own settings that only suit vLLM's kernels or loaders. The default is used.
ENGINE_VALUES = {"block_size": ("1",), "load_format": ("mistral",)}
COMPILATION = _names("""
    backend compile_cache_save_format compile_mm_encoder compile_ranges_endpoints compile_ranges_split_points
    compile_sizes cudagraph_capture_sizes cudagraph_copy_inputs cudagraph_num_of_warmups cudagraph_specialize_lora
    dynamic_shapes_config fast_moe_cold_start full_cuda_graph inductor_compile_config max_capture_size
    max_cudagraph_capture_size use_cudagraph use_inductor""")
PASSES = _names("eliminate_noops enable_noop fuse_minimax_qk_norm")
POOLING = {
    **_names("task output_kind skip_reading_prefix_cache"),
    **_names("enable_chunked_processing max_embed_len", "split long texts yourself, or truncate them"),
    **_names("tok_pooling_type step_tag_id returned_token_ids", "a sequence gives one vector, so leave it out"),
    **_names("logit_bias logit_scale logit_mean logit_sigma", "set use_activation to false, and scale the logits"),
}
# Their flags take several values.
LISTS = (
    *("allowed_media_domains", "cuda_graph_sizes", "cudagraph_capture_sizes", "ignore_patterns"),
    *("logits_processors",),
)

# Python's arguments.
_DECODING = {
    **_names("logits_processors", f"use {_NO_PROCESSORS}"),
    **_names("guided_decoding", "use structured_outputs", {}),
    **_names("use_beam_search", "call LLM.beam_search, in Python"),
}
SAMPLING_FIELDS = {
    **_DECODING,
    **_names("best_of", "set n and logprobs=0, and choose by cumulative_logprob", 1),
    **_names("flat_logprobs extra_args", _LEAVE_OUT, {}),
    "spaces_between_special_tokens": Absent("text is decoded as the tokenizer defines it", default=True),
}
PROMPT_ENTRIES = _names("multi_modal_data multi_modal_uuids mm_processor_kwargs", _TEXT_ONLY, {})
_CALL = {
    **_names("priority trace_headers data_parallel_rank concurrency_limit"),
    **_names("prompt_adapter_request", "only LoRA adapters are served, through lora_request", {}),
    **_names("guided_options_request", "use SamplingParams(structured_outputs=...)", {}),
    **_names("mm_processor_kwargs", _TEXT_ONLY, {}),
    **_names("tokenization_kwargs", "use SamplingParams(truncate_prompt_tokens=...), or give prompt_token_ids", {}),
    **_names("prompt_token_ids prompt_text", "give each prompt as {'prompt_token_ids': [...], 'prompt': text}"),
    **_names("chat_template_content_format", "the format is chosen from the chat template", "auto"),
    **_names("reasoning_ended", "only a chat's reasoning is parsed"),
}

# Requests' fields, with their names in OpenAI's API, SGLang and llama.cpp.
TOKENIZE_FIELDS = {
    **_names("chat_template", "start the server with --chat-template"),
    **_names("functions", "use tools"),
    **_names("system instructions", "send a system message to /v1/chat/completions"),
    **_names("enable_thinking reasoning thinking think", "use reasoning_effort or chat_template_kwargs in a chat", {}),
    **_names("truncate_prompt_tokens", "only a completion's prompt is truncated"),
    **_names("extra_body", "put its fields at the top of the request", {}),
}
GENERATION_FIELDS = {
    **TOKENIZE_FIELDS,
    **_DECODING,
    **_names("function_call", "use tool_choice", "none", "auto"),
    **_names("audio moderation web_search_options suffix", _LEAVE_OUT),
    **_names("modalities", "ask only for text", "text"),
    **_names("best_of", "set n and logprobs, and choose among the answers", 1),
    **_names("guided_json json_schema", 'use structured_outputs: {"json": ...}'),
    **_names("guided_regex regex", 'use structured_outputs: {"regex": ...}'),
    **_names("guided_choice", 'use structured_outputs: {"choice": ...}'),
    **_names("guided_grammar grammar ebnf structural_tag", 'use structured_outputs: {"grammar": ...}'),
    **_names("return_tokens_as_token_ids", "use return_token_ids"),
    **_names("return_prompt_text", "use return_token_ids and /detokenize"),
    **_names("prompt_embeds multi_modal_data images image_data audio_data video_data", _TEXT_ONLY),
    **_names("lora_path lora_request lora", "give the adapter's name as model"),
    **_names("guided_whitespace_pattern thinking_token_budget repetition_detection watermarking", _LEAVE_OUT),
    **_names("kv_transfer_params ec_transfer_params vllm_xargs", _LEAVE_OUT, {}),
    **_names("max_new_tokens max_output_tokens max_completion_tokens n_predict num_predict", "use max_tokens"),
    **_names("min_new_tokens", "use min_tokens", 0),
    **_names("stop_sequences", "use stop"),
    **_names("random_seed", "use seed"),
    **_names("repeat_penalty", "use repetition_penalty", 1),
    **_names("typical_p tfs tfs_z", "use top_p or min_p", 1),
    **_names("top_a mirostat mirostat_mode dry_multiplier xtc_probability no_repeat_ngram_size", _LEAVE_OUT, 0),
    # Each of these belongs to the other route.
    **_names("prompt echo", "use /v1/completions"),
    **_names("messages tools documents top_logprobs", "use /v1/chat/completions", 0),
}
POOLING_FIELDS = {
    **_names("messages", "send the texts as input"),
    **_names("instruction prompt", "use prompt_name, or put it in the text"),
    **_names("max_tokens_per_doc max_tokens_per_query max_chunks_per_doc", "use truncate_prompt_tokens", 0),
    **_names("rank_fields late_chunking mm_processor_kwargs", _LEAVE_OUT, {}),
}
NESTED_FIELDS = {
    "structured_outputs": {
        **_names("structural_tag", "use grammar"),
        **_names("whitespace_pattern disable_any_whitespace", _LEAVE_OUT),
        **_names("disable_additional_properties", "set additionalProperties to false in the schema"),
    },
    "response_format": _names("schema", 'use the type json_schema, with json_schema: {"schema": ...}'),
}
MESSAGE_FIELDS = {**_names("function_call", "use tool_calls"), **_names("audio images", _TEXT_ONLY)}

# vLLM's other spellings of our values.
OP_NAMES = {
    "quant_fp8": "quantize",
    **dict.fromkeys(("unified_attention", "unified_attention_with_output"), "attention"),
    **dict.fromkeys(("unified_mla_attention", "unified_mla_attention_with_output"), "latent_attention"),
    **dict.fromkeys(("unified_kv_cache_update", "unified_mla_kv_cache_update"), "write_kv"),
}
_TASKS = {
    "auto": "auto",
    "generate": "generate",
    **dict.fromkeys(("embed", "embedding", "classify", "score"), "pooling"),
}
_VALUES: dict[str, dict[str, Any]] = {
    "dtype": {"half": "float16", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"},
    "load_format": dict.fromkeys(("hf", "fastsafetensors", "instanttensor", "runai_streamer"), "auto"),
    "quantization": {"int8_per_channel_weight_only": "int8"},
    "distributed_executor_backend": {"uni": "mp"},
    "platform": {"auto": None},
    "mode": {"0": "NONE", "1": "STOCK_TORCH_COMPILE", "2": "DYNAMO_TRACE_ONCE", "3": "VLLM_COMPILE"},
    "cudagraph_mode": {"0": "NONE", "1": "PIECEWISE", "2": "FULL"},
}


def translated(name: str, value: Any) -> Any:
    """Our spelling of a setting's value."""
    return _VALUES[name].get(str(value), value)


def task_settings(task: Any) -> dict[str, str]:
    """vLLM's older `task` is `runner` and `convert` in one."""
    if (runner := _TASKS.get(str(task or "auto"))) is None:
        raise ValueError(f"task={task!r:.60} is not supported by Fuseplane; use {', '.join(_TASKS)}")
    return {"runner": runner} | ({"convert": task} if task in ("embed", "classify") else {})


def count(value: Any) -> Any:
    """4k is 4,000 and 4K is 4,096."""
    if isinstance(value, str) and (parts := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])", value.strip(), re.IGNORECASE)):
        number, suffix = parts.groups()
        return int(Decimal(number) * (1024 if suffix.isupper() else 1000) ** ("kmgt".index(suffix.lower()) + 1))
    return value


def check_call(given: Mapping[str, Any]) -> None:
    """For the keywords that `generate`, `chat` or `beam_search` does not name itself."""
    for name in given:
        if name not in _CALL:
            known = [*_CALL, "lora_request", "sampling_params", "use_tqdm", "chat_template_kwargs"]
            remedy = suggest(name, known, "sampling settings go in SamplingParams", cutoff=0.8)
            raise RequestError(f"{name} is not an argument of this call; {remedy}")
    if cause := refusal(given, _CALL):
        raise RequestError(cause)


class VllmSettings(Settings):
    """Also takes the names in `absent`, and vLLM's other names for its own fields."""

    absent: ClassVar[Mapping[str, Absent]] = {}
    absent_values: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    renamed: ClassVar[Mapping[str, str]] = {}
    _ignored: list[str] = PrivateAttr([])

    def __init__(self, **values: Any) -> None:
        if "data_parallel_backend" in self.absent and values.get("data_parallel_backend") == "ray":
            values["distributed_executor_backend"] = values.pop("data_parallel_backend")
        absent = {name: values.pop(name) for name in list(values) if name in self.absent}
        absent |= {name: values.pop(name) for name, ones in self.absent_values.items() if str(values.get(name)) in ones}
        renamed = {self.renamed[name]: values.pop(name) for name in list(values) if name in self.renamed}
        causes = [sentence for _, sentence in refusals(renamed | values | absent, self.absent)]
        try:
            super().__init__(**renamed | values)
        except SettingsError as error:
            causes.append(str(error))
        if causes:
            raise SettingsError(". ".join(causes))
        self._ignored = [name for name, value in absent.items() if value is not None]

    def ignored(self) -> list[str]:
        """The dotted names that were accepted and have no effect."""
        groups = ((name, one) for name, one in self if isinstance(one, VllmSettings))
        return [*self._ignored, *(f"{name}.{inner}" for name, one in groups for inner in one.ignored())]
