"""How many threads and how much memory this process may really use: the tightest of the machine and its cgroups."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Limits:
    root: Path = Path("/")  # holds proc and sys

    def threads(self) -> int:
        """One for each physical core that we may run on, within the CPU quota."""
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        topology = self.root / "sys/devices/system/cpu"
        cores = {_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
        counts = [len(cores)]
        for group in self._groups("cpu"):
            words = _read(group / "cpu.max").split() or [
                _read(group / f"cpu.cfs_{one}_us") for one in ("quota", "period")
            ]
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                # Rounded down: a thread that the quota throttles keeps all the others waiting.
                counts.append(math.floor(int(words[0]) / int(words[1])))
        return max(1, min(counts))

    def memory_bytes(self) -> int:
        """What is free now, counting file pages that the kernel can drop."""
        available = _field(self.root / "proc/meminfo", "MemAvailable:")
        sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if available is None else available * 1024]
        for group in self._groups("memory"):
            for limit_file, usage_file, prefix in (
                ("memory.max", "memory.current", ""),
                ("memory.high", "memory.current", ""),
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            ):
                if (limit := _read(group / limit_file)).isdecimal():
                    files = sum(
                        _field(group / "memory.stat", f"{prefix}{one}_file") or 0 for one in ("active", "inactive")
                    )
                    sizes.append(int(limit) - max(0, int(_read(group / usage_file) or 0) - files))
        return max(0, min(sizes))

    def processor_name(self) -> str:
        found = re.search(r"^model name\s*: (.+)$", _read(self.root / "proc/cpuinfo"), re.MULTILINE)
        return found[1] if found else os.uname().machine

    def _groups(self, controller: str) -> Iterator[Path]:
        """Our cgroup and each one above it, in versions 1 and 2. A container sees only the top of that path."""
        for line in _read(self.root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                # Version 1 mounts "cpu,cpuacct" under that name, or under each controller's, or both.
                for mount in {controllers, controller} if controllers else {""}:
                    yield from (self.root / "sys/fs/cgroup" / mount / folder for folder in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _field(path: Path, name: str) -> int | None:
    found = re.search(rf"^{name}\s+(\d+)", _read(path), re.MULTILINE)
    return int(found[1]) if found else None
