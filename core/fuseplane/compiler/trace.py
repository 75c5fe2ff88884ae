"""Tracing one whole step, from token ids to sampled tokens."""

import torch
from torch import fx

from fuseplane import ops
from fuseplane.backend import LOGIT_ROWS, TOKENS, TensorSpec
from fuseplane.compiler.graph import Recorder
from fuseplane.loading.description import ModelDescription
from fuseplane.models.scope import Scope, Tracing


def trace(model: ModelDescription) -> fx.Graph:
    """The graph's inputs are `cache` and fields of `Step`, by name. Its outputs are the logits and the tokens."""
    recorder = Recorder(fx.Graph())
    tracing = Tracing(
        recorder=recorder,
        token_ids=recorder.input("token_ids", TensorSpec(TOKENS, (), torch.int32)),
        positions=recorder.input("positions", TensorSpec(TOKENS, (), torch.int32)),
        logit_rows=recorder.input("logit_rows", TensorSpec(LOGIT_ROWS, (), torch.int32)),
        cache=recorder.input("cache"),
        dtype=model.dtype,
        max_context=model.max_context,
        checkpoint_format=model.checkpoint_format,
    )
    sampling = recorder.input("sampling")
    logits = model.architecture.forward(Scope("", tracing), model.config)
    recorder.graph.output((logits.node, ops.sample(logits, sampling).node))
    return recorder.graph
