"""The process in which checks run, so that a crash or a ruined device costs one check and not the rest."""

import faulthandler
import gc
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from fuseplane.backend import Placement
from fuseplane.errors import EngineDeadError, brief
from fuseplane.testing.outcome import Check, NeedsTwoRanks, Result, Skipped, Unreached
from fuseplane.testing.progress import reporter
from fuseplane.testing.subject import Subject
from fuseplane.testing.suite import all_checks
from fuseplane.testing.trials import smallest
from fuseplane.worker.distributed.child import join_parent
from fuseplane.worker.distributed.group import LOOPBACK, join_groups
from fuseplane.worker.harness import Failed

# The first item of each message to the parent.
TRYING, PROGRESS, DONE, PORT = "trying", "progress", "done", "port"


def run_check(name: str, check: Check, last_input: Callable[[], str] = str) -> Result | None:
    """None if it must start again on two ranks."""
    try:
        return Result(name, "passed", details=check())
    except NeedsTwoRanks:
        return None
    except Skipped as error:
        return Result(name, "skipped", str(error))
    except Unreached as error:
        return Result(name, "unreached", str(error))
    except Failed as error:
        return Result(name, "failed", f"{error}{_place(error.__cause__)}")
    except Exception as error:
        where = f"\n{smallest(last_input())}" if last_input() else ""
        # A rank's traceback ends with the cause.
        cause = f"{brief(error)} {str(error).splitlines()[-1]}" if isinstance(error, EngineDeadError) else brief(error)
        return Result(name, "failed", f"it raised {type(error).__name__}: {cause}{where}{_place(error)}")


def _place(error: BaseException | None) -> str:
    frames = traceback.extract_tb(error.__traceback__)[-3:] if error else []
    return "".join(f"\nraised from {Path(*Path(one.filename).parts[-3:])}:{one.lineno}" for one in reversed(frames))


def _versions() -> dict[str, str]:
    """Of each package that the checks have loaded."""
    outside = (name for name in list(sys.modules) if name.isidentifier() and name not in sys.stdlib_module_names)
    found = {name: getattr(sys.modules[name], "__dict__", {}).get("__version__") for name in outside if name[0] != "_"}
    if lazy := sys.modules.get("transformers"):
        found["transformers"] = lazy.__version__
    return {name: str(version) for name, version in found.items() if isinstance(version, str)}


def _join(subject: Subject, rank: int, connection: Connection, send: Callable[..., None]) -> None:
    listener = None if rank else socket.create_server((LOOPBACK, 0))
    if listener:
        send(PORT, listener.getsockname()[1])
    address, subject.placement = (LOOPBACK, connection.recv()), Placement(rank, 2, rank, 2)
    with subject.runtime():
        subject.group = join_groups(subject.placement, subject.target.communicator().backend, address, listener)


def serve(connection: Connection, scratch: Path) -> None:
    faulthandler.enable()
    settings, rank = connection.recv()
    pid, lock = os.getpid(), threading.RLock()

    def send(*message: object) -> None:
        if os.getpid() == pid:  # and not in a compiler's forked worker
            with lock:
                connection.send(message)

    progress = reporter(partial(send, PROGRESS))
    progress()
    subject, tried = Subject(settings, scratch), [""]
    checks = all_checks(subject)
    gc.freeze()  # closing an engine collects garbage, which would walk all of PyTorch each time

    def trying(description: str) -> None:
        tried[0] = description
        send(TRYING, description)

    subject.trying, subject.progress = trying, progress
    while True:
        name, tried[0] = connection.recv(), ""
        send(PROGRESS)
        if rank is not None and subject.group is None:
            _join(subject, rank, connection, send)
        send(DONE, run_check(name, checks[name], lambda: tried[0]), _versions())


if __name__ == "__main__":
    try:
        serve(join_parent(), Path(sys.argv[3]))
    except (EOFError, BrokenPipeError):
        os._exit(0)
