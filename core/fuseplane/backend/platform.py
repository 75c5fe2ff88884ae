"""Platforms, the devices that they find, and the runtime that drives one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fuseplane.config.base import Settings


@dataclass(frozen=True)
class Device:
    """Plain data, so that a plan can be made for a device that is not here."""

    platform: str
    name: str  # for people: the make and model
    architecture: str  # for kernels: what they may assume
    torch_device: str  # where activations live
    memory_bytes: int  # what one engine could have, before it loads anything
    options: Mapping[str, Settings] = field(default_factory=dict)  # the plugins' settings, by namespace
    warnings: tuple[str, ...] = ()  # logged at start-up

    @property
    def uses_host_memory(self) -> bool:
        return self.torch_device == "cpu"


@dataclass(frozen=True)
class Unavailable:
    """A probe's answer when its hardware is not here."""

    reason: str


@dataclass(frozen=True)
class Platform:
    """Of the platforms that find a device, the one with the highest priority is chosen. The CPU's is 0."""

    name: str
    probe: Callable[[Mapping[str, Settings]], Device | Unavailable]  # takes the plugins' settings
    interface_version: int  # the INTERFACE_VERSION that the backend was written for, as a literal
    priority: int = 10
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Default:
    setting: str
    value: Any
    reason: str


class Runtime:
    """One engine's hold on its device. Kernels receive it when they load, so a subclass can carry their state."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def activate(self) -> None:
        """Make the device current on the calling thread. Called before loading, and before each step."""

    def close(self) -> None:
        """Release whatever dropping the engine's tensors does not."""
