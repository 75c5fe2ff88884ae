"""vLLM's settings that have no counterpart here, as flags, in a settings file, and as keywords.

One that asks for what Fuseplane does anyway, or that only tunes something which it lacks, is accepted, and start-up
names it. One that asks for more is refused.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import PrivateAttr

from fuseplane.config.base import Settings
from fuseplane.errors import SettingsError


class Absent(NamedTuple):
    is_switch: bool  # as a flag, it takes no value
    remedy: str | None = None  # if it is refused
    harmless: tuple[str, ...] = ()  # the values at which it is not, besides empty and false ones

    def refuses(self, value: Any) -> bool:
        words = [str(one).lower() for one in (value if isinstance(value, list | tuple) else [value])]
        return bool(self.remedy) and any(word not in (*_OFF, *self.harmless) for word in words)


_OFF = ("", "none", "null", "false", "no", "off", "0", "0.0", "{}", "[]")


def _absent(names: str, remedy: str | None = None, *harmless: str) -> dict[str, Absent]:
    """A name that ends in = takes a value."""
    return {
        name.rstrip("=").replace("-", "_"): Absent(not name.endswith("="), remedy, harmless) for name in names.split()
    }


ENGINE_AND_SERVER = {
    **_absent("""
        all2all-backend= allowed-local-media-path= allowed-media-domains= api-server-count= attention-config=
        collect-detailed-traces= cudagraph-capture-sizes= cudagraph-metrics cuda-graph-sizes= data-parallel-address=
        data-parallel-backend= data-parallel-rpc-port= disable-async-output-proc disable-cascade-attn
        disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs disable-frontend-multiprocessing
        disable-hybrid-kv-cache-manager disable-log-requests disable-mm-preprocessor-cache disable-sliding-window
        enable-dbo enable-eplb enable-expert-parallel enable-log-outputs enable-log-requests enable-lora
        enable-mm-embeds enable-prompt-adapter enable-prompt-embeds enable-prompt-tokens-details
        enable-request-id-headers enable-server-load-tracking enable-sleep-mode enable-ssl-refresh
        enable-tokenizer-info-endpoint eplb-config= expert-placement-strategy= fully-sharded-loras
        gdn-prefill-backend= guided-decoding-backend= h11-max-header-count= h11-max-incomplete-event-size=
        ignore-patterns= interleave-mm-strings kv-cache-metrics kv-offloading-backend= kv-offloading-size=
        kv-sharing-fast-prefill language-model-only limit-mm-per-prompt= log-config-file= log-error-stack
        logits-processor-pattern= long-prefill-token-threshold= lora-dtype= mamba-block-size= mamba-cache-dtype=
        mamba-cache-mode= mamba-ssm-cache-dtype= master-addr= master-port= max-cpu-loras= max-cudagraph-capture-size=
        max-log-len= max-long-partial-prefills= max-lora-rank= max-loras= max-num-partial-prefills=
        max-num-queued-tokens= max-parallel-loading-workers= max-seq-len-to-capture= media-io-kwargs=
        mm-encoder-attn-backend= mm-encoder-tp-mode= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-kwargs= model-impl= model-loader-extra-config= moe-backend= num-lookahead-slots=
        num-scheduler-steps= otlp-traces-endpoint= override-attention-dtype= performance-mode=
        prefix-caching-hash-algo= profiler-config= pt-load-map-location= ray-workers-use-nsight
        safetensors-load-strategy= scheduling-policy= show-hidden-metrics-for-version= skip-mm-profiling
        stream-interval= trust-request-chat-template use-tqdm-on-load use-v2-block-manager uvicorn-log-level="""),
    **_absent(
        """pipeline-parallel-size= data-parallel-size= data-parallel-size-local= decode-context-parallel-size=
        prefill-context-parallel-size= nnodes=""",
        "only tensor parallelism is offered, with tensor_parallel_size",
        "1",
    ),
    **_absent(
        """data-parallel-rank= data-parallel-start-rank= data-parallel-hybrid-lb data-parallel-external-lb node-rank=
        headless""",
        "to span several hosts, use distributed_executor_backend=ray",
    ),
    **_absent("cpu-offload-gb=", "weights stay on the device; use quantization or tensor_parallel_size to make room"),
    **_absent("lora-modules= default-mm-loras=", "merge the adapter into the model's weights"),
    **_absent("task= runner= convert=", "only models that generate text are served", "auto", "generate"),
    **_absent("pooler-config= io-processor-plugin= omni", "only models that generate text are served"),
    **_absent("tokenizer-mode= config-format=", "only transformers' format is read", "auto", "hf", "slow"),
    **_absent("chat-template-content-format=", "the format is chosen from the chat template", "auto"),
    **_absent("default-chat-template-kwargs=", "send chat_template_kwargs with each request"),
    **_absent("override-generation-config=", "send those values with each request, or edit generation_config.json"),
    **_absent("rope-scaling= rope-theta= hf-config-path=", "use hf_overrides"),
    **_absent("tokenizer-revision= code-revision=", "download that revision, and name its folder", "main"),
    **_absent("hf-token=", "set HF_TOKEN in the environment", "true"),
    **_absent("logprobs-mode=", "logprobs are always the model's own", "raw_logprobs"),
    **_absent("response-role=", "a reply's role is always assistant", "assistant"),
    **_absent("enable-force-include-usage", "send stream_options.include_usage with each request"),
    **_absent("return-tokens-as-token-ids", "send return_token_ids with each request"),
    **_absent("exclude-tools-when-tool-choice-none", "leave the tools out of those requests"),
    **_absent("enable-reasoning reasoning-parser= reasoning-parser-plugin=", "reasoning stays in a reply's content"),
    **_absent("logits-processors=", "use logit_bias or structured_outputs"),
    **_absent("calculate-kv-scales", "an FP8 cache takes its scales from the checkpoint"),
    **_absent(
        """allowed-origins= allowed-methods= allowed-headers= allow-credentials middleware= root-path= uds=
        ssl-ca-certs= ssl-cert-reqs= ssl-ciphers=""",
        "put a proxy in front of the server",
    ),
    **_absent(
        """kv-events-config= kv-transfer-config= scheduler-cls= structured-outputs-config= tokens-only
        tool-parser-plugin= tool-server= worker-cls= worker-extension-cls=""",
        "it has no counterpart",
        *("auto", *(str({"backend": name}) for name in ("auto", "guidance", "outlines", "xgrammar"))),
    ),
}
COMPILATION = _absent("""
    backend compile_cache_save_format compile_mm_encoder compile_ranges_endpoints compile_ranges_split_points
    compile_sizes cudagraph_capture_sizes cudagraph_copy_inputs cudagraph_num_of_warmups cudagraph_specialize_lora
    dynamic_shapes_config fast_moe_cold_start full_cuda_graph inductor_compile_config max_capture_size
    max_cudagraph_capture_size use_cudagraph use_inductor""")
PASSES = _absent("eliminate_noops enable_noop fuse_minimax_qk_norm")
# Their flags take several values.
LISTS = (
    *("allowed_media_domains", "cuda_graph_sizes", "cudagraph_capture_sizes", "ignore_patterns"),
    *("logits_processors", "lora_modules"),
)
SHORT_NAMES = {
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "ep": "enable_expert_parallel",
    "asc": "api_server_count",
    "ac": "attention_config",
}


class VllmSettings(Settings):
    """Also takes the names in `absent`, and vLLM's other names for its own fields."""

    absent: ClassVar[Mapping[str, Absent]] = {}
    renamed: ClassVar[Mapping[str, str]] = {}
    _ignored: list[str] = PrivateAttr([])

    def __init__(self, **values: Any) -> None:
        lacking = {name: values.pop(name) for name in list(values) if name in self.absent}
        # A value is not quoted, for it may be a secret.
        causes = [
            f"{name} is a setting of vLLM's that Fuseplane does not support; {self.absent[name].remedy}"
            for name, value in lacking.items()
            if self.absent[name].refuses(value)
        ]
        others = {self.renamed[name]: values.pop(name) for name in list(values) if name in self.renamed}
        try:
            super().__init__(**others | values)
        except SettingsError as error:
            causes.append(str(error))
        if causes:
            raise SettingsError(". ".join(causes))
        self._ignored = [name for name, value in lacking.items() if value is not None]

    def ignored(self) -> list[str]:
        """The dotted names that were accepted and have no effect."""
        groups = ((name, one) for name, one in self if isinstance(one, VllmSettings))
        return [*self._ignored, *(f"{name}.{inner}" for name, one in groups for inner in one.ignored())]
