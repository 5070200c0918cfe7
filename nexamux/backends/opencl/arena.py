"""Equal pages of device memory. Any page serves any purpose, so nothing fragments."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from nexamux.backends.opencl.budget import ARENA_BUFFERS, Budget
from nexamux.errors import DeviceError

Pages = NDArray[np.uint32]  # entries of a page table, as common.cl reads them


def touched_buffer(queue: cl.CommandQueue, nbytes: int) -> cl.Buffer:
    """Drivers allocate at first use, so a lack of memory is made to show here and not in a kernel."""
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)
    try:
        cl.enqueue_fill_buffer(queue, buffer, bytes(4), 0, nbytes).wait()
    except cl.Error:
        buffer.release()
        raise
    return buffer


class Arena:
    def __init__(self, context: cl.Context, budget: Budget) -> None:
        self.buffers: list[cl.Buffer] = []
        self.free_pages = budget.pages  # those of buffers not yet made included
        self._fill_queue = cl.CommandQueue(context)  # so that a new buffer never waits for compute
        self._budget = budget
        self._stack: Pages = np.empty(budget.pages, np.uint32)
        self._stacked = 0

    def take(self, count: int) -> Pages:
        if count > self.free_pages:
            raise DeviceError(f"The OpenCL arena has {self.free_pages} pages free, but {count} are needed.")
        while self._stacked < count:
            self._add_buffer()
        self._stacked -= count
        self.free_pages -= count
        return self._stack[self._stacked : self._stacked + count].copy()

    @contextmanager
    def filling(self, count: int) -> Iterator[Pages]:
        """Pages that go back if filling them fails."""
        pages = self.take(count)
        try:
            yield pages
        except BaseException:
            self.give_back(pages)
            raise

    def give_back(self, pages: Pages) -> None:
        """Safe while kernels that read them are queued: pages are only written from their queue."""
        self._push(pages)
        self.free_pages += len(pages)

    def bind(self, kernels: Iterable[cl.Kernel], bound_buffers: int) -> int:
        """Sets ARENA_PARAMETERS, unless no buffer was added since this returned `bound_buffers`."""
        if bound_buffers != len(self.buffers):
            for kernel in kernels:
                for index in range(ARENA_BUFFERS):
                    kernel.set_arg(index, self.buffers[index] if index < len(self.buffers) else None)
                kernel.set_arg(ARENA_BUFFERS, np.uint32(self._budget.page_shift))
        return len(self.buffers)

    def close(self) -> None:
        while self.buffers:
            self.buffers.pop().release()

    def _add_buffer(self) -> None:
        index, budget = len(self.buffers), self._budget
        count = min(budget.buffer_pages, budget.pages - index * budget.buffer_pages)
        self.buffers.append(touched_buffer(self._fill_queue, count * budget.page_bytes))
        self._push(np.arange(count, dtype=np.uint32) * np.uint32(ARENA_BUFFERS) + np.uint32(index))

    def _push(self, pages: Pages) -> None:
        self._stack[self._stacked : self._stacked + len(pages)] = pages
        self._stacked += len(pages)
