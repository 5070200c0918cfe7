"""How a budget is divided, whatever the model: pages, upload buffers and scratch."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Self

from nexamux.sizes import MIB, divide_up, round_up

ARENA_BUFFERS = 8
UPLOAD_SLOTS = 2  # the fewest staging buffers, and the fewest landing buffers

# Everything follows the budget in whole grains. Were it byte by byte, one more byte could raise the
# cost of every unit at once, and a model that had fitted would not.
_GRAIN_BYTES = 32 << 10
_SMALLEST_PAGE_BYTES = 4 << 10
_LARGEST_PAGE_BYTES = 64 << 10  # an expert of a few MiB takes whole pages
_LARGEST_SLOT_BYTES = 16 * MIB
_AHEAD_FROM_BYTES = 256 * MIB
_MOST_AHEAD_BYTES = 160 * MIB
_TABLES_FROM_BYTES = 2048 * MIB  # where pages stop growing, and so their tables start to
_MOST_TABLES_BYTES = 32 * MIB


@dataclass(frozen=True, slots=True)
class Budget:
    total_bytes: int
    arena_bytes: int
    slack_bytes: int  # at least a page, but growing smoothly where the page size doubles
    slot_bytes: int  # of each staging buffer and each landing buffer
    ahead_bytes: int  # for more of those buffers, so that a whole layer can land while another runs
    scratch_bytes: int
    tables_bytes: int  # of scratch, set aside for the page tables of more runs

    @classmethod
    def divide(cls, budget_bytes: int) -> Self:
        grains = max(0, budget_bytes) // _GRAIN_BYTES
        total = grains * _GRAIN_BYTES
        reserved = min(total // 8, 32 * MIB + total // 64)
        slack = min(max(grains, _SMALLEST_PAGE_BYTES), _LARGEST_PAGE_BYTES)
        slot = min(reserved // (8 * UPLOAD_SLOTS), _LARGEST_SLOT_BYTES)
        ahead = min(max(total - _AHEAD_FROM_BYTES, 0) // 40, _MOST_AHEAD_BYTES)
        tables = min(max(total - _TABLES_FROM_BYTES, 0) // 256, _MOST_TABLES_BYTES)
        scratch = reserved - 2 * UPLOAD_SLOTS * slot + tables
        return cls(budget_bytes, total - reserved - ahead - tables, slack, slot, ahead, scratch, tables)

    @property
    def stagings(self) -> int:
        return UPLOAD_SLOTS + min(self.ahead_bytes // self.slot_bytes // 4, 2)

    @property
    def landings(self) -> int:
        return 2 * UPLOAD_SLOTS + self.ahead_bytes // self.slot_bytes - self.stagings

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
        """Leaves a buffer to spare, to make up for one that came out short."""
        return divide_up(self.pages, ARENA_BUFFERS - 1)

    def pages_for(self, nbytes: int) -> int:
        return divide_up(nbytes, self.page_bytes)

    def charge(self, nbytes: int) -> int:
        """Never less than the pages that hold `nbytes`."""
        return nbytes + self.slack_bytes

    def expert_charge(self, nbytes: int) -> int:
        """Tighter, since there are thousands, but never less in a larger budget either."""
        return min(self.charge(nbytes), round_up(nbytes, _LARGEST_PAGE_BYTES))


def largest_budget(wanted_bytes: int, buffer_bytes: int) -> int:
    """What is wanted, or the most that a device can hold in buffers of at most `buffer_bytes`."""

    def too_large(budget_bytes: int) -> bool:
        budget = Budget.divide(budget_bytes)
        most_pages = ARENA_BUFFERS * (buffer_bytes // budget.page_bytes)
        return budget.pages > most_pages or budget.scratch_bytes > buffer_bytes

    return bisect_left(range(wanted_bytes + 1), True, key=too_large) - 1
