"""Which of a model's experts stay. Pure: routing in, decisions out.

An expert's popularity is a moving average of its share of its layer's choices, and the least popular gives
way first. A step counts once however many rows it has, just as it pays once for an expert, so a long prompt
that touches everything doesn't wash out what is known. Averages of different layers can be compared at any
point of a step, so the layer needed next is in no more danger than the one just run.

Experts go by their numbers as units. Nothing that a step calls looks at more than one layer's.
"""

from collections.abc import Sequence
from math import inf

import numpy as np
from numpy.typing import NDArray

_MEMORY_STEPS = 100
# Experts on their way through may push more popular ones out of this much of the room, to run in fewer calls.
_SLOT_SHARE = 1 / 8
# A staged copy serves only misses, so its worth fades over this many steps while its expert is resident.
_FADING_STEPS = 30
_PRIOR_ROWS = 2  # of even routing, assumed before any is seen


class Popularity:
    def __init__(self, layers: Sequence[range], expert_bytes: Sequence[int], used: Sequence[int]) -> None:
        """For each layer, its experts, which follow on from those before, the size of one, and how many a
        row takes."""
        self.layers = layers
        self._expert_bytes = expert_bytes
        self._used = used
        counts = [layers[0].start, *map(len, layers)]
        self.layer_of: list[int] = np.repeat(range(-1, len(counts) - 1), counts).tolist()
        self.shares = np.zeros(len(self.layer_of))  # of a layer's choices
        for units in filter(None, layers):
            # The slope breaks ties, so that a model that was never routed loses from all its layers alike.
            self.shares[units.start : units.stop] = np.linspace(1, 0.999, len(units)) / len(units)
        self._rows_seen = [_PRIOR_ROWS] * len(layers)
        self._staging_worth = self.shares.copy()
        self.resident = Members(self, self.shares)
        self.staged = Members(self, self._staging_worth)

    def observe(self, layer: int, rows: NDArray[np.int32]) -> tuple[list[int], list[int]]:
        """Takes how many rows chose each expert. Returns the chosen that are resident, and the others with
        the most popular first."""
        units = self.layers[layer]
        chosen = np.flatnonzero(rows)
        if not len(chosen):
            return [], []
        shares, picks = self.shares[units.start : units.stop], int(rows.sum())
        seen, count = self._rows_seen[layer], picks // self._used[layer]
        # While little is known, it is a plain mean over the rows.
        weight = count / (seen + count) if seen < _MEMORY_STEPS else 1 / _MEMORY_STEPS
        self._rows_seen[layer] += count
        shares *= 1 - weight
        shares += rows * (weight / picks)
        self._changed(layer)
        chosen += units.start
        here = self.resident.flags[chosen]
        return chosen[here].tolist(), self.hottest_first(chosen[~here])

    def overlook(self, layer: int) -> None:
        """It ran whole, so its choices went unseen. In time it loses an expert, and is seen again."""
        if units := self.layers[layer]:
            self.shares[units.start : units.stop] *= 1 - 1 / _MEMORY_STEPS
            self._changed(layer)

    def hottest_first(self, units: NDArray[np.intp]) -> list[int]:
        ordered: list[int] = units[np.argsort(-self.shares[units], kind="stable")].tolist()
        return ordered

    def absent(self, layer: int | None = None) -> list[int]:
        """Of a layer or of all, the most popular first."""
        units = range(self.layers[0].start, len(self.layer_of)) if layer is None else self.layers[layer]
        return self.hottest_first(
            units.start + np.flatnonzero(~self.resident.flags[units.start : units.stop])
        )

    def victim(self, newcomer: int, waiting_bytes: int, room_bytes: int) -> int | None:
        """Who gives way to a chosen expert, or None if those that are waiting should run and make way."""
        coldest = self.resident.coldest()
        if coldest is None or not waiting_bytes or self.shares[coldest] < self.shares[newcomer]:
            return coldest
        size = self._expert_bytes[self.layer_of[newcomer]]
        return coldest if waiting_bytes + size <= room_bytes * _SLOT_SHARE else None

    def rival_in_staging(self, unit: int) -> int | None:
        """A staged expert worth so much less than this evicted one that replacing it repays the copy."""
        coldest = self.staged.coldest()
        is_outdone = coldest is not None and 2 * self._staging_worth[coldest] < self.shares[unit]
        return coldest if is_outdone else None

    def offered(self, unit: int, staged: bool) -> None:
        """It has just been evicted."""
        self._staging_worth[unit] = self.shares[unit]
        self.staged.mark(unit, staged)
        if staged:
            self.staged.stale.add(self.layer_of[unit])

    def _changed(self, layer: int) -> None:
        if self.staged.counts[layer]:
            span = slice(self.layers[layer].start, self.layers[layer].stop)
            faded = self._staging_worth[span] * (1 - 1 / _FADING_STEPS)
            self._staging_worth[span] = np.where(self.resident.flags[span], faded, self.shares[span])
            self.staged.stale.add(layer)
        self.resident.stale.add(layer)


class Members:
    """A set of experts that knows its coldest: the one with the least of `shares`."""

    def __init__(self, popularity: Popularity, shares: NDArray[np.float64]) -> None:
        self._layers, self._layer_of, self._shares = popularity.layers, popularity.layer_of, shares
        self.flags = np.zeros(len(self._layer_of), bool)
        self.counts = [0] * len(self._layers)
        self.stale: set[int] = set()  # layers whose coldest must be found again
        self._coldest = [(inf, -1)] * len(self._layers)

    def mark(self, unit: int, member: bool) -> None:
        if self.flags[unit] != member:
            self.flags[unit] = member
            self.counts[layer := self._layer_of[unit]] += 1 if member else -1
            self.stale.add(layer)

    def coldest(self) -> int | None:
        while self.stale:
            units = self._layers[layer := self.stale.pop()]
            span = slice(units.start, units.stop)
            shares = np.where(self.flags[span], self._shares[span], inf)
            at = int(shares.argmin())
            self._coldest[layer] = float(shares[at]), units.start + at
        share, unit = min(self._coldest)
        return unit if share < inf else None
