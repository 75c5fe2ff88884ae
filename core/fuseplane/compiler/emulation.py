"""`--emulate`: running another platform's plan on this machine."""

import os
from dataclasses import replace
from functools import cached_property

from fuseplane.backend import AttentionBackend, Communicator, Device, Kernel, LinearKernel, Program, Replay, Runtime
from fuseplane.compiler.plan import Plan
from fuseplane.compiler.target import Target
from fuseplane.errors import SettingsError
from fuseplane.ops import Op
from fuseplane.reference.attention import REFERENCE_ATTENTION
from fuseplane.reference.linear import ReferenceLinear


class Interpreted(Target):
    """The plan's own kernels, on their backend's emulator."""

    notice = (
        "its kernels are interpreted on this machine's CPU, and its libraries are stand-ins. "
        "No such device is used, and the speed says nothing about it"
    )
    compiles = False

    @cached_property
    def device(self) -> Device:
        """The planned one, with this machine's memory in place of its own."""
        found = (verdict.device for verdict in self.plugins.survey(None, {}) if verdict.device)
        memory = next((device.memory_bytes for device in found if device.uses_host_memory), None)
        memory = memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        return replace(self.planned, torch_device="cpu", memory_bytes=memory, shares_host_memory=True)

    def new_runtime(self, device: Device) -> Runtime:
        runtime: Runtime | None = self.plugins.first("fuseplane_emulator", device)
        if runtime is None:
            remedy = "use plain --emulate, or leave it out"
            raise SettingsError(f"{device.platform} has no emulator for its kernels; {remedy}")
        return runtime

    def communicator(self) -> Communicator:
        return Communicator()


class OnReferences(Interpreted):
    """The plan's graphs and quantisation schemes, run eagerly by the references."""

    notice = (
        "its plan runs eagerly on this machine's CPU, and references stand in for the kernels that this log names. "
        "The speed says nothing about it"
    )
    why_not_invariant = "references stand in for the kernels"

    def new_runtime(self, device: Device) -> Runtime:
        return Runtime(device)

    def attention(self, chosen: AttentionBackend) -> AttentionBackend:
        return REFERENCE_ATTENTION

    def linear(self, chosen: LinearKernel) -> LinearKernel:
        return replace(
            chosen, pack=lambda spec, parts, on: ReferenceLinear(spec, parts, on, chosen.consumes(spec)), restore=None
        )

    def kernel(self, chosen: Kernel, op: Op) -> Kernel:
        return replace(chosen, load=lambda *_: op.reference)

    def capture(self, program: Program, runtime: Runtime) -> Replay:
        return program.run_eagerly


TARGETS: dict[bool | str, type[Target]] = {False: Target, "kernels": Interpreted, True: OnReferences}


def emulated(plan: Plan, emulate: bool | str) -> Plan:
    """The same graphs and choices of kernel, on what this value of the setting `emulate` names."""
    return replace(plan, target=TARGETS[emulate](plan.target.planned, plan.target.plugins))
