"""Latent attention, and the per-head matmuls on either side of it."""

from typing import Any, cast

from torch import Tensor

from fuseplane import ops
from fuseplane.backend import AttentionLayer, Kernel, LinearTensors, LinearWeight, Runtime, Site
from fuseplane_cpu import attention
from fuseplane_cpu.instruction import Instruction
from fuseplane_cpu.linear import Panels
from fuseplane_cpu.native import NativeCall, unless_one_format
from fuseplane_cpu.runtime import CpuRuntime


class _HeadProduct:
    """One site's weight, repacked when it is first seen, with each head as an expert."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = cast(CpuRuntime, runtime)
        self._packed: tuple[Tensor, Panels] | None = None

    def head_linear(self, num_rows: Tensor, out: Tensor, x: Tensor, weight: Tensor) -> Instruction:
        heads, width, in_features = weight.shape
        if self._packed is None or self._packed[0] is not weight:
            spec = LinearWeight(("{}",), (width,), in_features, weight.dtype, num_experts=heads)
            self._packed = weight, Panels.packed(spec, map(LinearTensors, weight), self._runtime)
        return self._packed[1].multiply(num_rows, out, x, num_heads=heads)

    def latent_attention(
        self,
        num_rows: Tensor,
        out: Tensor,
        query: Tensor,
        cache: attention.PagedCache,
        layer: AttentionLayer,
        value_weight: Tensor,
        indices: Tensor | None = None,
        **_: Any,
    ) -> list[Instruction]:
        mixed = self._runtime.workspace("latents", query.dtype, len(query), layer.num_heads * layer.value_size)
        mixing = cache.attention(layer, query, None, mixed, indices)
        return [mixing, self.head_linear(num_rows, out, mixed, value_weight)]

    sparse_attention = latent_attention


def _kernel(name: str, op: ops.Op, declines: Any) -> Kernel:
    def load(site: Site, runtime: Runtime) -> NativeCall:
        return NativeCall(getattr(_HeadProduct(runtime), op.name), site, runtime)

    return Kernel(name, op.name, load, declines, is_invariant=True)


KERNELS = (
    _kernel(
        "cpu_head_linear", ops.head_linear, lambda site: unless_one_format(site.args["x"], site.args["weight"].weight)
    ),
    _kernel(attention.NAME, ops.latent_attention, attention.unless_ours),
    _kernel(attention.NAME, ops.sparse_attention, attention.unless_ours),
)
