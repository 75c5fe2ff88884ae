"""Zeroed memory on huge pages, which the system commits only as it is touched."""

import contextlib
import mmap
import sys

import torch

_HUGE_PAGE = 2 << 20
_REGION = 256 << 20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def reserve(num_bytes: int) -> torch.Tensor:
    """Bytes that go back to the system when the last view of them is dropped."""
    region = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + num_bytes]


class Arena:
    """Packs many weights into few regions, so that little of any huge page is wasted."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, num_bytes: int) -> torch.Tensor:
        size = -(-num_bytes // 64) * 64
        if size > len(self._rest):
            self._rest = reserve(max(size, _REGION))
        taken, self._rest = self._rest[:num_bytes], self._rest[size:]
        return taken
