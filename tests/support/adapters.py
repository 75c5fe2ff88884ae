"""LoRA adapters, written by PEFT; and the arguments of `ops.lora`."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fuseplane import LoRARequest, ops
from support.logits import load_reference
from support.native import activations, assert_rounding_apart


class Adapter(NamedTuple):
    folder: Path
    reference: Any  # PEFT's model

    @property
    def request(self):
        return LoRARequest(self.folder.name, 1, self.folder)


def save_adapter(base, folder, seed=0, **config):
    """Everything that PEFT would train is random, and large enough to change every token."""
    from peft import LoraConfig, get_peft_model

    loaded = base if isinstance(base, torch.nn.Module) else load_reference(base)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(loaded, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config))
        generator = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn(parameter.shape, generator=generator) * 0.08
        model.save_pretrained(folder)
    return Adapter(Path(folder), model.eval())


def assert_lora_kernel_is_right(kernels, dtype, first_id):
    """Ragged sizes, ranks of every kind, and a slot that is NaN where no row's adapter may read it."""
    widths, depth = ((150, 40, 7), 555) if first_id is None else ((70,), 20)
    slots = torch.tensor([-1, 0, 2, 1, -1, 0] + [2] * 13 + [1, 1, 0], dtype=torch.int32)
    x = activations(len(slots), depth, dtype) if first_id is None else torch.arange(len(slots)).int() * 2
    ranks = torch.tensor([[19, 0, 1], [4, 19, 16], [17, 3, 19], [19] * 3], dtype=torch.int32)[:, : len(widths)]
    a = (torch.randn(4, len(widths), 19, depth) * (depth**-0.5 if first_id is None else 1)).to(dtype)
    b = (torch.randn(4, 19, sum(widths)) / 4).to(dtype)
    a[3] = b[3] = a[1, 0, 4:] = torch.nan
    for out_dtype in (dtype, torch.float32):
        args = {"y": activations(len(slots), sum(widths), out_dtype), "x": x, "slots": slots}
        tables = {"a": a, "b": b, "ranks": ranks.contiguous(), "widths": widths, "first_id": first_id}
        actual = kernels.run(ops.lora, **args, **tables)
        assert_rounding_apart(actual, ops.lora(**args, **tables), dtype)
        assert torch.equal(actual[slots < 0], args["y"][slots < 0])
        assert torch.equal(
            kernels.run(ops.lora, **{name: one[5:8] for name, one in args.items()}, **tables), actual[5:8]
        )
