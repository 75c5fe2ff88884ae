"""Writing an adapter into a slot of one rank's tables. They keep their addresses, so captured graphs stay valid."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fuseplane.compiler.lora import LoraTable, LoraTarget
from fuseplane.loading.sources import projections
from fuseplane.loading.weights import Weight


class LoraTables:
    def __init__(self, weights: Mapping[Weight, Any]) -> None:
        self._tables: defaultdict[LoraTarget, dict[str, Tensor]] = defaultdict(dict)
        for table, tensor in weights.items():
            if isinstance(table, LoraTable):
                self._tables[table.target][table.kind] = tensor

    def write(self, slot: int, adapter: bytes) -> None:
        """`adapter` is a checked copy, which has `MODULE.a` as [rank, inputs] and `MODULE.b` as [outputs, rank]."""
        tensors = safetensors.torch.load(adapter)
        for target, tables in self._tables.items():
            ups, ranks = tables["b"][slot].split(list(target.widths), dim=1), [0] * len(target.names)
            for part, (name, (_, cut)) in enumerate(zip(target.names, projections(target.weight), strict=True)):
                if f"{name}.a" not in tensors:
                    continue
                a, b = tensors[f"{name}.a"], tensors[f"{name}.b"]
                if cut and target.is_lookup:
                    a = a[:, cut.rows.start : cut.rows.stop]
                elif cut:
                    columns = cut.columns or range(a.shape[1])
                    a, b = a[:, columns.start : columns.stop], replace(cut, columns=None).of(b)
                ranks[part] = len(a)
                tables["a"][slot, part, : len(a)].copy_(a)
                ups[part][: len(a)].copy_(b.T)
            tables["ranks"][slot].copy_(torch.tensor(ranks, dtype=torch.int32, device="cpu"))
