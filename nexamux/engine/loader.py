"""Pages models in before they are asked for: a slice at a time between steps, never waiting for a node."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import cast

from nexamux.backends.remote import RemoteDevice
from nexamux.engine.faults import no_room
from nexamux.engine.flights import Flights
from nexamux.engine.generation import Generation
from nexamux.engine.model import served
from nexamux.engine.placer import Placer
from nexamux.engine.residency import Residency
from nexamux.errors import DeviceFullError, NexaMuxError
from nexamux.memory.memory import Memory
from nexamux.memory.pager import Pager
from nexamux.memory.spread import Spread

_SLICE_SECONDS = 0.05


@dataclass(eq=False)
class Load:
    model: Spread  # or a replica
    paged_bytes: int = 0
    done: Future[None] = field(default_factory=Future)
    sent: dict[Pager, Future[None]] = field(default_factory=dict)  # that nodes are still paging in
    sent_at: float = 0.0


class Loader:
    def __init__(
        self,
        memory: Memory,
        placer: Placer[Generation],
        residency: Residency,
        flights: Flights[Generation],
        selected: Callable[[Spread, Pager | None], AbstractContextManager[None]],
    ) -> None:
        """Inside `selected`, room is made for a model, and its failures, or a node's, are dealt with."""
        self._memory = memory
        self._placer = placer
        self._residency = residency
        self._flights = flights
        self._selected = selected
        self.loads: list[Load] = []

    @property
    def models(self) -> set[Spread]:
        return {load.model for load in self.loads}

    def advance(self) -> bool:
        """Takes one slice of the oldest load that need not wait. Returns whether there was one."""
        load = next(filter(self._can_go_on, self.loads), None)
        if not load:
            return False
        try:
            if self._go_on(load):
                self.loads.remove(load)
                load.done.set_result(None)
        except DeviceFullError:
            pass
        except NexaMuxError as error:
            if not (load.sent and load.model.stranded):
                self.loads.remove(load)
                load.done.set_exception(error)
            load.sent, load.paged_bytes = {}, 0
        return True

    def _can_go_on(self, load: Load) -> bool:
        if load.sent:
            return all(future.done() for future in load.sent.values())
        return not (load.model.fetching and _is_wanted(load.model)) or self._flights.is_fetched(load.model)

    def _go_on(self, load: Load) -> bool:
        """Returns whether the load is over."""
        model, user_model = load.model, served(load.model)
        if not _is_wanted(model):
            return True
        if load.sent and not model.stranded:
            for pager, future in load.sent.items():
                with self._selected(model, pager), pager:
                    future.result()
            if load.paged_bytes:
                self._memory.history.add_seconds(model.name, time.monotonic() - load.sent_at)
            return True
        if model.warming and model.stranded:
            return True  # another is made if it is still needed
        load.sent = {}
        user_model.check_room(1, 1 if user_model.pooling else 2)
        if not model.warming:
            self._residency.cancel_unload(user_model)
            self._placer.place_idle(model, time.monotonic())
        if model.stranded:
            raise no_room(self._memory, model)
        if any(part.pager.busy_kv_bytes > part.kv_room_beside_pins for part in model.parts):
            return True
        if not self._flights.is_fetched(model):
            return False
        before = model.paged_in_bytes
        with self._selected(model, None):
            finished = self._memory.preload(model, _SLICE_SECONDS)
        self._residency.touch(user_model, time.monotonic())
        load.paged_bytes += model.paged_in_bytes - before
        # Running requests may keep taking its room.
        if not (finished or load.paged_bytes >= model.weight_bytes):
            return False
        load.sent_at = time.monotonic()
        for pager in (part.pager for part in model.parts if part.pager.remote):
            if sent := cast(RemoteDevice, pager.device).flush():
                load.sent[pager] = self._flights.watch(sent)
        return not load.sent


def _is_wanted(copy: Spread) -> bool:
    """A replica may be dropped while it waits."""
    return copy in copy.origin.copies
