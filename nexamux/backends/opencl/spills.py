"""A block between its pages and host memory, in a few large copies however the pages are scattered."""

import struct
from collections.abc import Iterator

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from nexamux.backends.opencl.arena import Pages
from nexamux.backends.opencl.driver import Pinned
from nexamux.backends.opencl.slots import Slots
from nexamux.sizes import divide_up, round_up

_STRETCH = struct.Struct("<4I")  # as in place.cl
_PIECE_BYTES = 16


def spill(slots: Slots, pages: Pages, nbytes: int) -> NDArray[np.uint8]:
    contents = np.empty(nbytes, np.uint8)
    for staging, data_at, part, work_groups in _stretches(slots, pages, contents, outward=True):
        landing = slots.send(staging, data_at, "move_kv", work_groups)
        cl.enqueue_copy(slots.queue, part, landing, src_offset=data_at)
    return contents


def restore(slots: Slots, pages: Pages, contents: NDArray[np.uint8]) -> None:
    for staging, data_at, part, work_groups in _stretches(slots, pages, contents, outward=False):
        staging.array[data_at : data_at + len(part)] = part
        slots.send(staging, data_at + len(part), "move_kv", work_groups)


def _stretches(
    slots: Slots, pages: Pages, contents: NDArray[np.uint8], outward: bool
) -> Iterator[tuple[Pinned, int, NDArray[np.uint8], int]]:
    """For each slot's worth: staging that describes it, where data follows, that data, its work-groups."""
    budget = slots.budget
    most_pages = budget.pages_for(budget.slot_bytes) + 1
    data_at = round_up(_STRETCH.size + pages.itemsize * most_pages, _PIECE_BYTES)
    room = (budget.slot_bytes - data_at) // _PIECE_BYTES * _PIECE_BYTES
    for start in range(0, len(contents), room):
        staging, part = slots.take(), contents[start : start + room]
        first_page, skipped = divmod(start, budget.page_bytes)
        pieces, table = len(part) // _PIECE_BYTES, pages[first_page:][:most_pages]
        _STRETCH.pack_into(staging.array.data, 0, skipped // _PIECE_BYTES, pieces, data_at, outward)
        staging.array[_STRETCH.size : _STRETCH.size + table.nbytes] = table.view(np.uint8)
        yield staging, data_at, part, divide_up(pieces, slots.group_size)
