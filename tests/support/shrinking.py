"""A tiny configuration of any causal model in transformers. Each window and threshold is within 40 tokens."""

import copy
import dataclasses

import transformers

from support.tokenizer import VOCAB_SIZE

NUM_LAYERS = 4
# Each value, and the keys that take it in a config that has them.
_VALUES = [
    (64, "hidden_size n_embd d_model embedding_size word_embed_proj_dim input_embedding_size output_embedding_size"),
    (96, "intermediate_size n_inner ffn_dim ffn_hidden_size intermediate_size_mlp dense_intermediate_size"),
    (96, "decoder_ffn_dim encoder_ffn_dim dff prefix_dense_intermediate_size"),
    (NUM_LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    (2, "num_key_value_heads num_global_key_value_heads"),
    (16, "head_dim v_head_dim qk_nope_head_dim hidden_size_per_layer_input"),
    (8, "qk_rope_head_dim rotary_dim"),
    (32, "q_lora_rank kv_lora_rank global_head_dim moe_intermediate_size expert_ffn_hidden_size"),
    (32, "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts n_group zero_expert_num"),
    (1, "topk_group first_k_dense_replace max_window_layers"),
    (256, "max_position_embeddings n_positions max_seq_len"),
    (7, "sliding_window window_size attention_chunk_size floor_scale keep_window_size index_topk"),
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input"),
    (1, "bos_token_id eos_token_id pad_token_id"),
    (True, "use_sliding_window is_decoder"),
    (2.0, "attn_logit_softcapping final_logit_softcapping"),
]
_TINY = {key: value for value, keys in _VALUES for key in keys.split()}
# What the rules above leave inconsistent, or turned off.
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_SCALED_QUERIES = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
_SCALED_QUERIES |= {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_GEMMA4 = {"use_bidirectional_attention": "vision"}
_SPECIAL = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": None, "sliding_attention": _MROPE}} | _ALTERNATING,
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 2.0},
        "ffn_config": {"hidden_size": 64, "moe_top_k": 2},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 1.0},
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {}},
    "gemma3n_text": {"num_kv_shared_layers": 2, "laurel_rank": 8},
    "gemma4": {"text_config": _GEMMA4},
    # With its unscaled heads of 512, transformers' own float32 logits are 5e-4 from its float64 ones.
    "gemma4_text": {"num_kv_shared_layers": 2, "enable_moe_block": True, "global_head_dim": 32},
    "gemma4_unified": {"text_config": _GEMMA4},
    "lfm2_moe": {"layer_types": ["full_attention"] * NUM_LAYERS},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "ministral3": {"rope_parameters": _SCALED_QUERIES},
    "mistral4": {"rope_parameters": _SCALED_QUERIES | {"partial_rotary_factor": 1 / 3}},
    "phi4_multimodal": {"audio_config": {"num_blocks": 1, "nemo_conv_channels": 8, "ext_pw_out_channel": 64}},
    "xmod": {"default_language": "en_XX"},
}


def tiny_config(model_type, **changes):
    return _shrunk(transformers.CONFIG_MAPPING[model_type], copy.deepcopy(_SPECIAL.get(model_type, {}) | changes))


def _shrunk(config_class, changes):
    default, keys = config_class(), {field.name for field in dataclasses.fields(config_class)}
    values = {key: value for key, value in _TINY.items() if key in keys}
    if "kv_lora_rank" in keys:
        values |= {"num_key_value_heads": 4}
        values.pop("head_dim", None)
    if "layer_types" in keys and (kinds := list(dict.fromkeys(default.layer_types or ()))):
        values["layer_types"] = (kinds * NUM_LAYERS)[:NUM_LAYERS]
    for name in config_class.sub_configs:
        if isinstance(inner := getattr(default, name, None), transformers.PreTrainedConfig):
            values[name] = _shrunk(type(inner), changes.get(name, {})).to_dict()
    return config_class(
        **values | {key: value for key, value in changes.items() if key not in config_class.sub_configs}
    )
