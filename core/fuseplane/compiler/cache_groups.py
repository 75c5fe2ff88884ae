"""Dividing a model's attention layers into cache groups.

Each group has a block table of its own, so a sliding window can free the blocks that full attention still needs. All
groups take their blocks from one pool, and so they are cut to about the same size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from fuseplane.backend import AttentionBackend, AttentionLayer, CacheSpec, KVCache, Runtime, Step

_MAX_GROUPS = 8  # each is staged and planned at every step
# A request that is shorter than the window gains nothing, and pays for the padding.
_MAX_PADDING, _MIN_GAIN = 1.25, 1.1


@dataclass(frozen=True)
class CacheGroups:
    whole: CacheSpec
    members: tuple[tuple[AttentionLayer, ...], ...]  # each group's layers
    # In a pipeline stage: the whole model's groups, which share the pool, and which of those it has layers of.
    model: "CacheGroups | None" = None
    numbers: tuple[int, ...] = ()

    @classmethod
    def single(cls, whole: CacheSpec) -> "CacheGroups":
        return cls(whole, (whole.layers,))

    @classmethod
    def cheapest(cls, whole: CacheSpec) -> "CacheGroups":
        """The division in which the longest request takes the least memory."""
        kinds: dict[tuple[int, int], list[AttentionLayer]] = {}
        for layer in whole.layers:
            reach = min(layer.window or whole.max_context, whole.max_context)
            kinds.setdefault((reach, layer.cached_width), []).append(layer)
        total, options = sum(layer.cached_width for layer in whole.layers), [cls.single(whole)]
        sizes = {width * (count + 1) for (_, width), layers in kinds.items() for count in range(len(layers))}
        for size in sorted(sizes, reverse=True) if len(kinds) > 1 else ():
            members = []
            for (_, width), layers in sorted(kinds.items(), reverse=True):
                count = -(-len(layers) // max(1, size // width))
                members += [tuple(layers[first::count]) for first in range(count)]
            groups = cls(whole, tuple(members))
            if len(members) <= _MAX_GROUPS and len(members) * groups._block_width <= _MAX_PADDING * total:
                options.append(groups)
        best = min(options, key=lambda one: one._cost)
        return best if _MIN_GAIN * best._cost <= options[0]._cost else options[0]

    @cached_property
    def specs(self) -> tuple[CacheSpec, ...]:
        """Each numbers its layers from 0."""
        numbered = (tuple(replace(layer, index=index) for index, layer in enumerate(one)) for one in self.members)
        return tuple(replace(self.whole, layers=layers) for layers in numbered)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Of all the groups that the scheduler keeps."""
        return tuple(spec.window for spec in (self.model or self).specs)

    @cached_property
    def places(self) -> dict[int, tuple[int, AttentionLayer]]:
        """By its index in the model: each layer's group, and the layer as that group knows it."""
        return {
            layer.index: (group, own)
            for group, layers in enumerate(self.members)
            for layer, own in zip(layers, self.specs[group].layers, strict=True)
        }

    def load(self, backends: Sequence[AttentionBackend], runtime: Runtime) -> KVCache:
        """One cache for the whole model."""
        caches = [backend.load(spec, runtime) for backend, spec in zip(backends, self.specs, strict=True)]
        return GroupedCache(self, caches) if len(caches) > 1 else caches[0]

    @property
    def _cost(self) -> int:
        return self._block_width * sum(spec.window or spec.max_context for spec in self.specs)

    @property
    def _block_width(self) -> int:
        return max(sum(layer.cached_width for layer in layers) for layers in self.members)


class GroupedCache(KVCache):
    """Several groups' caches on one pool, any of whose blocks may belong to any group."""

    def __init__(self, groups: CacheGroups, caches: Sequence[KVCache]) -> None:
        super().__init__(groups.whole, caches[0].runtime)
        self.caches = caches
        self._groups = groups
        self.plans_on_host = all(one.plans_on_host for one in caches)
        self.capture_support = min((one.capture_support for one in caches), key=("never", "decode", "always").index)

    @property
    def bytes_per_block(self) -> int:
        return max(cache.bytes_per_block for cache in self.caches)

    @property
    def workspace_bytes(self) -> int:
        return sum(cache.workspace_bytes for cache in self.caches)

    def attach(self, blocks: Tensor) -> None:
        for cache, layers in zip(self.caches, self._groups.members, strict=True):
            cache.scales = [self.scales[layer.index] for layer in layers]
            cache.attach(blocks[:, : cache.bytes_per_block])

    def plan(self, step: Step) -> None:
        for cache, own in zip(self.caches, (step, *step.other_groups), strict=True):
            own.num_tokens, own.num_seqs, own.num_logit_rows = step.num_tokens, step.num_seqs, step.num_logit_rows
            cache.plan(own)

    def write(self, layer: AttentionLayer, key: Tensor, value: Tensor | None) -> None:
        group, own = self._groups.places[layer.index]
        self.caches[group].write(own, key, value)

    def attend(self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None) -> Tensor:
        group, own = self._groups.places[layer.index]
        return self.caches[group].attend(own, query, sinks)

    def top_k(self, layer: AttentionLayer, query: Tensor, head_weights: Tensor) -> Tensor:
        group, own = self._groups.places[layer.index]
        return self.caches[group].top_k(own, query, head_weights)

    def attend_sparse(self, layer: AttentionLayer, query: Tensor, indices: Tensor) -> Tensor:
        group, own = self._groups.places[layer.index]
        return self.caches[group].attend_sparse(own, query, indices)
