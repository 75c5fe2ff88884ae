"""From a GGUF file's metadata to the `config.json` of a built-in family.

What the converter does not write is read from the tensors, or else is what llama.cpp assumes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fuseplane.errors import CheckpointError
from fuseplane.loading.gguf.header import Header

Config = dict[str, Any]
_SIGMOID = 2  # of `expert_gating_func`
_GEMMA3_27B_LAYERS = 62  # that size alone scales its queries by the width of the model over its heads


class Metadata:
    """An architecture's keys, without their prefix."""

    def __init__(self, header: Header) -> None:
        self.architecture = str(header.metadata["general.architecture"])
        self.tensors, self._values = header.tensors, header.metadata
        self.num_layers = 0

    def __getitem__(self, key: str) -> Any:
        return self._values[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(f"{self.architecture}.{key}", default)

    def given(self, **keys: str) -> Config:
        """Under new names, the values of those keys that the file has."""
        return {name: value for name, key in keys.items() if (value := self.get(key)) is not None}

    def first(self, key: str, default: Any = None) -> Any:
        """Of a key that may list each layer's value, with 0 for a layer that has no use for it."""
        value = self.get(key, default)
        return next(filter(None, value), default) if isinstance(value, list) else value

    def has(self, name: str) -> list[bool]:
        """Which layers have this tensor."""
        return [f"blk.{index}.{name}" in self.tensors for index in range(self.num_layers)]

    def floats(self, name: str) -> list[float]:
        stored = self.tensors[name]
        return list(stored.read(stored.shape[-1], range(1)).view(np.float32)[0].tolist())


def read_config(header: Header) -> Config:
    file = Metadata(header)
    if file.architecture not in _FAMILIES:
        raise CheckpointError(
            f"{header.paths[0]} has the architecture {file.architecture:.40}, which is not read from GGUF; "
            f"use the model's safetensors, or a file of {', '.join(_FAMILIES)}"
        )
    if file.get("attention.causal") is False or file.get("pooling_type"):
        raise CheckpointError(f"{header.paths[0]} is an embedding model; choose one that generates text")
    file.num_layers = file["block_count"] - file.get("nextn_predict_layers", 0)
    if not 0 < file.num_layers <= len(file.tensors):
        raise CheckpointError(f"{header.paths[0]} has too few tensors for its layers; give a file of the whole model")
    model_type, *parts = _FAMILIES[file.architecture]
    config = {"model_type": model_type} | _common(file)
    for part in parts:
        config |= part(file, config)
    return config


def _common(file: Metadata) -> Config:
    hidden_size, num_heads = file["embedding_length"], file.first("attention.head_count")
    head_size = file.get("attention.key_length", hidden_size // num_heads)
    has_bias = {name: any(file.has(f"{name}.bias")) for name in ("attn_q", "attn_qkv", "attn_output", "ffn_up")}
    return {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": file.first("feed_forward_length") or hidden_size,  # a model of experts may have none
        "num_hidden_layers": file.num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": file.first("attention.head_count_kv", num_heads),
        "head_dim": head_size,
        "max_position_embeddings": file["context_length"],
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon") or file["attention.layer_norm_epsilon"],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": has_bias["attn_q"] or has_bias["attn_qkv"],
        "attention_out_bias": has_bias["attn_output"],
        "mlp_bias": has_bias["ffn_up"] or any(file.has("ffn_up_shexp.bias")),
        "use_bias": has_bias["ffn_up"],
        "sliding_window": file.get("attention.sliding_window") or None,
        "rope_parameters": _rope(file, head_size),
    }


def _rope(file: Metadata, head_size: int) -> Config:
    rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", 10000.0)}
    if (rotated := file.get("rope.dimension_count", head_size)) < head_size:
        rope["partial_rotary_factor"] = (rotated + 0.5) / head_size  # the product is rounded down
    original = file.get("rope.scaling.original_context_length", file["context_length"])
    kind, factor = (
        file.get("rope.scaling.type", "linear"),
        file.get("rope.scaling.factor", file.get("rope.scale_linear")),
    )
    # Llama 3's scaling is stored as a divisor for each pair, which is what LongRoPE has.
    divisors = {
        key: file.floats(f"{name}.weight")
        for name, key in (("rope_freqs", "short"), ("rope_factors_short", "short"), ("rope_factors_long", "long"))
        if f"{name}.weight" in file.tensors
    }
    if divisors:
        return rope | {
            "rope_type": "longrope",
            "original_max_position_embeddings": original,
            "attention_factor": file.get("rope.scaling.attn_factor", 1.0),
            **{f"{key}_factor": values for key, values in divisors.items()},
        }
    if not factor or kind == "none":
        return rope
    keys = {key: f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow", "truncate")}
    yarn = file.given(attention_factor="rope.scaling.yarn_attn_factor", **keys)
    return rope | {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original} | yarn


def _with_rope(config: Config, **changes: Any) -> Config:
    return {"rope_parameters": config["rope_parameters"] | changes}


def _experts(file: Metadata, config: Config) -> Config:
    """Families have three names for the number of experts, and those that do not read a key pass over it."""
    count, width = file["expert_count"], file.first("expert_feed_forward_length", config["intermediate_size"])
    return {
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), count),
        "num_experts_per_tok": file["expert_used_count"],
        "moe_intermediate_size": width,
        "norm_topk_prob": file.get("expert_weights_norm", not file.architecture.startswith(("deepseek", "glm"))),
        "routed_scaling_factor": file.get("expert_weights_scale") or 1.0,
        "n_group": file.get("expert_group_count") or 1,
        "topk_group": file.get("expert_group_used_count") or 1,
        "n_shared_experts": file.get("expert_shared_count", 0),
        **dict.fromkeys(("first_k_dense_replace", "num_dense_layers"), file.get("leading_dense_block_count", 0)),
        **file.given(shared_expert_intermediate_size="expert_shared_feed_forward_length"),
    }


def _llama(file: Metadata, config: Config) -> Config:
    return _experts(file, config) | {"model_type": "mixtral"} if file.get("expert_count") else {}


def _ministral3(file: Metadata, config: Config) -> Config:
    beta, gain = file.get("attention.temperature_scale", 0.0), file.get("rope.scaling.yarn_log_multiplier")
    return _with_rope(config, llama_4_scaling_beta=beta, mscale=1.0, mscale_all_dim=gain)


def _smollm3(file: Metadata, config: Config) -> Config:
    return file.given(no_rope_layers="attention.rope_pattern")


def _granite(file: Metadata, config: Config) -> Config:
    return {"attention_multiplier": file.get("attention.scale") or config["head_dim"] ** -0.5} | file.given(
        embedding_multiplier="embedding_scale", residual_multiplier="residual_scale", logits_scaling="logit_scale"
    )


def _phi3(file: Metadata, config: Config) -> Config:
    return file.given(original_max_position_embeddings="rope.scaling.original_context_length")


def _gpt_oss(file: Metadata, config: Config) -> Config:
    return _with_rope(config, truncate=file.get("rope.scaling.yarn_truncate", False))


def _glm4(file: Metadata, config: Config) -> Config:
    return {"use_qk_norm": any(file.has("attn_q_norm.weight"))}


def _deepseek(file: Metadata, config: Config) -> Config:
    """Files from before llama.cpp absorbed MLA give the sizes of a head without `_mla`."""
    rope_size = file["rope.dimension_count"]
    key_size, value_size = (
        file.get(f"attention.{kind}_length_mla") or file[f"attention.{kind}_length"] for kind in ("key", "value")
    )
    gain = round(10 * file.get("rope.scaling.yarn_log_multiplier", 0), 6)
    is_sigmoid = file.get("expert_gating_func") == _SIGMOID or any(file.has("exp_probs_b.bias"))
    return {
        "model_type": config["model_type"] if is_sigmoid else "deepseek_v2",
        "topk_method": "group_limited_greedy",
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": file.get("attention.q_lora_rank") or None,
        "kv_lora_rank": file["attention.kv_lora_rank"],
        "qk_rope_head_dim": rope_size,
        "qk_nope_head_dim": key_size - rope_size,
        "v_head_dim": value_size,
        "attention_bias": config["attention_out_bias"],
        **_with_rope(config, partial_rotary_factor=1, mscale=gain, mscale_all_dim=gain),
    }


def _indexer(file: Metadata, config: Config) -> Config:
    own = file.get("attention.indexer.types") or file.has("indexer.attn_k.weight")
    return {
        "index_n_heads": file["attention.indexer.head_count"],
        "index_head_dim": file["attention.indexer.key_length"],
        "index_topk": file["attention.indexer.top_k"],
        "indexer_types": ["full" if one else "shared" for one in own],
    }


def _delta_net(file: Metadata, config: Config) -> Config:
    return {
        "layer_types": ["linear_attention" if one else "full_attention" for one in file.has("ssm_a")],
        "attention_bias": config["attention_out_bias"],
        "linear_conv_kernel_dim": file["ssm.conv_kernel"],
        "linear_key_head_dim": file["ssm.state_size"],
        "linear_num_key_heads": file["ssm.group_count"],
        "linear_num_value_heads": file["ssm.time_step_rank"],
        "linear_value_head_dim": file["ssm.inner_size"] // file["ssm.time_step_rank"],
    }


def _lfm2(file: Metadata, config: Config) -> Config:
    return {
        "layer_types": ["conv" if one else "full_attention" for one in file.has("shortconv.conv.weight")],
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": file["shortconv.l_cache"],
        "block_auto_adjust_ff_dim": False,
        "use_expert_bias": any(file.has("exp_probs_b.bias")),
    }


def _nemotron(file: Metadata, config: Config) -> Config:
    marks = {"ssm_a": "mamba", "attn_output.weight": "attention", "ffn_gate_inp.weight": "moe", "ffn_up.weight": "mlp"}
    kinds = {index: kind for name, kind in marks.items() for index, one in enumerate(file.has(name)) if one}
    widths = [stored.shape[0] for name, stored in file.tensors.items() if name.endswith(".ffn_up.weight")]
    return {
        "layers_block_type": [kinds.get(index, "mlp") for index in range(file.num_layers)],
        "intermediate_size": min(widths, default=config["intermediate_size"]),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "conv_kernel": file["ssm.conv_kernel"],
        "ssm_state_size": file["ssm.state_size"],
        "n_groups": file["ssm.group_count"],
        "mamba_num_heads": file["ssm.time_step_rank"],
        "mamba_head_dim": file["ssm.inner_size"] // file["ssm.time_step_rank"],
        "use_conv_bias": any(file.has("ssm_conv1d.bias")),
        "use_bias": any(file.has("ssm_in.bias")),
        **file.given(
            moe_shared_expert_intermediate_size="expert_shared_feed_forward_length", moe_latent_size="moe_latent_size"
        ),
    }


def _gemma3(file: Metadata, config: Config) -> Config:
    pattern = file.get("attention.sliding_window_pattern", 6) if config["sliding_window"] else 1
    slides = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(file.num_layers)]
    is_27b = file.num_layers == _GEMMA3_27B_LAYERS
    return {
        "layer_types": ["sliding_attention" if one else "full_attention" for one in slides],
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_theta": file.get("rope.freq_base_swa", 10000.0)},
        },
    }


def _gemma4(file: Metadata, config: Config) -> Config:
    """A pair that does not turn is stored with a huge divisor."""
    ropes, counts = config["rope_parameters"], file["attention.head_count_kv"]
    full, slides = ropes["full_attention"], [kind == "sliding_attention" for kind in config["layer_types"]]
    share = (file.floats("rope_freqs.weight").count(1.0) + 0.25) / len(full["short_factor"])
    full = {"rope_type": "proportional", "rope_theta": full["rope_theta"], "partial_rotary_factor": min(share, 1)}
    heads = {
        index: {
            "head_dim": file["attention.key_length_swa" if one else "attention.key_length"],
            "num_key_value_heads": counts[index] if isinstance(counts, list) else counts,
        }
        for index, one in enumerate(slides)
    }
    widths, has_values = file["feed_forward_length"], file.has("attn_v.weight")
    first_global, table = slides.index(False), file.tensors.get("per_layer_token_embd.weight")
    return {
        "rope_parameters": ropes | {"full_attention": full},
        "per_layer_config": heads,
        "attention_k_eq_v": file.has("attn_k.weight")[first_global] and not has_values[first_global],
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": isinstance(widths, list) and widths[-1] > widths[0],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else 0,
        "enable_moe_block": bool(file.get("expert_count")),
        **file.given(num_experts="expert_count", top_k_experts="expert_used_count"),
        **file.given(moe_intermediate_size="expert_feed_forward_length"),
    }


# By GGUF's architecture: the `model_type`, and what each adds to the common keys.
_FAMILIES: dict[str, tuple[str, *tuple[Callable[[Metadata, Config], Config], ...]]] = {
    "deepseek2": ("deepseek_v3", _experts, _deepseek),
    "deepseek32": ("deepseek_v32", _experts, _deepseek, _indexer),
    "ernie4_5": ("ernie4_5",),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma3, _gemma4),
    "glm-dsa": ("glm_moe_dsa", _experts, _deepseek, _indexer),
    "glm4moe": ("glm4_moe", _experts, _glm4),
    "gpt-oss": ("gpt_oss", _experts, _gpt_oss),
    "granite": ("granite", _granite),
    "lfm2": ("lfm2", _lfm2),
    "lfm2moe": ("lfm2_moe", _experts, _lfm2),
    "llama": ("llama", _llama),
    "minimax-m2": ("minimax_m2", _experts),
    "mistral3": ("ministral3", _ministral3),
    "nemotron_h": ("nemotron_h", _nemotron),
    "nemotron_h_moe": ("nemotron_h", _experts, _nemotron),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2",),
    "qwen3": ("qwen3",),
    "qwen35": ("qwen3_5_text", _delta_net),
    "qwen35moe": ("qwen3_5_moe_text", _experts, _delta_net),
    "qwen3moe": ("qwen3_moe", _experts),
    "qwen3next": ("qwen3_5_moe_text", _experts, _delta_net),  # the converter divides its projections as Qwen3.5 does
    "qwen3vl": ("qwen3_vl_text",),
    "qwen3vlmoe": ("qwen3_vl_moe_text", _experts),
    "seed_oss": ("seed_oss",),
    "smollm3": ("smollm3", _smollm3),
}
