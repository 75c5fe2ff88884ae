"""The pass that puts `ops.lora` after every projection and embedding that an adapter may change."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal, cast

import torch
from torch import fx

from fuseplane import ops
from fuseplane.backend import LOGIT_ROWS, TOKENS, Constant, LinearWeight, TensorSpec
from fuseplane.config import EngineSettings
from fuseplane.errors import SettingsError, suggest
from fuseplane.graph import Recorder, Value, calls_of
from fuseplane.loading.sources import projections

_INPUTS = {TOKENS: "lora_slots", LOGIT_ROWS: "logit_lora_slots"}  # fields of `Step`


@dataclass(frozen=True)
class LoraTarget:
    """One use of a weight. A tied embedding has two, and PEFT gives each an adapter of its own."""

    weight: LinearWeight
    is_lookup: bool

    @property
    def names(self) -> tuple[str, ...]:
        return ("lm_head",) if self.weight.role == "embedding" and not self.is_lookup else self.weight.names

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.weight.in_features,) if self.is_lookup else self.weight.widths

    def whole_sizes(self) -> Iterator[tuple[str, tuple[int, int]]]:
        """Each module's outputs and inputs, over all ranks."""
        for name, (one, _) in zip(self.names, projections(self.weight), strict=True):
            yield name, (one.in_features, one.width) if self.is_lookup else (one.width, one.in_features)


@dataclass(frozen=True)
class LoraTable(Constant):
    """An argument of `ops.lora`. It starts empty, and the runner writes adapters into its slots."""

    target: LoraTarget
    kind: Literal["a", "b", "ranks"]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def compute(self) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype)


def lora_targets(graph: fx.Graph, settings: EngineSettings) -> dict[fx.Node, LoraTarget]:
    weights = ((node, node.kwargs["weight"]) for node in calls_of(graph, ops.linear, ops.embedding))
    found = {node: LoraTarget(cast(LinearWeight, weight), node.target is ops.embedding) for node, weight in weights}
    kinds = {node: {name.rpartition(".")[2] for name in target.names} for node, target in found.items()}
    known, wanted = set[str]().union(*kinds.values()), settings.lora_target_modules
    for name in wanted:
        if name not in known:
            raise SettingsError(f"lora_target_modules names {name}, which is no module; {suggest(name, sorted(known))}")
    return {node: target for node, target in found.items() if not wanted or kinds[node].intersection(wanted)}


def insert_lora(graph: fx.Graph, settings: EngineSettings) -> None:
    slots: dict[str, fx.Node] = {}
    count, rank = settings.max_loras, settings.max_lora_rank
    for node, target in lora_targets(graph, settings).items():
        recorder, weight, rows = Recorder(graph, node.meta["layer"]), target.weight, node.meta["spec"].rows
        if rows not in slots:
            with graph.inserting_before(next(iter(graph.nodes))):
                slots[rows] = Recorder(graph).input(_INPUTS[rows], TensorSpec(rows, (), torch.int32)).node
        parts, inputs = len(target.widths), weight.out_features if target.is_lookup else weight.in_features
        tables = (
            LoraTable(target, "a", (count, parts, rank, inputs), weight.dtype),
            LoraTable(target, "b", (count, rank, sum(target.widths)), weight.dtype),
            LoraTable(target, "ranks", (count, parts), torch.int32),
        )
        values = (Value(one, recorder) for one in (node, node.all_input_nodes[0], slots[rows]))
        first_id = (node.kwargs["first_id"] or 0) if target.is_lookup else None
        with graph.inserting_after(node):
            adapted = ops.lora(*values, *tables, target.widths, first_id).node
        for user in [user for user in node.users if user is not adapted]:
            user.replace_input_with(node, adapted)
