"""The record of the checks that each kernel has passed. Tests write it, and an edit to a kernel's source voids it."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from fuseplane.backend import Device
from fuseplane_gpu.triton_kernels import MODULES

PLANNED, INTERPRETED, COMPILED = "planned", "interpreted", "compiled"
FOLDER = Path(__file__).parent
_RECORD = "evidence.json"
_IMPORT = re.compile(rf"^from {re.escape(__package__)}\.?(\S*) import (\w*)", re.MULTILINE)


def level(kernel: str | None, variant: str, device: Device, folder: Path = FOLDER) -> str:
    entry = _valid_entries(folder).get(kernel or "", {})
    if _case(INTERPRETED, variant, device) not in entry.get(INTERPRETED, ()):
        return PLANNED
    return COMPILED if _case(COMPILED, variant, device) in entry.get(COMPILED, ()) else INTERPRETED


def write(passed: Mapping[str, Iterable[tuple[str, str, Device]]], folder: Path = FOLDER) -> None:
    """Replace the record. Each level has the kernels that passed, with the variant and the device."""
    cases: dict[str, dict[str, set[str]]] = {}
    for name, checks in passed.items():
        for kernel, variant, device in checks:
            cases.setdefault(kernel, {}).setdefault(name, set()).add(_case(name, variant, device))
    record = {
        kernel: {"source": source_digest(kernel, folder)} | {name: sorted(found) for name, found in levels.items()}
        for kernel, levels in sorted(cases.items())
    }
    (folder / _RECORD).write_text(json.dumps(record, indent=1) + "\n")
    _valid_entries.cache_clear()


def source_digest(kernel: str, folder: Path = FOLDER) -> str:
    """Of the module that launches it, and all that this imports from the package, directly or not."""
    sources, waiting = dict[str, str](), [MODULES[kernel]]
    while waiting:
        if (module := waiting.pop()) not in sources:
            sources[module] = (folder / f"{module.replace('.', '/')}.py").read_text()
            waiting += [inner or name for inner, name in _IMPORT.findall(sources[module])]
    return sha256(json.dumps(sources, sort_keys=True).encode()).hexdigest()[:16]


def _case(name: str, variant: str, device: Device) -> str:
    """What the interpreter runs differs between cards only in the FP8 type."""
    if name == COMPILED:
        return f"{variant} {device.architecture}"
    return f"{variant} {device.fp8}" if variant.startswith("fp8") else variant


@cache
def _valid_entries(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / _RECORD).read_text())
        return {
            kernel: entry
            for kernel, entry in record.items()
            if kernel in MODULES and entry["source"] == source_digest(kernel, folder)
        }
    except (OSError, ValueError):  # no record, or no sources to hold it to: nothing is claimed
        return {}
