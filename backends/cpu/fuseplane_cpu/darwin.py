"""What macOS tells through sysctl, where Linux has /proc, /sys and the auxiliary vector."""

import ctypes
import sys

_FEATURES = {"neon_bf16": ("DotProd", "I8MM", "BF16"), "neon_dotprod": ("DotProd",)}


def is_macos() -> bool:
    return sys.platform == "darwin"


def runnable_arm_isas() -> list[str]:
    """The fastest last. Apple's cores multiply bfloat16 more slowly than float32, and gain nothing from i8mm."""
    return [isa for isa, names in _FEATURES.items() if all(_number(f"hw.optional.arm.FEAT_{one}") for one in names)]


def performance_cores() -> int:
    """0 on another system. A thread on an efficiency core would hold up the others at each barrier."""
    return _number("hw.perflevel0.physicalcpu") or _number("hw.physicalcpu")


def processor_name() -> str:
    return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)


def _sysctl(name: str) -> bytes:
    """Empty where there is no such name."""
    if is_macos():
        value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
        if not ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)):
            return value.raw[: size.value]
    return b""
