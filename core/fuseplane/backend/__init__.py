"""The public interface for backends. With `fuseplane.ops`, it is all that kernels need. It loads no torch."""

from fuseplane.backend.attention import AttentionBackend, AttentionLayer, CacheSpec, KVCache
from fuseplane.backend.formats import CheckpointFormat, Container, Projection, Quantizer, TensorStore
from fuseplane.backend.fusion import Cell, Fusion, Needs, TokenRange
from fuseplane.backend.hooks import INTERFACE_VERSION, hookimpl
from fuseplane.backend.kernels import Kernel, Site
from fuseplane.backend.limits import Buckets, StepLimits
from fuseplane.backend.linear import HeadWeight, InputScale, LinearKernel, LinearWeight, PackedLinear, Saved
from fuseplane.backend.output_formats import LiteralArguments, ReasoningFormat, TaggedArguments, ToolFormat
from fuseplane.backend.parallel import Axis, Communicator, Cut, Group, Pending, Placement
from fuseplane.backend.platform import Default, Device, Peaks, Platform, Runtime, Setup, Unavailable
from fuseplane.backend.program import Call, Capture, Inductor, Program, Replay, Slot
from fuseplane.backend.quantization import NVFP4_ACTIVATIONS, LinearTensors, QuantScheme, WeightScheme
from fuseplane.backend.specs import (
    DISPATCHED,
    LOGIT_ROWS,
    TOKEN_SHARD,
    TOKENS,
    Constant,
    Parameter,
    TensorSpec,
    row_counts,
)
from fuseplane.backend.states import StateLayer, States
from fuseplane.backend.step import Sampling, Sequences, Step, TokenMasks
from fuseplane.backend.tilings import Tilings, Tuning, token_bucket
from fuseplane.backend.transport import Transport, Write
from fuseplane.backend.whole_step import WholeStepRuntime
from fuseplane.config.base import Settings
from fuseplane.config.compilation import CUDAGraphMode
from fuseplane.errors import CheckpointError, PlatformError, SettingsError

__all__ = [
    "DISPATCHED",
    "INTERFACE_VERSION",
    "LOGIT_ROWS",
    "NVFP4_ACTIVATIONS",
    "TOKENS",
    "TOKEN_SHARD",
    "AttentionBackend",
    "AttentionLayer",
    "Axis",
    "Buckets",
    "CUDAGraphMode",
    "CacheSpec",
    "Call",
    "Capture",
    "Cell",
    "CheckpointError",
    "CheckpointFormat",
    "Communicator",
    "Constant",
    "Container",
    "Cut",
    "Default",
    "Device",
    "Fusion",
    "Group",
    "HeadWeight",
    "Inductor",
    "InputScale",
    "KVCache",
    "Kernel",
    "LinearKernel",
    "LinearTensors",
    "LinearWeight",
    "LiteralArguments",
    "Needs",
    "PackedLinear",
    "Parameter",
    "Peaks",
    "Pending",
    "Placement",
    "Platform",
    "PlatformError",
    "Program",
    "Projection",
    "QuantScheme",
    "Quantizer",
    "ReasoningFormat",
    "Replay",
    "Runtime",
    "Sampling",
    "Saved",
    "Sequences",
    "Settings",
    "SettingsError",
    "Setup",
    "Site",
    "Slot",
    "StateLayer",
    "States",
    "Step",
    "StepLimits",
    "TaggedArguments",
    "TensorSpec",
    "TensorStore",
    "Tilings",
    "TokenMasks",
    "TokenRange",
    "ToolFormat",
    "Transport",
    "Tuning",
    "Unavailable",
    "WeightScheme",
    "WholeStepRuntime",
    "Write",
    "hookimpl",
    "row_counts",
    "token_bucket",
]
