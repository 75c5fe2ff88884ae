"""Zeroed memory on huge pages, which the system commits only as it is touched."""

import contextlib
import mmap
import sys

import torch

from fuseplane.backend import SettingsError

_HUGE_PAGE = 2 << 20
_REGION = 256 << 20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def reserve(num_bytes: int) -> torch.Tensor:
    """Bytes that go back to the system when the last view of them is dropped."""
    try:
        region = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except OSError as error:
        raise SettingsError(
            f"the system refused to map {num_bytes / (1 << 20):,.0f} MiB ({error.strerror}); raise its limit "
            "(ulimit -d, ulimit -v or vm.overcommit_memory), or take a smaller cache (kv_cache_memory_bytes) or model"
        ) from None
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + num_bytes]


class Arena:
    """Packs many weights into few regions, so that little of any huge page is wasted."""

    def __init__(self) -> None:
        self._rest = self._from_last = torch.empty(0, dtype=torch.uint8)

    def take(self, num_bytes: int) -> torch.Tensor:
        size = -(-num_bytes // 64) * 64
        if size > len(self._rest):
            self._rest = reserve(max(size, _REGION))
        self._from_last, self._rest = self._rest, self._rest[size:]
        return self._from_last[:num_bytes]

    def shorten_last(self, num_bytes: int) -> torch.Tensor:
        """The start of what was last taken. The rest must be untouched, for it is given out again."""
        self._rest = self._from_last
        return self.take(num_bytes)
