"""The platform under test: what it declares, and its plans for the generated models."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

import torch

from fuseplane.backend import AttentionBackend, Cell, Device, Group, Kernel, LinearKernel, Placement, Runtime
from fuseplane.compiler.emulation import TARGETS, OnReferences
from fuseplane.compiler.fusions import CORE_FUSIONS
from fuseplane.compiler.plan import Plan
from fuseplane.compiler.planning import make_plan
from fuseplane.compiler.selection import REFERENCE
from fuseplane.config import EngineSettings
from fuseplane.errors import CheckpointError, SettingsError
from fuseplane.loading.description import describe_model
from fuseplane.plugins import Plugins
from fuseplane.testing.cases import CASES, DTYPES, FEW, MAX_SEQS, MAX_TOKENS, Case
from fuseplane.testing.outcome import NeedsTwoRanks, Skipped
from fuseplane.testing.settings import CheckSettings

T = TypeVar("T")
_FIRST = 1 << 30  # a priority


@dataclass(frozen=True)
class Variation:
    """How a case is planned. Nothing compiles and nothing is captured, so each op runs a kernel if it has one."""

    flags: tuple[str, ...] = ()
    num_ranks: int = 1
    favourite: str | None = None  # an attention backend or a linear kernel, put before all others
    cells: tuple[str, ...] = ()  # a flag, and the only variants that it has


class Subject:
    def __init__(self, settings: CheckSettings, scratch: Path | None = None) -> None:
        """Generated models go in `scratch`. Without one, it can list its checks but not run them."""
        self.settings, self._scratch = settings, scratch
        self.plugins = Plugins()
        self.is_emulated = bool(settings.emulate)
        self._survey(
            self.plugins.choose_device(
                settings.platform, settings.additional_config, settings.without, self.is_emulated
            )
        )
        for folder in settings.model:
            if not Path(folder, "config.json").is_file():
                raise SettingsError(f"model={folder} has no config.json; give the folder of a small model")
        own = [Case(folder, dtype=dtype) for folder in settings.model for dtype in DTYPES]
        self.cases, self.few_cases = (tuple(map(self.sized, (*own, *usual))) for usual in (CASES, FEW))
        self.trying: Callable[[str], None] = lambda _: None  # told of each input before it runs, in case of a crash
        self.progress: Callable[[], None] = lambda: None  # told that a long trial has not hung
        self.placement = Placement()
        self.group: Group | None = None  # where this process is one of two ranks

    def _survey(self, device: Device) -> None:
        self.device, collect = device, self.plugins.collect
        self.target = TARGETS[self.settings.emulate or False](device, self.plugins)
        if device.buckets and not self.is_emulated:
            from fuseplane.testing.whole_step import ThroughHost

            self.target = ThroughHost(self.target.device, self.plugins)
        self.references = OnReferences(device, self.plugins)
        self.kernels: list[Kernel] = collect("fuseplane_kernels", device)
        self.linear_kernels: list[LinearKernel] = collect("fuseplane_linear_kernels", device)
        self.backends: list[AttentionBackend] = collect("fuseplane_attention_backends", device)
        self.cells: list[Cell] = collect("fuseplane_fusion_support", device)
        self.flags = tuple(dict.fromkeys(cell.flag for cell in self.cells))
        self.needs = {one.flag: one.needs for one in (*CORE_FUSIONS, *collect("fuseplane_passes", device))}
        self.collective_flags = tuple(flag for flag, needs in self.needs.items() if needs.ranks)
        self._plans: dict[tuple[Case, Variation], Plan | None] = {}
        self.refusals: dict[Case, str] = {}  # why a case has no plan

    def sized(self, case: Case) -> Case:
        """With the nearest block size that the platform takes."""
        sizes = {size for backend in self.backends for size in backend.block_sizes} or {case.block_size}
        return replace(case, block_size=min(sizes, key=lambda size: abs(size - case.block_size)))

    def effort(self, emulated: T, on_device: T, on_host: T) -> T:
        """An emulator is slow, and a device may compile each new shape."""
        is_host = self.device.has_host_tensors and not self.device.buckets
        return emulated if self.is_emulated else on_host if is_host else on_device

    @cached_property
    def missing_libraries(self) -> frozenset[str]:
        typical = next(self.plugins.devices(self.device.platform), self.device)
        return typical.libraries.union(name.lower() for name in self.settings.without) - self.device.libraries

    @cached_property
    def with_libraries(self) -> "Subject":
        """The platform as it would be if no library were missing. It can only plan."""
        twin = copy(self)
        twin._survey(replace(self.device, libraries=self.device.libraries | self.missing_libraries))
        return twin

    def with_switches(self, hook: str) -> Iterator[Any]:
        """What a hook would give with each switch of the backends' settings turned on, one at a time."""
        options = self.device.options
        for namespace, own in options.items():
            for name in (name for name, value in own if value is False):
                changed = {**options, namespace: own.model_copy(update={name: True})}
                yield from self.plugins.collect(hook, replace(self.device, options=changed))

    def require_two_devices(self) -> None:
        if self.device.buckets:
            raise Skipped("a device that compiles whole steps runs on one rank")
        is_on_host = self.is_emulated or self.device.has_host_tensors
        if not is_on_host and torch.get_device_module(self.device.torch_device).device_count() < 2:
            raise Skipped("it needs two devices, and there is one")

    def require_two_ranks(self) -> Group:
        self.require_two_devices()
        if self.group is None:
            raise NeedsTwoRanks
        return self.group

    @contextmanager
    def runtime(self, batch_invariant: bool = False) -> Iterator[Runtime]:
        """A new one, which is active. A kernel may keep its claim of invariance only where the settings ask for it."""
        runtime = self.target.new_runtime(replace(self.target.device, placement=self.placement))
        given = self.settings.model_dump(include={"without", "additional_config", "emulate"}, exclude_none=True)
        runtime.settings = EngineSettings(
            model="generated", tensor_parallel_size=self.placement.size, batch_invariant=batch_invariant, **given
        )
        with closing(runtime), runtime.active():
            yield runtime

    def engine_settings(self, case: Case) -> dict[str, Any]:
        return {
            "model": self.write_model(case.config(self.settings.seed)) if case.is_generated else case.family,
            **(
                {"runner": "pooling", "pooler_config": {"pooling_type": case.pooling_type}} if case.pooling_type else {}
            ),
            "platform": self.device.platform,
            "emulate": self.settings.emulate or False,
            "without": self.settings.without,
            "additional_config": self.settings.additional_config,
            "dtype": case.dtype,
            "block_size": self.sized(case).block_size,
            "kv_cache_dtype": "fp8" if case.fp8_cache else "auto",
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "max_num_seqs": MAX_SEQS,
            "max_num_batched_tokens": MAX_TOKENS,
            "disable_log_stats": True,
        } | ({"enable_lora": True, "max_loras": 3, "max_lora_rank": case.lora_rank} if case.lora_rank else {})

    def plan(self, case: Case, variation: Variation) -> Plan | None:
        """None where the case cannot be had: its sizes do not divide, or the platform refuses one of its settings."""
        if (case, variation) not in self._plans:
            self.progress()
            device = replace(self.device, placement=self.placement)
            given = self.engine_settings(case) | fusing(variation.flags) | {"tensor_parallel_size": variation.num_ranks}
            try:
                self._plans[case, variation] = plan_for(given, _varied(self.plugins, variation), device)
            except (SettingsError, CheckpointError) as error:
                self.refusals[case] = str(error)
                if not case.is_generated and variation == Variation():
                    raise
                self._plans[case, variation] = None
        return self._plans[case, variation]

    def write_model(self, config: Mapping[str, Any]) -> Path:
        assert self._scratch is not None
        folder = Path(mkdtemp(dir=self._scratch))
        (folder / "config.json").write_text(json.dumps(config))
        return folder


def plan_for(given: Mapping[str, Any], plugins: Plugins, device: Device) -> Plan:
    settings = EngineSettings(**given)
    return make_plan(describe_model(settings, plugins), settings, plugins, device)


def host_runtime(runtime: Runtime) -> Runtime:
    """A plain one beside it, for the references."""
    return Runtime(replace(runtime.device, torch_device="cpu"))


def fusing(flags: tuple[str, ...], **compilation: Any) -> dict[str, Any]:
    """The settings for -O0 with these fusions."""
    passes: dict[str, Any] = dict.fromkeys(flags, True)
    if any(one.flag in flags and "sp_min_token_num" in one.needs.settings for one in CORE_FUSIONS):
        passes["sp_min_token_num"] = 1
    return {"optimization_level": 0, "compilation_config": {"custom_ops": ["all"], "pass_config": passes} | compilation}


def _varied(plugins: Plugins, variation: Variation) -> Plugins:
    def collect(hook: str, *args: Any) -> list[Any]:
        found = plugins.collect(hook, *args)
        if hook == "fuseplane_attention_backends" and variation.favourite == REFERENCE:
            return []
        if hook in ("fuseplane_attention_backends", "fuseplane_linear_kernels"):
            return [replace(one, priority=_FIRST) if one.name == variation.favourite else one for one in found]
        if hook == "fuseplane_fusion_support" and variation.cells:
            flag, *variants = variation.cells
            return [cell for cell in found if cell.flag != flag or cell.variant in variants]
        return found

    varied = copy(plugins)
    varied.collect = collect  # type: ignore[method-assign, assignment]
    return varied
