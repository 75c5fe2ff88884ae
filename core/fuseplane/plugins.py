"""Finding the installed backends, and choosing a platform."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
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


class Plugins:
    """One engine's plugins. A plugin that fails to load is left out, and is remembered with its cause."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("fuseplane")
        self._manager.add_hookspecs(hooks)
        self._platforms: list[Platform] = []
        self._broken: list[Verdict] = []
        for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
            try:
                self._register(entry.name, entry.load())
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
        if wanted is not None:
            known = [name for platform in self._platforms for name in (platform.name, *platform.aliases)]
            known += [verdict.name for verdict in self._broken]
            if wanted not in known:
                remedy = suggest(wanted, known, f"choose from {', '.join(known)}, or install its backend")
                raise SettingsError(f"platform {wanted} is not installed; {remedy}")
        options = self._options(additional_config)
        verdicts: list[Verdict] = []
        for platform in self._platforms:
            if wanted is None or wanted in (platform.name, *platform.aliases):
                winner = next((verdict.name for verdict in verdicts if verdict.outcome == "chosen"), None)
                verdicts.append(_probe(platform, options, winner, asked_for=wanted is not None))
            else:
                verdicts.append(Verdict(platform.name, "skipped", f"platform {wanted} was asked for"))
        return verdicts + self._broken

    def choose_device(self, wanted: str | None, additional_config: Mapping[str, Mapping[str, Any]]) -> Device:
        """The chosen platform's device. Its warnings name each broken backend, which might have been chosen."""
        verdicts = self.survey(wanted, additional_config)
        for verdict in verdicts:
            if verdict.outcome == "chosen" and verdict.device:
                broken = [
                    f"backend {one.name} is broken ({one.reason}), so it was not considered"
                    for one in verdicts
                    if one.outcome == "broken" and wanted is None
                ]
                return replace(verdict.device, warnings=(*broken, *verdict.device.warnings))
        names = {wanted, *(platform.name for platform in self._platforms if wanted in platform.aliases)}
        causes = [f"{one.name}: {one.reason}" for one in verdicts if wanted is None or one.name in names]
        subject = f"platform {wanted} cannot" if wanted else "no platform can"
        raise PlatformError(
            f"{subject} run here ({', '.join(causes) or 'no backend is installed'}); "
            "repair or install a backend, or choose one that `fuseplane backends` shows"
        )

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


def _probe(platform: Platform, options: Mapping[str, Settings], winner: str | None, asked_for: bool) -> Verdict:
    try:
        found = platform.probe(options)
    except FuseplaneError:
        raise
    except Exception as error:
        return Verdict(platform.name, "broken", f"its probe raised {type(error).__name__}: {brief(error)}")
    if isinstance(found, Unavailable):
        return Verdict(platform.name, "skipped", found.reason)
    device = replace(found, options=options)
    if winner is not None:
        return Verdict(platform.name, "skipped", f"{winner} comes first, by priority and then by name", device)
    reason = "asked for by name" if asked_for else f"highest priority ({platform.priority}) of those with a device"
    return Verdict(platform.name, "chosen", reason, device)
