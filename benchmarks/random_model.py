"""Write a bfloat16 checkpoint with random weights in the shape of a published model, for race.py.

    random_model.py Qwen3.5-0.8B FOLDER

Its tokenizer is SmolLM2's, filled up to the model's vocabulary, for llama.cpp's converter takes only known ones.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from race import SMALL_MODEL

SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584,
        "num_hidden_layers": 24, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4,
    },
    "LFM2-350M": {
        "model_type": "lfm2", "vocab_size": 65536, "hidden_size": 1024, "intermediate_size": 4608,
        "block_auto_adjust_ff_dim": False, "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 16, "num_key_value_heads": 8, "conv_L_cache": 3,
    },
    "gemma-3-270m": {
        "model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 640, "intermediate_size": 2048,
        "num_hidden_layers": 18, "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 3,
        "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512,
    },
    "MoE-1B-A400M": {  # the sizes of Granite 3's, in a Qwen3-MoE
        "model_type": "qwen3_moe", "vocab_size": 49152, "hidden_size": 1024, "moe_intermediate_size": 512,
        "num_hidden_layers": 24, "num_experts": 32, "num_experts_per_tok": 8, "norm_topk_prob": True,
        "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64,
    },
}  # fmt: skip
SHARED = {"tie_word_embeddings": True, "max_position_embeddings": 32768, "bos_token_id": 1, "eos_token_id": 2}


def write_weights(shape: dict[str, Any], folder: Path) -> int:
    """Returns the number of parameters."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape, **SHARED), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return int(model.num_parameters())


def write_tokenizer(vocab_size: int, folder: Path) -> None:
    """No merge makes the added tokens, so text is encoded as before."""
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder)
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġw{index}": index for index in range(len(vocabulary), vocab_size)}
    path.write_text(json.dumps(tokenizer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write_tokenizer(SHAPES[args.shape]["vocab_size"], args.folder)
    print(f"{write_weights(SHAPES[args.shape], args.folder):,} parameters")


if __name__ == "__main__":
    main()
