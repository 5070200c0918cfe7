"""One model's weights and KV: in pages, on their way there, or waiting in pinned memory."""

from concurrent.futures import Future, wait
from itertools import count
from mmap import PAGESIZE
from typing import cast

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.opencl import driver, uploads
from nexamux.backends.opencl.arena import Pages
from nexamux.backends.opencl.driver import Pinned
from nexamux.backends.opencl.failures import device_errors
from nexamux.backends.opencl.parcels import Parcel, parcels_of
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.opencl.shared import Shared
from nexamux.backends.opencl.spills import restore, spill
from nexamux.backends.program import Store
from nexamux.sizes import round_up
from nexamux.weights.file import ModelFile


class Holdings:
    """The half of a runner that moves memory."""

    def __init__(self, shared: Shared, plan: Plan, file: ModelFile) -> None:
        self._shared = shared
        self._plan = plan
        self._file = file
        self._resident: dict[int, Pages] = {}
        self._in_table: set[int] = set()  # resident units whose pages the device's table has right
        self._kv_blocks: dict[int, Pages] = {}
        self._kv_block_bytes: dict[int, int] = {}
        self._kv_handles = count()
        self._parcels: dict[int, list[Parcel]] = {}
        self._staged: dict[int, Future[list[Pinned]]] = {}
        self._doubled: set[int] = set()  # resident units of which RAM holds a second copy, in the page cache

    def page_in(self, unit: int) -> None:
        if unit in self._resident:
            return
        shared, parcels = self._shared, self._parcels_of(unit)
        page_count = self._plan.page_count(unit)
        with device_errors("load weights"), shared.arena.filling(page_count) as pages:
            if self.is_staged(unit):
                uploads.upload_staged(shared.slots, parcels, self._staged[unit].result(), pages)
            else:
                uploads.upload_from_file(shared.slots, self._file, parcels, pages)
        self._resident[unit] = pages
        if shared.integrated:
            self._doubled.add(unit)

    def evict(self, unit: int) -> None:
        self._shared.arena.give_back(self._resident.pop(unit))
        self._in_table.discard(unit)
        self._doubled.discard(unit)

    def staging_bytes(self, unit: int) -> int:
        if not self._shared.stager:
            return 0
        return sum(round_up(parcel.nbytes, PAGESIZE) for parcel in self._parcels_of(unit))

    def stage(self, unit: int) -> None:
        if stager := self._shared.stager:
            self._staged[unit] = stager.submit(
                uploads.stage, self._shared.driver, self._file, self._parcels_of(unit)
            )

    def is_staged(self, unit: int) -> bool:
        job = self._staged.get(unit)
        return job is not None and _succeeded(job)

    def unstage(self, unit: int) -> None:
        job, device = self._staged.pop(unit), self._shared.driver
        if not job.cancel():
            wait([job], 0 if device.hung else driver.PATIENCE_SECONDS)
            # At once, unless the disk or the device is stuck.
            job.add_done_callback(lambda _: device.unpin(job.result() if _succeeded(job) else []))

    def new_kv_block(self, store: Store = Store.KV) -> int:
        with device_errors("allocate KV"):
            pages = self._shared.arena.take(self._plan.block_pages(store))
        return self._kv_handle(pages, self._plan.block_bytes[store])

    def free_kv_block(self, block: int) -> None:
        self._shared.arena.give_back(self._kv_blocks.pop(block))
        del self._kv_block_bytes[block]

    def spill_kv_block(self, block: int) -> object:
        """If this fails, the block is still there to be freed."""
        with device_errors("spill KV"):
            contents = spill(self._shared.slots, self._kv_blocks[block], self._kv_block_bytes[block])
        self.free_kv_block(block)
        return contents

    def restore_kv_block(self, spilled: object) -> int:
        contents = cast(NDArray[np.uint8], spilled)
        page_count = self._plan.budget.pages_for(len(contents))
        with device_errors("restore KV"), self._shared.arena.filling(page_count) as pages:
            restore(self._shared.slots, pages, contents)
        return self._kv_handle(pages, len(contents))

    def close(self) -> None:
        for unit in reversed(list(self._staged)):  # the last are the likeliest not to have been started
            self.unstage(unit)
        self._shared.runners.discard(self)

    def _settle(self) -> None:
        """After a step. What is still resident is not being streamed, so its cached file is dead weight."""
        if self._doubled:
            parcels = [parcel for unit in self._doubled for parcel in self._parcels[unit]]
            self._shared.slots.readers.submit(uploads.drop_from_page_cache, self._file, parcels)
            self._doubled.clear()

    def _parcels_of(self, unit: int) -> list[Parcel]:
        if unit not in self._parcels:
            self._parcels[unit] = parcels_of(self._plan.layout(unit), self._plan.budget)
        return self._parcels[unit]

    def _kv_handle(self, pages: Pages, nbytes: int) -> int:
        block = next(self._kv_handles)
        self._kv_blocks[block], self._kv_block_bytes[block] = pages, nbytes
        return block


def _succeeded(job: Future[list[Pinned]]) -> bool:
    return job.done() and not job.cancelled() and not job.exception()
