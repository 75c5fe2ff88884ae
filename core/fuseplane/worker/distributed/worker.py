"""A rank's process. It answers the engine's calls in order, and exits when their connection closes."""

import os
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

import torch

from fuseplane.backend import Communicator, Group, Placement
from fuseplane.compiler.lower import LoweringReport
from fuseplane.config import EngineSettings
from fuseplane.errors import FuseplaneError
from fuseplane.loading.description import describe_model
from fuseplane.plugins import Plugins
from fuseplane.worker.distributed.child import join_parent
from fuseplane.worker.distributed.group import join_groups
from fuseplane.worker.drafting_rank import new_rank
from fuseplane.worker.memory import MemoryPlan
from fuseplane.worker.stage import own_step

HEARTBEAT_SECONDS = 0.25
# The first item of each message to the engine.
DONE, HEARTBEAT, REFUSED, FAILED = "done", "heartbeat", "refused", "failed"


def host_identity() -> str:
    """Equal for two processes that share a loopback interface and can see each other."""
    marks = [socket.gethostname()]
    with suppress(OSError):
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text().strip()]
        marks += [str(Path(f"/proc/self/ns/{kind}").readlink()) for kind in ("net", "pid")]
    return " ".join(marks)


class Worker:
    """Its methods are the calls that the engine makes, in this order."""

    def __init__(self) -> None:
        self.group: Group | None = None
        self._listener: socket.socket | None = None
        # By ticket. Two steps are in flight at most, and each makes up to four calls.
        self._pending: deque[tuple[int, Iterator[Any]]] = deque(maxlen=8)

    def introduce(self, names: Sequence[str]) -> tuple[str, dict[str, str], dict[str, str]]:
        """Its host, its backends, and those of these environment variables that are set."""
        self._plugins = Plugins()
        variables = {name: os.environ[name] for name in names if name in os.environ}
        return host_identity(), self._plugins.fingerprint(), variables

    def listen(self, host: str) -> int:
        self._listener = socket.create_server((host, 0))
        return int(self._listener.getsockname()[1])

    def prepare(
        self,
        settings: EngineSettings,
        platform: str,
        placement: Placement,
        address: tuple[str, int],
        communicator: Communicator,
        environment: dict[str, str],
    ) -> MemoryPlan:
        os.environ.update(environment)  # before anything touches a device
        device = self._plugins.choose_device(
            platform, settings.additional_config, settings.without, bool(settings.emulate)
        )
        if settings.emulate:
            torch.set_num_threads(max(1, torch.get_num_threads() // placement.local_size))
        model = describe_model(settings, self._plugins)
        self._rank = new_rank(settings, model, self._plugins, replace(device, placement=placement))
        with self._rank.runtime.active():
            self.group = join_groups(placement, communicator.backend, address, self._listener)
        return self._rank.plan_memory(self.group)

    def load(self, memory: MemoryPlan) -> LoweringReport:
        self._runner = self._rank.load(memory, self._rank.open_weights(), self.group)
        return self._rank.lowering.report

    def start(self, ticket: int, method: str, *args: Any) -> list[Any] | None:
        """Call the runner. None if the device is still at work: `finish` then waits for the results."""
        results = getattr(self._runner, method)(*args)
        if isinstance(results, list):
            return results
        self._pending.append((ticket, results))
        return None

    def finish(self, ticket: int) -> list[Any]:
        return list(dict(self._pending)[ticket])

    def run(self, method: str, *args: Any) -> list[Any]:
        """Call a pipeline stage's runner, and wait for its results."""
        if method == "execute":
            args = (own_step(self._rank.plan, *args),)
        return list(getattr(self._runner, method)(*args))


def serve(connection: Connection) -> NoReturn:
    worker, lock, busy = Worker(), threading.Lock(), threading.Event()
    calls: SimpleQueue[tuple[str, tuple[Any, ...]]] = SimpleQueue()

    def send(*message: Any) -> None:
        try:
            with lock:
                connection.send(message)
        except OSError:
            os._exit(1)

    def heartbeat() -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            if busy.is_set():
                send(HEARTBEAT, sum(count() for count in worker.group.counters) if worker.group else 0)

    def read() -> None:
        """The engine can then send a step while the one before it runs."""
        try:
            while True:
                calls.put(connection.recv())
        except (EOFError, OSError):
            os._exit(0)
        except Exception:
            send(FAILED, traceback.format_exc())

    for target in (heartbeat, read):
        threading.Thread(target=target, daemon=True).start()
    while True:
        method, args = calls.get()
        busy.set()
        try:
            reply = DONE, getattr(worker, method)(*args)
        except FuseplaneError as error:
            reply = REFUSED, error
        except Exception:
            reply = FAILED, traceback.format_exc()
        busy.clear()
        send(*reply)


if __name__ == "__main__":
    serve(join_parent())
