"""vLLM's flags that have no counterpart here, so that one of them is not taken for a misspelling."""

_BY_REMEDY = {
    "only tensor parallelism is offered, with -tp": """
        pp pipeline-parallel-size dp data-parallel-size data-parallel-size-local data-parallel-rank
        data-parallel-start-rank data-parallel-address data-parallel-rpc-port data-parallel-backend
        data-parallel-hybrid-lb data-parallel-external-lb dcp decode-context-parallel-size pcp
        prefill-context-parallel-size ep enable-expert-parallel enable-eplb eplb-config all2all-backend
        expert-placement-strategy enable-dbo nnodes node-rank master-addr master-port headless""",
    "merge the adapter into the model's weights": """
        enable-lora lora-modules max-loras max-lora-rank max-cpu-loras lora-dtype fully-sharded-loras
        default-mm-loras enable-prompt-adapter""",
    "only text models that generate are served, so leave it out": """
        task runner convert pooler-config limit-mm-per-prompt mm-processor-kwargs mm-processor-cache-gb
        mm-processor-cache-type mm-encoder-tp-mode media-io-kwargs allowed-local-media-path allowed-media-domains
        interleave-mm-strings skip-mm-profiling disable-chunked-mm-input enable-prompt-embeds enable-mm-embeds
        language-model-only io-processor-plugin""",
    "prompts are never logged, so leave it out": """
        enable-log-requests disable-log-requests enable-log-outputs max-log-len""",
    "set FUSEPLANE_LOGGING_LEVEL": "uvicorn-log-level log-config-file log-error-stack",
    "put a proxy in front of the server": """
        allowed-origins allowed-methods allowed-headers allow-credentials middleware root-path uds ssl-ca-certs
        ssl-cert-reqs ssl-ciphers enable-ssl-refresh enable-request-id-headers api-server-count asc""",
    "use --hf-overrides": "rope-scaling rope-theta hf-config-path disable-sliding-window",
    "use --platform": "device",
    "set HF_TOKEN": "hf-token",
    "use -cc": "cudagraph-capture-sizes max-cudagraph-capture-size max-seq-len-to-capture",
    "it is always so here, so leave it out": """
        enable-prompt-tokens-details disable-fastapi-docs disable-frontend-multiprocessing use-v2-block-manager""",
    "leave it out": """
        calculate-kv-scales chat-template-content-format code-revision collect-detailed-traces
        config-format cpu-offload-gb default-chat-template-kwargs disable-cascade-attn disable-custom-all-reduce
        disable-hybrid-kv-cache-manager enable-force-include-usage enable-reasoning enable-server-load-tracking
        enable-sleep-mode enable-tokenizer-info-endpoint exclude-tools-when-tool-choice-none
        guided-decoding-backend h11-max-header-count h11-max-incomplete-event-size ignore-patterns
        kv-cache-metrics kv-events-config kv-offloading-backend kv-offloading-size kv-sharing-fast-prefill
        kv-transfer-config logits-processors logits-processor-pattern logprobs-mode long-prefill-token-threshold
        mamba-cache-dtype mamba-ssm-cache-dtype max-long-partial-prefills max-num-partial-prefills
        max-num-queued-tokens max-parallel-loading-workers model-impl model-loader-extra-config
        num-lookahead-slots num-scheduler-steps otlp-traces-endpoint override-attention-dtype
        override-generation-config prefix-caching-hash-algo profiler-config pt-load-map-location
        ray-workers-use-nsight reasoning-parser reasoning-parser-plugin response-role return-tokens-as-token-ids
        safetensors-load-strategy scheduler-cls scheduling-policy show-hidden-metrics-for-version
        stream-interval structured-outputs-config tokenizer-mode tokenizer-revision
        tokens-only tool-parser-plugin tool-server trust-request-chat-template use-tqdm-on-load worker-cls
        worker-extension-cls attention-config""",
}
_REMEDIES = {name: remedy for remedy, names in _BY_REMEDY.items() for name in names.split()}


def lacking(flag: str) -> str | None:
    """What to say of a flag, or of a name in a settings file, if it is one of these."""
    remedy = _REMEDIES.get(flag.replace("_", "-").lstrip("-").removeprefix("no-"))
    return remedy and f"{flag} is a setting of vLLM's that Fuseplane does not support; {remedy}"
