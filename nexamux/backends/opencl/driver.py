"""Getting memory from a driver that has other users, and letting go of one that may be lost."""

import ctypes
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from nexamux.backends.opencl.gauges import free_memory
from nexamux.sizes import MIB

PATIENCE_SECONDS = 15.0  # for work that must end before its memory can go

_SPARED_BYTES = 64 * MIB  # of what is free, for the driver's own needs
_TRIAL_BYTES = 32 * MIB
_MOST_FILLED_BYTES = 1024 * MIB  # NVIDIA's driver hangs on a fill of 2 GiB (inducer/pyopencl#395)
_HOST_LOCATION_NV = 1

log = logging.getLogger(__name__)


def touched_buffer(queue: cl.CommandQueue, nbytes: int) -> cl.Buffer:
    """A card's buffer is allocated whole at first use, so a lack of memory is made to show here."""
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)
    try:
        cl.enqueue_fill_buffer(queue, buffer, bytes(4), 0, min(nbytes // 4 * 4, _MOST_FILLED_BYTES)).wait()
    except cl.Error:
        buffer.release()
        raise
    return buffer


def host_buffer(context: cl.Context, nbytes: int) -> cl.Buffer:
    return cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.ALLOC_HOST_PTR, nbytes)


def nvidia_host_buffer(context: cl.Context, nbytes: int) -> cl.Buffer:
    """From cl_nv_create_buffer, which pyopencl doesn't wrap: a buffer that lies in host memory alone."""
    pointer, flags = ctypes.c_void_p, ctypes.c_uint64
    find = ctypes.CDLL(inspect.getfile(cl.Platform)).clGetExtensionFunctionAddressForPlatform
    find.restype, find.argtypes = pointer, [pointer, ctypes.c_char_p]
    if address := find(context.devices[0].platform.int_ptr, b"clCreateBufferNV"):
        create = ctypes.CFUNCTYPE(pointer, pointer, flags, flags, ctypes.c_size_t, pointer, pointer)(address)
        if made := create(context.int_ptr, cl.mem_flags.READ_ONLY, _HOST_LOCATION_NV, nbytes, None, None):
            return cl.Buffer.from_int_ptr(made, retain=False)  # type: ignore[return-value]
    raise cl.MemoryError("clCreateBufferNV failed")


def abandon(held: object) -> None:
    """Never frees it, even at exit: on a device that has hung, its destructor would wait for ever."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))


class Pinned:
    """Host memory that the device copies from by itself, without holding up the host."""

    def __init__(self, queue: cl.CommandQueue, buffer: cl.Buffer) -> None:
        self._buffer = buffer
        self.copies: list[cl.Event] = []  # kept, since dropping a host copy's event waits for it
        try:
            # pyopencl's stubs leave out the event that comes with the array, and the mapping behind it.
            mapped: Any = cl.enqueue_map_buffer(
                queue, buffer, cl.map_flags.WRITE_INVALIDATE_REGION, 0, (buffer.size,), np.dtype(np.uint8)
            )
        except cl.Error:
            buffer.release()
            raise
        self.array: NDArray[np.uint8] = mapped[0]
        self._mapping: cl.MemoryMap = mapped[0].base

    def wait(self) -> None:
        """Until it may be written."""
        if self.copies:
            self.copies[-1].wait()
            self.copies.clear()

    def unmap(self) -> list[cl.Event]:
        self.array = np.empty(0, np.uint8)
        unmapped = []
        with suppress(cl.Error):
            unmapped.append(self._mapping.release())
        with suppress(cl.Error):
            self._buffer.release()
        return unmapped


class Driver:
    def __init__(self, queue: cl.CommandQueue, spares_memory: bool = True) -> None:
        self.queue = queue
        self._spares_memory = spares_memory
        self.copy_queue = cl.CommandQueue(queue.context)
        self.hung = False
        self._memory_queue = cl.CommandQueue(queue.context)  # so that new memory never waits for compute
        self._host_buffer: Callable[[cl.Context, int], cl.Buffer] = host_buffer

    @property
    def pinning(self) -> str:
        return "CL_MEM_ALLOC_HOST_PTR" if self._host_buffer is host_buffer else "clCreateBufferNV"

    def room(self, wanted_bytes: int) -> int:
        """How much of this is worth asking for. Some drivers never refuse, and swap instead."""
        free = free_memory(self.queue.device)
        spared = _SPARED_BYTES * self._spares_memory
        return wanted_bytes if free is None else min(wanted_bytes, max(free - spared, 0))

    def buffer(self, nbytes: int) -> cl.Buffer | None:
        """None if there is no room."""
        try:
            return touched_buffer(self._memory_queue, nbytes) if self.room(nbytes) == nbytes else None
        except cl.Error:
            # A lost device gives the same codes as a full one, but fails at this too.
            cl.enqueue_marker(self.queue).wait()
            return None

    def pinned(self, nbytes: int) -> Pinned:
        return Pinned(self._memory_queue, self._host_buffer(self.queue.context, nbytes))

    def find_free_pinning(self) -> bool:
        """Chooses a way to pin host memory that takes no device memory with it, if there is one."""
        device = self.queue.device
        if device.host_unified_memory or free_memory(device) is None:
            return True
        for self._host_buffer in (host_buffer, nvidia_host_buffer):
            with suppress(cl.Error):
                before, trial = free_memory(device) or 0, self.pinned(_TRIAL_BYTES)
                taken = before - (free_memory(device) or 0)
                self.unpin([trial])
                if taken < _TRIAL_BYTES // 2:
                    return True
        self._host_buffer = host_buffer
        log.warning(
            "%s keeps a copy of pinned memory, so weights are paged in from their files.", device.name
        )
        return False

    def unpin(self, memories: Sequence[Pinned]) -> None:
        if self.ended([copy for memory in memories for copy in memory.copies]):
            self.ended([event for memory in memories for event in memory.unmap()])
        else:
            abandon(list(memories))

    def drain(self) -> bool:
        """Whether all that was queued has ended."""
        markers = []
        for queue in (self.queue, self.copy_queue):
            with suppress(cl.Error):
                markers.append(cl.enqueue_marker(queue))
        self.hung = not self.ended(markers)
        return not self.hung

    def ended(self, events: Sequence[cl.Event]) -> bool:
        """Waits for them to succeed or fail, but not for ever, and not again once the device has hung."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        for queue in (self.queue, self.copy_queue, self._memory_queue):
            with suppress(cl.Error):
                queue.flush()
        for event in events:
            with suppress(cl.Error):
                while event.command_execution_status > cl.command_execution_status.COMPLETE:
                    if self.hung or time.monotonic() > deadline:
                        self.hung = True
                        return False
                    time.sleep(0.0002)
        return True
