"""Kernels for ops, and the sites in a graph that they are asked to take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fuseplane.backend.platform import Device, Runtime
from fuseplane.backend.specs import TensorSpec

OP_NAMES: set[str] = set()  # each op adds its name when it is defined


@dataclass(frozen=True)
class Site:
    """One use of an op, described without tensors."""

    op: str
    args: Mapping[str, Any]  # every argument by name: a TensorSpec, a weight's description, or the value itself
    outputs: tuple[TensorSpec, ...]
    layer: int | None
    device: Device
    attention_backend: str  # the one that owns the cache
    linear_kernel: str | None  # the one that packed this site's LinearWeights, if one packed them all


def accept_all(*_: object) -> None:
    """The default for `declines`."""


@dataclass(frozen=True)
class Kernel:
    """Each site goes to the kernel with the highest priority that does not decline it, or else to the reference."""

    name: str
    op: str
    load: Callable[[Site, Runtime], Callable[..., Any]]  # the result is called like the op, with keywords
    declines: Callable[[Site], str | None] = accept_all  # the reason why not, or None to take the site
    priority: int = 0
    is_invariant: bool = False  # a token's results are the same bits, whatever else is in the step
