"""A model's graph for one device: rewritten, and with its kernels chosen. Making one needs no weights."""

from collections import Counter
from dataclasses import dataclass

from torch import fx

from fuseplane.backend import AttentionLayer, CacheSpec, Constant, Device, LinearWeight, Parameter
from fuseplane.compiler.fusions import CORE_FUSIONS
from fuseplane.compiler.graph import arguments_of, op_nodes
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
        graph = self.graph
        constants = arguments_of(graph, Constant)  # type: ignore[type-abstract]
        return [*arguments_of(graph, LinearWeight), *arguments_of(graph, Parameter), *constants]

    def kernel_counts(self) -> Counter[str]:
        """How many sites each kernel takes."""
        selector = self.selector
        return Counter(
            selector.kernel(selector.site(node, op), op).chosen.name
            for node, op in op_nodes(self.graph)
            if not op.is_view
        )


def make_plan(model: ModelDescription, settings: EngineSettings, plugins: Plugins, device: Device) -> Plan:
    graph = trace(model.architecture, model.config, model.dtype, model.max_context)
    cache = CacheSpec(
        layers=tuple(arguments_of(graph, AttentionLayer)),
        dtype=model.dtype,
        block_size=settings.block_size,
        max_tokens=settings.max_num_batched_tokens,
        max_seqs=settings.max_num_seqs,
        max_context=model.max_context,
    )
    selector = Selector(plugins, device, cache, settings.disabled_kernels)
    flags = (
        set() if settings.enforce_eager else {cell.flag for cell in plugins.collect("fuseplane_fusion_support", device)}
    )
    fusions = [
        fusion for fusion in (*CORE_FUSIONS, *plugins.collect("fuseplane_passes", device)) if fusion.flag in flags
    ]
    return Plan(graph, cache, selector, rewrite(graph, fusions, selector))
