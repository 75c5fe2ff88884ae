"""Quantising each weight for the inputs that it gets, as one engine step takes calibration text through the model.

The step runs on the references, and a weight is read only while it is used. So memory holds one weight, and the step's
activations and cache.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fuseplane.backend import Device, LinearTensors, LinearWeight, PackedLinear, Projection, Runtime
from fuseplane.config import EngineSettings
from fuseplane.engine.engine import Engine
from fuseplane.engine.messages import NewRequest, Suppression
from fuseplane.errors import CheckpointError, SettingsError
from fuseplane.loading.description import ModelDescription
from fuseplane.loading.feedback import ErrorFeedback
from fuseplane.loading.online import OnlineFormat
from fuseplane.loading.sources import Source, dense_parameter, projections
from fuseplane.plugins import Plugins
from fuseplane.reference.linear import ReferenceLinear
from fuseplane.sampling_params import SamplingParams
from fuseplane.worker.memory import format_bytes
from fuseplane.worker.rank import Rank
from fuseplane.worker.runner import Runner

Keep = Callable[[Projection, LinearTensors], None]
_BLOCK_SIZE = 16


def reference_rank(model: ModelDescription, plugins: Plugins, windows: Sequence[Sequence[int]]) -> Rank:
    """For one step of all the windows, on a device that no backend serves. Its weights need not fit in memory."""
    count, context = max(len(windows), 1), max(map(len, windows), default=1) + 1
    settings = EngineSettings(
        model=model.files.name,
        optimization_level=0,
        max_num_seqs=count,
        max_num_batched_tokens=count * context,
        block_size=_BLOCK_SIZE,
        num_gpu_blocks_override=count * (context // _BLOCK_SIZE + 2),
        enable_prefix_caching=False,
        disable_log_stats=True,
    )
    host = Device("reference", "the host", "any", "cpu", memory_bytes=1 << 50)
    return Rank(settings, replace(model, max_context=context), plugins, host)


def calibrate(
    rank: Rank, model: ModelDescription, source: Source, windows: Sequence[Sequence[int]], keep: Keep
) -> None:
    """Gives `keep` each projection of the layers that a token reaches."""
    online, memory = model.checkpoint_format, rank.plan_memory()
    assert isinstance(online, OnlineFormat)
    needed = memory.step_bytes + memory.num_blocks * memory.bytes_per_block
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise SettingsError(f"calibrating needs {format_bytes(needed)} of memory; lower --calibration-tokens")
    weights: dict[Any, Any] = {
        one: _Observed(one, source, rank.runtime, online, keep) for one in rank.plan.linear_weights
    }
    runner = Runner(*rank.build(memory, source, None, weights))
    engine = Engine(model, rank.plan, memory, runner, rank.lowering.report, None)
    for number, window in enumerate(windows):
        engine.add(NewRequest(number, list(window), SamplingParams(temperature=0), 1, 0, frozenset(), Suppression()))
    while engine.has_work:
        engine.step()


class _Observed(PackedLinear):
    """Multiplies by the 16-bit weight, and quantises it for the first inputs that it is given."""

    def __init__(self, spec: LinearWeight, source: Source, runtime: Runtime, online: OnlineFormat, keep: Keep) -> None:
        super().__init__(spec)
        self._source, self._runtime, self._online, self._keep = source, runtime, online, keep
        self._done: set[int] = set()

    def __call__(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        return self._observe(0, x)(x, out_dtype)

    def rows(self, ids: Tensor) -> Tensor:
        return self._dense(self.spec).rows(ids)

    def expert(self, index: int, x: Tensor) -> Tensor:
        return self._observe(index, x)(x, self.spec.dtype)

    def _observe(self, index: int, x: Tensor) -> ReferenceLinear:
        spec = replace(self.spec, names=tuple(one.replace("{}", str(index)) for one in self.spec.names), num_experts=0)
        # The output layer sees only each window's last token.
        if (scheme := spec.scheme) and spec.role in ("linear", "expert") and len(x) and index not in self._done:
            self._done.add(index)
            if not x.isfinite().all():
                raise CheckpointError(f"the input of {spec.names[0]} is not finite; check the weights before it")
            feedback, column_scales = ErrorFeedback(x), None
            for projection, _ in reversed(list(projections(spec))):  # the last gives the column scales, as at a load
                dense = self._source.parameter(dense_parameter(projection, spec))
                if scheme.has_column_scales and column_scales is None:
                    column_scales = feedback.column_scales(dense)
                nearest = self._online.round(dense, scheme, column_scales)
                self._keep(projection, feedback.improve(dense, nearest, scheme))
        return self._dense(spec)

    def _dense(self, spec: LinearWeight) -> ReferenceLinear:
        spec = replace(spec, scheme=None)
        return ReferenceLinear(spec, self._source.linear(spec), self._runtime, None)
