"""Which LoRA adapter is in each of the device's slots, and the requests that wait for one."""

from collections.abc import Iterable
from pathlib import Path

from fuseplane.engine.generation import RequestState
from fuseplane.engine.messages import LoraFile
from fuseplane.engine.scheduler import Batch
from fuseplane.engine.sequence import Sequence
from fuseplane.errors import RequestError
from fuseplane.worker.messages import StepData


class LoraSlots:
    """A request goes to the scheduler once its adapter has a slot, which stays its own until it ends.

    Nobody starves. For each adapter that waits, one slot takes no later requests, and so comes free. When an adapter
    gets a slot, all the requests that wait for it start.
    """

    def __init__(self, count: int) -> None:
        self.waiting: dict[int, tuple[LoraFile, RequestState]] = {}  # by number, in the order of their arrival
        self.has_changed = False  # a request has come or gone since `admit`
        self._slots: dict[LoraFile | int, int] = {slot: slot for slot in range(count)}  # the longest loaded first
        self._loads: dict[int, bytes] = {}

    def enter(self, lora: LoraFile, state: RequestState) -> bool:
        """Whether the request may start now. If not, `admit` gives it later."""
        if not self.waiting and lora in self._slots:
            state.lora_slot = self._slots[lora]
            return True
        self.waiting[state.request.number], self.has_changed = (lora, state), True
        return False

    def leave(self, number: int) -> None:
        """A request has ended, or one of its completions has."""
        self.waiting.pop(number, None)
        self.has_changed = True

    def admit(self, scheduled: Iterable[Sequence]) -> list[tuple[RequestState, RequestError | None]]:
        """The requests that wait no longer, given those that run or are queued. Any with an error has failed."""
        if not (self.waiting and self.has_changed):
            return []
        self.has_changed, busy = False, {sequence.lora_slot for sequence in scheduled}
        loaded: dict[LoraFile, RequestError | None] = {}
        unserved: set[LoraFile] = set()
        draining: set[int] = set()
        admitted = []
        for lora, state in sorted(self.waiting.values(), key=lambda one: one[1].request.priority):
            if lora not in self._slots and lora not in loaded and lora not in unserved:
                if (idle := next((one for one, slot in self._slots.items() if slot not in busy), None)) is not None:
                    loaded[lora] = self._load(lora, idle)
                else:
                    unserved.add(lora)
                    draining.update(list(self._slots.values())[: len(unserved)])
            state.lora_slot = self._slots.get(lora, -1)
            if lora in loaded or not (lora in unserved or state.lora_slot in draining):
                busy.add(state.lora_slot)
                admitted.append((state, loaded.get(lora)))
                del self.waiting[state.request.number]
        return admitted

    def add_to(self, data: StepData, batch: Batch) -> StepData:
        """The step, with each row's slot, and with the adapters that have been given one since the last."""
        slots: list[int] = []
        for chunk in batch.chunks:
            slots += [chunk.sequence.lora_slot] * (chunk.end - chunk.start)
        data.columns.update(lora_slots=slots, logit_lora_slots=[slots[row] for row in data.columns["logit_rows"]])
        loads, self._loads = self._loads, {}
        return data._replace(loras=tuple(loads.items()))

    def _load(self, lora: LoraFile, in_place_of: LoraFile | int) -> RequestError | None:
        try:
            self._loads[self._slots[in_place_of]] = Path(lora.path).read_bytes()
        except OSError as error:
            return RequestError(f"the copy of the adapter {lora.name} cannot be read ({error.strerror}); load it again")
        self._slots[lora] = self._slots.pop(in_place_of)
        return None
