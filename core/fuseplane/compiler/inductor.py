"""Compiling one piece ahead of time, for any number of rows, into a package that holds its machine code."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from fuseplane.backend import Device, Inductor, TensorSpec, row_counts
from fuseplane.errors import brief

SHORT_STEP = 256  # tokens; a longer step is mostly prompts
_HOST_HINT, _DECODE_HINT, _PROMPT_HINT = 61, 8, 2048  # on the host, it only guides which loops get threads
_LEAST_BOUND = 1 << 14  # the usual values of max_num_batched_tokens then share their compiled pieces
_OPTIONS = {
    "emulate_precision_casts": True,  # round where the references do
    "cpp.dynamic_threads": True,
    "split_reductions": False,  # for a few wide rows it would spend several launches on one norm
    "aot_inductor.compile_wrapper_opt_level": "O0",  # the wrapper only allocates and calls, and is slow to optimise
}


class CompileError(Exception):
    """Its text is the cause, and the remedy if one is known."""

    def __init__(self, message: str, is_general: bool = False) -> None:
        super().__init__(message)
        self.is_general = is_general  # no other piece will compile either


@dataclass(frozen=True)
class Sizing:
    """The steps that a piece is compiled for. The result takes any number of rows up to the bound."""

    hint: int  # the tokens for which Inductor chooses its tiles
    bound: int | None  # without one, Inductor takes 32-bit offsets wherever they reach as far as the hint needs


def sizings(device: Device, tokens: tuple[int, int], max_tokens: int) -> list[Sizing]:
    """For steps in this range: one for those up to `SHORT_STEP`, and one for the longer, where it has both."""
    if device.has_host_tensors:
        return [Sizing(_HOST_HINT, None)]
    bound = max(_LEAST_BOUND, 1 << max_tokens.bit_length())
    hints = [_DECODE_HINT] * (tokens[0] <= SHORT_STEP) + [_PROMPT_HINT] * (tokens[1] > SHORT_STEP)
    return [Sizing(hint, bound) for hint in hints]


def compile_package(
    function: Callable[..., tuple[Tensor, ...]],
    activations: Sequence[TensorSpec],
    weights: Sequence[Tensor],
    device: Device,
    compiler: Inductor,
    sizing: Sizing,
) -> bytes:
    """`function` takes the activations and then the weights, all contiguous."""
    from torch._inductor.cpp_builder import get_cpp_compiler  # seconds of imports, which a warm start never pays

    class Module(torch.nn.Module):
        def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
            return function(*tensors)

    counts = row_counts(sizing.hint, min(sizing.hint - 2, 59), 2)  # all differ, or export would take them for one
    examples = [
        *(torch.zeros(spec.shape(counts), dtype=spec.dtype, device=device.torch_device) for spec in activations),
        *(weight.clone(memory_format=torch.contiguous_format) for weight in weights),
    ]
    try:
        get_cpp_compiler()
        rows = {name: torch.export.Dim(name, max=sizing.bound) for name in counts}
        shapes = [*({0: rows[spec.rows]} for spec in activations), *(None for _ in weights)]
        with TemporaryDirectory(prefix="fuseplane-") as folder, warnings.catch_warnings(action="ignore"):
            path = Path(folder, "piece.pt2")
            exported = torch.export.export(Module(), (examples,), dynamic_shapes=(shapes,))
            options = {**_OPTIONS, **compiler.options}
            with compiler.environment():
                torch._inductor.aoti_compile_and_package(exported, package_path=str(path), inductor_configs=options)
            return path.read_bytes()
    except Exception as error:
        raise _explained(error, device) from error


def _explained(error: Exception, device: Device) -> CompileError:
    from torch._inductor.exc import CppCompileError, InvalidCxxCompiler

    if isinstance(error, InvalidCxxCompiler):
        return CompileError("Inductor finds no C++ compiler; install one and name it in CXX", is_general=True)
    cause = getattr(error, "inner_exception", error)
    if not isinstance(cause, CppCompileError):
        return CompileError(f"Inductor failed ({brief(error)})")
    line = next((line for line in cause.output.splitlines() if re.search("error|cannot find", line)), brief(cause))
    # For a device the C++ is only a wrapper, so what it lacks is a header or a library, which every piece needs.
    return CompileError(f"Inductor's C++ does not build ({line.strip()})", is_general=not device.has_host_tensors)
