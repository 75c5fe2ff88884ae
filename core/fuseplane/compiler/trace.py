"""Tracing one whole step, from token ids to sampled tokens."""

from collections.abc import Iterator, Sequence

import torch
from torch import fx

from fuseplane import ops
from fuseplane.backend import LOGIT_ROWS, TOKENS, Axis, Placement, TensorSpec
from fuseplane.errors import SettingsError
from fuseplane.graph import Recorder
from fuseplane.loading.description import ModelDescription
from fuseplane.models.draft_head import DRAFT_HIDDEN
from fuseplane.models.scope import Scope, Tracing
from fuseplane.models.sharing import SplitError

_SIZES_TRIED = 16


def trace(model: ModelDescription, placement: Placement | None = None, outputs: Sequence[str] = ()) -> fx.Graph:
    """One rank's graph. Raises `SettingsError`, with the layouts that would work, if the model cannot be divided."""
    placement = placement or Placement()
    try:
        return _trace(model, placement, outputs)
    except SplitError as error:
        raise SettingsError(
            f"tensor_parallel_size={placement.size} does not divide {model.files.name} ({error}); "
            + ", or ".join(_remedies(model, placement))
        ) from None


def _remedies(model: ModelDescription, placement: Placement) -> Iterator[str]:
    """Layouts that use as many devices, and then every smaller tensor axis."""
    replicas, whole_experts = placement.data.size, placement.expert.size > 1
    if _divides(model, placement.size, 0 if whole_experts else replicas):
        yield "leave out enable_expert_parallel" if whole_experts else "set enable_expert_parallel"
    tried = range(1, min(placement.size, _SIZES_TRIED) + 1)
    sizes = [size for size in tried if _divides(model, size, replicas * whole_experts)]
    for size in (size for size in reversed(sizes) if placement.size % size == 0):
        stages = placement.pipeline.size * placement.size // size
        if stages <= getattr(model.config, "num_hidden_layers", 0):
            yield f"use tensor_parallel_size={size} with pipeline_parallel_size={stages}"
        break
    yield f"choose from {', '.join(map(str, sizes))}" if sizes else "lower data_parallel_size"


def _divides(model: ModelDescription, size: int, replicas: int) -> bool:
    """So many replicas divide whole experts among their ranks. With none, each expert is sliced."""
    try:
        _trace(model, Placement(size=size, expert=Axis(0, size * replicas or 1)), ())
    except SplitError:
        return False
    return True


def _trace(model: ModelDescription, placement: Placement, outputs: Sequence[str]) -> fx.Graph:
    """The graph's inputs are `cache`, groups and fields of `Step`, by name. It gives logits, tokens and `outputs`."""
    recorder = Recorder(fx.Graph())
    tracing = Tracing(
        recorder=recorder,
        token_ids=recorder.input("token_ids", TensorSpec(TOKENS, (), torch.int32)),
        positions=recorder.input("positions", TensorSpec(TOKENS, (), torch.int32)),
        logit_rows=recorder.input("logit_rows", TensorSpec(LOGIT_ROWS, (), torch.int32)),
        cache=recorder.input("cache"),
        states=recorder.input("states"),
        sequences=recorder.input("sequences") if model.pooling else None,
        token_type_ids=recorder.input("token_type_ids", TensorSpec(TOKENS, (), torch.int32))
        if model.config.is_encoder
        else None,
        dtype=model.dtype,
        max_context=model.max_context,
        checkpoint_format=model.checkpoint_format,
        placement=placement,
        group=recorder.input("group") if placement.size > 1 else None,
        data_group=recorder.input("data_group") if placement.num_sharing_replicas > 1 else None,
    )
    sampling, masks = recorder.input("sampling"), recorder.input("masks")
    logits = model.architecture.forward(Scope("", tracing), model.config)
    named = {"logits": logits, "tokens": ops.sample(logits, sampling, masks)}
    for name in (*outputs, *tracing.outputs.keys() & {DRAFT_HIDDEN}):
        if name not in tracing.outputs:
            raise SettingsError(f"{model.files.name} does not give its {name}; leave out enable_return_{name}")
        named[name] = tracing.outputs[name]
    recorder.graph.output({name: value.node for name, value in named.items()})
    return recorder.graph
