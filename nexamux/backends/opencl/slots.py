"""The way into pages: pinned staging → landing buffer → a kernel that moves the bytes on.

A copy queue may not write to a buffer that a running kernel has bound, as every kernel has the
arena's. So it fills landing buffers, and the compute queue empties them.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from nexamux.backends.opencl.arena import Arena, touched_buffer
from nexamux.backends.opencl.budget import ARENA_BUFFERS, UPLOAD_SLOTS, Budget
from nexamux.backends.opencl.kernels import Kernels
from nexamux.sizes import round_up


class Move(NamedTuple):
    """A launch of a kernel of place.cl."""

    kernel: str
    argument: bytes
    items: int


class Slot:
    def __init__(self, copy_queue: cl.CommandQueue, nbytes: int) -> None:
        self.landing = touched_buffer(copy_queue, nbytes)
        # Drivers pin such a buffer's memory, and copy from pinned memory without holding up the host.
        self.pinned = cl.Buffer(
            copy_queue.context, cl.mem_flags.READ_ONLY | cl.mem_flags.ALLOC_HOST_PTR, nbytes
        )
        # pyopencl's stubs leave out the event that comes with the array, and the mapping behind it.
        mapped: Any = cl.enqueue_map_buffer(
            copy_queue, self.pinned, cl.map_flags.WRITE, 0, (nbytes,), np.dtype(np.uint8)
        )
        self.staging: NDArray[np.uint8] = mapped[0]
        self.mapping: cl.MemoryMap = mapped[0].base
        self.copied: cl.Event | None = None  # kept, since dropping a host copy's event waits for it
        self.emptied: list[cl.Event] = []


class Slots:
    def __init__(self, queue: cl.CommandQueue, kernels: Kernels, arena: Arena, budget: Budget) -> None:
        self.budget = budget
        self._queue = queue
        self._copy_queue = cl.CommandQueue(queue.context)
        self._arena = arena
        self._group_size = kernels.group_size
        self._kernels = {name: kernels.shared(name) for name in ("place", "move_kv")}
        self._bound_buffers = -1
        self._ring = deque(Slot(self._copy_queue, budget.slot_bytes) for _ in range(UPLOAD_SLOTS))

    def take(self) -> Slot:
        """The next slot, once its staging may be written."""
        self._ring.rotate()
        slot = self._ring[0]
        copied, slot.copied = slot.copied, None
        if copied:
            copied.wait()
        return slot

    def send(self, slot: Slot, nbytes: int, moves: Sequence[Move]) -> None:
        """Lands the first `nbytes` of staging. Kernels queued after this returns see what the moves did."""
        self._bound_buffers = self._arena.bind(self._kernels.values(), self._bound_buffers)
        emptied, slot.emptied = slot.emptied, []
        slot.copied = cl.enqueue_copy(
            self._copy_queue, slot.landing, slot.staging[:nbytes], is_blocking=False, wait_for=emptied
        )
        # Each queue is flushed because the other is about to wait on its event.
        self._copy_queue.flush()
        for move in moves:
            kernel = self._kernels[move.kernel]
            kernel.set_arg(ARENA_BUFFERS + 1, slot.landing)
            kernel.set_arg(ARENA_BUFFERS + 2, move.argument)
            items, group = (round_up(move.items, self._group_size),), (self._group_size,)
            slot.emptied = [
                cl.enqueue_nd_range_kernel(self._queue, kernel, items, group, None, [slot.copied])
            ]
        self._queue.flush()

    def read(self, slot: Slot, offset: int, into: NDArray[np.uint8]) -> None:
        """Waits for what the moves left in the landing buffer."""
        cl.enqueue_copy(self._queue, into, slot.landing, src_offset=offset)

    def close(self) -> None:
        while self._ring:
            slot = self._ring.pop()
            with suppress(cl.Error):  # a lost device still gives its memory back
                slot.mapping.release(self._copy_queue).wait()
            slot.pinned.release()
            slot.landing.release()
