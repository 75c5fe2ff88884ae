"""How model code names its weights. A weight is declared where it is used, and takes its size from its input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import cast

import torch

from fuseplane import ops
from fuseplane.backend import AttentionLayer, LinearWeight, Parameter
from fuseplane.compiler.graph import Recorder, Value


@dataclass(frozen=True)
class Tracing:
    """The step's inputs, and what holds for the whole model."""

    recorder: Recorder
    token_ids: Value
    positions: Value
    logit_rows: Value
    cache: Value
    dtype: torch.dtype
    max_context: int
    attention_indices: Iterator[int] = field(default_factory=count)


@dataclass(frozen=True)
class Scope:
    """A prefix of the checkpoint's names. `scope / "mlp"` goes one level down."""

    prefix: str
    step: Tracing

    def __truediv__(self, name: str) -> Scope:
        return Scope(f"{self.prefix}{name}.", self.step)

    def layers(self, num_layers: int) -> Iterator[tuple[int, Scope]]:
        for index in range(num_layers):
            self.step.recorder.layer = index
            yield index, self / str(index)
        self.step.recorder.layer = None

    def parameter(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Parameter:
        return Parameter(self.prefix + name, shape, dtype or self.step.dtype)

    def weight(self, in_features: int, *, bias: bool = False, embedding: bool = False, **widths: int) -> LinearWeight:
        """The projections named by `widths`, merged in that order."""
        names = tuple(self.prefix + name for name in widths)
        return LinearWeight(names, tuple(widths.values()), in_features, self.step.dtype, bias, embedding)

    def linear(self, x: Value, *, bias: bool = False, **widths: int) -> Value:
        return cast(Value, ops.linear(x, self.weight(x.width, bias=bias, embedding=False, **widths)))

    def rms_norm(self, x: Value, name: str, eps: float, size: int | None = None) -> Value:
        """With `size`, each run of that many values is normalised alone."""
        return cast(Value, ops.rms_norm(x, self.parameter(f"{name}.weight", size or x.width), eps))

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        head_size: int,
        *,
        scale: float | None = None,
        window: int | None = None,
        sinks: Parameter | None = None,
    ) -> Value:
        """Write the keys and values to a new layer of the cache, and attend over it."""
        layer = AttentionLayer(
            index=next(self.step.attention_indices),
            num_heads=query.width // head_size,
            num_kv_heads=key.width // head_size,
            head_size=head_size,
            scale=head_size**-0.5 if scale is None else scale,
            window=window,
        )
        written = ops.write_kv(key, value, self.step.cache, layer)
        return cast(Value, ops.attention(query, written, self.step.cache, layer, sinks))
