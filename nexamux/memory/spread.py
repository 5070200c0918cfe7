"""A model, as memory sees it: ranges of its layers, each the tenant of one device."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from nexamux.backends.program import Program
from nexamux.memory.fit import longest_run, tokens_that_fit
from nexamux.memory.pager import Pager
from nexamux.memory.placement import Offer, Range, most_tokens, place, ranges_by_share
from nexamux.memory.tenant import Tenant
from nexamux.weights.file import ModelFile

if TYPE_CHECKING:
    from nexamux.memory.memory import Memory


class Spread:
    def __init__(self, name: str, memory: "Memory", program: Program, file: ModelFile) -> None:
        self.memory = memory
        self.program = program
        self.file = file
        self.placed = len(memory.pagers) == 1 or bool(memory.shares)  # else `parts` is a first guess
        self.parts: tuple[Tenant, ...] = ()
        self._costs = [pager.device.costs(program, pager.device.budget_bytes) for pager in memory.pagers]
        self._paged_in_before = 0
        self._name, self._pinned, self._priority = name, False, 0
        ranges = self._shared_ranges() or (Range(memory.usable[0], 0, program.layers),)
        self.occupy(ranges, self.parts_for(ranges))

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name
        self._label(self.parts)

    @property
    def pinned(self) -> bool:
        return self._pinned

    @pinned.setter
    def pinned(self, pinned: bool) -> None:
        for part in self.parts:
            part.pager.pinned_bytes += part.weight_bytes * (pinned - self._pinned)
        self._pinned = pinned
        self._label(self.parts)

    @property
    def priority(self) -> int:
        return self._priority

    @priority.setter
    def priority(self, priority: int) -> None:
        self._priority = priority
        self._label(self.parts)

    @property
    def context_limit(self) -> int:
        """The most tokens that a sequence may hold, whatever the memory."""
        return 1 << 30

    @property
    def weight_bytes(self) -> int:
        return sum(part.weight_bytes for part in self.parts)

    @property
    def resident_bytes(self) -> int:
        return sum(part.bytes_of(part.resident.copy()) for part in self.parts)

    @property
    def paged_in_bytes(self) -> int:
        return self._paged_in_before + sum(part.paged_in_bytes for part in self.parts)

    @property
    def has_kv(self) -> bool:
        return any(part.kv_bytes or part.spilled_bytes for part in self.parts)

    def parts_for(self, ranges: Sequence[Range]) -> tuple[Tenant, ...]:
        """Tenants that hold nothing yet."""
        parts = []
        for device, first, stop in ranges:
            pager, program = self.memory.pagers[device], self.program.cut(first, stop)
            whole = program is self.program
            costs = self._costs[device] if whole else pager.device.costs(program, pager.device.budget_bytes)
            parts.append(Tenant(pager, program, costs, self.file))
        return tuple(parts)

    def occupy(self, ranges: tuple[Range, ...], parts: tuple[Tenant, ...]) -> None:
        """It must be unpinned, and the parts that these replace must hold nothing."""
        self._label(parts)
        self._paged_in_before, self.parts, self.ranges = self.paged_in_bytes, parts, ranges
        self.step_tokens = min(part.costs.step_tokens for part in parts)
        self.step_outputs = min(part.costs.step_outputs for part in parts)

    def held_tokens(self, beside_pins: bool = True, shrunk: bool = True) -> int:
        """The longest sequence that fits where it is now. Unless `shrunk`, with no other program about."""
        held = min(
            tokens_that_fit(
                part.costs,
                _budget(part.pager, shrunk),
                part.pager.pinned_bytes * beside_pins,
                part.pinned and beside_pins,
            )
            for part in self.parts
        )
        return min(held, *(longest_run(part.program, part.costs) for part in self.parts))

    def most_tokens(self, beside_pins: bool = True, shrunk: bool = True) -> int:
        """The longest sequence that fits anywhere that it may go."""
        held, limit = self.held_tokens(beside_pins, shrunk), self.context_limit
        if held >= limit or (self.pinned and beside_pins) or len(self.memory.pagers) == 1:
            return min(held, limit)
        offers = self._offers(shrunk, None if beside_pins else {})
        if not (ranges := self._shared_ranges()):
            return max(held, most_tokens(offers, limit))
        # Fixed ranges change only when a device is lost.
        by_device = {offer.device: offer for offer in offers}
        return max(held, min(by_device[at].most_tokens(stop - first, limit) for at, first, stop in ranges))

    def best_ranges(
        self, tokens: int, pins: Mapping[Pager, int] | None = None, stream: bool = True
    ) -> tuple[Range, ...] | None:
        """`pins` are bytes to allow for, in place of those that are pinned now."""
        return self._shared_ranges() or place(self._offers(True, pins), tokens, stream)

    def _shared_ranges(self) -> tuple[Range, ...]:
        memory = self.memory
        shares = [share * (device in memory.usable) for device, share in enumerate(memory.shares)]
        return ranges_by_share(shares, self.program.layers) if shares else ()

    def _offers(self, shrunk: bool, pins: Mapping[Pager, int] | None) -> tuple[Offer, ...]:
        memory, program = self.memory, self.program
        offers = []
        for device in memory.usable:
            pager, speed = memory.pagers[device], memory.speeds[device] if memory.speeds else None
            budget = _budget(pager, shrunk) - (pager.pinned_bytes if pins is None else pins.get(pager, 0))
            costs = self._costs[device]
            longest = longest_run(program, costs)
            offers.append(
                Offer(device, budget, costs, program.layers, program.layer_bytes[0][0], speed, longest)
            )
        return tuple(offers)

    def _label(self, parts: Sequence[Tenant]) -> None:
        for part in parts:
            part.name, part.pinned, part.priority = self._name, self._pinned, self._priority


def _budget(pager: Pager, shrunk: bool) -> int:
    return pager.ledger.budget_bytes if shrunk or pager.lost else pager.device.budget_bytes
