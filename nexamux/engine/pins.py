"""Which models are pinned, and where. A pinned model moves only when it must, and is then pinned anew."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from weakref import WeakSet

from nexamux.engine.model import Model
from nexamux.engine.options import ModelOptions
from nexamux.engine.placer import FIRST_CONTEXT
from nexamux.errors import RequestError
from nexamux.memory.fit import Footprint, held_window, working_bytes
from nexamux.memory.memory import Memory
from nexamux.memory.pager import Pager
from nexamux.memory.placement import Range
from nexamux.memory.spread import Spread
from nexamux.memory.tenant import Tenant
from nexamux.sizes import format_bytes

log = logging.getLogger(__name__)

_Layout = tuple[tuple[Range, ...], tuple[Tenant, ...]]


class Pins:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._models: set[Model] = set()  # and those that a move has unpinned
        self._unfit: WeakSet[Model] = WeakSet()

    @property
    def models(self) -> set[Model]:
        return {model for model in self._models if model.pinned}

    def change(self, changes: Mapping[Model, ModelOptions], busy: Collection[Spread]) -> None:
        """All or nothing. A model that is newly pinned and not `busy` may move to where it fits."""
        wanted = {m for m in (*self.models, *changes) if changes.get(m, m.options).pin and not m.retired}
        layouts = {model: (model.ranges, model.parts) for model in wanted & self.models}
        for model in sorted(wanted - self.models, key=lambda model: model.name):
            here = model.ranges, model.parts
            stays = model in busy or (model.has_kv and not self._complaint(layouts | {model: here}))
            layouts[model] = here if stays else _best_layout(model, changes[model], layouts.values()) or here
        if complaint := self._complaint(layouts):
            raise RequestError(complaint, "pin")
        for model, (ranges, parts) in layouts.items():
            if parts != model.parts:
                self._memory.move(model, ranges, parts)
            model.placed = True
        for model in self.models - wanted:
            model.pinned = False
            self._models.remove(model)
        for model in wanted:
            model.pinned = True
            self._memory.models[model] = None  # it holds room, even before it is loaded
            self._models.add(model)

    def drop_retired(self) -> None:
        for model in [model for model in self._models if model.retired]:
            model.pinned = False
            self._models.remove(model)

    def restore(self, busy: Collection[Spread]) -> None:
        """Pins again the idle models that have moved or lost their device, where they fit."""
        for model in sorted(self._models - self.models - set(busy), key=lambda model: model.name):
            self._models.remove(model)
            try:
                self.change({model: model.options}, busy)
            except RequestError as error:
                if self._memory.remote:  # a node may join
                    self._models.add(model)
                if model not in self._unfit:
                    log.warning("%r is no longer pinned. %s", model.name, error)
                self._unfit.add(model)
            else:
                self._unfit.discard(model)

    def _complaint(self, layouts: dict[Model, _Layout]) -> str | None:
        for pager, total in _pinned_bytes(layouts.values()).items():
            here = {
                model: part for model, (_, parts) in layouts.items() for part in parts if part.pager is pager
            }
            needed = max(
                working_bytes(part.costs, total, pinned=True)
                + Footprint.of(part.costs, held_window(model.program)).bytes_for(1)
                for model, part in here.items()
            )
            budget = 0 if pager.lost else pager.device.budget_bytes
            if needed > budget:
                terms = sorted(
                    f"{model.name} {format_bytes(part.weight_bytes)}" for model, part in here.items()
                )
                where = f" on {pager.device.name}" if len(self._memory.pagers) > 1 else ""
                return (
                    f"The pins don't fit{where}: {' + '.join(terms)} + {format_bytes(needed - total)} of "
                    f"scratch and KV = {format_bytes(needed, round_up=True)}, "
                    f"but the budget is {format_bytes(budget)}."
                )
        return None


def _best_layout(model: Model, options: ModelOptions, others: Iterable[_Layout]) -> _Layout | None:
    pins = _pinned_bytes(others)
    for tokens in (options.context, min(FIRST_CONTEXT, model.context_limit), 1):
        if tokens and (ranges := model.best_ranges(tokens, pins, stream=False)):
            return ranges, model.parts if model.is_at(ranges) else model.parts_for(ranges)
    return None


def _pinned_bytes(layouts: Iterable[_Layout]) -> Counter[Pager]:
    totals: Counter[Pager] = Counter()
    for part in (part for _, parts in layouts for part in parts):
        totals[part.pager] += part.weight_bytes
    return totals
