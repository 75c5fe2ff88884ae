"""Data parallelism: several engines, each in a process of its own, which together have `Engine`'s methods."""

from dataclasses import dataclass
from queue import SimpleQueue

from fuseplane import ops
from fuseplane.backend import Placement
from fuseplane.compiler.trace import trace
from fuseplane.config import EngineSettings
from fuseplane.engine.messages import EngineInfo, NewRequest, Update
from fuseplane.engine.stats import EngineStats
from fuseplane.errors import ReplicaDeadError
from fuseplane.frontend.engine_process import EngineProcess
from fuseplane.frontend.routing import Router
from fuseplane.frontend.supervisor import Delivery, Supervisor
from fuseplane.graph import calls_of
from fuseplane.loading.description import ModelDescription


@dataclass(slots=True)
class _Route:
    request: NewRequest
    unfinished: set[int]  # its completions
    process: EngineProcess | None = None  # None while no replica is alive
    # It has given nothing yet, and has not been moved before. One that kills its replica must not go on to kill all.
    may_move: bool = True


class Replicas:
    info: EngineInfo

    def __init__(self, given: EngineSettings, model: ModelDescription) -> None:
        if given.enable_expert_parallel and not calls_of(trace(model, Placement.of(given)), ops.dispatch):
            given = given.model_copy(update={"enable_expert_parallel": False})  # for nothing ties them together
        self._deliveries: SimpleQueue[Delivery] = SimpleQueue()
        self.supervisor = Supervisor(given, self._deliveries.put)
        self.close = self.supervisor.close
        self._live: dict[int, EngineProcess] = {}  # as of the supervisor's `_version`
        self._version = 0

    def start(self, platform: str) -> None:
        self.supervisor.start(platform)
        self.info = self.supervisor.info
        self._num_blocks = min(stats.num_blocks for stats in self.supervisor.stats())
        self.reset()

    def add(self, request: NewRequest) -> None:
        self._follow_supervisor()
        self._routes[request.number] = route = _Route(request, set(range(request.params.n)))
        self._send(route)

    def stop(self, number: int, completion: int) -> None:
        if (route := self._routes.get(number)) and route.process:
            route.process.stop(number, completion)
            self._finish(route, completion)

    def abort(self, number: int) -> None:
        if (route := self._routes.pop(number, None)) and route.process:
            route.process.abort(number)
            if route.unfinished:
                self._release(route)

    def reset(self) -> None:
        settings = self.info.settings
        num_blocks = self._num_blocks if settings.enable_prefix_caching else 0
        self._router = Router(settings.data_parallel_size, settings.block_size, num_blocks, settings.max_num_seqs)
        self._routes: dict[int, _Route] = {}  # of the requests that are unfinished, or keep their blocks
        self._failed: list[Update] = []  # for the next step to give
        self._live, self._version = {}, -1
        for process in filter(None, self.supervisor.live):
            process.reset()

    def clear_prefix_cache(self) -> None:
        self._follow_supervisor()
        for index, process in self._live.items():
            process.clear_prefix_cache()
            self._router.forget(index)

    def step(self) -> list[Update]:
        """Waits for any replica's next updates, and gives all that have come."""
        self.check_health()
        deliveries, routes, given = self._deliveries, self._routes, []
        for _ in range(max(deliveries.qsize(), not self._failed)):
            process, updates = deliveries.get()
            for update in updates:
                if (route := routes.get(update.number)) and route.process is process:
                    route.may_move = False
                    given.append(update)
                    if update.finish_reason:
                        self._finish(route, update.completion)
        self._follow_supervisor()
        failed, self._failed = self._failed, []
        return given + failed

    def wake(self) -> None:
        self._deliveries.put((None, []))

    def check_health(self) -> None:
        """Raises only if no replica is left, and none can be started."""
        if self.supervisor.failure:
            raise self.supervisor.failure

    def stats(self) -> EngineStats:
        return sum(self.supervisor.stats(), EngineStats())

    def _send(self, route: _Route) -> None:
        """A beam follows its parent's blocks. If those are lost, it computes its prompt like any other request."""
        request = route.request
        parent = None if request.parent is None else self._routes.get(request.parent)
        if parent is None:
            request.parent = None
        if self._live:
            wanted = parent.request.replica if parent else request.replica
            candidates = [wanted] if wanted is not None and wanted in self._live else list(self._live)
            request.replica = self._router.assign(request, candidates)
            route.process = self._live[request.replica]
            route.process.add(request)

    def _finish(self, route: _Route, completion: int) -> None:
        if completion in route.unfinished:
            route.unfinished.remove(completion)
            if not route.unfinished:
                self._release(route)
                if not route.request.keeps_blocks:
                    del self._routes[route.request.number]

    def _release(self, route: _Route) -> None:
        assert route.request.replica is not None
        self._router.release(route.request, route.request.replica)

    def _follow_supervisor(self) -> None:
        """Deal with the requests of replicas that have died, and with those that were waiting for one to start."""
        if self._version == (version := self.supervisor.version):
            return
        before, self._version = self._live, version
        self._live = {index: process for index, process in enumerate(self.supervisor.live) if process}
        dead = {process: index for index, process in before.items() if process is not self._live.get(index)}
        for index in dead.values():
            self._router.forget(index)
        for number, route in list(self._routes.items()):  # a parent comes before its beams
            if route.process in dead:
                if route.unfinished:
                    self._release(route)
                if not route.may_move:
                    error = ReplicaDeadError(f"{self.supervisor.causes[dead[route.process]]}; send the request again")
                    self._failed += [Update(number, index, [], "error", error) for index in sorted(route.unfinished)]
                    del self._routes[number]
                    continue
                route.process, route.request.replica, route.may_move = None, None, False
            if route.process is None:
                self._send(route)
