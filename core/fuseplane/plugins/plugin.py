"""One installed plugin: loading it, and calling its hooks so that a fault names the plugin."""

from collections.abc import Mapping, Sequence
from importlib.metadata import EntryPoint
from typing import Any

import pluggy

from fuseplane.backend import (
    INTERFACE_VERSION,
    AttentionBackend,
    Cell,
    Default,
    Device,
    Fusion,
    Kernel,
    LinearKernel,
    Platform,
    Settings,
    hooks,
)
from fuseplane.errors import FuseplaneError, PlatformError, brief

FAULTS = (Exception, SystemExit)  # some drivers exit when they find no hardware
# The hooks that only describe, so that calling one twice does no harm, and what each lists.
DECLARATIONS = {
    "fuseplane_defaults": Default,
    "fuseplane_attention_backends": AttentionBackend,
    "fuseplane_linear_kernels": LinearKernel,
    "fuseplane_kernels": Kernel,
    "fuseplane_fusion_support": Cell,
    "fuseplane_passes": Fusion,
}


class PluginError(PlatformError):
    """A plugin has broken the interface. The text is the cause alone."""


def cause_of(error: BaseException) -> str:
    return brief(error) if isinstance(error, FuseplaneError) else f"{type(error).__name__}: {brief(error)}"


class Plugin:
    """Making one raises whatever the plugin's own code does."""

    def __init__(self, entry: EntryPoint) -> None:
        self.entry = entry
        self.name = entry.name
        loaded = entry.load()
        # The version comes first: what else is wrong with a plugin for another interface follows from that.
        _check_version(self.name, getattr(loaded, "FUSEPLANE_INTERFACE", None))
        self._serves = getattr(loaded, "FUSEPLANE_PLATFORMS", None)
        if not isinstance(self._serves, list | tuple | None):
            raise PluginError("its FUSEPLANE_PLATFORMS must be a list of platforms' names")
        self._manager = pluggy.PluginManager("fuseplane")
        self._manager.add_hookspecs(hooks)
        self._manager.register(loaded, self.name)
        self.platforms: list[Platform] = self.listed("fuseplane_platforms", Platform)
        for platform in self.platforms:
            _check_version(platform.name, platform.interface_version)
        if not self.platforms:
            _check_version(self.name, getattr(loaded, "FUSEPLANE_INTERFACE", 1))
        self._manager.check_pending()
        self.settings: Mapping[str, type[Settings]] = dict(self.answer("fuseplane_settings") or {})
        for namespace, model in self.settings.items():
            if not issubclass(model, Settings) or any(one.is_required() for one in model.model_fields.values()):
                raise PluginError(f"its settings {namespace} must subclass Settings, with a default for each field")

    def owns(self, device: Device) -> bool:
        return any(platform.name == device.platform for platform in self.platforms)

    def implements(self, hook: str) -> bool:
        return bool(getattr(self._manager.hook, hook).get_hookimpls())

    def answer(self, hook: str, **arguments: Any) -> Any:
        """None if it has no such hook. A `FuseplaneError` passes, and any other fault becomes a `PluginError`."""
        if self._serves is not None and "device" in arguments and arguments["device"].platform not in self._serves:
            return None
        caller = getattr(self._manager.hook, hook)
        try:
            answers = caller(**arguments)
        except FuseplaneError:
            raise
        except FAULTS as error:
            raise PluginError(f"{hook} raised {cause_of(error)}") from error
        return answers if caller.spec.opts["firstresult"] else next(iter(answers), None)

    def listed(self, hook: str, kind: type, **arguments: Any) -> list[Any]:
        given = self.answer(hook, **arguments) or ()
        if not isinstance(given, Sequence) or not all(isinstance(item, kind) for item in given):
            raise PluginError(f"{hook} returned {given!r:.60}, which is not a list of {kind.__name__}")
        return list(given)


def _check_version(name: str, version: int | None) -> None:
    if version is not None and version != INTERFACE_VERSION:
        raise PluginError(
            f"{name} is written for backend interface {version!r}, and this Fuseplane has interface {INTERFACE_VERSION}"
        )
