"""Collectives on torch.distributed.

A rank's tensor axis is its default process group, which vendors' libraries take for granted. Each other axis is a
process group that stands alone.
"""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _new_process_group_helper

from fuseplane.backend import Axis, Group, Pending, Placement

LOOPBACK = "127.0.0.1"
# The engine's process notices a stalled rank long before this, and ends them all. Ranks may load at different speeds.
_TIMEOUT = timedelta(hours=6)


def join_groups(placement: Placement, backend: str, address: tuple[str, int], listener: socket.socket | None) -> Group:
    """One rank passes the socket that listens at `address`. Left to itself, the store would listen everywhere."""
    if address[0] == LOOPBACK:
        os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    descriptor = listener.detach() if listener else None
    store = dist.TCPStore(  # type: ignore[attr-defined]
        *address, is_master=bool(listener), timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=descriptor
    )
    replica, stage, rank = placement.data.rank, placement.pipeline.rank, placement.rank
    group = TorchGroup(Axis(rank, placement.size), backend, store, f"tensor {replica} {stage}", is_default=True)
    if placement.pipeline.size > 1:
        group.pipeline = TorchGroup(placement.pipeline, backend, store, f"pipeline {replica} {rank}")
    if placement.num_sharing_replicas > 1:
        group.data = TorchGroup(placement.data, backend, store, f"data {stage} {rank}")
        group.counters += group.data.counters
    return group


class TorchGroup(Group):
    def __init__(self, axis: Axis, backend: str, store: Any, name: str, is_default: bool = False) -> None:
        """Its members are the ranks that give the same `name`."""
        super().__init__(axis)
        self._store = dist.PrefixStore(name, store)  # type: ignore[attr-defined]
        self._backend, self._name, self._is_default = backend, name, is_default
        self._entered = self._shared = 0
        self.counters.append(lambda: self._entered)

    def all_reduce(self, x: Tensor) -> Tensor:
        total = _addend(x)
        dist.all_reduce(total, group=self._enter())
        return total.to(x.dtype)

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        if x.numel():
            dist.all_gather(list(out.view(torch.uint8)), x.contiguous().view(torch.uint8), group=self._enter())
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        parts = _addend(x)
        total = torch.empty_like(parts[0])
        dist.reduce_scatter(total, list(parts), group=self._enter())
        return total.to(x.dtype)

    def start_reduce(self, x: Tensor, target: int) -> Pending:
        total = _addend(x)
        return _pending(dist.reduce(total, group=self._enter(), async_op=True, group_dst=target), total, x.dtype)

    def start_broadcast(self, x: Tensor, source: int) -> Pending:
        if not x.numel():
            return lambda: x
        out = x.contiguous() if source == self.rank else x.new_empty(x.shape)
        work = dist.broadcast(out.view(torch.uint8), group=self._enter(), async_op=True, group_src=source)
        return _pending(work, out, x.dtype)

    def all_to_all(self, x: Tensor, sent: Sequence[int] | None = None, received: Sequence[int] | None = None) -> Tensor:
        out = x.new_empty(sum(received) if received else len(x), *x.shape[1:])
        ours, theirs = x.contiguous().view(torch.uint8), out.view(torch.uint8)
        dist.all_to_all_single(theirs, ours, received, sent, group=self._enter())
        return out

    def send(self, x: Tensor, target: int) -> None:
        self._enter().send([x.contiguous().view(torch.uint8)], target, 0).wait()

    def receive(self, out: Tensor, source: int) -> None:
        self._enter().recv([out.view(torch.uint8)], source, 0).wait()

    def share(self, value: str) -> str:
        self._shared += 1
        if self.rank == 0:
            self._store.set(f"shared {self._shared}", value)
        return self._store.get(f"shared {self._shared}").decode()

    def _enter(self) -> Any:
        self._entered += 1
        return self._process_group

    @cached_property
    def _process_group(self) -> Any:
        """It starts when first needed: its threads wake even when idle, and some plans use none."""
        backend, store, name = dist.Backend(self._backend), self._store, cast(Any, self._name)
        if not self._is_default:  # `new_group` makes only parts of the default group
            return _new_process_group_helper(self.size, self.rank, [], backend, store, name, timeout=_TIMEOUT)[0]
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=_TIMEOUT)
        return dist.group.WORLD


def _addend(x: Tensor) -> Tensor:
    """A copy to sum into. In host memory it is float32, so that the sum is rounded once."""
    return x.to(torch.float32 if x.is_cpu else x.dtype, copy=True, memory_format=torch.contiguous_format)


def _pending(work: Any, result: Tensor, dtype: torch.dtype) -> Pending:
    def wait() -> Tensor:
        work.wait()
        return result.to(dtype)

    return wait
