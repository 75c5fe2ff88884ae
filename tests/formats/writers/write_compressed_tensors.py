"""Fixtures from llm-compressor. The logits with quantised activations are those of the model that it calibrated.

pip install llmcompressor==0.15.0
pip install llmcompressor==0.9.0  # for ct-int4-act-order alone: later versions no longer write it
"""

import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from common import CALIBRATION, QWEN3_MOE, dense_model, keep, logits_of, quantize_inputs, saved, write
from compressed_tensors.quantization import enable_quantization, fake_quantize
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from transformers import AutoModelForCausalLM

FP8 = {"num_bits": 8, "type": "float"}


def group(targets, weights, inputs=None):
    return {"targets": targets, "weights": weights, "input_activations": inputs}


def integers(bits, group_size=None, **more):
    strategy = "group" if group_size else "channel"
    return {"num_bits": bits, "type": "int", "strategy": strategy, "group_size": group_size} | more


def dequantized(module):
    optional = {name: getattr(module, f"weight_{name}", None) for name in ("g_idx", "global_scale")}
    optional = {name: value for name, value in optional.items() if value is not None}
    arguments = module.quantization_scheme.weights
    zeros = getattr(module, "weight_zero_point", None)
    values = fake_quantize(module.weight, module.weight_scale, zeros, arguments, **optional)
    if values.dtype == torch.float32:
        return values.detach().clone()
    # Rounding again in float32 finds the same codes, and gives their product with the scales exactly.
    return fake_quantize(values.float(), module.weight_scale.float(), zeros, arguments, **optional).detach()


def make(name, model=None, dtype=torch.float32, modifier=QuantizationModifier, ignore=("lm_head",), **recipe):
    model = AutoModelForCausalLM.from_pretrained(saved(dense_model(**model or {})), dtype=dtype)
    data = Dataset.from_dict({"input_ids": CALIBRATION, "attention_mask": torch.ones_like(CALIBRATION)})
    oneshot(model=model, dataset=data, recipe=modifier(ignore=list(ignore), **recipe), num_calibration_samples=16)
    model.apply(enable_quantization)
    schemes = {key: getattr(module, "quantization_scheme", None) for key, module in model.named_modules()}
    schemes = {key: scheme for key, scheme in schemes.items() if scheme and scheme.weights}
    weights = {key: dequantized(model.get_submodule(key)) for key in schemes}
    has_activations = any(scheme.input_activations for scheme in schemes.values())
    if name == "ct-int8-static":  # Fuseplane's activations saturate at -127, and the library's at -128
        quantize_inputs(model, schemes, lambda key, x: x.clamp(min=-127 * model.get_submodule(key).input_scale))
    logits = logits_of(model) if has_activations and "kv_cache_scheme" not in recipe else None
    folder = Path(tempfile.mkdtemp())
    model.save_pretrained(folder, save_compressed=True)
    keep(name, folder, weights, ("llmcompressor", "compressed-tensors"), logits)


def preset(scheme, **more):
    return partial(make, scheme=scheme, targets="Linear", **more)


def groups(*listed, **more):
    return partial(make, config_groups={f"group_{index}": one for index, one in enumerate(listed)}, **more)


BLOCKS = FP8 | {"strategy": "block", "block_structure": [128, 128]}
RECIPES = {
    "ct-fp8-static": preset("FP8", model={"far_apart": True}),
    "ct-fp8-token": preset("FP8_DYNAMIC", ignore=["lm_head", "re:.*[qkv]_proj"], model={"intermediate_size": 64}),
    "ct-fp8-block": groups(
        group(["re:.*mlp"], BLOCKS, FP8 | {"strategy": "group", "group_size": 128, "dynamic": True}),
        group(["Linear"], BLOCKS, FP8 | {"strategy": "group", "group_size": 64, "dynamic": True}),
    ),
    "ct-nvfp4": preset("NVFP4"),
    "ct-nvfp4a16": preset("NVFP4A16", model={"intermediate_size": 48}),
    "ct-nvfp4-moe": preset("NVFP4", model=QWEN3_MOE, ignore=["lm_head", "re:.*mlp.gate$"]),
    "ct-int4": preset("W4A16", dtype=torch.bfloat16, kv_cache_scheme=FP8 | {"strategy": "tensor"}),
    # A name beats a pattern, which beats a class. Q, K and V end with three different schemes.
    "ct-int-mixed": groups(
        group(["Linear"], integers(4, 32, symmetric=False)),
        group(["re:.*(k|v|down)_proj"], integers(8, 64, symmetric=False)),
        group(["model.layers.0.self_attn.v_proj", "lm_head"], integers(8)),
        group(["re:.*o_proj"], integers(4, symmetric=False)),
        group(["Embedding"], integers(8, 32)),
        ignore=[],
    ),
    "ct-int8-static": groups(
        group(["Linear"], integers(8), {"num_bits": 8, "type": "int", "strategy": "tensor"}),
        model={"kind": "Qwen2", "intermediate_size": 96},
    ),
    "ct-int8-token": preset("W8A8", model={"intermediate_size": 96}),
}
OLD_RECIPES = {
    "ct-int4-act-order": groups(group(["Linear"], integers(4, 32, actorder="group")), modifier=GPTQModifier),
}

if __name__ == "__main__":
    write(OLD_RECIPES if version("llmcompressor") == "0.9.0" else RECIPES)
