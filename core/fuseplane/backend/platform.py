"""Platforms, the devices that they find, and the runtime that drives one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from fuseplane.backend.limits import Buckets, StepLimits
from fuseplane.backend.parallel import Placement
from fuseplane.backend.quantization import WeightScheme
from fuseplane.backend.tilings import Tilings
from fuseplane.backend.transport import Transport
from fuseplane.config.base import Settings
from fuseplane.config.engine import EngineSettings

if TYPE_CHECKING:
    import torch

Program: TypeAlias = Any  # that of program.py, whose calls and cache are made on a `Runtime`


@dataclass(frozen=True)
class Peaks:
    """The maker's figures for one device, from which `explain` draws its roofline."""

    bytes_per_second: float  # of its memory
    # Of dense GEMMs, in which a multiply-add is two. By the activations' type: 16, float32, fp8, int8 or nvfp4.
    flops: Mapping[str, float]


@dataclass(frozen=True)
class Device:
    """Plain data, so that a plan can be made for a device that is not here."""

    platform: str
    name: str  # for people: the make and model
    architecture: str  # for kernels: what they may assume
    torch_device: str  # where activations live; "cpu" if they are another library's arrays
    memory_bytes: int  # what one engine could have, before it loads anything
    options: Mapping[str, Settings] = field(default_factory=dict)  # the plugins' settings, by namespace
    warnings: tuple[str, ...] = ()  # logged at start-up
    fp8: str | None = None  # e4m3fn or e4m3fnuz, where it has FP8 arithmetic
    libraries: frozenset[str] = frozenset()  # the vendor libraries that are installed, or assumed to be
    lacking: frozenset[str] = frozenset()  # the functions that a backend would call, and those libraries lack
    placement: Placement = field(default_factory=Placement)  # set by the engine, for the rank that this serves
    peaks: Peaks | None = field(default=None, kw_only=True)  # None if they are not known for this very model
    # Its memory is the host's, which ranks, swap space and other programs share. If unsaid: whether tensors are there.
    shares_host_memory: bool | None = field(default=None, kw_only=True)
    step_limits: StepLimits | None = field(default=None, kw_only=True)
    buckets: Buckets | None = field(default=None, kw_only=True)  # if its runtime is a `WholeStepRuntime`

    @property
    def has_host_tensors(self) -> bool:
        return self.torch_device == "cpu"

    @property
    def uses_host_memory(self) -> bool:
        return self.has_host_tensors if self.shares_host_memory is None else self.shares_host_memory


@dataclass(frozen=True)
class Unavailable:
    """A probe's answer when nothing can run on its hardware."""

    reason: str
    device: Device | None = None  # one that is here all the same; `explain` and `emulate` plan for it


@dataclass(frozen=True)
class Platform:
    """Of the platforms that find a device, the one with the highest priority is chosen. The CPU's is 0."""

    name: str
    probe: Callable[[Mapping[str, Settings]], Device | Unavailable]  # takes the plugins' settings
    interface_version: int  # the INTERFACE_VERSION that the backend was written for, as a literal
    priority: int = 10
    aliases: tuple[str, ...] = ()
    example: Device | None = None  # a typical device, with all its libraries: what is planned for when none is here
    stands_for: tuple[str, ...] = ()  # the aliases that mean this platform when none that shares them finds a device
    models: Mapping[str, Device] = field(default_factory=dict)  # for an alias that names one model: its own example


@dataclass(frozen=True)
class Setup:
    """The resolved configuration, for the defaults and token ranges that depend on it."""

    settings: EngineSettings
    dtype: torch.dtype
    hidden_size: int | None
    schemes: frozenset[WeightScheme]  # of the model's weights
    latent_size: int | None = None  # if its attention is MLA


@dataclass(frozen=True)
class Default:
    """Of several for one setting, the last that applies holds."""

    setting: str  # dotted if it is nested: compilation_config.pass_config.fuse_norm_quant
    value: Any  # or a function of the `Setup`
    reason: str
    from_level: int = 0
    when: Callable[[Setup], bool] | None = None  # sees the user's settings, and every default that needs no `Setup`
    is_required: bool = False  # the platform honours no other value, so the user's is an error


class Runtime:
    """One engine's handle on its device. Kernels receive it when they load, so a subclass can carry their state."""

    # Its kernels return before they finish. The engine then prepares each step while the one before it runs.
    is_asynchronous = False
    pins_memory = False  # the host tensors that a step is staged in should be pinned
    max_recorded_tokens = 0  # CUDA graphs of steps up to this long keep activations in memory of their own
    scratch_bytes = 0  # the most that a GEMM allocates beside its result. The memory plan keeps it free
    settings: EngineSettings | None = None  # the resolved ones, which the engine sets before anything loads

    def __init__(self, device: Device) -> None:
        self.device = device
        self.tilings = Tilings()  # the engine gives it this device's table before anything loads

    def active(self) -> AbstractContextManager[object]:
        """Makes the device current on the calling thread. Loading and each step happen inside it."""
        return nullcontext()

    def fence(self) -> Callable[[], None]:
        """A function that waits for the work that the device has been given so far."""
        return lambda: None

    def transport(self, words: torch.Tensor, host_words: torch.Tensor, sampled: torch.Tensor, tokens: int) -> Transport:
        """What writes steps of up to so many tokens, unless the device reads the host's own tensors."""
        return Transport(words, host_words, sampled, tokens, self.pins_memory)

    def reserve(self, shape: tuple[int, int], on_host: bool = False) -> torch.Tensor:
        """Bytes for the KV cache's pool, or for its swap space in host memory. They may hold anything."""
        import torch

        device, is_pinned = "cpu" if on_host else self.device.torch_device, on_host and self.pins_memory and all(shape)
        return torch.empty(shape, dtype=torch.uint8, device=device, pin_memory=is_pinned)

    def free_bytes(self) -> int | None:
        """What the device can still give to weights, steps and cache. With None, `Device.memory_bytes` is trusted."""
        return None

    def warm_up(self, program: Program) -> None:
        """Called for every program before any is captured. It may overwrite the step, and must store nothing."""

    def record(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """Captures `work` as one CUDA graph, in which the kit times kernels. None if there can be no such graph."""
        return None

    def close(self) -> None:
        """Release whatever dropping the engine's tensors does not."""
