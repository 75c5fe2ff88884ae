"""The checks that follow from what a platform declares, and choosing among them."""

import random
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, product, zip_longest
from pathlib import Path
from typing import Any

from fuseplane.backend import CUDAGraphMode
from fuseplane.errors import SettingsError, suggest
from fuseplane.testing import engine_timing, engines, isolation, level_timing, linear, timing
from fuseplane.testing.attention import check_attention
from fuseplane.testing.cases import FAMILIES, Case
from fuseplane.testing.cells import check_cell
from fuseplane.testing.compilations import check_compilations
from fuseplane.testing.kernels import check_group, check_kernel, check_piece
from fuseplane.testing.outcome import Check
from fuseplane.testing.settings import CheckSettings
from fuseplane.testing.subject import Subject

_WHOLE = [family for family in FAMILIES if family not in ("Granite", "Ministral3", "Qwen3Next")]  # those add one op
_MODELS = (
    # In 16 bits, rounding alone makes an indexer pick other tokens.
    *(Case(family, dtype="float32") if "index_topk" in FAMILIES[family] else Case(family) for family in _WHOLE),
    *(Case("Llama", scheme) for scheme in ("fp8_static", "fp8_token", "fp8_group", "int8_token", "int4", "nvfp4")),
    Case("DeepseekV3", "fp8_group"),
    Case("DeepseekV3", "nvfp4"),
    *(Case("Qwen3Moe", scheme) for scheme in ("fp8_static", "int8_token", "int4")),
    Case("GptOss", "mxfp4"),
)
# What says the most about a new machine starts first. The other levels follow, for they compile the longest.
_FIRST = ("level/0", "capture/FULL_AND_PIECEWISE", "inductor/piece", "level/2", "level/1", "level/3")


def all_checks(subject: Subject) -> dict[str, Check]:
    """In the order in which they start."""
    checks: dict[str, Check] = {}
    for stem, function, *args in _declared(subject):
        # Two declarations may share a name.
        name = next(one for one in (stem, *(f"{stem}/{count}" for count in range(2, 999))) if one not in checks)
        checks[name] = partial(function, subject, *args)
    return {name: checks[name] for name in _FIRST if name in checks} | checks


def _declared(subject: Subject) -> Iterator[tuple[Any, ...]]:
    packers = [linear.switched_on(subject, one) for one in subject.linear_kernels]
    if subject.device.buckets:
        packers = [(subject.target.linear(packer), schemes) for packer, schemes in packers]
    for kernel in subject.kernels:
        yield f"kernel/{kernel.name}/{kernel.op}", check_kernel, kernel
    for packer, schemes in packers:
        for name in schemes:
            yield f"linear/{packer.name}/{name}", linear.check_linear, packer, [name]
        if not schemes:
            yield f"linear/{packer.name}", linear.check_linear, packer, list(linear.SCHEMES)
    for backend in subject.backends:
        for aspect in ("pages", "copies", "swaps", *["pool"] * backend.shares_pool):
            yield f"attention/{backend.name}/{aspect}", check_attention, backend, aspect

    for kernel in filter(lambda one: one.is_invariant, subject.kernels):
        yield f"invariance/{kernel.name}/{kernel.op}", check_kernel, kernel, True
    for packer in (one for one, _ in packers if one.is_invariant):
        yield f"invariance/{packer.name}/weights", linear.check_linear, packer, list(linear.SCHEMES), True
    for backend in filter(lambda one: one.is_invariant, subject.backends):
        yield f"invariance/{backend.name}/cache", check_attention, backend, "invariance"

    if any(backend.is_invariant for backend in subject.backends):
        yield "invariance/engine", engines.check_batch_invariance

    yield from ((f"cell/{cell.flag}/{cell.variant}", check_cell, cell) for cell in subject.cells)
    if subject.plugins.first("fuseplane_capture", subject.device):
        modes = (mode.value for mode in CUDAGraphMode if mode != CUDAGraphMode.NONE)
        yield from ((f"capture/{mode}", engines.check_capture, mode) for mode in modes)
    yield "collectives/group", check_group
    yield from ((f"collectives/{one}", engines.check_two_ranks, Case(one)) for one in ("Llama", "DeepseekV3"))
    yield from ((f"level/{level}", engines.check_level, level) for level in range(4))
    compiler = subject.plugins.first("fuseplane_compiler", subject.device)
    if not subject.is_emulated and (compiler.takes_leftovers if compiler else not subject.device.has_host_tensors):
        yield "inductor/piece", check_piece
    for case in (*_MODELS, *map(Case, subject.settings.model)):
        yield f"model/{Path(case.family).name}/{case.scheme}", engines.check_model, case
    if subject.device.buckets and not subject.is_emulated:
        yield "engine/compilations", check_compilations
    yield "engine/nan", isolation.check_nan
    yield "engine/window", engines.check_window
    yield "engine/state", engines.check_state
    yield "engine/prompt_logprobs", engines.check_prompt_logprobs
    yield from ((f"engine/preemption/{mode}", engines.check_preemption, mode) for mode in ("recompute", "swap"))

    if subject.settings.timing or (subject.settings.timing is None and not subject.device.uses_host_memory):
        for scheme, shape in product(engine_timing.SCHEMES, engine_timing.SHAPES):
            yield f"timing/engine/{shape}/{scheme}", engine_timing.time_engine, shape, scheme
        yield from ((f"timing/levels/{name}", level_timing.time_levels, name) for name in level_timing.SCHEMES)
        if subject.device.buckets:  # its kernels never run alone
            return
        for backend in subject.backends:
            yield f"timing/attention/{backend.name}", timing.time_attention, backend
        for packer, _ in packers:
            yield f"timing/linear/{packer.name}", timing.time_linear, packer
        yield from ((f"timing/kernel/{one.name}/{one.op}", timing.time_kernel, one) for one in subject.kernels)
        flags = (flag for flag in subject.flags if flag not in subject.collective_flags)
        yield from ((f"timing/fusion/{flag}", level_timing.time_fusion, flag) for flag in flags)


def choose(names: Sequence[str], settings: CheckSettings) -> list[str]:
    """In their own order."""
    for pattern in settings.only:
        if not any(_matches(name, pattern) for name in names):
            remedy = suggest(pattern, names, "see `fuseplane check --list`")
            raise SettingsError(f"only names {pattern}, which is no check of this platform; {remedy}")
    chosen = [name for name in names if not settings.only or any(_matches(name, one) for one in settings.only)]
    chosen = [name for name in chosen if not any(_matches(name, one) for one in settings.skip)]
    if not chosen:
        raise SettingsError("skip leaves no check to run; narrow it")
    if settings.sample is None:
        return chosen
    kinds: dict[str, list[str]] = {name.split("/")[0]: [] for name in chosen}
    for name in random.Random(settings.seed).sample(chosen, len(chosen)):
        kinds[name.split("/")[0]].append(name)
    in_turn = list(filter(None, chain.from_iterable(zip_longest(*kinds.values()))))
    return [name for name in chosen if name in in_turn[: settings.sample]]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('/')}/*")
