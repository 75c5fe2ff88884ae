"""What an op is: a PyTorch reference, and a rule for the shapes of its results.

Ops are not registered with `torch.library`, because meta tensors import SymPy, which adds a second to every start.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, get_args, get_origin, get_type_hints

from torch import Tensor

from fuseplane.backend import Group, KVCache, PackedLinear, Sampling, Sequences, States, TensorSpec
from fuseplane.backend.kernels import OP_NAMES

ShapeRule = Callable[..., TensorSpec | tuple[TensorSpec, ...]]


class Symbol(ABC):
    """Stands for a tensor while a model or a fusion's pattern is traced."""

    @abstractmethod
    def emit(self, op: Op, args: dict[str, Any]) -> Any:
        """Record a call of `op`, and return the symbols for its results."""

    def __add__(self, other: Symbol) -> Any:
        return add(self, other)


class Op:
    """Called on tensors, an op runs its reference. Called on symbols, it is recorded with every argument named."""

    name: str
    reference: Callable[..., Any]

    def __init__(
        self,
        reference: Callable[..., Any],
        shape: ShapeRule,
        *,
        fused: bool,
        view: bool,
        commutative: bool,
        opaque: bool = False,
    ) -> None:
        self.name = self.__name__ = reference.__name__
        self.__doc__ = reference.__doc__
        self.reference = reference
        self.shape = shape
        self.is_fused = fused
        self.is_view = view
        self.is_commutative = commutative
        self.is_opaque = opaque
        self._signature = inspect.signature(reference)
        OP_NAMES.add(self.name)

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return get_type_hints(self.reference)

    @cached_property
    def is_plain(self) -> bool:
        """It is arithmetic on tensors alone, so `custom_ops` governs it and a compiler can take it."""
        opaque = any(
            hint in (Group, KVCache, PackedLinear, Sampling, Sequences, States) for hint in self._hints.values()
        )
        return not (opaque or self.is_opaque or self.is_fused or self.is_view)

    @cached_property
    def num_results(self) -> int | None:
        """The length of the tuple that it returns, where its annotation fixes one."""
        returns = self._hints.get("return")
        return len(get_args(returns)) if get_origin(returns) is tuple and ... not in get_args(returns) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        symbol = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, Symbol)), None)
        if symbol is None:
            return self.reference(*args, **kwargs)
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return symbol.emit(self, dict(bound.arguments))

    def __repr__(self) -> str:
        return self.name


def op(
    shape: ShapeRule, *, fused: bool = False, view: bool = False, commutative: bool = False, opaque: bool = False
) -> Callable[[Callable[..., Any]], Op]:
    """Make an op from its reference, which leaves its tensor arguments unchanged.

    `shape` gets the arguments as keywords, with descriptions in place of tensors and weights.
    A `fused` op's reference composes other ops, and a fusion introduces it only where a kernel takes it.
    A `view` returns parts of its input's rows. A `commutative` op's two arguments match in either order.
    An `opaque` op runs a model's own PyTorch code, which can be neither compiled nor captured on a device.
    """
    return lambda reference: Op(reference, shape, fused=fused, view=view, commutative=commutative, opaque=opaque)


@op(shape=lambda x, y: x, commutative=True)
def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y
