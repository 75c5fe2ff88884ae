"""A model's graphs for one device: rewritten, and with their kernels chosen. It holds no weights."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import fx

from fuseplane.backend import CacheSpec, KVCache, LinearKernel, LinearWeight, Runtime
from fuseplane.backend.limits import StepShapes
from fuseplane.compiler.eligibility import Eligibility, TokenBounds
from fuseplane.compiler.fusion_report import SiteReport
from fuseplane.compiler.pipeline import Stage
from fuseplane.compiler.selection import Selector
from fuseplane.compiler.target import Target
from fuseplane.config import EngineSettings
from fuseplane.config.levels import PASSES, Origin
from fuseplane.graph import arguments, op_nodes
from fuseplane.loading.weights import Weight
from fuseplane.reference.linear import calibrated_activations


@dataclass(frozen=True)
class RangePlan:
    tokens: TokenBounds
    graph: fx.Graph
    sites: list[SiteReport]


@dataclass(frozen=True)
class Plan:
    settings: EngineSettings  # with the level's and the platform's values
    origins: dict[str, Origin]  # by dotted name
    cache: CacheSpec
    selector: Selector
    eligibility: Eligibility
    ranges: list[RangePlan]  # the shortest steps first
    unfused: fx.Graph | None  # kept only by a plan of `every_site`
    target: Target
    is_traced: bool  # if not, it has no fusions, and runs eagerly
    stage: Stage | None = None  # if the graphs are one part of a pipeline

    @property
    def graph(self) -> fx.Graph:
        """That of the longest steps."""
        return self.ranges[-1].graph

    @property
    def sites(self) -> list[SiteReport]:
        return [site for one in self.ranges for site in one.sites]

    @cached_property
    def step_shapes(self) -> StepShapes | None:
        """None if the device runs any step as it is."""
        device, cache = self.selector.device, self.cache
        if not (device.step_limits or device.buckets):
            return None
        return StepShapes(device.step_limits, device.buckets, cache.max_tokens, cache.max_seqs, cache.max_context)

    @cached_property
    def weights(self) -> list[Weight]:
        args = (arg for one in self.ranges for node, _ in op_nodes(one.graph) for arg in arguments(node))
        return list(dict.fromkeys(arg for arg in args if isinstance(arg, Weight)))

    @property
    def linear_weights(self) -> list[LinearWeight]:
        return [weight for weight in self.weights if isinstance(weight, LinearWeight)]

    def linear_kernel(self, weight: LinearWeight) -> LinearKernel:
        """The one that packs the weight on the target."""
        return self.target.linear(self.selector.linear(weight).chosen)

    def new_cache(self, runtime: Runtime) -> KVCache:
        return self.selector.groups.load(
            [self.target.attention(one.chosen) for one in self.selector.attention], runtime
        )

    def weight_only_kernel(self, weight: LinearWeight) -> str | None:
        """The name of the weight's kernel, if that leaves unquantised the activations that the scheme quantises."""
        kernel = self.selector.linear(weight).chosen
        return kernel.name if calibrated_activations(weight) and not kernel.consumes(weight) else None

    def kernel_counts(self) -> Counter[str]:
        """How many sites each kernel takes in the shortest steps."""
        nodes = op_nodes(self.ranges[0].graph)
        return Counter(self.selector.runner(node, op).chosen.name for node, op in nodes if not op.is_view)

    def why_unfused(self, flag: str) -> str | None:
        """None if the fusion applies somewhere, or another took its sites."""
        sites = [site for site in self.sites if site.fusion == flag]
        if any(site.outcome != "declined" for site in sites):
            return None
        reason = sites[0].reason if sites else self.eligibility.flag_refusal(flag)
        return self.eligibility.why_idle(flag) or reason or "this model, with these kernels, has no site for it"

    def warnings(self) -> Iterator[str]:
        """One for each thing that the user or the checkpoint asks for, and does not get."""
        for name, origin in self.origins.items():
            if name.startswith(PASSES) and origin.origin == "user" and origin.value:
                name = name.removeprefix(PASSES)
                if reason := self.why_unfused(name) if origin.value is True else self.eligibility.why_idle(name):
                    yield f"{name} has no effect: {reason}"
        for scheme, kernel in dict.fromkeys((one.scheme, self.weight_only_kernel(one)) for one in self.linear_weights):
            if kernel:
                yield f"{scheme} runs weight-only, because {kernel} has no arithmetic for those activations"
            elif scheme and (skipped := scheme.skipped_activations):
                yield f"{scheme} with {skipped} activations runs weight-only, because no kernel has that arithmetic"
