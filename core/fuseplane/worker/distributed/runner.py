"""The runner of an engine with several ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

from fuseplane.backend import Device, Placement
from fuseplane.compiler.plan import Plan
from fuseplane.config import EngineSettings
from fuseplane.errors import PlatformError
from fuseplane.outputs import Logprobs
from fuseplane.plugins import Plugins
from fuseplane.worker.distributed.group import LOOPBACK
from fuseplane.worker.distributed.launch import Launch
from fuseplane.worker.distributed.ray_launch import RayLaunch
from fuseplane.worker.distributed.replica import Replica
from fuseplane.worker.distributed.workers import Workers
from fuseplane.worker.memory import MemoryPlan, common_plan
from fuseplane.worker.messages import OtherTokens, Results, StepData


class ParallelRunner:
    def __init__(self, plan: Plan, given: EngineSettings, plugins: Plugins, device: Device, replica: Replica) -> None:
        """The ranks get only what the user has `given`: each works out the rest for its own device."""
        settings = plan.settings
        self._timeout = settings.worker_timeout
        self._tickets, self._lockstep = count(), replica.lockstep
        self._ranks = range(settings.pipeline_parallel_size * settings.tensor_parallel_size)
        self._last_stage = self._ranks[-settings.tensor_parallel_size :]  # it samples, and has any drafter
        communicator = plan.target.communicator()
        launch = RayLaunch(self._timeout) if settings.distributed_executor_backend == "ray" else Launch()
        self.workers = Workers(launch, settings.tensor_parallel_size)
        try:
            launch.start(len(self._ranks), communicator.resource)
            replicas = replica.meet("ranks", self._call_all("introduce", communicator.visibility_variables))
            hosts, backends, variables = zip(*chain(*replicas), strict=True)
            own = slice(replica.rank * len(self._ranks), (replica.rank + 1) * len(self._ranks))
            _require_same(plugins.fingerprint(), backends[own])
            self.placements = [Placement.of(settings, own.start + rank, hosts) for rank in self._ranks]
            visible = visible_together(hosts, variables)[own]
            if replica.lockstep:  # then all ranks meet at the first replica's store
                self.rendezvous = replica.meet("store", None if replica.rank else self._listen(launch, hosts))[0]
            else:
                self.rendezvous = self._listen(launch, hosts[own])
            plans: list[MemoryPlan] = self.workers.call(
                "prepare",
                {
                    rank: (given, device.platform, placement, self.rendezvous, communicator, visible[rank])
                    for rank, placement in enumerate(self.placements)
                },
            )
            self.memory = common_plan(plans)
            reports = self._call_all("load", self.memory)
            failures = {piece: reason for report in reports for piece, reason in report.failures.items()}
            self.lowering = replace(reports[0], failures=failures)
        except BaseException:
            self.close()
            raise

    def execute(self, data: StepData) -> Results[int]:
        if self._lockstep:
            num_tokens, num_seqs = len(data.columns["token_ids"]), len(data.columns["context_lens"])
            data = data._replace(lockstep=self._lockstep.agree(num_tokens, num_tokens == num_seqs))
        return self._start("execute", self._ranks, data)

    def draft(self, steps: Sequence[StepData]) -> list[list[int]]:
        return list(self._start("draft", self._last_stage, steps))

    def resample(self, columns: Mapping[str, Any], num_rows: int) -> Results[int]:
        return self._start("resample", self._ranks, columns, num_rows)

    def score(self, rows: Sequence[int], tokens: Sequence[int], others: Sequence[OtherTokens]) -> Results[Logprobs]:
        return self._start("score", self._last_stage[:1], rows, tokens, others)

    def read(self, name: str, rows: Sequence[int]) -> Results[Any]:
        return self._start("read", self._last_stage[:1], name, rows)

    def check_health(self) -> None:
        self.workers.check()

    def close(self) -> None:
        self.workers.close()

    def _listen(self, launch: Launch, hosts: Sequence[str]) -> tuple[str, int]:
        host = LOOPBACK if len(set(hosts)) == 1 else launch.outside_address
        return host, self.workers.call("listen", {0: (host,)})[0]

    def _call_all(self, method: str, *args: Any) -> list[Any]:
        return self.workers.call(method, dict.fromkeys(self._ranks, args))

    def _start(self, method: str, ranks: Sequence[int], *args: Any) -> Results[Any]:
        """Call a method of these ranks' runners. The results of the last stage's first rank stand for all."""
        if self._last_stage != self._ranks:  # the engine goes on to its next batch, while this one passes the stages
            wait = self.workers.submit("run", dict.fromkeys(ranks, (method, *args)), self._timeout)
            return _later(wait, ranks.index(self._last_stage[0]))
        ticket = next(self._tickets)
        finish = partial(self.workers.call, "finish", dict.fromkeys(ranks, (ticket,)), self._timeout)
        results = self.workers.call("start", dict.fromkeys(ranks, (ticket, method, *args)), self._timeout)[0]
        return _later(finish, 0) if results is None else results


def _later(wait: Callable[[], list[Any]], index: int) -> Iterator[Any]:
    yield from wait()[index]


def _require_same(ours: dict[str, str], backends: Sequence[dict[str, str]]) -> None:
    for rank, theirs in enumerate(backends):
        if different := ours.items() ^ theirs.items():
            name, _ = min(different)
            raise PlatformError(f"rank {rank} differs in the backend {name}; install the same version on every host")


def visible_together(hosts: Sequence[str], own: Sequence[dict[str, str]]) -> list[dict[str, str]]:
    """Each rank's variables, listing the devices of all its host's ranks.

    Ray shows a worker only its own device, so all would be device 0, and none could map another's memory.
    """

    def joined(host: str, name: str) -> str:
        lists = (theirs.get(name, "") for other, theirs in zip(hosts, own, strict=True) if other == host)
        return ",".join(dict.fromkeys(device for one in lists for device in one.split(",") if device))

    return [{name: joined(host, name) for name in names} for host, names in zip(hosts, own, strict=True)]
