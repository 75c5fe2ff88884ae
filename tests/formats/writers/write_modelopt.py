"""Fixtures from Model Optimizer. Weights and activations are dequantised by its own tensor classes.

pip install nvidia-modelopt==0.49.0 accelerate requests
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from common import (
    CALIBRATION,
    QWEN3_MOE,
    dense_model,
    dequantized_model,
    keep,
    logits_of,
    quantize_inputs,
    saved,
    write,
)
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def dequantized(stored, name):
    codes, scales = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
    if codes.dtype == torch.uint8:
        tensor = NVFP4QTensor(torch.Size((len(codes), codes.shape[1] * 2)), torch.float32, codes)
        return tensor.dequantize(scale=scales, double_scale=stored[f"{name}.weight_scale_2"], block_sizes={-1: 16})
    tensor = FP8QTensor(codes.shape, torch.float32, codes)
    if scales.ndim > 1 and scales.numel() < len(codes):
        return tensor.dequantize(scale=scales.view(-(-len(codes) // 128), -1), block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scales.view(-1, 1))


def rounded_input(stored, name, x):
    scale = stored.get(f"{name}.input_scale")
    if stored[f"{name}.weight"].dtype == torch.uint8:
        tensor, scales, _ = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=scale)
        return tensor.dequantize(scale=scales, double_scale=scale, block_sizes={-1: 16})
    if scale is not None:
        x = x.clamp(-448 * scale, 448 * scale)
    tensor, scales = FP8QTensor.quantize(x, scale, axis=None if scale is not None else 0)
    return tensor.dequantize(scale=scales)


def make(name, recipe, activations=True, only_separate_file=False, **changes):
    model = AutoModelForCausalLM.from_pretrained(saved(dense_model(**changes)), dtype=torch.float32)
    mtq.quantize(model, recipe, lambda calibrated: calibrated(CALIBRATION))
    folder = Path(tempfile.mkdtemp())
    export_hf_checkpoint(model, export_dir=folder)
    if only_separate_file:  # as its earlier versions left a checkpoint
        config = json.loads((folder / "config.json").read_text())
        del config["quantization_config"]
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    stored = load_file(folder / "model.safetensors")
    names = [key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale")]
    weights, logits = {key: dequantized(stored, key) for key in names}, None
    if activations:
        logits = logits_of(quantize_inputs(dequantized_model(folder, weights), names, partial(rounded_input, stored)))
    keep(name, folder, weights, ("nvidia-modelopt",), logits)


def changed(recipe, *rules):
    return recipe | {"quant_cfg": [*recipe["quant_cfg"], *rules]}


FP8_ATTENTION = {"quantizer_name": "*self_attn*_proj.[wi]*_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
RECIPES = {
    "modelopt-fp8": partial(
        make,
        recipe=changed(mtq.FP8_DEFAULT_CFG, *mtq.FP8_KV_CFG["quant_cfg"]),
        only_separate_file=True,
        intermediate_size=64,
    ),
    "modelopt-fp8-token": partial(make, recipe=mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, intermediate_size=64),
    "modelopt-fp8-block": partial(
        make, recipe=mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, activations=False, num_key_value_heads=4
    ),
    "modelopt-nvfp4": partial(
        make,
        recipe=changed(mtq.NVFP4_DEFAULT_CFG, {"quantizer_name": "*self_attn*", "enable": False}),
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
    ),
    "modelopt-nvfp4a16-moe": partial(make, recipe=mtq.W4A16_NVFP4_CFG, activations=False, **QWEN3_MOE),
    "modelopt-mixed": partial(make, recipe=changed(mtq.NVFP4_DEFAULT_CFG, FP8_ATTENTION), intermediate_size=64),
}

if __name__ == "__main__":
    write(RECIPES)
