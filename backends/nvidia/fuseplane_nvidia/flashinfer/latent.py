"""FLASHINFER_MLA: absorbed attention on the latent cache. Our own kernels apply the heads' weights, and run prompts.

FlashInfer's CUTLASS MLA is not used, because it needs 128 heads, a fixed softmax scale, and a cache of one layer.
"""

from typing import Any

from torch import Tensor

from fuseplane.backend import AttentionLayer
from fuseplane_gpu.triton_kernels import latent
from fuseplane_nvidia.flashinfer.batches import WRAPPER_BYTES, Batch
from fuseplane_nvidia.flashinfer.wrappers import WrapperCache


class Cache(WrapperCache, latent.Cache):
    @property
    def scratch_bytes(self) -> int:
        """FlashInfer's workspace stays in place while our kernels use theirs."""
        return super().scratch_bytes + self.latent_bytes

    @property
    def workspace_bytes(self) -> int:
        """These wrappers cannot share their plans' memory, and there is a graph for about every eighth size."""
        return super().workspace_bytes + len(self._runs) * (self.max_seqs // 8 + 4) * WRAPPER_BYTES

    def attend(self, layer: AttentionLayer, query: Tensor, sinks: Tensor | None) -> Tensor:
        assert sinks is None
        return self._run(layer, query, self._runs_of(layer))

    def attend_part(self, layer: AttentionLayer, query: Tensor, part: latent.Part) -> Tensor:
        """As a rule the absorbed sequences are the decodes that lead the step, and those have a plan of their own."""
        runs = [run for run in self._runs_of(layer) if part.is_leading and run[0] == slice(0, len(query))]
        if runs and not self.is_warming_up:
            return self._run(layer, query, runs)
        return super().attend_part(layer, query, part)

    def _run(self, layer: AttentionLayer, query: Tensor, runs: list[tuple[slice, Any]]) -> Tensor:
        pages, heads = self.pages(layer), query.unflatten(1, (layer.num_heads, layer.head_size))
        scales = {"ckv_scale": pages.key_scale, "kpe_scale": pages.key_scale} if self.spec.fp8 else {}
        out = query.new_empty(len(query), layer.num_heads, layer.value_size)
        for rows, wrapper in runs:
            wrapper.run(query=heads[rows], kv_cache=pages.key_data[:, :, 0], out=out[rows], **scales)
        return out.flatten(1)

    def _plan(self, wrapper: Any, kind: AttentionLayer, batch: Batch) -> None:
        # It checks the range of the pages, which on the device would wait for the step that is running.
        table = batch.query_starts, batch.page_starts, batch.pages, batch.context_lens
        wrapper.plan(
            metadata=self.flashinfer.mla.MLAPlanMetadata.csr(*table),
            num_heads=kind.num_heads,
            head_dim_ckv=kind.value_size,
            head_dim_kpe=kind.head_size - kind.value_size,
            page_size=self.spec.block_size,
            causal=not batch.is_decode,
            sm_scale=kind.scale,
            q_data_type=self.spec.dtype,
            kv_data_type=self.stored_type,
        )

    def _make_wrapper(self, kind: AttentionLayer, batch: Batch) -> Any:
        backend = self._backend(batch)
        if not batch.is_captured:
            return self.flashinfer.mla.BatchMLAPagedAttentionWrapper(self.workspace, backend=backend)
        return self.flashinfer.mla.BatchMLAPagedAttentionWrapper(
            self.workspace,
            use_cuda_graph=True,
            qo_indptr=self.zeros(len(batch) + 1),
            kv_indptr=self.zeros(len(batch) + 1),
            kv_indices=self._graph_pages,
            kv_len_arr=self.zeros(len(batch)),
            backend=backend,
        )
