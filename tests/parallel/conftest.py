"""Workers are real processes. To spare each the import of torch, most tests fork them from a server that has it."""

import multiprocessing
import os
from functools import partial
from multiprocessing.connection import Connection

import pytest

from fuseplane.frontend import engine_process, engine_server, replicas
from fuseplane.frontend.supervisor import Supervisor
from fuseplane.worker.distributed import runner
from fuseplane.worker.distributed.launch import Launch
from fuseplane.worker.distributed.worker import serve
from support.forked import serve_replica

# The emulator needs the last two.
_PRELOADED = [engine_server.__name__, runner.__name__, "fuseplane_cpu.linear", "triton", "torch._dynamo"]


class ForkedLaunch(Launch):
    def start(self, size, resource):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self.processes = []
        for _ in range(size):
            ours, theirs = context.Pipe()
            self.processes.append(process := context.Process(target=serve, args=(theirs,), daemon=True))
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.pids.append(process.pid)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()


class ForkedReplica:
    """Stands for a `Child`. A forked process has no server to fork from, so it is given its workers."""

    def __init__(self, size, module, pipes):
        self.workers, context = ForkedLaunch(), multiprocessing.get_context("forkserver")
        self.workers.start(size, None)
        self.connection, theirs = context.Pipe()
        passed = [theirs, *self.workers.connections, *(Connection(os.dup(pipe)) for pipe in pipes)]
        self.process = context.Process(target=serve_replica, args=(size, *passed), daemon=True)
        self.process.start()
        for connection in passed:
            connection.close()
        self.pid, self.kill = self.process.pid, self.process.kill

    def ending(self, timeout):
        self.process.join(timeout)
        return "has exited"

    def wait(self):
        self.process.join()
        self.workers.stop()


@pytest.fixture
def forked_workers(monkeypatch):
    def supervisor(given, deliver):
        size = given.tensor_parallel_size * given.pipeline_parallel_size
        monkeypatch.setattr(engine_process, "start_service", partial(ForkedReplica, size))
        return Supervisor(given, deliver)

    monkeypatch.setattr(runner, "Launch", ForkedLaunch)
    monkeypatch.setattr(replicas, "Supervisor", supervisor)
