"""Rewrites of the traced graph, and the cells that turn them on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fuseplane.backend.kernels import accept_all


@dataclass(frozen=True)
class Fusion:
    """`before` and `after` are functions written in ops, with the same parameters and the same results.

    A parameter of `before` matches anything: a value, a weight or an attribute such as epsilon. Its last result is
    where matching starts. A value inside the match that is not a result must have no consumer outside it.
    """

    flag: str  # several rewrites may share one
    before: Callable[..., Any]
    after: Callable[..., Any]
    declines: Callable[..., str | None] = accept_all  # takes a mapping of the parameters, with specs for values


@dataclass(frozen=True)
class Cell:
    """An entry of the support matrix: on this device, the fusion applies wherever a kernel takes its result."""

    flag: str
