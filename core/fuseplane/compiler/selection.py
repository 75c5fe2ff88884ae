"""Choosing the attention backend, each weight's linear kernel, and each site's kernel, with the reasons."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Generic, TypeVar

from torch import fx

from fuseplane import ops
from fuseplane.backend import (
    AttentionBackend,
    AttentionLayer,
    CacheSpec,
    Device,
    Inductor,
    Kernel,
    LinearKernel,
    LinearWeight,
    Site,
)
from fuseplane.compiler.cache_groups import CacheGroups
from fuseplane.config import CompilationConfig, CompilationMode, EngineSettings
from fuseplane.config.compilation import op_name
from fuseplane.errors import SettingsError, suggest
from fuseplane.graph import arguments, describe, output_specs
from fuseplane.ops import Op
from fuseplane.ops.sampling import spread_logits
from fuseplane.plugins import Plugins
from fuseplane.reference.attention import REFERENCE_ATTENTION
from fuseplane.reference.linear import REFERENCE_LINEAR

REFERENCE = "reference"
INDUCTOR = "inductor"  # its sites are bound to their references, which lowering then compiles
NOT_INVARIANT = "it is not batch-invariant"
# References that only call a packed weight or the cache.
_DELEGATING = (ops.embedding, ops.linear, ops.quantized_linear, ops.write_kv, ops.attention, ops.attention_top_k)
# References whose rows cannot affect each other. PyTorch's sums, and even its exponentials, vary with the shape.
_INVARIANT_REFERENCES = (
    *(ops.add, ops.concat, ops.pad, ops.split_heads, ops.take_rows, ops.gather_columns, ops.sample),
    spread_logits,
    *_DELEGATING,  # the weight or the cache answers for itself
)
Candidate = TypeVar("Candidate", Kernel, LinearKernel, AttentionBackend)


@dataclass(frozen=True)
class Choice(Generic[Candidate]):
    chosen: Candidate
    passed_over: dict[str, str]  # the reason, by name, for each candidate of higher priority


class Selector:
    def __init__(self, plugins: Plugins, device: Device, cache: CacheSpec, settings: EngineSettings) -> None:
        self.device, self._plugins = device, plugins
        self._config = settings.compilation_config
        compiles = self._config.mode == CompilationMode.VLLM_COMPILE and not settings.batch_invariant
        self.compiler: Inductor | None = plugins.first("fuseplane_compiler", device) if compiles else None
        self._disabled = settings.disabled_kernels
        self._needs_invariance = settings.batch_invariant
        self._wanted_attention = settings.attention_backend
        self._kernels: list[Kernel] = plugins.collect("fuseplane_kernels", device)
        self._linear_kernels: list[LinearKernel] = plugins.collect("fuseplane_linear_kernels", device)
        self._backends: list[AttentionBackend] = plugins.collect("fuseplane_attention_backends", device)
        kinds = (self._kernels, self._linear_kernels, self._backends)
        _check_patterns(self._disabled, {one.name for kind in kinds for one in kind})
        self.groups = CacheGroups.cheapest(cache)
        self.attention = [self._choose_attention(spec, ()) for spec in self.groups.specs]  # for each group
        if not all(choice.chosen.shares_pool for choice in self.attention):
            self.groups, self.attention = CacheGroups.single(cache), [self._choose_attention(cache, ())]
        self._linear_choices: dict[LinearWeight, Choice[LinearKernel]] = {}

    def prefer_outputs(self, variants: Collection[str]) -> None:
        """Take an attention backend that can write these, if there is one and the user has named none."""
        for group, spec in enumerate(self.groups.specs if variants and not self._wanted_attention else ()):
            choice = self._choose_attention(spec, variants)
            if choice.chosen is not REFERENCE_ATTENTION and (choice.chosen.shares_pool or len(self.attention) == 1):
                self.attention[group] = choice

    def group_of(self, node: fx.Node) -> int:
        """The cache group of the node's attention layer. A node that has none gets the first."""
        layer = node.kwargs.get("layer")
        return self.groups.places[layer.index][0] if isinstance(layer, AttentionLayer) else 0

    def linear(self, weight: LinearWeight) -> Choice[LinearKernel]:
        if weight not in self._linear_choices:
            choice = self._choose(self._linear_kernels, lambda kernel: kernel.refusal(weight), REFERENCE_LINEAR)
            self._linear_choices[weight] = choice
        return self._linear_choices[weight]

    def why_weight_only(self, weight: LinearWeight) -> str:
        """It names any kernel that would have quantised the input, had it not been passed over or lacked a library."""
        choice = self.linear(weight)
        passed = (one for one in self._equipped_linear_kernels if one.name in choice.passed_over)
        able = (one.name for one in passed if not one.refusal(weight) and one.consumes(weight))
        others = "".join(f" ({name}: {choice.passed_over[name]})" for name in able)
        return f"{choice.chosen.name} runs weight-only, so nothing is quantised{others}"

    @cached_property
    def _equipped_linear_kernels(self) -> list[LinearKernel]:
        typical = next(self._plugins.devices(self.device.platform), self.device)
        return self._plugins.collect("fuseplane_linear_kernels", replace(self.device, libraries=typical.libraries))

    def site(self, node: fx.Node, op: Op) -> Site:
        packers = {self.linear(arg).chosen.name for arg in arguments(node) if isinstance(arg, LinearWeight)}
        args, group = {name: describe(arg) for name, arg in node.kwargs.items()}, self.group_of(node)
        if "cache" in args:
            args["cache"] = self.groups.whole
            if isinstance(layer := args.get("layer"), AttentionLayer):
                args.update(cache=self.groups.specs[group], layer=self.groups.places[layer.index][1])
        return Site(
            op=op.name,
            args=args,
            outputs=output_specs(node),
            layer=node.meta["layer"],
            device=self.device,
            attention_backend=self.attention[group].chosen.name,
            linear_kernel=packers.pop() if len(packers) == 1 else None,
        )

    def kernel(self, site: Site, op: Op) -> Choice[Kernel]:
        is_named = op.name in map(op_name, self._config.custom_ops or ())
        is_spared = self.compiler is not None and op.name in self.compiler.spares and not is_named
        is_off = op.is_plain and not is_spared and not self._config.runs_kernel(op.name)
        compiles = op.is_plain and self.compiler and (is_off or self.compiler.takes_leftovers)
        name = INDUCTOR if compiles else REFERENCE
        is_invariant = name == REFERENCE and op in _INVARIANT_REFERENCES
        fallback = Kernel(name, op.name, load=lambda *_: op.reference, is_invariant=is_invariant)
        candidates = [kernel for kernel in self._kernels if kernel.op == op.name]
        return self._choose(
            candidates, lambda kernel: "custom_ops turns it off" if is_off else kernel.declines(site), fallback
        )

    def runner(self, node: fx.Node, op: Op) -> Choice[Any]:
        """What does the work. The reference of an op on a packed weight or the cache calls the kernel that owns it."""
        choice = self.kernel(self.site(node, op), op)
        weight = next((arg for arg in arguments(node) if isinstance(arg, LinearWeight)), None)
        delegates = (weight or "cache" in node.kwargs) and (op in _DELEGATING or not choice.passed_over)
        if choice.chosen.name != REFERENCE or not delegates:
            return choice
        owner: Choice[Any] = self.linear(weight) if weight else self.attention[self.group_of(node)]
        return Choice(owner.chosen, choice.passed_over | owner.passed_over)

    def _choose_attention(self, cache: CacheSpec, outputs: Collection[str]) -> Choice[AttentionBackend]:
        if not cache.layers:
            return Choice(REFERENCE_ATTENTION, {})
        wanted, names = self._wanted_attention, [*(backend.name for backend in self._backends), REFERENCE]

        def declines(backend: AttentionBackend, cache: CacheSpec = cache) -> str | None:
            if wanted and backend.name.lower() != wanted.lower():
                return f"attention_backend is {wanted}"
            if cache.is_sparse and not backend.serves_sparse:
                return "it does not serve sparse attention"
            if cache.block_size not in backend.block_sizes:
                return f"it takes blocks of {_either(backend.block_sizes)} tokens, not {cache.block_size}"
            if (reason := backend.declines(cache)) or not outputs:
                return reason
            lacking = " or ".join(sorted(set(outputs).difference(backend.writes)))
            return f"it does not write {lacking} output" if lacking else backend.declines_writing(cache)

        choice = self._choose(self._backends, declines, REFERENCE_ATTENTION)
        if wanted and choice.chosen.name.lower() != wanted.lower():
            if name := next((name for name in names if name.lower() == wanted.lower()), None):
                raise SettingsError(
                    f"attention_backend={name} cannot serve, for {choice.passed_over[name]}; leave it out"
                )
            raise SettingsError(f"{self.device.platform} has no attention backend {wanted}; {suggest(wanted, names)}")
        if choice.chosen is REFERENCE_ATTENTION and not outputs:  # the block size alone must not cost every kernel
            others = (one for one in self._backends if cache.block_size not in one.block_sizes)
            tried = ((one, replace(cache, block_size=size)) for one in others for size in one.block_sizes)
            usable = ((one, spec) for one, spec in tried if not self._is_disabled(one) and not declines(one, spec))
            if sizes := {spec.block_size for _, spec in usable}:
                cause = f"{self.device.platform} has no attention for block_size={cache.block_size}"
                raise SettingsError(f"{cause}; choose {_either(sizes)}")
        return choice

    def _is_disabled(self, candidate: Candidate) -> bool:
        return any(fnmatchcase(candidate.name, pattern) for pattern in self._disabled)

    def _choose(
        self, candidates: Iterable[Candidate], declines: Callable[[Candidate], str | None], fallback: Candidate
    ) -> Choice[Candidate]:
        def refusal(candidate: Candidate) -> str | None:
            if self._is_disabled(candidate):
                return "it is in disabled_kernels"
            reason = declines(candidate)
            return NOT_INVARIANT if reason is None and self._needs_invariance and not candidate.is_invariant else reason

        return choose(candidates, refusal, fallback)


def choose(
    candidates: Iterable[Candidate], declines: Callable[[Candidate], str | None], fallback: Candidate
) -> Choice[Candidate]:
    passed_over: dict[str, str] = {}
    for candidate in sorted(candidates, key=lambda one: (-one.priority, one.name)):
        if (reason := declines(candidate)) is None:
            return Choice(candidate, passed_over)
        passed_over[candidate.name] = reason
    return Choice(fallback, passed_over)


def check_op_names(config: CompilationConfig, graph: fx.Graph) -> None:
    """Raises `SettingsError` unless `custom_ops` and `splitting_ops` name ops that they can act on."""
    targets = (*vars(ops).values(), *(node.target for node in graph.nodes))
    known = {op.name: op for op in targets if isinstance(op, Op)}
    plain = sorted(["quant_fp8", *(name for name, op in known.items() if op.is_plain)])
    for entry in config.custom_ops or ():
        if entry not in ("all", "none") and (name := op_name(entry)) not in plain:
            if name in known:
                raise SettingsError(f"custom_ops cannot switch {name}, which is no plain op; use disabled_kernels")
            raise SettingsError(f"custom_ops names {name}, which is no op; {suggest(name, plain)}")
    whole = sorted(name for name, op in known.items() if not op.is_view)
    for entry in config.splitting_ops or ():
        if (name := op_name(entry)) not in whole:
            raise SettingsError(f"splitting_ops names {entry}, which is no op; {suggest(name, whole)}")


def _either(sizes: Iterable[int]) -> str:
    *others, last = map(str, sorted(sizes))
    return f"{', '.join(others)} or {last}" if others else last


def _check_patterns(patterns: Sequence[str], names: set[str]) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            remedy = suggest(pattern, sorted(names))
            raise SettingsError(f"disabled_kernels names {pattern}, which is no kernel of this platform; {remedy}")
