"""How model code names its weights. A weight is declared where it is used, and takes its size from its input.

A width that is a `Share` is divided among the ranks. A projection of such an input gives each rank an addend.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, count, groupby
from typing import Any, NamedTuple

import torch

from fuseplane import ops
from fuseplane.backend import (
    AttentionLayer,
    CheckpointFormat,
    Constant,
    LinearWeight,
    Parameter,
    Placement,
    Projection,
    StateLayer,
    WeightScheme,
)
from fuseplane.backend.formats import Role
from fuseplane.errors import CheckpointError
from fuseplane.graph import Recorder, Value
from fuseplane.models.sharing import (
    Share,
    SplitError,
    Width,
    cut_rows,
    divide,
    own_size,
    share_heads,
    share_width,
    whole_size,
)
from fuseplane.ops.latent import mla


@dataclass(frozen=True)
class Tracing:
    """The step's inputs, and what holds for the whole model."""

    recorder: Recorder
    token_ids: Value
    positions: Value
    logit_rows: Value
    cache: Value
    states: Value
    dtype: torch.dtype
    max_context: int
    checkpoint_format: CheckpointFormat | None
    placement: Placement
    group: Value | None  # None on one rank
    data_group: Value | None = None  # if replicas share the experts
    sequences: Value | None = None  # for a model that pools
    token_type_ids: Value | None = None  # for an encoder
    attention_indices: Iterator[int] = field(default_factory=count)
    state_layers: list[StateLayer] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)  # what a request may ask for, besides logits


@dataclass(frozen=True)
class Filled(Constant):
    """Stands for the weight or the bias of a norm that has none."""

    shape: tuple[int]
    dtype: torch.dtype
    value: float

    @property
    def num_bytes(self) -> int:
        return self.shape[0] * self.dtype.itemsize

    def compute(self) -> torch.Tensor:
        return torch.full(self.shape, self.value, dtype=self.dtype)


class Cached(NamedTuple):
    """A layer of the cache that holds this step's keys and values."""

    layer: AttentionLayer
    written: Value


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

    def parameter(
        self, name: str, size: Width, dtype: torch.dtype | None = None, row_shape: tuple[int, ...] = ()
    ) -> Parameter:
        """A vector, or else `size` rows of that shape."""
        cut = cut_rows(size, row_shape) if self._is_cut(size) else None
        return Parameter(self.prefix + name, (own_size(size), *row_shape), dtype or self.step.dtype, cut)

    def weight(
        self, name: str, width: Width, in_features: int, role: Role = "linear", bias: bool = False
    ) -> LinearWeight:
        return self.merged({name: width}, in_features, role, bias)

    def share(self, width: int, consumer: Projection | None = None) -> Share:
        """A width, divided where the quantisation groups of the projection that reads it allow."""
        placement = self.step.placement
        what = f"inputs of {consumer.name}" if consumer else "rows"
        return share_width(width, placement.rank, placement.size, self._unit(consumer) if consumer else 1, what)

    def share_heads(
        self, num_heads: int, num_kv_heads: int, value_size: int, hidden_size: int, output: str = "o_proj"
    ) -> tuple[Share, Share]:
        """The query heads and the KV heads of an attention that ends in the projection `output`."""
        unit = self._unit(Projection(self.prefix + output, hidden_size, num_heads * value_size))
        return share_heads(
            num_heads, num_kv_heads, value_size, self.step.placement.rank, self.step.placement.size, unit
        )

    def embedding(self, name: str, vocab_size: int, width: int, factor: float = 1.0) -> Value:
        """Each token's row of a table, whose rows are divided among the ranks.

        The factor comes before their sum, which can then fuse with the norm after it.
        """
        step, vocabulary = self.step, self.share(vocab_size)
        table = self.weight(name, vocabulary, width, "embedding")
        rows = ops.embedding(step.token_ids, table, vocabulary.own.start if step.group else None)
        return self.total(rows if factor == 1 else ops.scale(rows, factor))

    def linear(self, x: Value, *, bias: bool = False, **widths: Width) -> Value:
        """The projections named by `widths`, side by side. They run as one where their schemes allow it."""
        parts = [self.weight(name, width, x.width, bias=bias) for name, width in widths.items()]
        scheme = parts[0].scheme
        if len(parts) > 1 and all(part.scheme == scheme for part in parts) and not (scheme and scheme.act_order):
            parts = [self.merged(widths, x.width, "linear", bias)]
        return reduce(ops.concat, [ops.linear(x, part) for part in parts])

    def split_linear(
        self, x: Value, sizes: tuple[int, ...], *, bias: bool = False, **widths: Width
    ) -> tuple[Value, ...]:
        """`linear`, split into `sizes`, none of which spans two projections. Neighbours of one scheme run as one."""

        def kind(name: str) -> object:
            scheme = self.weight(name, widths[name], x.width).scheme
            return name if scheme and scheme.act_order else scheme

        parts: list[Value] = []
        for _, names in groupby(widths, kind):
            out, left = self.linear(x, bias=bias, **{name: widths[name] for name in names}), sizes[len(parts) :]
            taken = left[: list(accumulate(left)).index(out.width) + 1]
            parts += ops.split(out, taken) if len(taken) > 1 else [out]
        return tuple(parts)

    def addend(self, x: Value, inputs: Share, name: str, width: int, bias: bool = False) -> Value:
        """This rank's term of a projection whose inputs are divided."""
        weight = self.merged({name: width}, inputs, "linear", bias)
        if not (self.step.group and weight.scheme and weight.scheme.act_order):
            return ops.linear(x, weight)
        # Act-order scatters each group over every rank's inputs, so the ranks divide the outputs instead.
        outputs = self.share(width)
        own = ops.linear(self.gather(x, inputs), self.weight(name, outputs, inputs.whole, bias=bias))
        return ops.pad(own, width, outputs.own.start)

    def total(self, addend: Value) -> Value:
        return ops.all_reduce(addend, self.step.group) if self.step.group else addend

    def gather(self, x: Value, columns: Share) -> Value:
        return ops.gather_columns(x, self.step.group, columns.widths) if self.step.group else x

    def router(self, x: Value, name: str, num_experts: int, bias: bool = False) -> Value:
        """Float32 logits, from a weight that is never quantised."""
        return ops.linear(x, self.weight(name, num_experts, x.width, "router", bias), torch.float32)

    def experts(
        self,
        x: Value,
        choice: tuple[Value, Value],
        num_experts: int,
        width: int,
        bias: bool = False,
        gate: ops.Activation = None,
        names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Value:
        """This rank's addend. `choice` is the result of `ops.route`. The last of the `names` projects down."""
        each, (*ups, last) = self / "experts" / "{}", names
        axis = self.step.placement.expert
        consumer = Projection(f"{self.prefix}experts.0.{last}", x.width, width, "expert")
        inner = width if axis.size > 1 else self.share(width, consumer)
        gate_up = each.merged(dict.fromkeys(ups, inner), x.width, "expert", bias, num_experts)
        down = each.merged({last: x.width}, inner, "expert", bias, num_experts)
        if axis.size > 1:
            each_rank = divide(num_experts, axis.size, 1, "experts")
            own = each_rank[axis.rank]
            held: dict[str, Any] = {"first_expert": own.start, "num_experts": len(own), "total_experts": num_experts}
            gate_up, down = replace(gate_up, **held), replace(down, **held)
        if isinstance(gate, str):
            gate_up, down = (replace(weight, activation=gate) for weight in (gate_up, down))
        if (peers := self.step.data_group) is None:
            return ops.experts(x, *choice, gate_up, down, gate)
        # A replica's ranks all have its tokens, so each exchanges them only with its peers in the other replicas.
        theirs = tuple(each_rank[self.step.placement.rank :: self.step.placement.size])
        results = ops.experts(*ops.dispatch(x, *choice, peers, theirs), gate_up, down, gate)
        return ops.combine(results, choice[1], peers)

    def rms_norm(self, x: Value, name: str, eps: float, size: int | None = None, round_first: bool = True) -> Value:
        """With `size`, each run of that many values is normalised alone."""
        return ops.rms_norm(x, self.parameter(f"{name}.weight", size or x.width), eps, round_first)

    def offset_rms_norm(self, x: Value, name: str, eps: float, size: int | None = None) -> Value:
        """It multiplies by 1 + weight, which 16 bits could not hold."""
        weight = replace(self.parameter(f"{name}.weight", size or x.width, torch.float32), plus=1.0)
        return ops.rms_norm(x, weight, eps, round_first=False)

    def state(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> tuple[Value, StateLayer]:
        """A new part of each sequence's recurrent state, as the last two arguments of the op that carries it."""
        layers = self.step.state_layers
        layers.append(StateLayer(layers[-1].end if layers else 0, shape, dtype))
        return self.step.states, layers[-1]

    def causal_conv(
        self, x: Value, name: str, channels: Width, taps: int, bias: bool = False, activates: bool = False
    ) -> Value:
        """A depthwise convolution over the sequence, whose last inputs are a new part of its state."""
        weight = self.parameter(f"{name}.weight", channels, row_shape=(1, taps))
        offset = self.parameter(f"{name}.bias", channels) if bias else None
        return ops.causal_conv(x, weight, offset, activates, *self.state((taps - 1, x.width), self.step.dtype))

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        head_size: int,
        window: int | None = None,
        sinks: Parameter | None = None,
        scale: float | None = None,
    ) -> Value:
        """Write the keys and values to a new layer of the cache, and attend over it."""
        scale = head_size**-0.5 if scale is None else scale
        return self.attend(query, self.write_kv(key, value, query.width // head_size, head_size, window, scale), sinks)

    def write_kv(
        self, key: Value, value: Value, num_heads: int, head_size: int, window: int | None, scale: float
    ) -> Cached:
        """A new layer of the cache, for queries of `num_heads` heads. Several layers may attend over it."""
        layer = self._new_layer(num_heads, key.width // head_size, head_size, scale, window)
        return Cached(layer, ops.write_kv(key, value, self.step.cache, layer))

    def attend(self, query: Value, cached: Cached, sinks: Parameter | None = None) -> Value:
        return ops.attention(query, cached.written, self.step.cache, cached.layer, sinks)

    def latent_attention(
        self,
        query_nope: Value,
        query_rope: Value,
        latent: Value,
        key_rope: Value,
        expansion: LinearWeight,
        scale: float,
        indices: Value | None = None,
    ) -> Value:
        """MLA, on a new layer of the cache. `expansion` gives each head's key and then its value from the latent.

        With `indices`, from `top_k`, it is sparse.
        """
        size, heads = latent.width + key_rope.width, query_rope.width // key_rope.width
        layer = self._new_layer(heads, 1, size, scale, None, latent.width)
        layer = replace(layer, expanded_size=expansion.out_features // heads, top_k=indices.width if indices else None)
        return mla(query_nope, query_rope, latent, key_rope, expansion, layer, indices)

    def top_k(self, query: Value, key: Value, head_weights: Value, count: int) -> Value:
        """Write an indexer's keys to a new layer of the cache, and give each token's best positions."""
        layer = self._new_layer(head_weights.width, 1, key.width, 1.0, None, key.width)
        layer = replace(layer, top_k=min(count, self.step.max_context), is_indexer=True)
        written = ops.write_kv(key, None, self.step.cache, layer)
        return ops.attention_top_k(query, head_weights, written, self.step.cache, layer)

    def merged(
        self, widths: Mapping[str, Width], inputs: int | Share, role: Role, bias: bool, num_experts: int = 0
    ) -> LinearWeight:
        names = tuple(self.prefix + name for name in widths)
        wholes = tuple(map(whole_size, widths.values()))
        stored = LinearWeight(names, wholes, whole_size(inputs), self.step.dtype, bias, role, None, num_experts)
        weight = replace(stored, scheme=self._scheme(stored))
        if not any(map(self._is_cut, (inputs, *widths.values()))):
            return weight
        columns = inputs.own if isinstance(inputs, Share) else None
        cuts = tuple(cut_rows(width, (stored.in_features,), columns) for width in widths.values())
        has_bias = bias and (columns is None or self.step.placement.rank == 0)  # addends count it once
        owns = tuple(map(own_size, widths.values()))
        return replace(weight, widths=owns, in_features=own_size(inputs), has_bias=has_bias, cuts=cuts)

    def _is_cut(self, size: Width) -> bool:
        """Whether it is divided among ranks, or its rows are rearranged."""
        return not isinstance(size, int) and bool(self.step.group or cut_rows(size, ()).later_rows)

    def _new_layer(self, *fields: Any) -> AttentionLayer:
        return replace(AttentionLayer(next(self.step.attention_indices), *fields), module=self.prefix.rstrip("."))

    def _scheme(self, weight: LinearWeight) -> WeightScheme | None:
        checkpoint = self.step.checkpoint_format
        if checkpoint is None or weight.role == "router":
            return None
        schemes = {checkpoint.scheme(Projection(*one, weight.in_features, weight.role)) for one in weight.modules()}
        if len(schemes) > 1:
            raise CheckpointError(f"the experts of {self.prefix[:-4]} differ in their schemes; quantise them alike")
        return schemes.pop()

    def _unit(self, consumer: Projection) -> int:
        """Each rank's inputs of this projection begin at a multiple of this."""
        checkpoint = self.step.checkpoint_format
        scheme = checkpoint.scheme(consumer) if checkpoint and self.step.group else None
        if scheme is None or (scheme.act_order and consumer.role != "expert"):
            return 1
        if scheme.act_order:
            raise SplitError("act-order scatters each quantisation group of an expert over all of its inputs")
        return scheme.cut_unit
