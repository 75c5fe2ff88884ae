"""What one data-parallel replica knows of the others."""

import os
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

from fuseplane.errors import EngineDeadError

_ANNOUNCEMENT = struct.Struct("iii")  # the replica, its step's tokens or else 0 as it leaves, and whether it decodes


class Lockstep:
    """Replicas that share experts run every step together, and at one size. Their engines agree on it through pipes.

    No engine waits for a device here, so steps can still be scheduled ahead.
    """

    def __init__(self, index: int, inbox: int, outboxes: Sequence[int], wake: Callable[[], None]) -> None:
        """`outboxes` lead to each replica's inbox. `wake` is called, from a thread, when another announces a step."""
        self._index = index
        self._outboxes = {other: outbox for other, outbox in enumerate(outboxes) if other != index}
        self._announced: dict[int, SimpleQueue[tuple[int, int]]] = {other: SimpleQueue() for other in self._outboxes}
        Thread(target=self._listen, args=(inbox, wake), daemon=True).start()

    @property
    def is_awaited(self) -> bool:
        return not all(queue.empty() for queue in self._announced.values())

    def agree(self, num_tokens: int, is_decode: bool) -> tuple[int, bool]:
        """Waits for each replica's next step. Gives the most tokens of any, and whether all of them only decode."""
        self._announce(num_tokens, is_decode)
        counts, decodes = zip(*(queue.get() for queue in self._announced.values()), strict=True)
        if not all(counts):
            raise EngineDeadError("the engine is dead, because a replica that shares its experts has been closed")
        return max(num_tokens, *counts), is_decode and all(decodes)

    def leave(self) -> None:
        self._announce(0, False)

    def _announce(self, num_tokens: int, is_decode: bool) -> None:
        message = _ANNOUNCEMENT.pack(self._index, num_tokens, is_decode)
        for outbox in self._outboxes.values():
            with suppress(BrokenPipeError):  # the front end knows why, and ends this replica too
                os.write(outbox, message)

    def _listen(self, inbox: int, wake: Callable[[], None]) -> None:
        while data := os.read(inbox, _ANNOUNCEMENT.size << 8):  # a pipe never splits so short a write
            for other, num_tokens, is_decode in _ANNOUNCEMENT.iter_unpack(data):
                self._announced[other].put((num_tokens, is_decode))
            wake()


class Replica(NamedTuple):
    rank: int  # on the data axis
    # While it starts: gives every replica's value under a name, in order. One that starts again gets the old values.
    meet: Callable[[str, Any], list[Any]]
    lockstep: Lockstep | None


ALONE = Replica(0, lambda name, value: [value], None)
