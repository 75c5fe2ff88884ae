"""Finding sites that a kernel accepts, in the plans of the generated models."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

from torch import fx

from fuseplane import ops
from fuseplane.backend import Constant, Kernel, Site
from fuseplane.compiler.graph import op_nodes
from fuseplane.compiler.plan import Plan
from fuseplane.config.compilation import FUSION_FLAGS
from fuseplane.testing.cases import Case
from fuseplane.testing.outcome import Failed, Skipped, Unreached
from fuseplane.testing.subject import Subject, Variation

T = TypeVar("T")
CORE_OPS = {one.name: one for one in vars(ops).values() if isinstance(one, ops.Op)}
COLLECTIVE_FLAGS = ("fuse_allreduce_rms", "enable_sp", "fuse_gemm_comms")
_NAMES = ("name", "names", "module", "index", "cut", "cuts")  # fields that say nothing of what a kernel must do
_SIZES = ("row_shape", "shape", "widths", "in_features", "width", "head_size", "num_heads", "num_kv_heads", "scale")


@dataclass(frozen=True)
class Found:
    case: Case
    variation: Variation
    plan: Plan
    tokens: tuple[int, int]  # the shortest and longest steps that get here
    node: fx.Node
    op: ops.Op
    site: Site

    @property
    def is_collective(self) -> bool:
        return "group" in self.site.args

    def features(self) -> set[Any]:
        found = {*_features("", dict(self.site.args)), ("size", self.case.size), ("by", self.site.linear_kernel)}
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
                    yield Found(case, variation, plan, part.tokens, node, op, plan.selector.site(node, op))


def find_sites(subject: Subject, kernel: Kernel) -> list[Found]:
    """Every site that it accepts in the first round of plans that has any. Raises unless there is one."""
    reasons: list[str | None] = []
    if found := _search(subject, [kernel], reasons, assumes_libraries=False):
        return found
    twins = [
        one for one in subject.with_libraries("fuseplane_kernels") if (one.name, one.op) == (kernel.name, kernel.op)
    ]
    with_libraries = bool(twins and _search(subject, twins, [], assumes_libraries=True))
    if not (reasons or with_libraries or kernel.op in CORE_OPS):
        raise Failed(f"no plan has an op called {kernel.op}; correct its name, or give a --model whose plan has it")
    raise unreached(subject, reasons or [f"no plan for this device has a site of {kernel.op}"], with_libraries)


def unreached(subject: Subject, reasons: Iterable[str | None], is_reached_with_libraries: bool) -> Exception:
    if is_reached_with_libraries:
        return Skipped(f"it needs {' or '.join(sorted(subject.missing_libraries))}, which is not installed")
    return Unreached(f"no generated case reaches it ({'; '.join(commonest(reasons))})")


def commonest(reasons: Iterable[str | None]) -> list[str]:
    return [reason for reason, _ in Counter(filter(None, reasons)).most_common(3)]


def _search(
    subject: Subject, kernels: Sequence[Kernel], reasons: list[str | None], assumes_libraries: bool
) -> list[Found]:
    for cases, variations in _rounds(subject, CORE_OPS.get(kernels[0].op)):
        found = []
        for variation in variations:
            varied_so = replace(variation, assumes_libraries=assumes_libraries)
            for one in (one for case in cases for one in sites_in(subject, case, varied_so, kernels[0].op)):
                reasons.append(kernels[0].declines(one.site))
                found += [one] if reasons[-1] is None else []
        if found:
            return found
    return []


def _rounds(subject: Subject, op: ops.Op | None) -> Iterator[tuple[Sequence[Case], list[Variation]]]:
    """One fusion may take another's sites, and a kernel may serve only another's cache or weights."""
    every, few = subject.flags, subject.few_cases
    both = [every, ()] if op is None else [every] if op.is_fused else [(), every]
    alone = [(flag,) for flag in every] if op is None or op.is_fused else []
    arguments = op.reference.__annotations__ if op else {"cache": "", "weight": ""}
    owners = [one.name for one in subject.backends if "cache" in arguments]
    owners += [one.name for one in subject.linear_kernels if op is None or "PackedLinear" in str(arguments)]
    if "group" not in arguments:
        yield from ((subject.cases, [Variation(flags)]) for flags in both)
        yield few, [Variation(flags) for flags in alone]
        yield few, [Variation(flags, favourite=name) for name in dict.fromkeys(owners) for flags in both]
    if "group" in arguments or op is None or op is ops.pad:
        cases = [*few, Case("Llama", dtype="float16"), Case("Llama", size="wide")]
        fusions = [(flag,) for flag in every if may_be_collective(flag)]
        yield cases, [Variation(flags, num_ranks=2) for flags in [(), *fusions]]


def may_be_collective(flag: str) -> bool:
    """A backend's own fusion may be anything."""
    return flag in COLLECTIVE_FLAGS or flag not in FUSION_FLAGS
