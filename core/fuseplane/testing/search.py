"""Finding sites that a kernel accepts, in the plans of the generated models."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import product
from typing import Any, TypeVar

from fuseplane import ops
from fuseplane.backend import AttentionBackend, Cell, Constant, Kernel, LinearKernel, Runtime
from fuseplane.compiler.selection import REFERENCE
from fuseplane.compiler.target import Target
from fuseplane.config.compilation import FUSION_FLAGS
from fuseplane.graph import op_nodes
from fuseplane.testing.cases import LORA_CASES, POOLING_CASES, Case
from fuseplane.testing.outcome import Skipped, Unreached
from fuseplane.testing.subject import Subject, Variation
from fuseplane.worker.harness import Failed
from fuseplane.worker.harness.rig import PlannedSite, Rig, describe_site

T = TypeVar("T")
Declared = TypeVar("Declared", Kernel, LinearKernel, AttentionBackend, Cell)
Offers = Iterable[tuple[T, str | None]]  # each input, and the reason why it is declined, if it is
CORE_OPS = {one.name: one for one in vars(ops).values() if isinstance(one, ops.Op)}
_HOOKS = ("fuseplane_kernels", "fuseplane_linear_kernels", "fuseplane_attention_backends")
# Fields that say nothing of what a kernel must do.
_NAMES = ("name", "names", "module", "index", "cut", "cuts", "cache", "offset")
_SIZES = ("row_shape", "shape", "widths", "in_features", "width", "head_size", "num_heads", "num_kv_heads", "scale")


@dataclass(frozen=True, eq=False)
class Found(PlannedSite):
    case: Case
    variation: Variation

    def __str__(self) -> str:
        cache = f" on the cache of {self.site.attention_backend}" if "cache" in self.site.args else ""
        ranks = " on 2 ranks" if self.variation.num_ranks > 1 else ""
        return f"{describe_site(self.site)}\nin {self.case}{cache}{ranks}"

    def rig(self, subject: Subject, kernel: Kernel, runtime: Runtime, target: Target) -> Rig:
        return Rig(self, kernel, runtime, target, subject.settings.seed, subject.group)

    def features(self) -> set[Any]:
        found: set[Any] = {("size", self.case.size), ("by", self.site.linear_kernel)}
        found.update(_features("", dict(self.site.args)))
        found.add(frozenset(getattr(arg, "dtype", None) for arg in self.site.args.values()))  # types that meet
        if "cache" in self.site.args:
            found |= {("cache", self.site.attention_backend), ("block", self.case.block_size), self.case.fp8_cache}
        return found


def _features(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Constant):
        yield path, type(value).__name__
    elif is_dataclass(value) or isinstance(value, dict):
        parts = value if isinstance(value, dict) else {one.name: getattr(value, one.name) for one in fields(value)}
        for name, part in parts.items():
            if name not in _NAMES and not (name in _SIZES and isinstance(part, int | float | tuple)):
                yield from _features(f"{path}.{name}", part)
    else:
        yield path, repr(value)


def varied(candidates: Sequence[T], features: Callable[[T], set[Any]], count: int) -> list[T]:
    """Up to `count`: the first, and then each time the one that has the most features which are new."""
    described = [features(one) for one in candidates]
    chosen, seen = [0], set(described[0])
    while len(chosen) < count:
        best = max(range(len(described)), key=lambda index: len(described[index] - seen))
        if described[best] <= seen:
            break
        chosen.append(best)
        seen |= described[best]
    return [candidates[index] for index in chosen]


def sites_in(subject: Subject, case: Case, variation: Variation, op_name: str | None = None) -> Iterator[Found]:
    if plan := subject.plan(case, variation):
        for part in plan.ranges:
            for node, op in op_nodes(part.graph):
                if op_name in (None, op.name):
                    yield Found(plan, part.tokens, node, op, plan.selector.site(node, op), case, variation)


def reached(subject: Subject, declared: Declared, offers: Callable[[Subject, Declared], Offers[T]]) -> list[T]:
    """The inputs that it accepts. Raises if there is none: `Skipped` if it lacks only a library."""
    offered = list(offers(subject, declared))
    if accepted := [one for one, reason in offered if reason is None]:
        return accepted
    if subject.missing_libraries:
        other: Subject = subject.with_libraries
        everything: list[Any] = [*other.kernels, *other.linear_kernels, *other.backends, *other.cells]
        twins = (one for one in everything if _label(one) == _label(declared))
        offered = [offer for twin in twins for offer in offers(other, twin)] or offered
        if any(reason is None for _, reason in offered):
            raise Skipped(f"it needs {' or '.join(sorted(subject.missing_libraries))}, which is not installed")
    commonest = Counter(reason for _, reason in offered).most_common(3)
    raise _unreached(subject, declared, "; ".join(str(reason) for reason, _ in commonest))


def _unreached(subject: Subject, declared: Declared, cause: str) -> Failed | Unreached:
    """`cause` is empty if it was offered nothing. The kit must have a case for each built-in kernel."""
    if isinstance(declared, Cell):
        cause = cause or "no model has a site for it; if yours has, give it as --model"
        return Failed(f"the cell never fires ({cause})")
    if isinstance(declared, Kernel) and not cause:
        if (op := declared.op) not in CORE_OPS:
            return Failed(f"no plan has an op called {op}; correct its name, or give a --model whose plan has it")
        cause = f"no plan for this device has a site of {op}"
    built_in = {_label(one) for hook in _HOOKS for one in subject.plugins.built_in(hook, subject.device)}
    message = f"no generated case reaches it ({cause})"
    return Failed(message) if _label(declared) in built_in else Unreached(message)


def _label(declared: object) -> tuple[object, ...]:
    """What tells one declaration from another."""
    return type(declared), *(getattr(declared, field, None) for field in ("name", "op", "flag", "variant"))


def find_sites(subject: Subject, kernel: Kernel) -> list[Found]:
    """Every site that it accepts in the first round of plans that has any. Raises unless there is one."""
    return reached(subject, kernel, _offer_sites)


def _offer_sites(subject: Subject, kernel: Kernel) -> Offers[Found]:
    for plans in _rounds(subject, CORE_OPS.get(kernel.op)):
        sites = (one for case, variation in plans for one in sites_in(subject, case, variation, kernel.op))
        yield from (offered := [(one, kernel.declines(one.site)) for one in sites])
        if any(reason is None for _, reason in offered):
            return


def _rounds(subject: Subject, op: ops.Op | None) -> Iterator[Iterable[tuple[Case, Variation]]]:
    """`op` is None for a backend's own, of which nothing is known."""
    plain, fused = Variation(), Variation(subject.flags)
    usual = [fused, plain] if op is None else [fused] if op.is_fused else [plain]
    is_collective = op is not None and "group" in op.reference.__annotations__
    if op is ops.lora:
        yield product(LORA_CASES, usual)
    elif op in (ops.activate, ops.encoder_attention, ops.pool):
        yield product([*(case for case in subject.cases if not case.is_generated), *POOLING_CASES], usual)
    elif not is_collective:
        yield from (product(subject.cases, [variation]) for variation in usual)
        yield ((case, one) for case in subject.few_cases for base in usual for one in _others(subject, case, base))
    if is_collective or op is None or op is ops.pad:
        cases = [*subject.few_cases, Case("Llama", dtype="float16"), Case("Llama", size="wide")]
        flags = [flag for flag in subject.flags if 2 in rank_counts(subject, flag)]
        rounds: list[list[tuple[str, ...]]] = [[(flag,) for flag in flags], [()]]
        for choices in rounds[::-1] if op and not op.is_fused else rounds:
            yield product(cases, [Variation(choice, num_ranks=2) for choice in choices])


def _others(subject: Subject, case: Case, base: Variation) -> Iterator[Variation]:
    """One fusion may take another's sites, and a kernel may serve only a cache or weights that were passed over."""
    if (plan := subject.plan(case, base)) is None:
        return
    hindered = dict.fromkeys(site.fusion for site in plan.sites if site.reason)
    yield from (replace(base, flags=(flag,)) for flag in hindered)
    weights = plan.linear_weights
    chosen = {
        *(one.chosen.name for one in plan.selector.attention),
        *(plan.selector.linear(weight).chosen.name for weight in weights),
    }
    able = [one.name for one in subject.backends if not one.declines(plan.cache)]
    able += [REFERENCE] * any(one.chosen.expands_latents for one in plan.selector.attention)  # whose plan has other ops
    able += [one.name for one in subject.linear_kernels if not all(map(one.declines, weights))]
    yield from (replace(base, favourite=name) for name in able if name not in chosen)


def rank_counts(subject: Subject, flag: str) -> tuple[int, ...]:
    """On how many ranks a fusion may have sites. A backend's own need not have said that it acts on collectives."""
    return (2,) if flag in subject.collective_flags else (1,) if flag in FUSION_FLAGS else (1, 2)
