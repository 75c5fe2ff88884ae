"""Fixtures from GPTQModel, with the weights that it dequantises after loading each checkpoint again.

pip install gptqmodel==7.7.0
export GPTQMODEL_CPU_WORKERS=2  # its default is too few on a machine with two cores
export TORCHDYNAMO_DISABLE=1 GPTQMODEL_DISABLE_PACK_EXT=1  # compiling takes minutes
"""

import tempfile
from functools import partial
from pathlib import Path

import torch
from common import CALIBRATION, dense_model, keep, saved, write
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig


def make(name, model=None, **recipe):
    dense = dense_model(**model or {})
    # A row without negative values has a zero of 0, which version 1 cannot store in its own four bits.
    dense.model.layers[0].self_attn.o_proj.weight.data[3].abs_()
    config = QuantizeConfig(device="cpu", offload_to_disk=False, **recipe)
    quantizer = GPTQModel.load(str(saved(dense)), config, dtype=torch.float16)
    samples = [{"input_ids": row[None], "attention_mask": torch.ones_like(row)[None]} for row in CALIBRATION]
    quantizer.quantize(samples, backend=BACKEND.TORCH)
    folder = Path(tempfile.mkdtemp())
    quantizer.save(str(folder))
    loaded, weights = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16), {}
    for key, module in loaded.model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            weights[key] = module.dequantize_weight().T
    keep(name, folder, weights, ("gptqmodel",))


ASYMMETRIC = {"bits": 4, "group_size": 32, "sym": False, "desc_act": False, "model": {"intermediate_size": 96}}
RECIPES = {
    "gptq-v1": partial(make, format="gptq", **ASYMMETRIC),
    "gptq-v2": partial(make, format="gptq_v2", **ASYMMETRIC),
    # The last group of down_proj is short.
    "gptq-act-order": partial(make, bits=4, group_size=64, desc_act=True, model={"intermediate_size": 160}),
    "gptq-dynamic": partial(
        make,
        bits=8,
        group_size=-1,
        desc_act=False,
        act_group_aware=False,
        lm_head=True,
        dynamic={
            r"+:.*\.(gate|up)_proj": {"bits": 4, "group_size": 128},
            r"+:.*\.o_proj": {"group_size": 32, "sym": False, "desc_act": True},
            r"-:.*\.k_proj": {},
        },
        model={"intermediate_size": 96},
    ),
}

if __name__ == "__main__":
    write(RECIPES)
