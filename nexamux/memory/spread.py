"""A model, as memory sees it: ranges of its layers, each the tenant of one device."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from nexamux.backends.device import Costs
from nexamux.backends.program import Program
from nexamux.memory.fit import held_window, longest_run, tokens_that_fit
from nexamux.memory.pager import Pager
from nexamux.memory.placement import (
    Anatomy,
    Offer,
    Range,
    most_tokens,
    place,
    place_on_nodes,
    ranges_by_share,
)
from nexamux.memory.tenant import Tenant
from nexamux.weights.file import ModelFile

if TYPE_CHECKING:
    from nexamux.memory.memory import Memory

T = TypeVar("T")

_LOAD_OF_A_RESIDENT = 0.25  # an idle model, against one sequence: it may be wanted again


class _Label(Generic[T]):
    """An attribute that a model's tenants carry too, since they may not refer to it."""

    def __init__(self, default: T) -> None:
        self._default = default

    def __get__(self, model: "Spread", _: object) -> T:
        value: T = model.labels.get(self, self._default)
        return value

    def __set__(self, model: "Spread", value: T) -> None:
        model.labels[self] = value
        for copy in model.copies:
            copy.label_parts()


class Spread:
    name = _Label("")
    priority = _Label(0)

    def __init__(self, name: str, memory: "Memory", program: Program, file: ModelFile) -> None:
        self._set_up(memory, program, file)
        self.labels: dict[object, Any] = {}
        self.name = name
        self.placed = memory.alone or bool(memory.shares)  # else `parts` is a first guess
        self._costs = WeakKeyDictionary[Pager, Costs]()
        for pager in memory.pagers:
            self._costs_on(pager)
        ranges = self._shared_ranges() or (Range(next(iter(memory.usable), 0), 0, program.layers),)
        self.occupy(ranges, self.parts_for(ranges))

    def _set_up(self, memory: "Memory", program: Program, file: ModelFile) -> None:
        self.memory = memory
        self.program = program
        self.file = file
        self.parts: tuple[Tenant, ...] = ()
        self.replicas: tuple[Replica, ...] = ()
        self.spare = False  # another copy would do, so this one's weights are the first to be evicted
        self.warming = False  # being paged in, while another copy takes the requests
        self.fetching = False  # some node has yet to get its weights
        self.paged_in_before = 0
        self._pinned = False

    @property
    def origin(self) -> "Spread":
        """The model that users see."""
        return self

    @property
    def copies(self) -> tuple["Spread", ...]:
        return (self, *self.replicas)

    @property
    def pinned(self) -> bool:
        return self._pinned

    @pinned.setter
    def pinned(self, pinned: bool) -> None:
        for part in self.parts:
            part.pager.pinned_bytes += part.weight_bytes * (pinned - self._pinned)
            part.pinned = pinned
        self._pinned = pinned

    @property
    def context_limit(self) -> int:
        """The most tokens that a sequence may hold, whatever the memory."""
        return 1 << 30

    @property
    def weight_bytes(self) -> int:
        return sum(part.weight_bytes for part in self.parts)

    @property
    def resident_bytes(self) -> int:
        return sum(part.resident_bytes for part in self.parts)

    @property
    def paged_in_bytes(self) -> int:
        return self.paged_in_before + sum(part.paged_in_bytes for part in self.parts)

    @property
    def has_weights(self) -> bool:
        return any(part.resident for part in self.parts)

    @property
    def lacks_layers(self) -> bool:
        """Some would have to be paged in for a step."""
        return not all(part.resident.issuperset(range(part.program.layers)) for part in self.parts)

    @property
    def has_kv(self) -> bool:
        return any(part.kv_bytes or part.spilled_bytes for part in self.parts)

    @property
    def stranded(self) -> bool:
        """It has layers on a lost device, and must be placed again."""
        return any(part.pager.lost for part in self.parts)

    def parts_for(self, ranges: Sequence[Range]) -> tuple[Tenant, ...]:
        """Tenants that hold nothing yet."""
        parts = []
        for device, first, stop in ranges:
            pager, program = self.memory.pagers[device], self.program.cut(first, stop)
            whole = program is self.program
            costs = self._costs_on(pager) if whole else pager.device.costs(program, pager.device.budget_bytes)
            parts.append(Tenant(pager, program, costs, self.file))
        return tuple(parts)

    def occupy(self, ranges: tuple[Range, ...], parts: tuple[Tenant, ...]) -> None:
        """It must be unpinned, and the parts that these replace must hold nothing."""
        self.paged_in_before, self.parts, self.ranges = self.paged_in_bytes, parts, ranges
        self.label_parts()
        self.step_tokens = min(part.costs.step_tokens for part in parts)
        self.step_outputs = min(part.costs.step_outputs for part in parts)

    def is_at(self, ranges: tuple[Range, ...] | None) -> bool:
        """A lost device's number may have passed to another."""
        return ranges == self.ranges and not self.stranded

    def label_parts(self) -> None:
        for part in self.parts:
            part.name, part.priority = self.name, self.priority - self.spare

    def held_tokens(self, beside_pins: bool = True, shrunk: bool = True) -> int:
        """The longest sequence that fits where it is now. Unless `shrunk`, with no other program about."""
        held = min(
            tokens_that_fit(
                part.costs,
                self._budget(part.pager, shrunk),
                part.pager.pinned_bytes * beside_pins,
                part.pinned and beside_pins,
                held_window(self.program),
            )
            for part in self.parts
        )
        return min(held, *(longest_run(part.program, part.costs) for part in self.parts))

    def most_tokens(self, beside_pins: bool = True, shrunk: bool = True) -> int:
        """The longest sequence that fits anywhere that it may go. Unless `shrunk`, awaited nodes count."""
        held, limit = self.held_tokens(beside_pins, shrunk), self.context_limit
        if held >= limit or (self.pinned and beside_pins) or self.memory.alone:
            return min(held, limit)
        devices = sorted({*self.memory.usable, *(() if shrunk else self.memory.awaited)})
        offers = tuple(self._offer(device, shrunk, None if beside_pins else {}) for device in devices)
        # Fixed ranges change only when a device is lost.
        return max(held, most_tokens(offers, limit, self._shared_ranges(devices)))

    def best_ranges(
        self,
        tokens: int,
        pins: Mapping[Pager, int] | None = None,
        stream: bool = True,
        loads: Mapping[Pager, float] | None = None,
        among: Collection[int] | None = None,
    ) -> tuple[Range, ...] | None:
        """`pins` are bytes to allow for, in place of those that are pinned now. `loads` are the sequences
        that devices have. Nodes, and the devices `among` which it is asked to choose, are peers."""
        if ranges := self._shared_ranges():
            return ranges
        devices = self.memory.usable if among is None else among
        if among is None and not self.memory.remote:
            return place(tuple(self._offer(device, True, pins) for device in devices), tokens, stream)
        offers = tuple(self._offer(device, True, pins, loads or {}) for device in devices)
        return place_on_nodes(offers, tokens, stream)

    def streams(self, ranges: Sequence[Range], tokens: int) -> bool:
        """Whether its weights would not all fit there beside such a sequence."""
        offers = ((self._offer(each.device, True, None), self._anatomy.span(each)) for each in ranges)
        return any(offer.excess_bytes(tokens)[span] for offer, span in offers)

    @cached_property
    def _anatomy(self) -> Anatomy:
        return Anatomy(self.program)

    def _costs_on(self, pager: Pager) -> Costs:
        if not (costs := self._costs.get(pager)):
            costs = self._costs[pager] = pager.device.costs(self.program, pager.device.budget_bytes)
        return costs

    def _shared_ranges(self, devices: Collection[int] | None = None) -> tuple[Range, ...]:
        devices = self.memory.usable if devices is None else devices
        shares = [share * (device in devices) for device, share in enumerate(self.memory.shares)]
        return ranges_by_share(shares, self.program.cuts) if any(shares) else ()

    def _offer(
        self,
        device: int,
        shrunk: bool,
        pins: Mapping[Pager, int] | None,
        loads: Mapping[Pager, float] | None = None,
    ) -> Offer:
        memory = self.memory
        pager, speed = memory.pagers[device], memory.speeds[device] if memory.speeds else None
        budget = self._budget(pager, shrunk) - (pager.pinned_bytes if pins is None else pins.get(pager, 0))
        costs, load, taken = self._costs_on(pager), 0.0, 0
        if loads is not None:
            others = [tenant for tenant in pager.tenants if tenant.resident and tenant not in self.parts]
            load = loads.get(pager, 0) + _LOAD_OF_A_RESIDENT * len(others)
            taken = sum(tenant.resident_bytes for tenant in others if not tenant.pinned)
        return Offer(
            device, budget, costs, self._anatomy, speed, longest_run(self.program, costs), load, taken
        )

    def _budget(self, pager: Pager, shrunk: bool) -> int:
        gone = pager.lost and pager not in self.memory.awaited.values()
        return pager.ledger.budget_bytes if shrunk or gone else pager.device.budget_bytes


class Replica(Spread):
    """A further copy of a busy model, with ranges and KV of its own. It is never pinned."""

    def __init__(self, origin: Spread, ranges: tuple[Range, ...]) -> None:
        self._set_up(origin.memory, origin.program, origin.file)
        self._origin = origin
        self.labels, self._costs, self._anatomy = origin.labels, origin._costs, origin._anatomy
        self.placed = self.spare = True
        self.occupy(ranges, self.parts_for(ranges))

    @property
    def origin(self) -> Spread:
        return self._origin

    @property
    def context_limit(self) -> int:
        return self._origin.context_limit
