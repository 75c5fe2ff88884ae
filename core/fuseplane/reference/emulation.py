"""Running another platform's plan here: its graphs and quantisation schemes, on the reference kernels."""

import os
from dataclasses import replace

from fuseplane.backend import Device, LinearKernel, Runtime
from fuseplane.errors import SettingsError
from fuseplane.plugins import Plugins
from fuseplane.reference.linear import ReferenceLinear


def host_device(planned: Device, plugins: Plugins) -> Device:
    """The planned device, with this machine's memory in place of its own."""
    found = (verdict.device for verdict in plugins.survey(None, {}) if verdict.device)
    memory = next((device.memory_bytes for device in found if device.uses_host_memory), None)
    memory = memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return replace(planned, torch_device="cpu", memory_bytes=memory)


def make_runtime(device: Device, plugins: Plugins, emulate: bool | str) -> Runtime:
    if emulate != "kernels":
        return (None if emulate else plugins.first("fuseplane_runtime", device)) or Runtime(device)
    if (runtime := plugins.first("fuseplane_emulator", device)) is None:
        raise SettingsError(f"{device.platform} has no emulator for its kernels; use plain --emulate, or leave it out")
    return runtime


def emulated_linear(kernel: LinearKernel) -> LinearKernel:
    return replace(
        kernel, pack=lambda spec, parts, runtime: ReferenceLinear(spec, parts, runtime, kernel.consumes(spec))
    )
