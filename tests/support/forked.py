"""A replica's engine in a process that was forked for it."""

from fuseplane.frontend import engine_server
from fuseplane.worker.distributed import runner
from fuseplane.worker.distributed.launch import Launch
from fuseplane.worker.distributed.replica import Lockstep


def serve_replica(size, connection, *others):
    """`others` lead to its `size` workers, and then come its lockstep's pipes, which have other numbers here."""
    launch, pipes = Launch(), [pipe.fileno() for pipe in others[size:]]
    launch.connections, launch.start = list(others[:size]), lambda *_: None
    runner.Launch = lambda: launch
    engine_server.Lockstep = lambda index, inbox, outboxes, wake: Lockstep(index, pipes[0], pipes[1:], wake)
    engine_server.serve(connection)
