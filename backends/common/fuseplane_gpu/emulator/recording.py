"""Recording host work as a card records a graph."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def launch(function: Function) -> Function:
    """Marks a stand-in's function as one kernel: it may read tensors, and a graph freezes its arguments."""
    return function
