"""A unit's weights from the file to tiles in its pages."""

import os
import struct

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.opencl.arena import Pages
from nexamux.backends.opencl.budget import Budget
from nexamux.backends.opencl.slots import Move, Slots
from nexamux.backends.opencl.tiles import Tiled, UnitLayout, blocks_of
from nexamux.errors import ModelError
from nexamux.sizes import round_up
from nexamux.weights.file import ModelFile

_PLACEMENT = struct.Struct("<Q9I4x")  # as in place.cl


def rows_that_fit(tiled: Tiled, budget: Budget, used_bytes: int = 0) -> int:
    """In the rest of a slot, after a table of the tensor's pages, however it lies across them."""
    table_bytes = 4 * (budget.pages_for(tiled.nbytes) + 1)
    return (budget.slot_bytes - used_bytes - table_bytes) // tiled.tensor.row_bytes


def upload(slots: Slots, file: ModelFile, layout: UnitLayout, pages: Pages) -> None:
    """Tensors share slots, since a slot is emptied only after the compute queued before it: what the
    slots hold is all that can travel meanwhile."""
    budget = slots.budget
    slot, used = slots.take(), 0
    moves: list[Move] = []
    for tiled in layout.tensors.values():
        tensor, blocks = tiled.tensor, blocks_of(tiled.tensor.type)
        first_page, address = divmod(tiled.offset, budget.page_bytes)
        table = pages[first_page : budget.pages_for(tiled.offset + tiled.nbytes)].view(np.uint8)
        shape = (tiled.tile_rows, tensor.row_bytes, tiled.row_blocks, blocks.nbytes, blocks.pieces_at)
        first_row = 0
        while first_row < tensor.rows:
            if rows_that_fit(tiled, budget, used) < 1:
                slots.send(slot, used, moves)
                slot, used, moves = slots.take(), 0, []
            rows = min(rows_that_fit(tiled, budget, used), tensor.rows - first_row)
            rows_at = used + len(table)
            end = rows_at + rows * tensor.row_bytes
            slot.staging[used:rows_at] = table
            _read_into(slot.staging[rows_at:end], file, tensor.offset + first_row * tensor.row_bytes)
            placement = _PLACEMENT.pack(address, used, rows_at, first_row, rows, *shape)
            moves.append(Move("place", placement, rows * tiled.row_blocks))
            used, first_row = round_up(end, pages.itemsize), first_row + rows
    if moves:
        slots.send(slot, used, moves)


def _read_into(target: NDArray[np.uint8], file: ModelFile, offset: int) -> None:
    """Not through a mapping, where a file cut short would raise SIGBUS."""
    try:
        count = os.preadv(file.fd, [target.data], offset)
    except OSError as error:
        raise ModelError(f"The file can't be read: {error.strerror}.") from error
    if count != len(target):
        raise ModelError("The file changed while it was being read.")
