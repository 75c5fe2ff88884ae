"""A model's graph for one device: rewritten, and with its kernels chosen. Making one needs no weights."""

from collections import Counter
from dataclasses import dataclass

from torch import fx

from fuseplane.backend import AttentionLayer, CacheSpec, Device, LinearWeight
from fuseplane.compiler.fusions import CORE_FUSIONS
from fuseplane.compiler.graph import arguments_of, op_nodes
from fuseplane.compiler.quantize import insert_quantization
from fuseplane.compiler.rewrite import SiteReport, rewrite
from fuseplane.compiler.selection import Selector
from fuseplane.compiler.trace import trace
from fuseplane.config import EngineSettings
from fuseplane.loading.description import ModelDescription
from fuseplane.loading.weights import Weight
from fuseplane.plugins import Plugins


@dataclass(frozen=True)
class Plan:
    graph: fx.Graph
    cache: CacheSpec
    selector: Selector
    sites: list[SiteReport]

    @property
    def weights(self) -> list[Weight]:
        found = (arg for node, _ in op_nodes(self.graph) for arg in node.kwargs.values() if isinstance(arg, Weight))
        return list(dict.fromkeys(found))

    def weight_only_kernel(self, weight: LinearWeight) -> str | None:
        """The name of the weight's kernel, if that leaves unquantised the activations that the scheme quantises."""
        kernel = self.selector.linear(weight).chosen
        return kernel.name if weight.scheme and weight.scheme.activations and not kernel.consumes(weight) else None

    def kernel_counts(self) -> Counter[str]:
        """How many sites each kernel takes."""
        selector = self.selector
        return Counter(
            selector.kernel(selector.site(node, op), op).chosen.name
            for node, op in op_nodes(self.graph)
            if not op.is_view
        )


def make_plan(model: ModelDescription, settings: EngineSettings, plugins: Plugins, device: Device) -> Plan:
    graph = trace(model)
    cache = CacheSpec(
        layers=tuple(arguments_of(graph, AttentionLayer)),
        dtype=model.dtype,
        block_size=settings.block_size,
        max_tokens=settings.max_num_batched_tokens,
        max_seqs=settings.max_num_seqs,
        max_context=model.max_context,
        fp8=settings.kv_cache_dtype != "auto",
    )
    selector = Selector(plugins, device, cache, settings.disabled_kernels)
    insert_quantization(graph, selector)
    flags = (
        set() if settings.enforce_eager else {cell.flag for cell in plugins.collect("fuseplane_fusion_support", device)}
    )
    fusions = [
        fusion for fusion in (*CORE_FUSIONS, *plugins.collect("fuseplane_passes", device)) if fusion.flag in flags
    ]
    return Plan(graph, cache, selector, rewrite(graph, fusions, selector))
