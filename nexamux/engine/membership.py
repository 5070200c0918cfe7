"""Devices that fail, and nodes that come and go, while sequences run. Pure.

A reply outlives its node: it is parked, and has its KV rebuilt from its tokens wherever its model goes.
"""

import logging
from math import inf
from typing import Generic
from weakref import WeakKeyDictionary

from nexamux.backends.device import Device
from nexamux.backends.probe import Speed
from nexamux.engine.faults import attend_to_fault
from nexamux.engine.flights import Flights
from nexamux.engine.placer import Placer
from nexamux.engine.router import Router
from nexamux.engine.scheduler import S, Scheduler
from nexamux.errors import DeviceError
from nexamux.memory.memory import Memory
from nexamux.memory.pager import Pager

log = logging.getLogger(__name__)

WAIT_SECONDS = 30.0  # after a node is lost, for which sequences that fit nowhere wait for another
MOST_LOSSES = 4  # of nodes under one sequence, which may be what brings them down


class Membership(Generic[S]):
    def __init__(
        self,
        memory: Memory,
        scheduler: Scheduler[S],
        placer: Placer[S],
        router: Router[S],
        flights: Flights[S],
    ) -> None:
        self._memory = memory
        self._scheduler = scheduler
        self._placer = placer
        self._router = router
        self._flights = flights
        self._losses: WeakKeyDictionary[S, int] = WeakKeyDictionary()
        self._lost_at: dict[Pager, float] = {}  # those that are waited for, oldest first

    @property
    def expects_nodes(self) -> bool:
        return bool(self._lost_at)

    def join(self, device: Device, speed: Speed) -> None:
        self._memory.add(device, speed)
        log.info("%s is in use.", device.name)
        self._lost_at = {pager: at for pager, at in self._lost_at.items() if pager in self._memory.pagers}
        self._stop_counting_the_lost()
        self._router.note_devices()
        self._placer.park_all()

    def leave(self, device: Device, reason: str) -> None:
        """`attend` does the rest."""
        for pager in self._memory.pagers:
            if pager.device is device and not pager.lost:
                pager.fault = DeviceError(reason)

    def attend(self, pager: Pager, now: float) -> list[tuple[S, DeviceError]]:
        """To a device's fault. Returns the sequences that must fail."""
        for model in list(self._flights.by_model):
            if any(part.pager is pager for part in model.parts):
                self._flights.abandon(model)
        was_lost = pager.lost
        begun = attend_to_fault(pager, self._memory, self._scheduler, self._placer, now)
        if was_lost or not pager.remote:
            return [(sequence, DeviceError(pager.notice)) for sequence in begun]
        self._lost_at[pager] = now
        self._router.note_devices()
        for sequence in begun:
            self._losses[sequence] = self._losses.get(sequence, 0) + 1
        error = DeviceError(f"{MOST_LOSSES} nodes were lost while they ran this request. {pager.notice}")
        return [(sequence, error) for sequence in begun if self._losses[sequence] >= MOST_LOSSES]

    def sweep(self, now: float) -> float:
        """Ends the waits that are over. Returns the seconds until the next is."""
        for pager, lost_at in list(self._lost_at.items()):
            if now < lost_at + WAIT_SECONDS:
                return lost_at + WAIT_SECONDS - now
            del self._lost_at[pager]
            self._stop_counting_the_lost()
            self._placer.park_all()
        return inf

    def _stop_counting_the_lost(self) -> None:
        """With no node at all they still count, so that a request hears of that and not of a small budget."""
        memory = self._memory
        if memory.usable:
            memory.awaited = {at: pager for at, pager in memory.awaited.items() if pager in self._lost_at}
