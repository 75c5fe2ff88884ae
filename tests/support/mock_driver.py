"""Triton's real launcher on `libcuda.c`, a driver that runs nothing. What arrives there is held to the kernel's PTX."""

import ctypes
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import pytest
import torch
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

_FIRST_DEVICE_ADDRESS = 1 << 60  # above any of the host's
_PARAM_TYPES = {"u32": ctypes.c_int32, "u64": ctypes.c_int64, "f32": ctypes.c_float}
_REGISTERS = 1 << 16  # of a block
_OnLaunch = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), ctypes.c_uint, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p)
)


@dataclass(frozen=True)
class Pointer:
    """All that Triton asks of a tensor."""

    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


@cache
def has_no_driver() -> bool:
    """A process cannot hold the mock beside a real one."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return True
    return False


@cache
def _built() -> tuple[TemporaryDirectory[str], ctypes.CDLL]:
    if not has_no_driver():
        pytest.skip("this machine has a real CUDA driver")
    folder, source = TemporaryDirectory(prefix="fuseplane-"), Path(__file__).with_name("libcuda.c")
    path = Path(folder.name, "libcuda.so.1")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}", f"-I{nvidia.include_dirs[0]}"]
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    return folder, ctypes.CDLL(path)  # once it is loaded, whoever asks for that name gets it


@contextmanager
def mock_driver() -> Iterator[ctypes.CDLL]:
    """Inside, Triton finds the mock, which lies in a folder of its own with no `libcuda.so`."""
    folder, library = _built()
    with patch.multiple(nvidia, libcuda_dirs=lambda: [folder.name], library_dirs=lambda: [folder.name]):
        yield library


class Launcher:
    def __init__(self, library: ctypes.CDLL, shared_bytes: int) -> None:
        self._library = library
        self._allocations = count()
        ctypes.c_int.in_dll(library, "shared_limit").value = shared_bytes
        ctypes.c_uint64.in_dll(library, "first_device_address").value = _FIRST_DEVICE_ADDRESS

    def with_addresses(self, value: Any) -> Any:
        """Each tensor that is not the host's gets an address of its own, aligned as on a GPU."""
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.with_addresses, value))
        if not isinstance(value, torch.Tensor) or value.device.type == "cpu":
            return value
        start = _FIRST_DEVICE_ADDRESS + (next(self._allocations) << 40)
        return Pointer(value.dtype, start + value.storage_offset() * value.itemsize)

    @contextmanager
    def expecting(
        self, kernel: JITFunction, compiled: CompiledKernel, registers: int, grid: tuple[int, ...], args: Any
    ) -> Iterator[None]:
        """The launch inside must reach the driver with this grid and these arguments, as the PTX declares them."""
        entry = compiled.asm["ptx"].partition(".entry")[2].partition("{")[0]
        types = [_PARAM_TYPES[name] for name in re.findall(r"\.param \.(\w+)", entry)]
        arrived = []

        @_OnLaunch
        def on_launch(sizes: Any, threads: int, shared_bytes: int, params: Any) -> None:
            values = [kind.from_address(params[index]).value for index, kind in enumerate(types)]
            arrived.append((tuple(sizes[:3]), threads, shared_bytes, values))

        ctypes.c_void_p.in_dll(self._library, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
        passed = [(param, arg) for param, arg in zip(kernel.params, args, strict=True) if not param.is_constexpr]
        values = [value for param, arg in passed for value in _flattened(arg, not param.do_not_specialize)]
        values += [0, 0]  # Triton's scratch buffers, which need an allocator that we do not set
        assert len(values) == len(types), entry
        threads = int(re.findall(r"\.reqntid (\d+)", entry)[0])
        assert threads * registers <= _REGISTERS
        yield
        expected = ((*grid, 1, 1)[:3], threads, compiled.metadata.shared, values)
        assert arrived == ([expected] if prod(grid) else []), kernel.__name__


def _flattened(value: Any, drops_ones: bool) -> Iterator[int | float]:
    if isinstance(value, tuple):
        for one in value:
            yield from _flattened(one, drops_ones)
    elif isinstance(value, float):
        yield ctypes.c_float(value).value
    elif isinstance(value, int):
        yield from () if value == 1 and drops_ones else (value,)  # Triton compiles a 1 into the kernel
    elif value is not None:
        yield value.data_ptr()
