"""Which model gives way first. Pure: turns in, an order out.

The best model to evict is the one needed furthest ahead. So each model remembers the gaps between its
latest turns, and its expected wait is the geometric mean of what is left of those it has not yet outlasted.
A gap counts for more if it followed the same gaps as the present one does, which tells the rounds of a
loop apart. Two imaginary caches keep score, one evicting by that forecast and one by LRU. The real one
follows LRU until the forecast has a lead too steady to be luck, and returns to it once the lead is gone.
"""

from collections import Counter, deque
from collections.abc import Collection, Hashable
from math import exp, inf, log, sqrt
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

_GAPS_KEPT = 32
_GAPS_COMPARED = 8
_WEIGHT_PER_MATCH = 3
_FADE = 0.99  # a turn's share of the score halves in about 70 turns
_STANDARD_ERRORS = 3.5


class _Rhythm:
    """When one model had its turns."""

    def __init__(self, turn: int) -> None:
        self.last_turn = turn
        self._gaps: deque[int] = deque(maxlen=_GAPS_KEPT)  # the latest first
        self._weights: Counter[int] = Counter()  # how likely each gap is to be the present one

    def record(self, turn: int) -> None:
        self._gaps.appendleft(turn - self.last_turn)
        self.last_turn = turn
        self._weights.clear()
        gaps = list(self._gaps)
        for age, gap in enumerate(gaps):
            weight = 1
            for before_it, before_now in zip(gaps[age + 1 :], gaps[:_GAPS_COMPARED], strict=False):
                if before_it != before_now:
                    break
                weight *= _WEIGHT_PER_MATCH
            self._weights[gap] += weight

    def expected_wait(self, turn: int) -> float:
        idle = turn - self.last_turn
        log_total, weights = 0.0, 0
        for gap, weight in self._weights.items():
            if gap > idle:
                log_total += log(gap - idle) * weight  # so that one long absence doesn't swamp the rest
                weights += weight
        # A model that has never been away so long may have left, the more likely the longer it is.
        return exp(log_total / weights) if weights else idle


class Forecast(Generic[K]):
    def __init__(self) -> None:
        self._turn = 0
        self._rhythms: dict[K, _Rhythm] = {}
        # An imaginary cache with room for n models holds the first n of its stack. So the depth at which
        # a model is found counts the sizes of cache that missed it, and no budget need be known.
        self._lru_stack: list[K] = []
        self._forecast_stack: list[K] = []
        self._lead = 0.0
        self._lead_variance = 0.0
        self._trusted = False

    def record(self, model: K) -> None:
        """The device turns to `model`. Staying with the same model is not a turn."""
        if self._lru_stack[:1] == [model]:
            return
        self._turn += 1
        if model in self._rhythms:
            self._rhythms[model].record(self._turn)
            self._score(self._lru_stack.index(model) - self._forecast_stack.index(model))
            self._lru_stack.remove(model)
        else:
            self._rhythms[model] = _Rhythm(self._turn)
            self._forecast_stack.append(model)
        self._lru_stack.insert(0, model)
        self._raise_in_forecast_stack(model)

    def forget(self, model: K) -> None:
        if self._rhythms.pop(model, None):
            self._lru_stack.remove(model)
            self._forecast_stack.remove(model)

    def eviction_order(self, models: Collection[K]) -> tuple[list[K], str]:
        """`models` with the first to give way first, and the reason. Those never recorded lead."""
        strangers = [model for model in models if model not in self._rhythms]
        by_age = sorted(self._rhythms.keys() & models, key=lambda model: self._rhythms[model].last_turn)
        if self._trusted:
            return strangers + sorted(by_age, key=self._expected_wait, reverse=True), "expected back last"
        return strangers + by_age, "least recently used"

    def _expected_wait(self, model: K) -> float:
        return self._rhythms[model].expected_wait(self._turn)

    def _score(self, misses_saved: int) -> None:
        self._lead = self._lead * _FADE + misses_saved
        self._lead_variance = self._lead_variance * _FADE**2 + misses_saved**2
        luck = 0 if self._trusted else _STANDARD_ERRORS * sqrt(self._lead_variance)
        self._trusted = self._lead > max(luck, 1)

    def _raise_in_forecast_stack(self, model: K) -> None:
        """Each cache that missed `model` takes it in, and evicts the one that it expects back last."""
        stack = self._forecast_stack
        found_at = stack.index(model)
        evicted, evicted_wait = model, -inf
        for depth in range(found_at):
            if (wait := self._expected_wait(stack[depth])) >= evicted_wait:
                stack[depth], evicted, evicted_wait = evicted, stack[depth], wait
        stack[found_at] = evicted
