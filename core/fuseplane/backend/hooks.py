"""The hooks. All are optional, and all run at start-up only. What a backend leaves out runs on plain PyTorch.

Every plugin is asked about every device, so a hook that takes `device` returns None for one that it does not serve.
A plugin that lists its platforms' names in `FUSEPLANE_PLATFORMS` is asked about those alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pluggy

from fuseplane.backend.attention import AttentionBackend
from fuseplane.backend.formats import CheckpointFormat, Container, Quantizer
from fuseplane.backend.fusion import Cell, Fusion
from fuseplane.backend.kernels import Kernel
from fuseplane.backend.linear import LinearKernel
from fuseplane.backend.output_formats import ReasoningFormat, ToolFormat
from fuseplane.backend.parallel import Communicator
from fuseplane.backend.platform import Default, Device, Platform, Runtime
from fuseplane.backend.program import Capture, Inductor
from fuseplane.backend.tilings import Tuning
from fuseplane.config.base import Settings

INTERFACE_VERSION = 1
Architecture: TypeAlias = Any  # that of `fuseplane.architecture`, a layer above this one

hookspec = pluggy.HookspecMarker("fuseplane")
hookimpl = pluggy.HookimplMarker("fuseplane")


@hookspec
def fuseplane_platforms() -> Sequence[Platform] | None:
    """The platforms that this plugin adds. Import nothing heavy here."""


@hookspec
def fuseplane_settings() -> Mapping[str, type[Settings]] | None:
    """This plugin's own settings, by namespace. Users give them in `additional_config`."""


@hookspec
def fuseplane_defaults(device: Device) -> Sequence[Default] | None:
    """Engine settings that the platform prefers. They never replace the user's."""


@hookspec(firstresult=True)
def fuseplane_runtime(device: Device) -> Runtime | None:
    """A new runtime for one engine on this device."""


@hookspec(firstresult=True)
def fuseplane_emulator(device: Device) -> Runtime | None:
    """For `--emulate=kernels`: a new runtime on which this device's own kernels run on the host, however slowly."""


@hookspec
def fuseplane_attention_backends(device: Device) -> Sequence[AttentionBackend] | None:
    """KV cache layouts, each with the attention that reads it."""


@hookspec
def fuseplane_linear_kernels(device: Device) -> Sequence[LinearKernel] | None:
    """Weight layouts, each with the matmul that reads it."""


@hookspec
def fuseplane_kernels(device: Device) -> Sequence[Kernel] | None:
    """Kernels for any op, plain or fused."""


@hookspec
def fuseplane_fusion_support(device: Device) -> Sequence[Cell] | None:
    """The fusions, the core's or a plugin's, that this device should get."""


@hookspec
def fuseplane_passes(device: Device) -> Sequence[Fusion] | None:
    """This plugin's own rewrites. They run in this order, after the core's and the platform's."""


@hookspec(firstresult=True)
def fuseplane_communicator(device: Device) -> Communicator | None:
    """What carries collectives between ranks, and what Ray places them on. With no answer, Gloo on CPUs."""


@hookspec(firstresult=True)
def fuseplane_compiler(device: Device) -> Inductor | None:
    """What compiles the ops that stay plain PyTorch. With no answer they run eagerly."""


@hookspec(firstresult=True)
def fuseplane_capture(device: Device) -> Capture | None:
    """How a step is captured once and then replayed, as a CUDA graph is."""


@hookspec(firstresult=True)
def fuseplane_tuning(device: Device) -> Tuning | None:
    """Answer if this device's kernels ask `Runtime.tilings` for their tilings. `fuseplane tune` then times them."""


@hookspec(firstresult=True)
def fuseplane_quantizer(device: Device) -> Quantizer | None:
    """Answer if this device's kernels are fast on uint weights. `quantization="int4"` then means `int4_mixed`."""


@hookspec(firstresult=True)
def fuseplane_architecture(name: str) -> Architecture | None:
    """The model for a name in a checkpoint's `architectures`. The built-in ones answer first."""


@hookspec
def fuseplane_output_formats() -> Sequence[ToolFormat | ReasoningFormat] | None:
    """Ways in which models write tool calls or reasoning. They are tried before the built-in ones."""


@hookspec(firstresult=True)
def fuseplane_checkpoint_format(method: str, config: Mapping[str, Any]) -> CheckpointFormat | None:
    """The reader for a `quantization_config`, whose `quant_method` is in lower case. The built-in ones answer first."""


@hookspec(firstresult=True)
def fuseplane_container(path: Path, find: Callable[[str], Path | None]) -> Container | None:
    """The reader for a model that is given as a file. `find` fetches another file beside it. GGUF answers first."""
