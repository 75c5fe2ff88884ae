"""Finding the installed backends, and choosing a platform."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal

import pluggy

from fuseplane.backend import INTERFACE_VERSION, Device, Platform, Settings, Unavailable, hooks
from fuseplane.errors import FuseplaneError, PlatformError, SettingsError, brief, suggest

ENTRY_POINT_GROUP = "fuseplane.backends"


@dataclass(frozen=True)
class Verdict:
    name: str
    outcome: Literal["chosen", "skipped", "broken"]
    reason: str
    device: Device | None = None
    is_unusable: bool = False  # its device is here, and cannot be run on


class Plugins:
    """One engine's plugins. A plugin that fails to load is left out, and is remembered with its cause."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("fuseplane")
        self._manager.add_hookspecs(hooks)
        self._platforms: list[Platform] = []
        self._broken: list[Verdict] = []
        self._entries: list[EntryPoint] = []
        for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
            try:
                self._register(entry.name, entry.load())
                self._entries.append(entry)
            except Exception as error:
                self._broken.append(Verdict(entry.name, "broken", f"{type(error).__name__}: {brief(error)}"))
        self._platforms.sort(key=lambda platform: (-platform.priority, platform.name))

    def _register(self, name: str, plugin: object) -> None:
        # A manager of its own shows the plugin's faults before the other plugins can meet them.
        trial = pluggy.PluginManager("fuseplane")
        trial.add_hookspecs(hooks)
        trial.register(plugin, name)
        trial.check_pending()
        platforms = [platform for given in trial.hook.fuseplane_platforms() for platform in given]
        for platform in platforms:
            if platform.interface_version != INTERFACE_VERSION:
                raise PlatformError(
                    f"{platform.name} is written for backend interface {platform.interface_version}, "
                    f"and this Fuseplane has interface {INTERFACE_VERSION}"
                )
        self._manager.register(plugin, name)
        self._platforms += platforms

    def collect(self, hook: str, device: Device) -> list[Any]:
        """Every plugin's answers to a hook, in one list."""
        return [item for given in getattr(self._manager.hook, hook)(device=device) for item in given]

    def first(self, hook: str, device: Device) -> Any:
        return getattr(self._manager.hook, hook)(device=device)

    def survey(self, wanted: str | None, additional_config: Mapping[str, Mapping[str, Any]]) -> list[Verdict]:
        """What became of each platform, and why. At most one is chosen."""
        self._check_installed(wanted)
        options = self._options(additional_config)
        verdicts: list[Verdict] = []
        for platform in self._platforms:
            if wanted is None or wanted in (platform.name, *platform.aliases):
                winner = next((verdict.name for verdict in verdicts if verdict.outcome == "chosen"), None)
                verdicts.append(_probe(platform, options, winner, asked_for=wanted is not None))
            else:
                verdicts.append(Verdict(platform.name, "skipped", f"platform {wanted} was asked for"))
        return verdicts + self._broken

    def choose_device(
        self,
        wanted: str | None,
        additional_config: Mapping[str, Mapping[str, Any]],
        without: Sequence[str] = (),
        may_be_absent: bool = False,
    ) -> Device:
        """The chosen platform's device. Its warnings name each backend that might have been chosen, and cannot be.

        With `may_be_absent`, a platform that is asked for and has no device gives its example.
        """
        device = self._find_device(wanted, additional_config, may_be_absent)
        examples = [platform.example for platform in self._platforms if platform.example]
        known = sorted(device.libraries.union(*(example.libraries for example in examples)))
        removed = {name.lower() for name in without}
        for name in removed.difference(known):
            remedy = suggest(name, known, f"choose from {', '.join(known)}" if known else "leave it out")
            raise SettingsError(f"without names {name}, which no backend uses; {remedy}")
        return replace(device, libraries=device.libraries - removed)

    def devices(self, wanted: str | None = None) -> Iterator[Device]:
        """A typical device of each platform: its example, or else the one that is here."""
        self._check_installed(wanted)
        options = self._options({})
        for platform in sorted(self._platforms, key=lambda platform: platform.name):
            if wanted is None or wanted in (platform.name, *platform.aliases):
                device = platform.example or _probe(platform, options, None, asked_for=False).device
                if device:
                    yield replace(device, options=options)

    def fusion_flags(self) -> list[str]:
        """Those for which any platform has a cell."""
        cells = (cell for device in self.devices() for cell in self.collect("fuseplane_fusion_support", device))
        return list(dict.fromkeys(cell.flag for cell in cells))

    def fingerprint(self) -> dict[str, str]:
        """Each plugin's version and a digest of its Python source, so that an edit shows before a release does."""
        prints = {}
        for entry in self._entries:
            source = Path(getattr(sys.modules.get(entry.module), "__file__", None) or "")
            files = sorted(source.parent.rglob("*.py")) if source.name == "__init__.py" else [source]
            digest = sha256(b"".join(file.read_bytes() for file in files if file.is_file())).hexdigest()
            prints[entry.name] = f"{entry.dist.version if entry.dist else ''} {digest}"
        return prints

    def _find_device(
        self, wanted: str | None, additional_config: Mapping[str, Mapping[str, Any]], may_be_absent: bool
    ) -> Device:
        verdicts = self.survey(wanted, additional_config)
        for verdict in verdicts:
            if verdict.outcome == "chosen" and verdict.device:
                broken = [
                    f"backend {one.name} is broken ({one.reason}), so it was not considered"
                    for one in verdicts
                    if one.outcome == "broken" and wanted is None
                ]
                unused = [f"{one.name} was passed over: {one.reason}" for one in verdicts if one.is_unusable]
                return replace(verdict.device, warnings=(*broken, *unused, *verdict.device.warnings))
        asked = [platform for platform in self._platforms if wanted in (platform.name, *platform.aliases)]
        if may_be_absent and (device := _planned_device(wanted, asked, verdicts)):
            return replace(device, options=self._options(additional_config))
        names = {wanted, *(platform.name for platform in asked)}
        if any(platform.example for platform in asked):
            reasons = dict.fromkeys(one.reason for one in verdicts if one.name in names)
            raise PlatformError(
                f"platform {wanted} cannot run here ({'; '.join(reasons)}); `fuseplane explain` shows its plan, "
                "and --emulate (emulate=True) runs that plan on this machine"
            )
        causes = [f"{one.name}: {one.reason}" for one in verdicts if wanted is None or one.name in names]
        subject = f"platform {wanted} cannot" if wanted else "no platform can"
        raise PlatformError(
            f"{subject} run here ({', '.join(causes) or 'no backend is installed'}); "
            "repair or install a backend, or choose one that `fuseplane backends` shows"
        )

    def _check_installed(self, wanted: str | None) -> None:
        names = [name for platform in self._platforms for name in (platform.name, *platform.aliases)]
        known = dict.fromkeys(names + [verdict.name for verdict in self._broken])
        if wanted is not None and wanted not in known:
            remedy = suggest(wanted, known, f"choose from {', '.join(known)}, or install its backend")
            raise SettingsError(f"platform {wanted} is not installed; {remedy}")

    def _options(self, given: Mapping[str, Mapping[str, Any]]) -> dict[str, Settings]:
        models = {name: model for answer in self._manager.hook.fuseplane_settings() for name, model in answer.items()}
        for name in given.keys() - models.keys():
            remedy = suggest(name, models, f"choose from {', '.join(models)}")
            raise SettingsError(f"no backend takes additional_config.{name}; {remedy}")
        options = {}
        for name, model in models.items():
            try:
                options[name] = model(**given.get(name, {}))
            except SettingsError as error:
                raise SettingsError(f"additional_config.{name}: {error}") from None
        return options


def _planned_device(wanted: str | None, asked: Sequence[Platform], verdicts: Sequence[Verdict]) -> Device | None:
    """The device to plan for, where none of the platforms that were asked for can run."""
    if found := next((verdict.device for verdict in verdicts if verdict.is_unusable), None):
        return found
    ranked = sorted(asked, key=lambda platform: wanted not in (platform.name, *platform.stands_for))
    if (example := next((platform.example for platform in ranked if platform.example), None)) is None:
        return None
    taken = "" if wanted == example.platform else f"{wanted} is taken as {example.platform}, and "
    note = f"no {wanted} device is here, so {taken}the plan is for a typical one: {example.name}"
    return replace(example, warnings=(note, *example.warnings))


def _probe(platform: Platform, options: Mapping[str, Settings], winner: str | None, asked_for: bool) -> Verdict:
    try:
        found = platform.probe(options)
    except FuseplaneError:
        raise
    except Exception as error:
        return Verdict(platform.name, "broken", f"its probe raised {type(error).__name__}: {brief(error)}")
    if isinstance(found, Unavailable):
        return Verdict(platform.name, "skipped", found.reason, found.device, is_unusable=found.device is not None)
    device = replace(found, options=options)
    if winner is not None:
        return Verdict(platform.name, "skipped", f"{winner} comes first, by priority and then by name", device)
    reason = "asked for by name" if asked_for else f"highest priority ({platform.priority}) of those with a device"
    return Verdict(platform.name, "chosen", reason, device)
