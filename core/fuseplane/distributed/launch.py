"""Starting the workers on this machine."""

import os
import signal
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from multiprocessing.connection import Connection


class Launch(ABC):
    """Worker processes, and a connection to each."""

    def __init__(self) -> None:
        self.connections: list[Connection] = []
        self.pids: list[int] = []

    @abstractmethod
    def start(self, size: int, resource: str) -> None:
        """Whatever it has started when it fails, `stop` ends."""

    @abstractmethod
    def stop(self) -> None:
        """End every process, even one that is stopped or hung."""

    def outside_address(self) -> str:
        """Where other hosts reach rank 0."""
        raise NotImplementedError

    def ending(self, rank: int) -> str:
        """How a process whose connection has closed came to its end."""
        return "has exited"


class LocalLaunch(Launch):
    def __init__(self) -> None:
        super().__init__()
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, size: int, resource: str) -> None:
        # A new interpreter, unlike multiprocessing's, never imports the user's script. The path gives it our plugins.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)}  # noqa: PTH100
        for _ in range(size):
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", "fuseplane.distributed.worker", str(theirs.fileno())]
                # In a session of its own, the terminal's Ctrl-C does not reach it.
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                    start_new_session=True,
                )
            self._processes.append(process)
            self.pids.append(process.pid)
            self.connections.append(Connection(ours.detach()))

    def stop(self) -> None:
        for process in self._processes:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it has started
        for process in self._processes:
            process.wait()

    def ending(self, rank: int) -> str:
        with suppress(subprocess.TimeoutExpired):
            status = self._processes[rank].wait(1)
            return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return super().ending(rank)
