"""How a budget is divided, whatever the model: pages, upload buffers and scratch."""

from dataclasses import dataclass
from typing import Self

from nexamux.sizes import MIB, divide_up

ARENA_BUFFERS = 8
UPLOAD_SLOTS = 2

# Everything follows the budget in whole grains. Were it byte by byte, one more byte could raise the
# cost of every unit at once, and a model that had fitted would not.
_GRAIN_BYTES = 32 << 10
_SMALLEST_PAGE_BYTES = 4 << 10
_LARGEST_PAGE_BYTES = 256 << 10
_LARGEST_SLOT_BYTES = 16 * MIB


@dataclass(frozen=True, slots=True)
class Budget:
    arena_bytes: int
    slack_bytes: int  # at least a page, but growing smoothly where the page size doubles
    slot_bytes: int  # of each staging buffer and each landing buffer
    scratch_bytes: int

    @classmethod
    def divide(cls, budget_bytes: int) -> Self:
        grains = max(0, budget_bytes) // _GRAIN_BYTES
        total = grains * _GRAIN_BYTES
        reserved = min(total // 8, 32 * MIB + total // 64)
        slack = min(max(grains, _SMALLEST_PAGE_BYTES), _LARGEST_PAGE_BYTES)
        slot = min(reserved // (8 * UPLOAD_SLOTS), _LARGEST_SLOT_BYTES)
        return cls(total - reserved, slack, slot, reserved - 2 * UPLOAD_SLOTS * slot)

    @property
    def page_shift(self) -> int:
        return self.slack_bytes.bit_length() - 1

    @property
    def page_bytes(self) -> int:
        return 1 << self.page_shift

    @property
    def pages(self) -> int:
        return self.arena_bytes // self.page_bytes

    @property
    def buffer_pages(self) -> int:
        return divide_up(self.pages, ARENA_BUFFERS)

    def pages_for(self, nbytes: int) -> int:
        return divide_up(nbytes, self.page_bytes)

    def charge(self, nbytes: int) -> int:
        """Never less than the pages that hold `nbytes`."""
        return nbytes + self.slack_bytes
