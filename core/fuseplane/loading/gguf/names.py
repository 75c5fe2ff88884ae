"""What transformers calls the tensors of a GGUF file. The tables can be read in either direction."""

_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "token_embd_norm": "model.embedding_norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_PROJECTIONS = ("gate", "up", "down")
# A key is a module, or else one whole tensor. {} stands for an expert's number.
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}_a_norm": f"self_attn.{part}_a_layernorm" for part in ("q", "kv")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PROJECTIONS},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in _PROJECTIONS},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in _PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{name}": f"shared_head.{name}" for name in ("head", "norm")},
}
_NUMBERED = dict(zip(_PROJECTIONS, ("w1", "w3", "w2"), strict=True))
_MIXTRAL = {
    **{f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.{name}" for part, name in _NUMBERED.items()},
    "ffn_gate_inp": "block_sparse_moe.gate",
    "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
}
_LFM2 = {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
    **{f"ffn_{part}": f"feed_forward.{name}" for part, name in _NUMBERED.items()},
    **{f"ffn_{part}_exps": f"feed_forward.experts.{{}}.{name}" for part, name in _NUMBERED.items()},
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_GEMMA = {
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm{end}": f"post_feedforward_layernorm{end}" for end in ("", "_1", "_2")},
    **{f"ffn_{part}_exps": f"experts.{{}}.{part}_proj" for part in _PROJECTIONS},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_STATE = {"ssm_a": "A_log", "ssm_dt.bias": "dt_bias", "ssm_conv1d": "conv1d", "ssm_norm": "norm", "ssm_out": "out_proj"}
_DELTA_NET = {
    **{key: f"linear_attn.{name}" for key, name in _STATE.items()},
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PROJECTIONS},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_NEMOTRON = {
    **{key: f"mixer.{name.partition('.')[2]}" for key, name in _LAYER.items() if name.startswith(("mlp.", "self_"))},
    **{key: f"mixer.{name}" for key, name in (_STATE | {"ssm_in": "in_proj", "ssm_d": "D"}).items()},
    "attn_norm": "norm",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_BY_MODEL_TYPE = {
    **dict.fromkeys(("mixtral", "minimax_m2"), _MIXTRAL),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _LFM2),
    **dict.fromkeys(("gemma3_text", "gemma4_text"), _GEMMA),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _DELTA_NET),
    "nemotron_h": _NEMOTRON,
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
_QWEN_MTP = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}


def outer_names(model_type: str) -> dict[str, str]:
    """Of what is in no layer."""
    is_backbone = model_type == "nemotron_h"
    return _OUTER | ({"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f"} if is_backbone else {})


def layer_names(model_type: str, index: int, num_layers: int) -> dict[str, str]:
    """A layer past the model's last is an MTP head."""
    own = _BY_MODEL_TYPE.get(model_type, {})
    prefix = f"{'backbone' if own is _NEMOTRON else 'model'}.layers.{index}"
    if index >= num_layers and own in (_DELTA_NET, _NEMOTRON):
        prefix = f"mtp.layers.{index - num_layers}"
    names = {key: f"{prefix}.{name}" for key, name in (_LAYER | own).items()}
    names |= _QWEN_MTP if own is _DELTA_NET and index == num_layers else {}
    return {f"blk.{index}.{key}": name for key, name in names.items()}
