"""Equal pages of device memory. Any page serves any purpose, so nothing fragments."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from nexamux.backends.opencl.budget import ARENA_BUFFERS, Budget
from nexamux.backends.opencl.driver import Driver
from nexamux.errors import DeviceError, DeviceFullError
from nexamux.sizes import divide_up, format_bytes

Pages = NDArray[np.uint32]  # entries of a page table, as common.cl reads them


class Arena:
    def __init__(self, driver: Driver, budget: Budget) -> None:
        self.buffers: dict[int, cl.Buffer] = {}
        self.free_pages = budget.pages  # those of buffers not yet made included
        self._driver = driver
        self._budget = budget
        self._largest_pages = driver.queue.device.max_mem_alloc_size // budget.page_bytes
        self._stack: Pages = np.empty(budget.pages, np.uint32)
        self._stacked = 0
        self._taken: dict[int, Pages] = {}  # by identity, so that `trim` can correct them
        self.stamp = 0  # changes with the buffers, and so whenever pages have moved

    def take(self, count: int) -> Pages:
        if count > self.free_pages:
            raise DeviceError(f"The OpenCL arena has {self.free_pages} pages free, but {count} are needed.")
        while self._stacked < count:
            if not self._grow():
                usable, budget = self._made_bytes, format_bytes(self._budget.total_bytes)
                raise DeviceFullError(
                    f"Other programs are using the device's memory: {format_bytes(usable)} of the {budget} "
                    "budget is to be had.",
                    usable,
                )
        self._stacked -= count
        self.free_pages -= count
        pages = self._stack[self._stacked : self._stacked + count].copy()
        self._taken[id(pages)] = pages
        return pages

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
        self._push(self._taken.pop(id(pages)))
        self.free_pages += len(pages)

    def bind(self, kernels: Iterable[cl.Kernel], stamp: int) -> int:
        """Sets ARENA_PARAMETERS, unless the buffers are as they were when this returned `stamp`."""
        if stamp != self.stamp:
            buffers = [self.buffers.get(index) for index in range(ARENA_BUFFERS)]
            page_shift = np.uint32(self._budget.page_shift)
            for kernel in kernels:
                for index, buffer in enumerate(buffers):
                    kernel.set_arg(index, buffer)
                kernel.set_arg(ARENA_BUFFERS, page_shift)
        return self.stamp

    def regrow(self) -> int:
        """Takes what has come free, and returns how much of the budget can now be used."""
        while self._made_pages < self._budget.pages and self._grow():
            pass
        return self._made_bytes

    def trim(self) -> None:
        """Gives back as many buffers as can be, by moving the pages in use out of the emptiest."""
        while self.buffers:
            taken = np.concatenate([np.empty(0, np.uint32), *self._taken.values()])
            in_use = np.bincount(taken % ARENA_BUFFERS, minlength=ARENA_BUFFERS)
            spare = [index for index in self.buffers if self._pages_of(index) <= self._stacked]
            if not spare:
                break
            index = min(spare, key=lambda index: in_use[index])
            self._vacate(index, taken[taken % ARENA_BUFFERS == index])

    def close(self) -> None:
        while self.buffers:
            with suppress(cl.Error):
                self.buffers.popitem()[1].release()

    @property
    def _made_pages(self) -> int:
        return self._budget.pages - self.free_pages + self._stacked

    @property
    def _made_bytes(self) -> int:
        """With all that the budget holds beside the arena."""
        return self._budget.total_bytes - (self._budget.pages - self._made_pages) * self._budget.page_bytes

    def _pages_of(self, index: int) -> int:
        return self.buffers[index].size // self._budget.page_bytes

    def _grow(self) -> bool:
        """Adds a buffer, or if there can be no more, puts a larger one in place of the smallest."""
        page_bytes, missing = self._budget.page_bytes, self._budget.pages - self._made_pages
        if unused := [index for index in range(ARENA_BUFFERS) if index not in self.buffers]:
            index, kept, count = unused[0], 0, max(self._budget.buffer_pages, divide_up(missing, len(unused)))
        else:
            index = min(self.buffers, key=self._pages_of)
            kept, count = self._pages_of(index), missing
        count = self._driver.room(min(count, missing, self._largest_pages) * page_bytes) // page_bytes
        # There are few buffers, so none is spent on a crumb.
        least = kept + max(1, min(missing, self._made_pages // 16))
        while count >= least:
            if buffer := self._driver.buffer(count * page_bytes):
                if kept:
                    cl.enqueue_copy(self._driver.queue, buffer, self.buffers[index]).wait()
                    self.buffers[index].release()
                self.buffers[index] = buffer
                self.stamp += 1
                self._push((np.arange(kept, count) * ARENA_BUFFERS + index).astype(np.uint32))
                return True
            count = count * 3 // 4
        return False

    def _vacate(self, index: int, movers: Pages) -> None:
        free = self._stack[: self._stacked]
        free = free[free % ARENA_BUFFERS != index]
        free = free[np.lexsort((free, free % ARENA_BUFFERS))]
        sources, targets = np.sort(movers), free[: len(movers)]
        self._copy(index, sources, targets)
        self._driver.queue.finish()
        for pages in self._taken.values():
            moving = pages % ARENA_BUFFERS == index
            pages[moving] = targets[np.searchsorted(sources, pages[moving])]
        self._stacked = 0
        self._push(free[len(movers) :])
        self.stamp += 1
        self.buffers.pop(index).release()

    def _copy(self, index: int, sources: Pages, targets: Pages) -> None:
        """A copy for each stretch of pages that are neighbours on both sides."""
        if not len(sources):
            return
        breaks = 1 + np.flatnonzero((np.diff(sources) != ARENA_BUFFERS) | (np.diff(targets) != ARENA_BUFFERS))
        page_bytes = self._budget.page_bytes
        for source, target in zip(np.split(sources, breaks), np.split(targets, breaks), strict=True):
            target_page, target_index = divmod(int(target[0]), ARENA_BUFFERS)
            cl.enqueue_copy(
                self._driver.queue,
                self.buffers[target_index],
                self.buffers[index],
                byte_count=len(source) * page_bytes,
                src_offset=int(source[0]) // ARENA_BUFFERS * page_bytes,
                dst_offset=target_page * page_bytes,
            )

    def _push(self, pages: Pages) -> None:
        self._stack[self._stacked : self._stacked + len(pages)] = pages
        self._stacked += len(pages)
