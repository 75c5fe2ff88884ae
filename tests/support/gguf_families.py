"""A tiny model of each built-in family, and the GGUF file that llama.cpp's converter made of it.

The weights repeat with a prime period, so that no two rows are alike and all the files compress into one small
archive. `python -m support.gguf_families LLAMA_CPP_SOURCE`, run in `tests`, writes it again.
"""

import json
import math
import random
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import torch

from support.families import FAMILIES, family_config
from support.models import lively_model
from support.tokenizer import save_tokenizer

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
_PERIOD = 1009
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 16.0, "original_max_position_embeddings": 32}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LATENT = {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}, "attention_bias": False}
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
_MAMBA = {"mamba_num_heads": 8}
# GGUF has no place for some settings that no published model uses, so these replace them.
_CHANGES = {
    "llama": {"rope_parameters": _LLAMA3},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": _NO_WINDOW,
    "qwen3": _NO_WINDOW,
    "smollm3": _NO_WINDOW,
    "deepseek_v2": _LATENT,
    "deepseek_v2_lite": _LATENT | {"n_group": 1, "topk_group": 1},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": _LATENT,
    "kimi_k2": _LATENT | {"rope_interleave": True},
    "gpt_oss": {"swiglu_limit": 7.0},
    "qwen3_moe": {"mlp_only_layers": []},
    "qwen3_next": {"mlp_only_layers": [], "norm_topk_prob": True},
    "lfm2": {"conv_bias": False},
    "nemotron_h": _MAMBA,
    "nemotron_h_latent": _MAMBA,
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "ministral3": {
        "sliding_window": None,
        "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "gemma3": {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 16},
}
# Further files: the family, the name that the converter is told, and its options.
_VARIANTS = {
    "qwen3_vl": ("qwen3", "Qwen3VLForConditionalGeneration", {}),
    "qwen3_vl_moe": ("qwen3_moe", "Qwen3VLMoeForConditionalGeneration", {}),
    "mixtral_fused": ("mixtral", None, {"fuse_qkv": True}),
    "qwen3_5_moe_fused": ("qwen3_5_moe", None, {"fuse_qkv": True, "fuse_gate_up_exps": True}),
}
CONVERTED = {family: (family, None, {}) for family in FAMILIES} | _VARIANTS


def original(name):
    """The transformers model."""
    family, generator = CONVERTED[name][0], random.Random(0)
    model = lively_model(family_config(family, **_CHANGES.get(family, {})))
    period = torch.tensor([round(generator.uniform(-1, 1) * 64) / 64 for _ in range(_PERIOD)])
    for key, tensor in model.state_dict().items():
        noise = period[(torch.arange(tensor.numel()) + zlib.crc32(key.encode())) % _PERIOD].view(tensor.shape)
        if tensor.ndim > 1 and not key.endswith("bias"):
            tensor.copy_(noise * 2.0 ** round(math.log2(2.5 * max(tensor.shape[-1], 1) ** -0.5)))
        else:
            tensor.copy_(noise / 2 + key.endswith(("weight", "scale", "scalar")))
    return model


def extract(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def _convert(name, folder):
    import gguf
    from conversion import get_model_class

    _, architecture, options = CONVERTED[name]
    original(name).save_pretrained(folder)
    save_tokenizer(folder)
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = [architecture or config["architectures"][0]]
    (folder / "config.json").write_text(json.dumps(config))
    converter = get_model_class(config["architectures"][0])
    converter.no_mtp = True
    made = converter(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", model_name=name, **options)
    inner = getattr(made, "impl", made)
    inner.set_vocab = inner._set_vocab_llama_hf  # most families' converters know only their published tokenizers
    made.write()
    return folder / "model.gguf"


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive, tempfile.TemporaryDirectory() as scratch:
        for name in CONVERTED:
            archive.add(_convert(name, Path(scratch, name)), f"{name}.gguf")
