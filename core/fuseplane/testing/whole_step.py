"""The kernels, weights and cache of a device that compiles whole steps, in the form in which the checks call them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from fuseplane.backend import (
    AttentionBackend,
    AttentionLayer,
    Kernel,
    KVCache,
    LinearKernel,
    PackedLinear,
    Runtime,
    Sampling,
    Site,
    Step,
    StepLimits,
    TensorSpec,
    TokenMasks,
    WholeStepRuntime,
)
from fuseplane.backend.limits import Bucket
from fuseplane.compiler.selection import REFERENCE
from fuseplane.compiler.target import Target
from fuseplane.compiler.whole_step import ON_ANY_ARRAYS
from fuseplane.ops import Op
from fuseplane.worker.whole_step import holding, padded_inputs, step_of


class ThroughHost(Target):
    """Each call is compiled alone, as a padded step, and takes and gives tensors."""

    def attention(self, chosen: AttentionBackend) -> AttentionBackend:
        return replace(chosen, load=lambda spec, runtime: _Cache(chosen.load(spec, runtime)))

    def linear(self, chosen: LinearKernel) -> LinearKernel:
        return replace(chosen, pack=lambda spec, parts, runtime: _Linear(chosen.pack(spec, parts, runtime), runtime))

    def kernel(self, chosen: Kernel, op: Op) -> Kernel:
        def load(site: Site, runtime: Runtime) -> Callable[..., Any]:
            call = _Call(ON_ANY_ARRAYS[op.name] if chosen.name == REFERENCE else chosen.load(site, runtime), runtime)
            specs = {name: arg for name, arg in site.args.items() if isinstance(arg, TensorSpec)}

            def run(**args: Any) -> list[Tensor]:
                counts = {spec.rows: len(args[name]) for name, spec in specs.items()}
                results = call({name: args.pop(name) for name in specs}, **args)
                return [one[: counts[spec.rows]] for one, spec in zip(results, site.outputs, strict=True)]

            return run

        return replace(chosen, load=load)


def _size(count: int) -> int:
    """There are few, for each is compiled."""
    return next(size for size in (256, 2048, count) if size >= count)


def _padded(rows: Tensor, size: int, value: float = torch.nan) -> Tensor:
    spare = rows.new_full((size - len(rows), *rows.shape[1:]), value if rows.is_floating_point() else 0)
    return torch.cat((rows, spare))


class _Call:
    def __init__(self, function: Callable[..., Any], runtime: Runtime) -> None:
        self._function, self._runtime = function, cast(WholeStepRuntime, runtime)
        self._compiled: dict[str, Callable[..., Any]] = {}

    def __call__(self, rows: Mapping[str, Tensor], **others: Any) -> Sequence[Tensor]:
        """`rows` has the activations. The results may have spare rows."""
        if (cache := others.get("cache")) is None:
            return self._run({name: _padded(one, _size(len(one))) for name, one in rows.items()}, others, rows)
        parts = []
        for span, bucket, step in cache.parts:
            own = {name: _padded(one[span], bucket.tokens) for name, one in rows.items()}
            parts.append([one[: span.stop - span.start] for one in self._run(own, others, rows, bucket, step)])
        return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]

    def _run(
        self,
        padded: Mapping[str, Tensor],
        others: Mapping[str, Any],
        rows: Mapping[str, Tensor],
        bucket: Bucket | None = None,
        step: Mapping[str, Tensor] | None = None,
    ) -> list[Tensor]:
        groups = {"": {name: arg for name, arg in {**padded, **others}.items() if isinstance(arg, Tensor)}}
        groups["step"] = dict(step or {})
        records = {name: type(arg) for name, arg in others.items() if isinstance(arg, Sampling | TokenMasks)}
        groups |= {name: dict(_row_fields(others[name], max(map(len, rows.values())))) for name in records}
        owners: dict[str, Any] = {name: arg.inner for name, arg in others.items() if isinstance(arg, _Linear)}
        cache = others["cache"].inner if bucket else None
        fixed = {name: arg for name, arg in others.items() if name not in (*groups[""], *records, *owners, "cache")}

        def function(weights: Any, cached: Any, inputs: Any) -> tuple[Any, Any]:
            args = fixed | inputs[""] | {name: kind(**inputs[name]) for name, kind in records.items()}
            args |= {name: holding(owner, weights[name]) for name, owner in owners.items()}
            if bucket:
                args["cache"] = holding(cache, cached)
                args["cache"].plan(step_of(inputs["step"], bucket))
            results = self._function(**args)
            return results if isinstance(results, tuple | list) else [results], bucket and args["cache"].arrays

        key = repr((fixed, bucket, [{name: one.shape for name, one in group.items()} for group in groups.values()]))
        if key not in self._compiled:
            self._compiled[key] = self._runtime.compile(function)
        to_array = self._runtime.to_array
        inputs = {kind: {name: to_array(one.contiguous()) for name, one in own.items()} for kind, own in groups.items()}
        weights = {name: owner.arrays for name, owner in owners.items()}
        results, cached = self._compiled[key](weights, cache and cache.arrays, inputs)
        if cache:
            cache.arrays = cached
        return [self._runtime.to_tensor(one) for one in results]


def _row_fields(record: Sampling | TokenMasks, count: int) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in vars(record).items():
        more = name == "edit_starts"
        is_whole = name in ("edit_tokens", "edit_values", "bits")
        yield name, tensor if is_whole else _padded(tensor[: count + more], _size(count) + more, 0)


class _Linear(PackedLinear):
    def __init__(self, inner: PackedLinear, runtime: Runtime) -> None:
        super().__init__(inner.spec)
        self.inner = inner
        self._call = _Call(lambda weight, method, **args: getattr(weight, method)(**args), runtime)

    def _run(self, method: str, rows: Mapping[str, Tensor], **others: Any) -> Tensor:
        return self._call(rows, weight=self, method=method, **others)[0][: max(map(len, rows.values()))]

    def __call__(self, x: Tensor, out_dtype: torch.dtype) -> Tensor:
        return self._run("__call__", {"x": x}, out_dtype=out_dtype)

    def on_quantized(self, codes: Tensor, scales: Tensor, scale: Tensor | None, out_dtype: torch.dtype) -> Tensor:
        return self._run("on_quantized", {"codes": codes, "scales": scales}, scale=scale, out_dtype=out_dtype)

    def rows(self, ids: Tensor) -> Tensor:
        return self._run("rows", {"ids": ids})

    def expert(self, index: int, x: Tensor) -> Tensor:
        return self._run("expert", {"x": x}, index=index)


class _Cache(KVCache):
    def __init__(self, inner: KVCache) -> None:
        super().__init__(inner.spec, inner.runtime)
        self.inner, self.scales = inner, inner.scales
        for name in ("copy_blocks", "swap_out", "swap_in"):
            setattr(self, name, getattr(inner, name))
        self._write = _Call(ON_ANY_ARRAYS["write_kv"], inner.runtime)
        self._attend = _Call(lambda cache, **args: cache.attend(**args), inner.runtime)

    @property
    def bytes_per_block(self) -> int:
        return self.inner.bytes_per_block

    def allocate(self, num_blocks: int, num_swap_blocks: int) -> None:
        self.inner.scales = self.scales
        self.inner.allocate(num_blocks, num_swap_blocks)

    def plan(self, step: Step) -> None:
        """A step whose prefills the device's limits do not allow runs a sequence at a time."""
        limits, count = self.runtime.device.step_limits or StepLimits(), step.num_seqs
        is_decode = step.num_tokens == count
        is_whole = is_decode or (limits.mixes_prefill and not limits.max_prefills)
        spans = [(0, count)] if is_whole else [(seq, seq + 1) for seq in range(count)]
        self.parts = [self._part(step, first, end, self.spec.max_seqs if is_whole else 1) for first, end in spans]

    def _part(self, step: Step, first: int, end: int, seqs: int) -> tuple[slice, Bucket, dict[str, Tensor]]:
        span = slice(*step.query_starts[[first, end]].tolist())
        num_tokens, context = span.stop - span.start, _size(int(step.context_lens[first:end].max()))
        is_decode = num_tokens == end - first
        bucket = Bucket(seqs if is_decode else _size(num_tokens), seqs, context, is_decode)
        fields: dict[str, Any] = {"num_tokens": num_tokens, "num_seqs": end - first, "num_logit_rows": 0}
        fields |= {name: getattr(step, name).roll(-span.start) for name in ("token_ids", "positions", "slots")}
        fields |= {name: getattr(step, name).roll(-first, 0) for name in ("context_lens", "block_tables")}
        part = replace(step, query_starts=step.query_starts.roll(-first) - span.start, **fields)
        return span, bucket, padded_inputs(part, bucket, self.spec.block_size, 0)

    def write(self, layer: AttentionLayer, key: Tensor, value: Tensor | None) -> None:
        call = partial(self._write, cache=self, layer=layer)
        call({"key": key}, value=None) if value is None else call({"key": key, "value": value})

    def attend(self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None) -> Tensor:
        return self._attend({"query": query}, cache=self, layer=layer, sinks=sinks)[0]
