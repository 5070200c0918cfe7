"""Has nodes fetch a model's layers while it still runs elsewhere, so that a move stalls no reply."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

from nexamux.backends.remote import RemoteRunner
from nexamux.memory.placement import Range
from nexamux.memory.spread import Spread
from nexamux.memory.tenant import Tenant

Watch = Callable[[Future[None]], Future[None]]  # has the engine woken when it is done


class _Fetch(NamedTuple):
    ranges: tuple[Range, ...]
    parts: tuple[Tenant, ...]
    futures: list[Future[None]]


class Prefetches:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._under_way: dict[Spread, _Fetch] = {}
        self._done: WeakKeyDictionary[Spread, tuple[Range, ...]] = WeakKeyDictionary()

    def is_done(self, model: Spread, ranges: tuple[Range, ...]) -> bool:
        """If not it is begun, unless the model has another under way."""
        if self._done.get(model) == ranges:
            return True
        if model not in self._under_way:
            parts = model.parts_for(ranges)
            futures = [cast(RemoteRunner, part.runner).ready for part in parts if part.pager.remote]
            self._under_way[model] = _Fetch(ranges, parts, list(map(self._watch, futures)))
        return False

    def forget(self, model: Spread) -> None:
        """It has moved, and a device's number may stand for another node by the next time."""
        self._done.pop(model, None)

    def collect(self) -> list[Spread]:
        """The models whose fetches have just ended. The weights wait in the nodes' caches."""
        ended = [model for model, each in self._under_way.items() if all(map(Future.done, each.futures))]
        for model in ended:
            self._done[model], parts, _ = self._under_way.pop(model)
            for part in parts:
                part.close_runner()
        return ended
