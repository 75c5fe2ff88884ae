"""Paged attention on FlashInfer's wrappers, which plan each step on the host: SM80 to SM90.

FA2 and FA3 load zeros past a context, so another request's NaN does no harm. FA2 reads NaN in an FP8 cache as ±480.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import log
from typing import Any

import torch
from torch import Tensor

from fuseplane.backend import AttentionLayer, CacheSpec, Runtime
from fuseplane_gpu.triton_kernels.library_pages import list_pages
from fuseplane_nvidia.flashinfer.batches import MIB, WRAPPER_BYTES, Batch, PlannedCache

_GRAPH_PLAN_BYTES = MIB  # a plan for decode has a few integers for each sequence


def _kind(layer: AttentionLayer) -> AttentionLayer:
    """Layers of one kind share a plan."""
    return replace(layer, index=0, module="")


class WrapperCache(PlannedCache):
    def __init__(self, spec: CacheSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self._kinds = [_kind(layer) for layer in spec.layers]
        self._runs: dict[AttentionLayer, list[tuple[slice, Any]]] = {kind: [] for kind in self._kinds}
        self._wait_for_plans: Callable[[], None] = lambda: None

    @property
    def workspace_bytes(self) -> int:
        plans = len(self._runs) * (3 * WRAPPER_BYTES + _GRAPH_PLAN_BYTES)
        return super().workspace_bytes + plans + 4 * (self.max_seqs * self.max_pages + self.spec.max_tokens)

    def attach(self, blocks: Tensor) -> None:
        super().attach(blocks)
        self._wrappers: dict[tuple[AttentionLayer, bool, str, int | None], Any] = {}
        # One graph runs at a time, so those of all sizes share these.
        self._graph_pages = self.zeros(self.max_seqs * self.max_pages + self.spec.max_tokens)
        self._graph_plans = {kind: self.zeros(_GRAPH_PLAN_BYTES, dtype=torch.uint8) for kind in self._runs}

    def prepare(self, batches: list[Batch]) -> None:
        self._wait_for_plans()  # a wrapper stages each plan in the same pinned memory
        for kind in self._runs:
            self._runs[kind] = [(batch.rows, self._planned(kind, batch)) for batch in batches]
        self._wait_for_plans = self.runtime.fence()

    def attend(self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None) -> Tensor:
        pages, heads = self.pages(layer), query.unflatten(1, (layer.num_heads, layer.head_size))
        assert pages.value_data is not None
        stored = pages.key_data.view(self.stored_type), pages.value_data.view(self.stored_type)
        out = query.new_empty(heads.shape)
        for rows, wrapper in self._runs_of(layer):
            run = partial(wrapper.run, heads[rows], stored, k_scale=pages.key_scale, v_scale=pages.value_scale)
            if sinks is None:
                run(out=out[rows])
            else:  # the wrappers take none, so the keys' share of the softmax comes from its total, in base 2
                mixed, log_totals = run(out=out[rows], return_lse=True)
                mixed.mul_(torch.sigmoid(log_totals * log(2) - sinks)[..., None])
        return out.flatten(1)

    def _runs_of(self, layer: AttentionLayer) -> list[tuple[slice, Any]]:
        return self._runs[self._kinds[layer.index]]

    def _planned(self, kind: AttentionLayer, batch: Batch) -> Any:
        key = kind, batch.is_decode, self._backend(batch), len(batch) if batch.is_captured else None
        if key not in self._wrappers:
            self._wrappers[key] = self._make_wrapper(kind, batch)
        self._plan(self._wrappers[key], kind, batch)
        return self._wrappers[key]

    def _plan(self, wrapper: Any, kind: AttentionLayer, batch: Batch) -> None:
        if (
            batch.is_captured
        ):  # the graph lists the pages itself, and the wrapper's copy of them onto themselves is free
            self.open_with(partial(list_pages, self, len(batch), self._graph_pages))
            pages = self._graph_pages[: int(batch.page_starts[-1])]
        else:
            pages = self.upload(batch.pages)
        table = batch.page_starts, pages, batch.last_page_lens
        sizes = kind.num_heads, kind.num_kv_heads, kind.head_size, self.spec.block_size
        options = {
            "sm_scale": kind.scale,
            "window_left": (kind.window or 0) - 1,
            "logits_soft_cap": kind.softcap,
            "q_data_type": self.spec.dtype,
            "kv_data_type": self.stored_type,
        }
        if batch.is_decode:
            wrapper.plan(*table, *sizes, **options)
        else:
            wrapper.plan(batch.query_starts, *table, *sizes, causal=True, **options)

    def _backend(self, batch: Batch) -> str:
        """With "auto", some long steps would go to cuDNN, which the warm-up may never have met."""
        return "fa2"

    def _make_wrapper(self, kind: AttentionLayer, batch: Batch) -> Any:
        options: dict[str, Any] = {"kv_layout": "NHD", "backend": self._backend(batch)}
        if not batch.is_decode:
            return self.flashinfer.BatchPrefillWithPagedKVCacheWrapper(self.workspace, **options)
        options["use_tensor_cores"] = True  # off them it takes only some numbers of query heads to a KV head
        if not batch.is_captured:
            return self.flashinfer.BatchDecodeWithPagedKVCacheWrapper(self.workspace, **options)
        wrapper = self.flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self.workspace,
            use_cuda_graph=True,
            paged_kv_indptr_buffer=self.zeros(len(batch) + 1),
            paged_kv_indices_buffer=self._graph_pages,
            paged_kv_last_page_len_buffer=self.zeros(len(batch)),
            **options,
        )
        wrapper.reset_workspace_buffer(self.workspace, self._graph_plans[kind])
        return wrapper
