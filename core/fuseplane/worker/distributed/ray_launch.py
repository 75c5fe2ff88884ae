"""Starting the workers on a Ray cluster. Ray places and ends them; steps travel on connections of our own."""

import os
import secrets
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from fuseplane.errors import EngineDeadError, SettingsError, brief
from fuseplane.worker.distributed.group import LOOPBACK
from fuseplane.worker.distributed.launch import Launch
from fuseplane.worker.distributed.worker import host_identity, serve

_PLACEMENT_SECONDS = 60


def _configured(connection: Any, timeout: float) -> Connection:
    """It sends without delay. On Linux it also fails, even while idle, once its peer's host stops answering."""
    with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":
            duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
            duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(1000 * timeout, (1 << 31) - 1)))
    return connection


class _Actor:
    def listen(self, engine_host: str, path: list[str], folder: str, key: bytes) -> tuple[Any, str, int]:
        """Returns where it listens, its node's address, and its process id."""
        address = import_module("ray").util.get_node_ip_address()
        # Left to itself, Gloo takes the address of the host's name, which is often a loopback one.
        for name, entries in import_module("psutil").net_if_addrs().items():  # Ray brings it
            if any(entry.address == address for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        sys.path += [entry for entry in path if entry not in sys.path]
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's is 1, and the backend divides a host's cores itself
        with suppress(OSError):
            os.chdir(folder)
        self._listener = Listener((LOOPBACK if host_identity() == engine_host else address, 0), authkey=key)
        return self._listener.address, address, os.getpid()

    def serve(self, timeout: float) -> None:
        with self._listener:
            connection = self._listener.accept()
        serve(_configured(connection, timeout))


class RayLaunch(Launch):
    def __init__(self, timeout: float) -> None:
        """`timeout` is the seconds for which a host may be out of reach."""
        super().__init__()
        self._timeout = timeout
        try:
            self._ray = import_module("ray")
        except ImportError:
            raise SettingsError(
                "distributed_executor_backend=ray needs Ray; install Fuseplane's `ray` extra, or `pip install ray`"
            ) from None
        self._actors: list[Any] = []
        self._group: Any = None
        self._is_ours = False  # whether this engine connected to Ray

    def start(self, size: int, resource: str) -> None:
        ray = self._ray
        if not ray.is_initialized():
            on_sigterm = signal.getsignal(signal.SIGTERM)
            try:
                ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level="ERROR")
            except ConnectionError as error:
                raise SettingsError(
                    f"no Ray cluster answers ({brief(error)}); run `ray start`, or set RAY_ADDRESS"
                ) from None
            self._is_ours = True
            if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's handler exits, and a server must first drain
                signal.signal(signal.SIGTERM, on_sigterm)
        if (total := ray.cluster_resources().get(resource, 0)) < size:
            raise SettingsError(f"the Ray cluster has {total:g} {resource} for {size} ranks; add nodes, or use fewer")
        self._group = ray.util.placement_group([{resource: 1}] * size, strategy="PACK")
        if not self._group.wait(_PLACEMENT_SECONDS):
            raise SettingsError(f"the Ray cluster has no {size} {resource} free; end its other jobs, or add nodes")

        strategy = import_module("ray.util.scheduling_strategies").PlacementGroupSchedulingStrategy
        keyword = {"CPU": "num_cpus", "GPU": "num_gpus"}.get(resource)
        needs = {"num_cpus": 0} | ({keyword: 1} if keyword else {"resources": {resource: 1}})
        actor = ray.remote(_Actor)
        for rank in range(size):
            options = actor.options(scheduling_strategy=strategy(self._group, rank), **needs)
            self._actors.append(options.remote())
        key, path = secrets.token_bytes(32), list(map(os.path.abspath, sys.path))
        listening = [one.listen.remote(host_identity(), path, os.getcwd(), key) for one in self._actors]  # noqa: PTH109
        for rank, one in enumerate(self._actors):
            try:
                address, node_address, pid = ray.get(listening[rank])
                one.serve.remote(self._timeout)
                self.connections.append(_configured(Client(address, authkey=key), self._timeout))
            except (ray.exceptions.RayError, OSError) as error:
                raise EngineDeadError(f"rank {rank} did not start on Ray:\n{error}") from None
            self.pids.append(pid)
            if rank == 0:
                self.outside_address = node_address

    def ending(self, rank: int) -> str:
        return "has exited, or its host is out of reach"

    def stop(self) -> None:
        ray = self._ray
        if ray.is_initialized():
            for actor in self._actors:
                ray.kill(actor)
            if self._group is not None:
                ray.util.remove_placement_group(self._group)
            if self._is_ours:
                ray.shutdown()
