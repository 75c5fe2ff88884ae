"""An attention backend through its own methods: pages, copies, swaps, and a pool that it shares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch

from fuseplane.backend import AttentionBackend, AttentionLayer, CacheSpec
from fuseplane.compiler.cache_groups import CacheGroups, GroupedCache
from fuseplane.reference.attention import ReferenceCache
from fuseplane.testing.cases import DTYPES, MAX_SEQS, MAX_TOKENS
from fuseplane.testing.outcome import Details
from fuseplane.testing.search import reached, varied
from fuseplane.testing.subject import Subject, host_runtime
from fuseplane.testing.trials import run_trials, same_in_any_step, usual_steps
from fuseplane.worker.harness import steps
from fuseplane.worker.harness.compare import INNER_ROUNDING, ROUNDING, assert_agree
from fuseplane.worker.harness.pages import Pages
from fuseplane.worker.harness.steps import Rows, Spans, tokens_of

# Query heads, KV heads, and their size.
_HEADS = ((4, 2, 64), (3, 3, 24), (7, 1, 80), (8, 2, 128), (2, 1, 256), (2, 1, 512))
_LATENTS = ((3, 40, 32), (4, 192, 128), (16, 576, 512))  # query heads, the key's size, the value's


@dataclass(frozen=True)
class Shape:
    """Of a cache with two such layers. The second is the one that is read."""

    layer: AttentionLayer
    dtype: str
    block_size: int
    fp8: bool
    has_sinks: bool

    @property
    def spec(self) -> CacheSpec:
        layers = replace(self.layer, index=0), self.layer
        dtype = getattr(torch, self.dtype)
        return CacheSpec(layers, dtype, self.block_size, MAX_TOKENS, MAX_SEQS, MAX_TOKENS, self.fp8)

    def features(self) -> set[Any]:
        layer = self.layer
        found = vars(self) | {"layer": layer.head_size, "window": layer.window, "softcap": layer.softcap}
        return {*found.items(), ("latent", bool(layer.latent_size)), ("sparse", bool(layer.top_k))}

    def __str__(self) -> str:
        options = {name: getattr(self.layer, name) for name in ("window", "latent_size", "softcap", "top_k")}
        extras = "".join(f", {name} {value}" for name, value in options.items() if value) + ", sinks" * self.has_sinks
        heads = f"{self.layer.num_heads} heads of {self.layer.head_size} on {self.layer.num_kv_heads}"
        return f"{heads}, {self.dtype}, {'FP8 ' * self.fp8}blocks of {self.block_size}{extras}"


def _shapes(backend: AttentionBackend) -> Iterator[Shape]:
    layers = [
        (AttentionLayer(1, *heads, heads[2] ** -0.5, window, softcap=softcap), has_sinks)
        for heads in _HEADS
        for window, softcap, has_sinks in ((None, None, False), (21, None, True), (21, None, False), (None, 1.5, False))
    ]
    layers += [(AttentionLayer(1, heads, 1, size, size**-0.5, None, latent), False) for heads, size, latent in _LATENTS]
    layers += [(replace(layer, top_k=13), False) for layer, _ in layers if backend.serves_sparse and layer.latent_size]
    sizes = sorted(backend.block_sizes, key=lambda size: size != 16)
    for (layer, has_sinks), dtype, block_size, fp8 in product(layers, DTYPES, sizes, (False, True)):
        yield Shape(layer, dtype, block_size, fp8, has_sinks)


class _InWiderPool(GroupedCache):
    """One cache group, as it is beside a larger one: its blocks fill only a part of each of the pool's rows."""

    @property
    def bytes_per_block(self) -> int:
        return 2 * super().bytes_per_block


def accepted_shapes(subject: Subject, backend: AttentionBackend) -> list[Shape]:
    shapes = list(_shapes(backend))
    return reached(subject, backend, lambda _, one: ((shape, one.declines(shape.spec)) for shape in shapes))


def check_attention(subject: Subject, backend: AttentionBackend, aspect: str) -> Details:
    accepted = accepted_shapes(subject, backend)
    if subject.is_emulated:
        accepted = [shape for shape in accepted if shape.layer.head_size < 256] or accepted
    count = subject.effort(3, 7, 12) if aspect == "pages" else subject.effort(1, 2, 6)
    chosen = sorted(varied(accepted, Shape.features, count), key=lambda one: one.layer.head_size * one.layer.num_heads)
    ran = 0
    for shape in chosen:
        subject.trying(str(shape))
        with subject.runtime(batch_invariant=aspect == "invariance") as runtime:
            cache = (subject.target.attention(backend) if subject.device.buckets else backend).load(shape.spec, runtime)
            cache = _InWiderPool(CacheGroups.single(shape.spec), [cache]) if aspect == "pool" else cache
            reference = ReferenceCache(shape.spec, host_runtime(runtime))
            ours, theirs = (Pages(one, subject.settings.seed) for one in (cache, reference))
            tried = usual_steps(subject, shape is chosen[-1])
            if aspect == "invariance":
                ran += run_trials(subject, str(shape), same_in_any_step(partial(_rows, ours, shape)), tried[2:])
            else:
                trial = partial(_compare, aspect, ours, theirs, shape)
                ran += run_trials(subject, str(shape), trial, tried if aspect == "pages" else tried[1:2])
    return {"inputs": len(chosen), "steps": ran}


def _rows(pages: Pages, shape: Shape, spans: Spans, aspect: str = "pages") -> list[Rows]:
    """Attention once the step is written. For the other aspects, its blocks have also moved since."""
    pages.prepare(spans, with_step=False)
    pages.store(spans)
    if aspect != "pages":
        places = _swap(pages) if aspect == "swaps" else _copy(pages)
        pages.flood(pages.used, torch.nan)
        pages.tables = {seq: [places[block] for block in table] for seq, table in pages.tables.items()}
        pages.plan(spans)
    indices = steps.random_indices(tokens_of(spans), shape.layer.top_k) if shape.layer.top_k else None
    return [Rows(pages.attend(shape.layer, spans, shape.has_sinks, indices), tokens_of(spans))]


def _compare(aspect: str, ours: Pages, theirs: Pages, shape: Shape, spans: Spans) -> None:
    (actual,), (expected,) = _rows(ours, shape, spans, aspect), _rows(theirs, shape, spans)
    assert_agree([actual.values], [expected.values], INNER_ROUNDING["fp8"] if shape.fp8 else ROUNDING[shape.spec.dtype])
    if aspect == "pages" and spans != steps.LONGEST:
        ours.prepare(spans, with_step=False, free_value=0)
        ours.store(spans)
        ours.assert_free_blocks_zero()


def _copy(pages: Pages) -> dict[int, int]:
    """Each block moves down by one. Then the first moves on again in the same call, so the order matters."""
    places, first = {block: block - 1 for block in pages.used}, pages.used[0]
    pages.cache.copy_blocks([*places.items(), (places[first], pages.free[-1])])
    return places | {first: pages.free[-1]}


def _swap(pages: Pages) -> dict[int, int]:
    homes = dict(zip(pages.used, range(len(pages.used), 0, -1), strict=True))
    pages.cache.swap_out(list(homes.items()))
    pages.flood(pages.used, torch.nan)
    pages.cache.swap_in([(home, block - 1) for block, home in homes.items()])
    return {block: block - 1 for block in pages.used}
