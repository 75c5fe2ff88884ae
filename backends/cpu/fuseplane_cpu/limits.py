"""How many threads and how much memory this process may really use: the tightest of the machine, cgroups and ulimit."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

from fuseplane_cpu import darwin

T = TypeVar("T")
# What the process will map and hardly touch: threads' stacks and heaps, and the end of the weights' last region.
_IDLE_MAPPINGS = 512 << 20


class Core(NamedTuple):
    node: int
    cpus: list[int]  # its hardware threads


@dataclass(frozen=True)
class Limits:
    root: Path = Path("/")  # holds proc and sys

    def threads(self) -> int:
        """One for each physical core that we may run on, within the CPU quota."""
        counts = [len(self.cores())]
        for group in self._groups("cpu"):
            words = _read(group / "cpu.max").split() or [
                _read(group / f"cpu.cfs_{one}_us") for one in ("quota", "period")
            ]
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                # Rounded down: a thread that the quota throttles keeps all the others waiting.
                counts.append(math.floor(int(words[0]) / int(words[1])))
        return max(1, min(counts))

    def cores(self) -> list[Core]:
        """Those that we may run on, in order of their NUMA nodes."""
        if not hasattr(os, "sched_getaffinity"):
            return [Core(0, [cpu]) for cpu in range(darwin.performance_cores() or os.cpu_count() or 1)]
        found: dict[str, Core] = {}
        for cpu in sorted(os.sched_getaffinity(0)):
            folder = self.root / f"sys/devices/system/cpu/cpu{cpu}"
            node = next((int(path.name[4:]) for path in folder.glob("node[0-9]*")), 0)
            siblings = _read(folder / "topology/thread_siblings_list") or f"only {cpu}"
            found.setdefault(siblings, Core(node, [])).cpus.append(cpu)
        return sorted(found.values())

    def cores_of_rank(self, rank: int, num_ranks: int) -> list[Core]:
        """Of the ranks on this host. Empty if there are more of them than cores, and all must take turns."""
        nodes = [list(cores) for _, cores in groupby(self.cores(), lambda core: core.node)]
        if num_ranks <= len(nodes):
            return [core for node in _part(nodes, rank, num_ranks) for core in node]
        # Several ranks on each node, and none across two.
        for index, node in enumerate(nodes):
            if rank in (ranks := _part(range(num_ranks), index, len(nodes))):
                return list(_part(node, ranks.index(rank), len(ranks))) if len(ranks) <= len(node) else []
        raise AssertionError(rank)

    def memory_bytes(self) -> int:
        """What is free now, counting file pages that the kernel can drop."""
        available = _field(self.root / "proc/meminfo", "MemAvailable:")
        sizes = [_available_without_proc() if available is None else available * 1024]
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
        for name, field in (("data size", "VmData:"), ("address space", "VmSize:")):  # `ulimit -d` and `ulimit -v`
            if (most := _field(self.root / "proc/self/limits", f"Max {name}")) is not None:
                sizes.append(most - 1024 * (_field(self.root / "proc/self/status", field) or 0) - _IDLE_MAPPINGS)
        return max(0, min(sizes))

    def processor_name(self) -> str:
        found = re.search(r"^model name\s*: (.+)$", _read(self.root / "proc/cpuinfo"), re.MULTILINE)
        return found[1] if found else darwin.processor_name() or os.uname().machine

    def _groups(self, controller: str) -> Iterator[Path]:
        """Our cgroup and each one above it, in versions 1 and 2. A container sees only the top of that path."""
        for line in _read(self.root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                # Version 1 mounts "cpu,cpuacct" under that name, or under each controller's, or both.
                for mount in {controllers, controller} if controllers else {""}:
                    yield from (self.root / "sys/fs/cgroup" / mount / folder for folder in (own, *own.parents))


def _available_without_proc() -> int:
    import psutil

    return psutil.virtual_memory().available


def _part(items: Sequence[T], index: int, count: int) -> Sequence[T]:
    return items[len(items) * index // count : len(items) * (index + 1) // count]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _field(path: Path, name: str) -> int | None:
    found = re.search(rf"^{name}\s+(\d+)", _read(path), re.MULTILINE)
    return int(found[1]) if found else None
