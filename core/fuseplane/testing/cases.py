"""Small models of every family and scheme. Their plans are where the kit finds valid sites."""

import random
from dataclasses import dataclass, replace
from typing import Any, Literal

from fuseplane.worker.harness.steps import VOCAB_SIZE

MAX_TOKENS = 2048  # in a step, and in a context
MAX_SEQS = 8
DTYPES = ("bfloat16", "float16", "float32")
Size = Literal["odd", "round", "wide", "full"]

_WINDOW = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 512}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2, "n_shared_experts": 1}
_GROWING = {"llama_4_scaling_beta": 0.3}
_TWO_LAYERS = {"num_hidden_layers": 2}  # of different kinds
_FOUR_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_GEMMA_PARTS = {"hidden_size_per_layer_input": 32, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
FAMILIES: dict[str, dict[str, Any]] = {
    "Llama": {},
    "Mistral": {"sliding_window": 21},
    "Qwen2": _WINDOW | {"tie_word_embeddings": True, "rope_parameters": _YARN},
    "Qwen3": {"attention_bias": True},
    "Qwen3Moe": {"num_experts": 6, "num_experts_per_tok": 2, "norm_topk_prob": True},
    "DeepseekV2": _ROUTED | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "rope_interleave": False},
    "DeepseekV3": _ROUTED,
    "DeepseekV32": _ROUTED | {"index_n_heads": 16, "index_topk": 13},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 21, "swiglu_limit": 1.5}
    | {"rope_parameters": _YARN | {"truncate": False}},  # its default would stretch the context past MAX_TOKENS
    "Granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0},
    "Ministral3": {"rope_parameters": _YARN | {"original_max_position_embeddings": 8, "factor": 256.0} | _GROWING},
    "Gemma4": _TWO_LAYERS | _GEMMA_PARTS | {"sliding_window": 21, "final_logit_softcapping": 3.0},
    "Lfm2": _TWO_LAYERS | {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    "Qwen3_5": _TWO_LAYERS | {"full_attention_interval": 2},
    "Qwen3Next": _TWO_LAYERS | _FOUR_EXPERTS | {"full_attention_interval": 2, "shared_expert_intermediate_size": 128},
    "NemotronH": {"hybrid_override_pattern": "M*E", "time_step_limit": [0.05, 2.0], "n_routed_experts": 4}
    | {"num_experts_per_tok": 2, "n_group": 1, "moe_shared_expert_intermediate_size": 128},
}


def _int8(strategy: str) -> dict[str, Any]:
    inputs = {"strategy": strategy, "dynamic": strategy == "token"}
    group = {"targets": ["Linear"], "weights": {"strategy": "channel"}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": group}}


_FP8 = {"quant_method": "fp8"}
SCHEMES: dict[str, dict[str, Any] | None] = {
    "16": None,
    "fp8_static": _FP8 | {"activation_scheme": "static"},
    "fp8_token": _FP8,
    "fp8_group": _FP8 | {"weight_block_size": [128, 128]},
    "fp8_group_64": _FP8 | {"weight_block_size": [64, 64]},
    "fp8_group_power_of_two": _FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
    "int8_static": _int8("tensor") | {"ignore": ["lm_head"]},
    "int8_token": _int8("token") | {"ignore": ["lm_head"]},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "lm_head": True},
    "int4_act_order": {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    "mxfp4": {"quant_method": "mxfp4"},  # of experts only
}
_EXPERTS = ("num_experts", "n_routed_experts", "num_local_experts")
_WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_LATENT_WIDTHS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_SIZES = {
    "round": ((128, 256, 4, 2, 64), (128, 128, 32, 64, 64)),
    "wide": ((1024, 1280, 16, 2, 128), (256, 512, 128, 64, 128)),
    "full": ((4096, 14336, 32, 8, 128), (1536, 512, 128, 64, 128)),  # one layer of an 8B model, for timing
}
# A recurrent layer's heads, their groups, and the two sides of a head's state.
_STATE_SIZES = {"odd": (3, 1, 24, 20), "round": (4, 2, 32, 16), "wide": (4, 2, 128, 128), "full": (32, 16, 128, 128)}
_DELTA_NET = ("linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim")
_MAMBA = ("mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim")


@dataclass(frozen=True)
class Case:
    family: str  # or a folder that the user gave
    scheme: str = "16"
    dtype: str = "bfloat16"
    size: Size = "round"
    block_size: int = 16
    fp8_cache: bool = False
    num_layers: int = 1
    lora_rank: int = 0  # if not 0, the most that the adapters of its three slots have
    picks_experts: bool = True  # otherwise each token weighs them all
    picks_tokens: bool = True  # otherwise sparse attention's top-k holds any context
    pooling_type: str | None = None  # if it pools
    hidden_act: str = "gelu"  # of an encoder

    @property
    def is_generated(self) -> bool:
        return self.family in (*FAMILIES, "Bert")

    def __str__(self) -> str:
        scheme = [] if self.scheme == "16" else [self.scheme]
        scheme += [f"LoRA of rank {self.lora_rank}"] if self.lora_rank else []
        size = [f"{self.size} sizes"] if self.is_generated else []
        cache = f"{'FP8 ' * self.fp8_cache}blocks of {self.block_size}"
        return f"{self.family} ({', '.join([self.dtype, *scheme, *size, cache])})"

    @property
    def order(self) -> tuple[int, bool]:
        """The smallest and plainest first."""
        return ("odd", "round", "wide", "full").index(self.size), self.scheme != "16"

    @property
    def may_quantise_activations(self) -> bool:
        return self.fp8_cache or self.scheme.startswith(("fp8", "int8", "nvfp4"))

    def config(self, seed: int) -> dict[str, Any]:
        plain, latent = _odd_sizes(seed) if self.size == "odd" else _SIZES[self.size]
        values: dict[str, Any] = dict(zip((*_WIDTHS, *_LATENT_WIDTHS), (*plain, *latent), strict=True))
        values["vocab_size"] = 32000 if self.size == "full" else VOCAB_SIZE
        if self.family == "Bert":  # with CLS it is a classifier
            name = "BertForSequenceClassification" if self.pooling_type == "CLS" else "BertModel"
            values |= {"hidden_size": values["num_attention_heads"] * values["head_dim"], "num_hidden_layers": 1}
            values |= {"max_position_embeddings": MAX_TOKENS, "hidden_act": self.hidden_act}
            return values | {"architectures": [name], "model_type": "bert"}
        values["moe_intermediate_size"] = {"odd": 48, "full": 768}.get(self.size, 128)
        if self.family == "GptOss":  # as in the real one, no kernel's multiple divides the hidden size
            values["hidden_size"] += 64
            values["intermediate_size"] = values["moe_intermediate_size"]
        for names in (_DELTA_NET, _MAMBA):
            values |= zip(names, _STATE_SIZES[self.size], strict=True)
        values |= {"num_hidden_layers": self.num_layers} | FAMILIES[self.family]
        if self.family == "Gemma4":
            values |= {"global_head_dim": 2 * values["head_dim"], "vocab_size_per_layer_input": values["vocab_size"]}
        if "index_topk" in values:
            values["index_head_dim"] = 24 if self.size == "odd" else 128
            values |= {"index_n_heads": 64, "index_topk": 301} if self.size in ("wide", "full") else {}
            values |= {} if self.picks_tokens else {"index_topk": MAX_TOKENS}
        if not self.picks_experts and (count := next((values[name] for name in _EXPERTS if name in values), None)):
            values |= {"num_experts_per_tok": count, "topk_group": values.get("n_group")}
        return values | {
            "architectures": [f"{self.family}ForCausalLM"],
            "quantization_config": SCHEMES[self.scheme],
            "first_k_dense_replace": self.num_layers - 1,
            "max_position_embeddings": MAX_TOKENS,
            "rms_norm_eps": 1e-5,
        }


def _odd_sizes(seed: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    pick = random.Random(seed).choice
    heads = pick([(3, 1), (6, 2), (5, 5), (7, 1)])
    return (pick([72, 88, 104]), pick([56, 120, 136]), *heads, pick([24, 40, 80])), (40, pick([24, 48]), 16, 8, 24)


# One for each kind of site. A search that varies the settings tries these alone.
FEW = (
    Case("Llama"),
    Case("Qwen3"),
    Case("DeepseekV3"),
    Case("GptOss"),
    Case("Qwen3", dtype="float32"),
    Case("Llama", "fp8_static"),
    Case("Llama", "fp8_static", fp8_cache=True),
    Case("Llama", "fp8_group"),
    Case("Llama", "int8_token"),
    Case("Llama", "nvfp4", fp8_cache=True),
    Case("DeepseekV3", "fp8_token", size="wide"),
    Case("DeepseekV3", "fp8_static", size="wide"),
    Case("Qwen3Moe", "int4"),
)


def _every_case() -> list[Case]:
    cases = [*FEW, *(Case(family) for family in FAMILIES), Case("GptOss", "mxfp4")]
    for index, family in enumerate(("Llama", "Qwen3", "DeepseekV3", "GptOss")):
        cases += [Case(family, dtype=DTYPES[(index + turn) % 3], size="odd", block_size=8 << turn) for turn in range(3)]
        cases += [Case(family, dtype="float16", block_size=64), Case(family, size="wide"), Case(family, fp8_cache=True)]
    for index, scheme in enumerate(list(SCHEMES)[1:-1]):
        cases += [Case("Llama", scheme), Case("DeepseekV3", scheme), Case("Qwen3", scheme, DTYPES[1 + index % 2])]
    cases += [Case("Llama", scheme, "float16", "odd") for scheme in ("fp8_static", "fp8_token", "int8_token")]
    cases += [replace(case, size="wide") for case in FEW if case.scheme != "16"]
    cases += [Case("DeepseekV32", dtype=DTYPES[1 + turn], size="odd", block_size=8 << 2 * turn) for turn in range(2)]
    cases += [Case("DeepseekV32", size="wide"), Case("DeepseekV32", fp8_cache=True)]
    cases += [Case("DeepseekV32", scheme) for scheme in ("fp8_static", "fp8_group", "nvfp4")]
    for index, family in enumerate(("Qwen3_5", "NemotronH")):
        cases += [Case(family, dtype=dtype, size="odd") for dtype in (DTYPES[index], "float32")]
        cases.append(Case(family, dtype=DTYPES[1 - index], size="wide"))
    cases += [Case("Qwen3_5", "fp8_token"), Case("NemotronH", "fp8_token"), Case("Gemma4", dtype="float16", size="odd")]
    return sorted(dict.fromkeys(cases), key=lambda case: case.order)


CASES = tuple(_every_case())
# For the ops that only encoders and pooling have. A decoder's pooling keeps a state.
POOLING_CASES = (
    Case("Bert", dtype="float32", size="odd", pooling_type="CLS"),
    Case("Bert", dtype="float16", size="odd", pooling_type="MAX", hidden_act="gelu_new"),
    Case("Llama", dtype="float32", size="odd", pooling_type="MEAN"),
    Case("Bert", pooling_type="MEAN"),
    Case("Bert", dtype="float32", pooling_type="MEAN", hidden_act="relu"),
    Case("Llama", pooling_type="MAX"),
    Case("Llama", dtype="float16", pooling_type="CLS"),
    Case("Bert", size="wide", pooling_type="CLS"),
)
LORA_CASES = (
    Case("Llama", dtype="float32", size="odd", lora_rank=5),
    Case("Qwen3Moe", dtype="float16", size="odd", lora_rank=40),
    Case("Qwen2", lora_rank=16),
    Case("Llama", size="wide", lora_rank=16),
)
