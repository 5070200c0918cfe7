"""What a device's runners have in common. It is made for the first of them, and may go with the last."""

from concurrent.futures import Executor
from dataclasses import dataclass, field

import pyopencl as cl

from nexamux.backends.opencl.arena import Arena
from nexamux.backends.opencl.driver import Driver, abandon
from nexamux.backends.opencl.kernels import Kernels
from nexamux.backends.opencl.slots import Slots


@dataclass(slots=True)
class Shared:
    driver: Driver
    queue: cl.CommandQueue
    kernels: Kernels
    arena: Arena
    slots: Slots
    scratch: cl.Buffer
    stager: Executor | None  # None where there is no pinned tier
    integrated: bool
    runners: set[object] = field(default_factory=set)  # that are open
    scratch_user: object = None  # the runner whose page table and signs are in it

    def drop_events(self, copies: list[cl.Event]) -> None:
        """Empties a list of host copies' events without waiting for ever on a device that has hung."""
        if not self.driver.ended(copies):
            abandon(copies.copy())
        copies.clear()
