"""Choosing the attention backend, each weight's linear kernel, and each site's kernel, with the reasons."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

from torch import fx

from fuseplane.backend import AttentionBackend, CacheSpec, Device, Kernel, LinearKernel, LinearWeight, Site
from fuseplane.compiler.graph import describe, output_specs
from fuseplane.errors import SettingsError, suggest
from fuseplane.ops import Op
from fuseplane.plugins import Plugins
from fuseplane.reference.attention import REFERENCE_ATTENTION
from fuseplane.reference.linear import REFERENCE_LINEAR

REFERENCE = "reference"
Candidate = TypeVar("Candidate", Kernel, LinearKernel, AttentionBackend)


@dataclass(frozen=True)
class Choice(Generic[Candidate]):
    chosen: Candidate
    passed_over: dict[str, str]  # the reason, by name, for each candidate of higher priority


class Selector:
    def __init__(self, plugins: Plugins, device: Device, cache: CacheSpec, disabled: Sequence[str]) -> None:
        self.device = device
        self._disabled = disabled
        self._kernels: list[Kernel] = plugins.collect("fuseplane_kernels", device)
        self._linear_kernels: list[LinearKernel] = plugins.collect("fuseplane_linear_kernels", device)
        backends: list[AttentionBackend] = plugins.collect("fuseplane_attention_backends", device)
        _check_patterns(
            disabled, {one.name for kind in (self._kernels, self._linear_kernels, backends) for one in kind}
        )
        self.attention = self._choose(backends, lambda backend: backend.declines(cache), REFERENCE_ATTENTION)
        self._linear_choices: dict[LinearWeight, Choice[LinearKernel]] = {}

    def linear(self, weight: LinearWeight) -> Choice[LinearKernel]:
        def declines(kernel: LinearKernel) -> str | None:
            if weight.role == "embedding" and not kernel.serves_embeddings:
                return "it does not look up embeddings"
            if weight.num_experts and not kernel.serves_experts:
                return "it does not run experts"
            return kernel.declines(weight)

        if weight not in self._linear_choices:
            self._linear_choices[weight] = self._choose(self._linear_kernels, declines, REFERENCE_LINEAR)
        return self._linear_choices[weight]

    def site(self, node: fx.Node, op: Op) -> Site:
        packers = {self.linear(arg).chosen.name for arg in node.kwargs.values() if isinstance(arg, LinearWeight)}
        return Site(
            op=op.name,
            args={name: describe(arg) for name, arg in node.kwargs.items()},
            outputs=output_specs(node),
            layer=node.meta["layer"],
            device=self.device,
            attention_backend=self.attention.chosen.name,
            linear_kernel=packers.pop() if len(packers) == 1 else None,
        )

    def kernel(self, site: Site, op: Op) -> Choice[Kernel]:
        reference = Kernel(REFERENCE, op.name, load=lambda *_: op.reference)
        candidates = [kernel for kernel in self._kernels if kernel.op == op.name]
        return self._choose(candidates, lambda kernel: kernel.declines(site), reference)

    def _choose(
        self, candidates: Iterable[Candidate], declines: Callable[[Candidate], str | None], fallback: Candidate
    ) -> Choice[Candidate]:
        passed_over: dict[str, str] = {}
        for candidate in sorted(candidates, key=lambda one: (-one.priority, one.name)):
            disabled = any(fnmatchcase(candidate.name, pattern) for pattern in self._disabled)
            reason = "it is in disabled_kernels" if disabled else declines(candidate)
            if reason is None:
                return Choice(candidate, passed_over)
            passed_over[candidate.name] = reason
        return Choice(fallback, passed_over)


def _check_patterns(patterns: Sequence[str], names: set[str]) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            remedy = suggest(pattern, names, f"choose from {', '.join(sorted(names))}" if names else "leave it out")
            raise SettingsError(f"disabled_kernels names {pattern}, which is no kernel of this platform; {remedy}")
