"""Which of a model's weights stay. Pure: sizes in, decisions out. `forecast.py` chooses between models.

A forward pass is a cycle, on which LRU would always evict the layer needed next. So each model ranks
its units once, and holds the best of them that it has room for.
"""

from collections.abc import Collection, Sequence
from functools import cache

_GOLDEN_RATIO = 0.6180339887498949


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


def units_to_evict(unit_bytes: Sequence[int], resident: Collection[int], needed_bytes: int) -> list[int]:
    """The worst-ranked units that free `needed_bytes`, or all there are."""
    units = []
    for unit in reversed(ranked_units(len(unit_bytes))):
        if needed_bytes > 0 and unit in resident:
            needed_bytes -= unit_bytes[unit]
            units.append(unit)
    return units
