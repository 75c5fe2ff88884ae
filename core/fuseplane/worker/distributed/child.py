"""A module that runs in a process of its own, with a connection to it."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, NoReturn

# A service manager sends these to every process of the service. A child leaves it to its parent to act on them.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Child:
    def __init__(
        self,
        module: str,
        *args: str,
        defaults: Mapping[str, str] | None = None,
        log: IO[bytes] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        """The module's first argument is its connection's descriptor. `defaults` fill in its environment."""
        # A new interpreter, unlike multiprocessing's, never imports the user's script. The path gives it our plugins.
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), *args],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno(), *descriptors],
                env={**(defaults or {}), **os.environ, "PYTHONPATH": path},
                start_new_session=True,  # so that the terminal's Ctrl-C does not reach it
            )
        self.pid, self.connection = self._process.pid, Connection(ours.detach())

    def ending(self, timeout: float) -> str:
        """How it came to its end, once its connection has closed."""
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(timeout)
            return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return "has exited"

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)  # with any compiler that it has started

    def wait(self) -> None:
        self._process.wait()


def start_service(module: str, descriptors: Sequence[int] = ()) -> Child:
    """A child whose module calls `join_parent`. It inherits a signal mask, which shields it until then."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        return Child(module, str(os.getpid()), descriptors=descriptors)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def join_parent() -> Connection:
    """This process then outlasts the stop signals, so that a server can drain, and exits when its parent does."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # a handler, unlike SIG_IGN, does not pass to compilers that it starts
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    threading.Thread(target=_exit_with, args=(int(sys.argv[2]),), daemon=True).start()
    return Connection(int(sys.argv[1]))


def _exit_with(parent: int) -> NoReturn:
    """The parent's end of the connection stays open after its death if a child that it has forked lives on."""
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)
