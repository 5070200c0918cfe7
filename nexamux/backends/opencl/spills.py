"""A KV block between its pages and host memory, in a few large copies however the pages are scattered."""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.opencl.arena import Pages
from nexamux.backends.opencl.slots import Move, Slot, Slots
from nexamux.sizes import round_up

_STRETCH = struct.Struct("<4I")  # as in place.cl
_PIECE_BYTES = 16


def spill(slots: Slots, pages: Pages, nbytes: int) -> NDArray[np.uint8]:
    contents = np.empty(nbytes, np.uint8)
    for slot, data_at, part, move in _stretches(slots, pages, contents, outward=True):
        slots.send(slot, data_at, [move])
        slots.read(slot, data_at, part)
    return contents


def restore(slots: Slots, pages: Pages, contents: NDArray[np.uint8]) -> None:
    for slot, data_at, part, move in _stretches(slots, pages, contents, outward=False):
        slot.staging[data_at : data_at + len(part)] = part
        slots.send(slot, data_at + len(part), [move])


def _stretches(
    slots: Slots, pages: Pages, contents: NDArray[np.uint8], outward: bool
) -> Iterator[tuple[Slot, int, NDArray[np.uint8], Move]]:
    """For each slot's worth: a slot that opens with the page table, where data follows, and that data."""
    data_at = round_up(pages.nbytes, _PIECE_BYTES)
    room = (slots.budget.slot_bytes - data_at) // _PIECE_BYTES * _PIECE_BYTES
    for start in range(0, len(contents), room):
        slot, part = slots.take(), contents[start : start + room]
        slot.staging[: pages.nbytes] = pages.view(np.uint8)
        pieces = len(part) // _PIECE_BYTES
        stretch = _STRETCH.pack(start // _PIECE_BYTES, pieces, data_at, outward)
        yield slot, data_at, part, Move("move_kv", stretch, pieces)
