"""Parcels on their way: from the file or the pinned tier to pages, and from the file to that tier."""

import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from mmap import PAGESIZE

from nexamux.backends.opencl.arena import Pages
from nexamux.backends.opencl.driver import Driver, Pinned
from nexamux.backends.opencl.parcels import Parcel, read_rows
from nexamux.backends.opencl.slots import Slots
from nexamux.weights.file import ModelFile

_SHARES_A_PARCEL = 4
_SMALLEST_SHARE_BYTES = 256 << 10


def upload_from_file(slots: Slots, file: ModelFile, parcels: Sequence[Parcel], pages: Pages) -> None:
    """One thread copies from the page cache more slowly than the bus carries, so several fill staging.
    They are at work on every buffer but the one that is travelling."""
    filling: deque[tuple[Parcel, Pinned, list[Future[None]]]] = deque()

    def send_first() -> None:
        parcel, staging, reads = filling[0]
        for read in reads:
            read.result()
        filling.popleft()
        _send(slots, parcel, staging, pages)

    try:
        for parcel in parcels:
            if len(filling) == slots.budget.stagings - 1:
                send_first()
            share_bytes = max(parcel.nbytes // _SHARES_A_PARCEL, _SMALLEST_SHARE_BYTES)
            staging, shares = slots.take(), parcel.shares(share_bytes)
            reads = [slots.readers.submit(read_rows, file, share, staging.array) for share in shares]
            filling.append((parcel, staging, reads))
        while filling:
            send_first()
    finally:
        wait([read for *_, reads in filling for read in reads])  # or they would write over the next upload


def upload_staged(slots: Slots, parcels: Sequence[Parcel], staged: Sequence[Pinned], pages: Pages) -> None:
    for parcel, memory in zip(parcels, staged, strict=True):
        memory.wait()  # for its last trip, which is long over unless it was in this same step
        _send(slots, parcel, memory, pages)


def stage(driver: Driver, file: ModelFile, parcels: Sequence[Parcel]) -> list[Pinned]:
    staged = []
    try:
        for parcel in parcels:
            staged.append(driver.pinned(parcel.nbytes))
            read_rows(file, parcel.reads, staged[-1].array)
    except BaseException:
        driver.unpin(staged)
        raise
    return staged


def drop_from_page_cache(file: ModelFile, parcels: Sequence[Parcel]) -> None:
    """In stretches as long as can be, since the system keeps any page that the advice covers only in part."""
    stretches: list[list[int]] = []
    for fd, at, nbytes in sorted((*file.locate(at), nbytes) for p in parcels for _, at, nbytes in p.reads):
        if not stretches or fd != stretches[-1][0] or at > stretches[-1][2] + PAGESIZE:
            stretches.append([fd, at, at])
        stretches[-1][2] = at + nbytes
    for fd, start, stop in stretches:
        with suppress(OSError):
            os.posix_fadvise(fd, start, stop - start, os.POSIX_FADV_DONTNEED)


def _send(slots: Slots, parcel: Parcel, memory: Pinned, pages: Pages) -> None:
    parcel.label(memory.array, pages)
    slots.send(memory, parcel.nbytes, "place", parcel.work_groups)
