"""Several ranks: where a rank is, which part of a weight it holds, and how it reaches the other ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import torch

    from fuseplane.config import EngineSettings


@dataclass(frozen=True)
class Axis:
    """A device's position along one axis of the mesh."""

    rank: int = 0
    size: int = 1

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1


@dataclass(frozen=True)
class Placement:
    """A device's position in the mesh. `rank` and `size` are the tensor axis."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks on its host, of every stage and replica
    local_size: int = 1
    data: Axis = Axis()
    pipeline: Axis = Axis()
    expert: Axis = Axis()  # with expert parallelism: among the ranks of this stage, in every replica
    spans_hosts: bool = False  # whether the ranks of its tensor axis do

    @classmethod
    def of(cls, settings: EngineSettings, global_rank: int = 0, hosts: Sequence[str] = ()) -> Placement:
        """Ranks are numbered by replica, then by stage, then along the tensor axis. `hosts` names each one's."""
        size, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
        replicas = settings.data_parallel_size
        hosts = hosts or [""] * (replicas * stages * size)
        replica, within = divmod(global_rank, stages * size)
        stage, rank = divmod(within, size)
        return cls(
            rank,
            size,
            local_rank=hosts[:global_rank].count(hosts[global_rank]),
            local_size=hosts.count(hosts[global_rank]),
            data=Axis(replica, replicas),
            pipeline=Axis(stage, stages),
            expert=Axis(replica * size + rank, replicas * size) if settings.enable_expert_parallel else Axis(),
            spans_hosts=len(set(hosts[global_rank - rank :][:size])) > 1,
        )

    @property
    def num_sharing_replicas(self) -> int:
        """Of those that share its experts, its own included."""
        return self.data.size if self.expert.size > 1 else 1

    @property
    def global_rank(self) -> int:
        return (self.data.rank * self.pipeline.size + self.pipeline.rank) * self.size + self.rank

    @property
    def is_one_host(self) -> bool:
        """Whether one host has all the ranks of its tensor axis."""
        return self.local_size >= self.size and not self.spans_hosts


@dataclass(frozen=True)
class Communicator:
    backend: str = "gloo"  # torch.distributed's name for it
    resource: str = "CPU"  # Ray's name for what one rank occupies
    # The variables by which Ray shows a worker only its own device. Each rank gets those of its host's ranks.
    visibility_variables: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cut:
    """The part of a stored tensor that one rank holds, in the order in which the model wants its rows."""

    whole: tuple[int, ...]
    rows: range
    columns: range | None = None
    later_rows: tuple[range, ...] = ()  # these follow `rows`, where the tensor joins segments such as Q, K and V

    @property
    def num_rows(self) -> int:
        return len(self.rows) + sum(map(len, self.later_rows))

    @property
    def row_edges(self) -> tuple[int, ...]:
        """The stored rows at which the part begins, breaks off or resumes. These may split a block of scales."""
        runs = (self.rows, *self.later_rows)
        return (*(run.start for run in runs), *(run.stop for run in runs[:-1]))

    def of(self, whole: Any) -> torch.Tensor:
        """A copy, so that the whole can be freed."""
        import torch

        parts = [whole[run.start : run.stop] for run in (self.rows, *self.later_rows)]
        if self.columns:
            parts = [part[:, self.columns.start : self.columns.stop] for part in parts]
        return torch.cat(parts).contiguous()


Pending: TypeAlias = Callable[[], "torch.Tensor"]  # waits for a collective, and gives its result


class Group(ABC):
    """The ranks along one axis. All make the same calls in the same order, and no collective changes its argument."""

    pipeline: Group | None = None  # of a tensor axis, if there are several stages: this rank's peer in each
    # Likewise in each replica, if they share experts. Its `num_tokens` is the most in any one's step, or else 0.
    data: Group | None = None

    def __init__(self, placement: Placement | Axis) -> None:
        self.rank = placement.rank
        self.size = placement.size
        self.num_tokens = 0  # in the step that is running
        # Each tells how many collectives this rank has entered. When a step stalls, the rank that lags is at fault,
        # so a backend with collectives of its own adds a counter.
        self.counters: list[Callable[[], int]] = []

    @abstractmethod
    def all_reduce(self, x: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """[size, *x.shape]."""

    @abstractmethod
    def reduce_scatter(self, x: torch.Tensor) -> torch.Tensor:
        """This rank's entry of the sum of [size, ...]."""

    @abstractmethod
    def start_reduce(self, x: torch.Tensor, target: int) -> Pending:
        """Only the target's result is the sum."""

    @abstractmethod
    def start_broadcast(self, x: torch.Tensor, source: int) -> Pending:
        """On the other ranks, `x` gives only the shape and type."""

    @abstractmethod
    def share(self, value: str) -> str:
        """Rank 0's value, for setting up."""

    def all_to_all(
        self, x: torch.Tensor, sent: Sequence[int] | None = None, received: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Each rank gets its part of every rank's rows, in order. The parts are equal, or have so many rows."""
        raise NotImplementedError

    def send(self, x: torch.Tensor, target: int) -> None:
        """To the target's `receive`. Later work on the device may overwrite `x`."""
        raise NotImplementedError

    def receive(self, out: torch.Tensor, source: int) -> None:
        """Fill a contiguous tensor."""
        raise NotImplementedError
