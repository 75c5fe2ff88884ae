"""How model code names its weights. A weight is declared where it is used, and takes its size from its input."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import count
from typing import cast

import torch

from fuseplane import ops
from fuseplane.backend import AttentionLayer, CheckpointFormat, LinearWeight, Parameter, Projection, WeightScheme
from fuseplane.backend.formats import Role
from fuseplane.compiler.graph import Recorder, Value
from fuseplane.errors import CheckpointError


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
    checkpoint_format: CheckpointFormat | None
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

    def weight(
        self, name: str, width: int, in_features: int, role: Role = "linear", bias: bool = False
    ) -> LinearWeight:
        return self._merged({name: width}, in_features, role, bias)

    def linear(self, x: Value, *, bias: bool = False, **widths: int) -> Value:
        """The projections named by `widths`, side by side. They run as one where their schemes allow it."""
        parts = [self.weight(name, width, x.width, bias=bias) for name, width in widths.items()]
        scheme = parts[0].scheme
        if all(part.scheme == scheme for part in parts) and not (scheme and scheme.act_order):
            parts = [replace(parts[0], names=tuple(part.names[0] for part in parts), widths=tuple(widths.values()))]
        return cast(Value, reduce(ops.concat, [ops.linear(x, part) for part in parts]))

    def router(self, x: Value, name: str, num_experts: int, bias: bool = False) -> Value:
        """Float32 logits, from a weight that is never quantised."""
        return cast(Value, ops.linear(x, self.weight(name, num_experts, x.width, "router", bias), torch.float32))

    def experts(
        self,
        x: Value,
        choice: tuple[Value, Value],
        num_experts: int,
        width: int,
        bias: bool = False,
        gate: ops.ClampedGate | None = None,
    ) -> Value:
        """`choice` is the result of `ops.route`."""
        each = self / "experts" / "{}"
        gate_up = each._merged({"gate_proj": width, "up_proj": width}, x.width, "expert", bias, num_experts)
        down = each._merged({"down_proj": x.width}, width, "expert", bias, num_experts)
        return cast(Value, ops.experts(x, *choice, gate_up, down, gate))

    def rms_norm(self, x: Value, name: str, eps: float, size: int | None = None, round_first: bool = True) -> Value:
        """With `size`, each run of that many values is normalised alone."""
        return cast(Value, ops.rms_norm(x, self.parameter(f"{name}.weight", size or x.width), eps, round_first))

    def cache_layer(
        self,
        query: Value,
        key: Value,
        head_size: int,
        scale: float | None = None,
        window: int | None = None,
        latent_size: int | None = None,
    ) -> AttentionLayer:
        """A new layer of the cache."""
        return AttentionLayer(
            index=next(self.step.attention_indices),
            num_heads=query.width // head_size,
            num_kv_heads=key.width // head_size,
            head_size=head_size,
            scale=head_size**-0.5 if scale is None else scale,
            window=window,
            latent_size=latent_size,
            module=self.prefix.rstrip("."),
        )

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        head_size: int,
        window: int | None = None,
        sinks: Parameter | None = None,
    ) -> Value:
        """Write the keys and values to a new layer of the cache, and attend over it."""
        layer = self.cache_layer(query, key, head_size, window=window)
        written = ops.write_kv(key, value, self.step.cache, layer)
        return cast(Value, ops.attention(query, written, self.step.cache, layer, sinks))

    def _merged(
        self, widths: Mapping[str, int], in_features: int, role: Role, bias: bool, num_experts: int = 0
    ) -> LinearWeight:
        names = tuple(self.prefix + name for name in widths)
        weight = LinearWeight(
            names, tuple(widths.values()), in_features, self.step.dtype, bias, role, None, num_experts
        )
        return replace(weight, scheme=self._scheme(weight))

    def _scheme(self, weight: LinearWeight) -> WeightScheme | None:
        if self.step.checkpoint_format is None or weight.role == "router":
            return None
        modules = weight.modules()
        schemes = {
            self.step.checkpoint_format.scheme(Projection(*one, weight.in_features, weight.role)) for one in modules
        }
        if len(schemes) > 1:
            raise CheckpointError(f"the experts of {self.prefix[:-4]} differ in their schemes; quantise them alike")
        return schemes.pop()
