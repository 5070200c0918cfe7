"""Which model gives way first. Pure: turns in, an order out."""

from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Forecast(Generic[K]):
    def __init__(self) -> None:
        self._last_turn: dict[K, int] = {}
        self._turns = 0

    def record(self, model: K) -> None:
        """The device turns to `model`."""
        self._turns += 1
        self._last_turn[model] = self._turns

    def forget(self, model: K) -> None:
        self._last_turn.pop(model, None)

    def eviction_order(self, models: Collection[K]) -> tuple[list[K], str]:
        """The first to give way first, and why."""
        return sorted(models, key=lambda model: self._last_turn.get(model, 0)), "least recently used"
