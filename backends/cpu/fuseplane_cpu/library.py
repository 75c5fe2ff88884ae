"""Finding and opening the compiled kernels."""

import ctypes
from pathlib import Path

from fuseplane_cpu import darwin
from fuseplane_cpu.build import ISA_FLAGS, library_name, source_digest

FOLDER = Path(__file__).parent


class LibraryError(Exception):
    pass


def open_library(isa: str) -> ctypes.CDLL:
    path = FOLDER / library_name(isa)
    if not path.exists():
        raise LibraryError(f"the {isa} kernels were not built")
    try:
        library = ctypes.CDLL(str(path))
        library.source_digest.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise LibraryError(f"the {isa} kernels do not load ({error})") from None
    if library.source_digest().decode() != source_digest():
        raise LibraryError(f"the {isa} kernels were built from other sources")
    return library


def runnable_isas() -> list[str]:
    """Those that this processor can run, the fastest last."""
    can_run = open_library("portable").can_run
    return [isa for isa in ISA_FLAGS if can_run(isa.encode())] + darwin.runnable_arm_isas()
