"""Which weights stay. Pure: sizes in, decisions out.

Between models, the least recently used gives way first, and only as much as is needed. Within a model
that would be the worst choice, since a forward pass is a cycle and LRU would always evict the layer
needed next. So each model ranks its units once, and holds the best of them that it has room for.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

_GOLDEN_RATIO = 0.6180339887498949


@dataclass(eq=False)
class Holding:
    unit_bytes: Sequence[int]
    resident: set[int] = field(default_factory=set)

    def bytes_of(self, units: Collection[int]) -> int:
        return sum(self.unit_bytes[unit] for unit in units)


H = TypeVar("H", bound=Holding)


@cache
def ranked_units(count: int) -> list[int]:
    """Best first. Any prefix is spread evenly, so that streamed units have resident ones between them."""
    return sorted(range(count), key=lambda unit: unit * _GOLDEN_RATIO % 1)


def units_to_keep(unit_bytes: Sequence[int], room_bytes: int) -> set[int]:
    """All of them, or what fits beside a slot to stream the others through."""
    if sum(unit_bytes) <= room_bytes:
        return set(range(len(unit_bytes)))
    room_bytes -= max(unit_bytes)
    kept = set()
    for unit in ranked_units(len(unit_bytes)):
        if unit_bytes[unit] <= room_bytes:
            kept.add(unit)
            room_bytes -= unit_bytes[unit]
    return kept


def victims(
    least_recent_first: Sequence[H], busy: Collection[Hashable], needed_bytes: int
) -> Iterator[tuple[H, int]]:
    """Units that free `needed_bytes`, or all there are. Models with requests waiting go last."""
    for holding in sorted(least_recent_first, key=lambda holding: holding in busy):
        for unit in reversed(ranked_units(len(holding.unit_bytes))):
            if needed_bytes <= 0:
                return
            if unit in holding.resident:
                needed_bytes -= holding.unit_bytes[unit]
                yield holding, unit
