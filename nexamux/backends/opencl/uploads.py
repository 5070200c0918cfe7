"""From a file to pages: file → pinned staging → landing buffer → tiles.

A copy queue may not write to a buffer that a running kernel has bound, as every kernel has the
arena's. So it fills landing buffers, and the compute queue moves their bytes on.
"""

import os
import struct
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from nexamux.backends.opencl.arena import Arena, Pages, touched_buffer
from nexamux.backends.opencl.budget import ARENA_BUFFERS, UPLOAD_SLOTS, Budget, round_up
from nexamux.backends.opencl.kernels import Kernels
from nexamux.backends.opencl.tiles import Tiled, blocks_of
from nexamux.errors import ModelError
from nexamux.weights.file import ModelFile

_PLACEMENT = struct.Struct("<Q8I")  # as in place.cl


def _table_bytes(tiled: Tiled, budget: Budget) -> int:
    """Room at the start of a slot for the tensor's pages, however it lies across them."""
    return 4 * (budget.pages_for(tiled.nbytes) + 1)


def rows_per_slot(tiled: Tiled, budget: Budget) -> int:
    return (budget.slot_bytes - _table_bytes(tiled, budget)) // tiled.tensor.row_bytes


class _Slot:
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
        self.placed: list[cl.Event] = []


class Uploader:
    def __init__(self, queue: cl.CommandQueue, kernels: Kernels, arena: Arena, budget: Budget) -> None:
        self._queue = queue
        self._copy_queue = cl.CommandQueue(queue.context)
        self._arena = arena
        self._budget = budget
        self._group_size = kernels.group_size
        self._place = kernels.shared("place")
        self._slots = deque(_Slot(self._copy_queue, budget.slot_bytes) for _ in range(UPLOAD_SLOTS))

    def upload(self, file: ModelFile, tiled: Tiled, unit_pages: Pages) -> None:
        """Kernels queued after this returns see the tensor."""
        tensor, blocks, budget = tiled.tensor, blocks_of(tiled.tensor.type), self._budget
        first_page, address = divmod(tiled.offset, budget.page_bytes)
        table = unit_pages[first_page : budget.pages_for(tiled.offset + tiled.nbytes)].view(np.uint8)
        shape = (tiled.tile_rows, tensor.row_bytes, tiled.row_blocks, blocks.nbytes, blocks.pieces_at)
        most_rows = rows_per_slot(tiled, budget)
        self._arena.bind(self._place)
        for first_row in range(0, tensor.rows, most_rows):
            rows = min(most_rows, tensor.rows - first_row)
            slot = self._next_slot()
            filled = slot.staging[: len(table) + rows * tensor.row_bytes]
            filled[: len(table)] = table
            _read_into(filled[len(table) :], file, tensor.offset + first_row * tensor.row_bytes)
            placement = _PLACEMENT.pack(address, len(table), first_row, rows, *shape)
            self._send(slot, filled, placement, rows * tiled.row_blocks)

    def close(self) -> None:
        while self._slots:
            slot = self._slots.pop()
            with suppress(cl.Error):  # a lost device still gives its memory back
                slot.mapping.release(self._copy_queue).wait()
            slot.pinned.release()
            slot.landing.release()

    def _next_slot(self) -> _Slot:
        self._slots.rotate()
        slot = self._slots[0]
        copied, slot.copied = slot.copied, None
        if copied:
            copied.wait()
        return slot

    def _send(self, slot: _Slot, filled: NDArray[np.uint8], placement: bytes, blocks: int) -> None:
        placed, slot.placed = slot.placed, []
        slot.copied = cl.enqueue_copy(
            self._copy_queue, slot.landing, filled, is_blocking=False, wait_for=placed
        )
        # Each queue is flushed because the other is about to wait on its event.
        self._copy_queue.flush()
        self._place.set_arg(ARENA_BUFFERS + 1, slot.landing)
        self._place.set_arg(ARENA_BUFFERS + 2, placement)
        items, group = (round_up(blocks, self._group_size),), (self._group_size,)
        slot.placed = [
            cl.enqueue_nd_range_kernel(self._queue, self._place, items, group, None, [slot.copied])
        ]
        self._queue.flush()


def _read_into(target: NDArray[np.uint8], file: ModelFile, offset: int) -> None:
    """Not through a mapping, where a file cut short would raise SIGBUS."""
    try:
        count = os.preadv(file.fd, [target.data], offset)
    except OSError as error:
        raise ModelError(f"The file can't be read: {error.strerror}.") from error
    if count != len(target):
        raise ModelError("The file changed while it was being read.")
