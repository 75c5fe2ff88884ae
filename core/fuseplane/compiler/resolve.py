"""Resolving every setting from the user's values, the platform's defaults and the level's preset, in that rank.

A setting moves off its preset by a backend's `Default`, by a cell's `on_from_level`, or because the model, another
setting or another fusion requires it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from fuseplane.backend import Cell, Default, Device, Fusion, Setup
from fuseplane.config import CompilationMode, CUDAGraphMode, EngineSettings, PassConfig
from fuseplane.config.compilation import FUSION_FLAGS, op_name
from fuseplane.config.levels import CAPTURE_MODE, CUSTOM_OPS, MODE, PASSES, Origin, given_values, preset
from fuseplane.errors import SettingsError, suggest
from fuseplane.loading.description import ModelDescription
from fuseplane.plugins import Plugins

_EAGER = {MODE: CompilationMode.NONE, CAPTURE_MODE: CUDAGraphMode.NONE}
_ENCODER_STEP = 1024  # tokens. Whole inputs would leave much of a shorter step empty
UNTRACED = "the model runs eagerly, for transformers' own code computes some or all of it, and that is not traced"


def resolve(
    given: Setup,
    model: ModelDescription,
    plugins: Plugins,
    device: Device,
    fusions: Sequence[Fusion],
    cells: Sequence[Cell],
    is_traced: bool,
) -> tuple[Setup, dict[str, Origin]]:
    """`given` holds the user's settings alone, and so does the result's `model_fields_set`."""
    table = _Table(given.settings, device.platform, _flags(given.settings, cells, plugins))
    defaults = [*_of_cells(cells, fusions), *plugins.collect("fuseplane_defaults", device)]
    for default in defaults:
        if not table.must_wait(default) and default.setting != CUSTOM_OPS:
            table.offer(default, given)
    if not given.settings.enable_chunked_prefill:
        table.fill("max_num_batched_tokens", Origin(model.max_context, "user", "a step must hold a whole prompt"))
    if given.settings.enforce_eager:
        table.require(_EAGER, "user", "enforce_eager is set")
    if not is_traced:
        table.require(_EAGER | dict.fromkeys(table.flags, False), "level", UNTRACED)
    if plugins.first("fuseplane_capture", device) is None:
        table.require({CAPTURE_MODE: CUDAGraphMode.NONE}, "platform", f"{device.platform} cannot capture a step here")
    compiles = table[MODE] != CompilationMode.NONE and plugins.first("fuseplane_compiler", device) is not None
    lists = [one for one in defaults if one.setting == CUSTOM_OPS and table.applies(one, given)]
    table.merge_custom_ops(lists, compiles and not given.settings.batch_invariant)  # Inductor sums in its own order

    setup = replace(given, settings=table.settings())
    for default in defaults:
        if table.must_wait(default) and default.setting != CUSTOM_OPS:
            table.offer(default, setup)
    for flag, needed in dict.fromkeys((one.flag, needed) for one in fusions for needed in one.needs.flags):
        table.link(flag, needed)

    if model.config.is_encoder:
        whole = Origin(False, "level", "an encoder reads each input whole, and keeps no cache")
        table.origins |= dict.fromkeys(("enable_chunked_prefill", "enable_prefix_caching"), whole)
        if table.settings().max_num_batched_tokens < (least := max(model.max_context, _ENCODER_STEP)):
            table.fill("max_num_batched_tokens", replace(whole, value=least))

    settings = table.settings()
    if not settings.enable_chunked_prefill and settings.max_num_batched_tokens < model.max_context:
        raise SettingsError(
            f"without chunked prefill a step must hold a whole prompt; raise max_num_batched_tokens to "
            f"{model.max_context}, or lower max_model_len"
        )
    return replace(given, settings=settings), table.origins


def _of_cells(cells: Sequence[Cell], fusions: Sequence[Fusion]) -> Iterator[Default]:
    def has_ranks(setup: Setup) -> bool:
        return setup.settings.tensor_parallel_size > 1

    collective = {fusion.flag for fusion in fusions if fusion.needs.ranks}
    for flag, level in {cell.flag: cell.on_from_level for cell in cells if cell.on_from_level is not None}.items():
        if flag in collective:
            yield Default(
                PASSES + flag, True, "the platform has the kernel, and there are several ranks", level, has_ranks
            )
        else:
            yield Default(PASSES + flag, True, "the platform has the kernel", level)


def _flags(given: EngineSettings, cells: Sequence[Cell], plugins: Plugins) -> list[str]:
    """The fusions' dotted names. One that the user gives must be the core's, or that of some installed backend."""
    own, extra = [cell.flag for cell in cells], given.compilation_config.pass_config.model_extra or {}
    for name in extra:
        if name not in own and name not in (known := [*PassConfig.model_fields, *plugins.fusion_flags()]):
            raise SettingsError(f"in pass_config, {name} is not a known setting; {suggest(name, known)}")
    return [PASSES + flag for flag in dict.fromkeys((*FUSION_FLAGS, *extra, *own))]


class _Table:
    """The settings so far. Nothing replaces a value that the user gave, or one that is required."""

    def __init__(self, given: EngineSettings, platform: str, flags: list[str]) -> None:
        self.flags, self._given, self._platform, self._level = flags, given, platform, given.optimization_level
        self._user = given_values(given)
        self._fixed = set(self._user)
        self.origins = {name: Origin(value, "level") for name, value in preset(self._level).items()}
        self.origins |= {name: Origin(value, "user") for name, value in self._user.items()}
        self.origins |= {flag: Origin(False, "level") for flag in flags if flag not in self.origins}

    def __getitem__(self, name: str) -> Any:
        return self.origins[name].value

    def must_wait(self, default: Default) -> bool:
        """Whether it depends on other settings."""
        return default.when is not None or callable(default.value) or default.setting in self.flags

    def applies(self, default: Default, setup: Setup) -> bool:
        return self._level >= default.from_level and (default.when is None or default.when(setup))

    def offer(self, default: Default, setup: Setup) -> None:
        name, reason, is_flag = default.setting, default.reason, default.setting in self.flags
        if not self.applies(default, setup):
            if is_flag and not self[name] and default.value:
                rule = f"from -O{default.from_level} where {reason}" if default.from_level else reason
                self.fill(name, Origin(False, "level", f"{self._platform} turns it on {rule}"))
        elif is_flag and self[MODE] == CompilationMode.NONE and not default.is_required:
            self.fill(name, Origin(False, "level", "mode is NONE"))
        else:
            value = default.value(setup) if callable(default.value) else default.value
            origin: Any = "level" if default.from_level else "platform"
            if default.is_required:
                self.require({name: value}, origin, reason)
            else:
                self.fill(name, Origin(value, origin, reason))

    def require(self, values: dict[str, Any], origin: Any, reason: str) -> None:
        for name, value in values.items():
            if self._user.get(name, value) != value:
                raise SettingsError(f"{name}={self._user[name]} cannot be honoured, for {reason}; leave it out")
            self.fill(name, Origin(value, origin, reason))
            self._fixed.add(name)

    def link(self, flag: str, needed: str) -> None:
        """A fusion turns on the one that it needs. If the user has turned that off, a level's fusion gives way."""
        if not (cause := self.origins.get(PASSES + flag)) or not cause.value:
            return
        if self._user.get(PASSES + needed) is False and PASSES + flag not in self._fixed:
            self.fill(PASSES + flag, Origin(False, "level", f"it needs {needed}, which the user turned off"))
        else:
            self.require({PASSES + needed: True}, cause.origin, f"{flag} needs it")

    def merge_custom_ops(self, lists: Sequence[Default], compiles: bool) -> None:
        """The user's `all` or `none` replaces the platform's list. Other entries are laid over it."""
        user = self._user.get(CUSTOM_OPS, [])
        if {"all", "none"}.intersection(user):
            return
        entries = [entry for default in lists for entry in default.value if op_name(entry) not in map(op_name, user)]
        reasons = [default.reason for default in lists]
        if not {"all", "none"}.intersection(entries):
            entries.insert(0, "none" if compiles else "all")
            reasons.insert(0, "Inductor compiles the plain ops" if compiles else "nothing compiles the plain ops")
        origin: Any = "user" if user else "level" if all(default.from_level for default in lists) else "platform"
        self.origins[CUSTOM_OPS] = Origin([*entries, *user], origin, "; ".join(reasons))

    def settings(self) -> EngineSettings:
        values: dict[str, Any] = {}
        for name, origin in self.origins.items():
            *path, field = name.split(".")
            reduce(lambda group, key: group.setdefault(key, {}), path, values)[field] = origin.value
        settings = EngineSettings(**values)
        settings.model_fields_set.intersection_update(self._given.model_fields_set)
        return settings

    def fill(self, name: str, origin: Origin) -> None:
        if name not in self._fixed:
            self.origins[name] = origin
