"""Where weights' values come from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from math import inf

import torch

from fuseplane.backend import CheckpointFormat, Cut, LinearTensors, LinearWeight, Parameter, Projection, WeightScheme
from fuseplane.loading.formats.names import unmerged
from fuseplane.loading.formats.tensors import damaged
from fuseplane.loading.named import NamedStore, refuse_unused
from fuseplane.loading.online import OnlineFormat
from fuseplane.loading.stacked import UnstackedStore
from fuseplane.models.config import Stacking


def projections(weight: LinearWeight) -> Iterator[tuple[Projection, Cut | None]]:
    """Each as it is stored, and this rank's part of it."""
    for (name, width), cut in zip(weight.modules(), cycle(weight.cuts or [None])):
        stored_width, in_features = cut.whole if cut else (width, weight.in_features)
        yield Projection(name, stored_width, in_features, weight.role), cut


def last_merged(weight: LinearWeight, projection: Projection) -> str:
    """The name of the last projection that runs as one with this: of its own expert, if it has one."""
    head, tail = weight.names[-1].split("{}") if weight.num_experts else (weight.names[-1], "")
    return head + projection.name[len(head) :].partition(".")[0] + tail if tail else head


class Source(ABC):
    def check(self, weight: LinearWeight | Parameter) -> None:  # noqa: B027
        """Raise `CheckpointError` if it could not be read."""

    def on(self, device: str) -> "Source":
        """The same weights, made on that device. A source that reads files leaves them in host memory."""
        return self

    def check_unread(self) -> None:  # noqa: B027
        """Raise `CheckpointError` if it holds a weight that `check` has not been asked about."""

    @abstractmethod
    def parameter(self, parameter: Parameter) -> torch.Tensor: ...

    @abstractmethod
    def quantized(self, projection: Projection, weight: LinearWeight, scheme: WeightScheme) -> LinearTensors:
        """The whole projection, without its bias."""

    def cache_scales(self, module: str) -> tuple[float, float]:
        """The scales of an attention module's keys and values in an FP8 cache."""
        return 1.0, 1.0

    def linear(self, weight: LinearWeight) -> Iterator[LinearTensors]:
        for one, cut in projections(weight):
            if weight.scheme is None:
                tensors = LinearTensors(self.parameter(dense_parameter(one, weight, cut)))
            else:
                tensors = self.quantized(one, weight, weight.scheme)
                tensors = _cut_quantized(tensors, cut, weight.scheme) if cut else tensors
            yield replace(tensors, bias=self.parameter(_bias(one, weight, cut))) if weight.has_bias else tensors


class CheckpointSource(Source):
    def __init__(self, store: NamedStore, stacking: Stacking, checkpoint_format: CheckpointFormat | None) -> None:
        self._named = store
        self._store = UnstackedStore(store, stacking)
        self._format = checkpoint_format
        self._quantized: set[str] = set()  # the modules that are stored so

    def check_unread(self) -> None:
        refuse_unused(self._named, [name for name in self._named.unused if not self._is_left_to_format(name)])

    def check(self, weight: LinearWeight | Parameter) -> None:
        if isinstance(weight, Parameter):
            return self._store.check(weight.name, weight.cut.whole if weight.cut else weight.shape)
        for one, _ in projections(weight):
            if weight.scheme and self._format:
                self._format.check(self._store, one, weight.scheme)
                self._quantized.add(one.name)
            else:
                self.check(dense_parameter(one, weight))
            if weight.has_bias:
                self.check(_bias(one, weight))

    def parameter(self, parameter: Parameter) -> torch.Tensor:
        name, cut = parameter.name, parameter.cut
        return (self._store.read_part(name, cut) if cut else self._store.read(name)).to(parameter.dtype)

    def quantized(self, projection: Projection, weight: LinearWeight, scheme: WeightScheme) -> LinearTensors:
        assert self._format is not None
        if isinstance(self._format, OnlineFormat):
            return self._format.read(self._store, projection, scheme, last_merged(weight, projection))
        return self._format.read(self._store, projection, scheme)

    def cache_scales(self, module: str) -> tuple[float, float]:
        def scale(kind: str) -> float:
            names = [f"{module}.{kind}_scale", f"{module}.{kind}_proj.{kind}_scale", f"{module}.kv_scale"]
            names += self._format.cache_scale_names(self._store, module, kind) if self._format else ()
            if (name := next((name for name in names if name in self._store), None)) is None:
                return 1.0
            values = self._store.read(name).float()
            if not 0 < (largest := float(values.max()) if values.numel() else 0.0) < inf:
                raise damaged(self._store, name, f"is {largest}, not a positive scale")
            return largest

        return scale("k"), scale("v")

    def _is_left_to_format(self, name: str) -> bool:
        module, _, kind = name.rpartition(".")
        is_quantized = not self._quantized.isdisjoint(unmerged(module))
        return self._format is not None and is_quantized and self._format.allows_unchecked(kind)


def dense_parameter(projection: Projection, weight: LinearWeight, cut: Cut | None = None) -> Parameter:
    shape = (cut.num_rows if cut else projection.width, weight.in_features if cut else projection.in_features)
    return Parameter(f"{projection.name}.weight", shape, weight.dtype, cut)


def _bias(projection: Projection, weight: LinearWeight, cut: Cut | None = None) -> Parameter:
    own = replace(cut, whole=(projection.width,), columns=None) if cut else None
    return Parameter(f"{projection.name}.bias", (cut.num_rows if cut else projection.width,), weight.dtype, own)


def _cut_quantized(tensors: LinearTensors, cut: Cut, scheme: WeightScheme) -> LinearTensors:
    """Columns are cut at the edges of groups. The parts are copies, so that the whole can be freed."""
    columns = cut.columns or range(cut.whole[1])

    def part(tensor: torch.Tensor, inputs_per_column: int) -> torch.Tensor:
        own = range(columns.start // inputs_per_column, -(-columns.stop // inputs_per_column))
        return replace(cut, columns=own).of(tensor)

    spans = {"weight": 1 if scheme.bits == 8 else 2, "high_bits": 8 if scheme.bits == 5 else 4}
    spans |= dict.fromkeys(("scales", "zeros", "offsets"), scheme.group_size or cut.whole[1])
    spans |= dict.fromkeys(("sub_scales", "sub_offsets"), scheme.subgroup_size or 1)
    parts = {name: part(whole, span) for name, span in spans.items() if (whole := getattr(tensors, name)) is not None}
    if tensors.column_scales is not None:
        parts["column_scales"] = tensors.column_scales[columns.start : columns.stop].clone()
    return replace(tensors, **parts)  # type: ignore[arg-type]
