"""Carries the policies out on a device, and charges every byte to its ledger first."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.device import Device, Runner, Step
from nexamux.backends.program import Store
from nexamux.backends.remote import RemoteDevice, RemoteRunner
from nexamux.errors import DeviceError, DeviceFullError
from nexamux.memory.experts import offer_expert, run_routed
from nexamux.memory.forecast import Forecast
from nexamux.memory.history import History
from nexamux.memory.kv import KVStore
from nexamux.memory.ledger import Ledger
from nexamux.memory.policy import units_to_evict, units_to_keep
from nexamux.memory.readahead import ReadAhead
from nexamux.memory.staging import Staging
from nexamux.memory.tenant import Tenant

if TYPE_CHECKING:
    from nexamux.memory.spread import Spread

# For this long, a conversation that can't be spilled is worth more than an idle model's weights.
CONVERSATION_SECONDS = 600
# After this many steps in a row, a model that fits takes others' room for experts that no token has chosen.
SETTLED_STEPS = 128

_STREAMED = "streamed: the model is larger than its room"


class Pager:
    """Used as a context manager, it takes any DeviceError raised inside as its own device's."""

    def __init__(self, device: Device, kv: KVStore, staging: Staging, history: History) -> None:
        self.device = device
        self.remote = isinstance(device, RemoteDevice)
        self.ledger = Ledger(device.budget_bytes)  # whose budget shrinks if another program takes memory
        self.tenants: list[Tenant] = []  # that may hold memory; the selected one is last
        self.pinned_bytes = 0
        self.scratch_bytes = 0
        self.busy_kv_bytes = 0  # on the device, with a user
        self.paged_in_bytes = 0
        self.evicted_bytes = 0
        self.notice: str | None = None  # why its budget has shrunk, or it is lost
        self.fault: DeviceError | None = None  # that the engine has still to act on
        self.lost = False
        self.finish_step: Callable[[], None] | None = None  # one that was left running, or routing on a node
        self._kv = kv
        self._staging = staging
        self._history = history
        self._forecast: Forecast[Tenant] = Forecast()
        self._read_ahead = ReadAhead(staging.holds)
        self._busy: Collection[Spread] = ()
        self._steps_in_a_row = 0  # of the selected tenant

    def __enter__(self) -> None:
        if self.finish_step:
            self.finish_step()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, DeviceError):
            self.fault = error

    def select(self, tenant: Tenant, busy: Collection["Spread"]) -> None:
        """Makes `tenant` the one that room is made for. The `busy` are spared where possible."""
        if self.finish_step and self.remote:  # it has yet to page its experts in
            self.finish_step()
        if self.tenants[-1:] != [tenant]:
            self.tenants = [*(other for other in self.tenants if other is not tenant), tenant]
            self._forecast.record(tenant)
            self._steps_in_a_row = 0
        self._staging.touch(tenant, time.monotonic())
        self._busy = busy
        if (growth := tenant.costs.scratch_bytes - self.scratch_bytes) > 0:
            with self:
                self._make_room(growth, "scratch")
                self._resize_scratch(tenant.costs.scratch_bytes)

    @contextmanager
    def taking_kv(self, tenant: Tenant, store: Store = Store.KV) -> Iterator[None]:
        """Makes room for the selected tenant's block that is allocated inside, and charges for it."""
        size = tenant.costs.block_bytes(store)
        with self:
            self._make_room(size, "KV")
            with self.ledger.charging(size):
                yield
        tenant.kv_bytes += size
        self.busy_kv_bytes += size

    def run(self, step: Step) -> NDArray[np.float32]:
        return self.start(step).finish()

    def start(self, step: Step) -> Runner:
        for _ in self.stages(step):
            pass
        return self.tenants[-1].runner

    def stages(self, step: Step) -> Iterator[Future[NDArray[np.int32]]]:
        """Runs each stretch of resident units in one call, and pages the others in on the way. Wherever it
        would wait for a node's choice of experts, it yields that first."""
        tenant = self.tenants[-1]
        runner = tenant.runner
        stop = len(tenant.unit_bytes) if any(run.outputs for run in step.runs) else tenant.program.layers
        self._steps_in_a_row += 1
        if tenant.resident.issuperset(range(stop)) and tenant.resident_expert_bytes == tenant.expert_bytes:
            runner.begin(step)
            runner.run(0, stop)
            return
        kept, expert_room = self._plan(tenant, stop)
        fits = tenant.expert_bytes <= expert_room
        to_complete = self._layers_to_complete(tenant) if fits else 0
        runner.begin(step)
        start, arrivals = 0, self._arrivals(tenant, [u for u in range(stop) if u not in tenant.resident])
        for unit in range(stop):
            absent, lacking = unit not in tenant.resident, tenant.lacks_experts(unit)
            if start < unit and (absent or lacking):
                runner.run(start, start := unit)
            if absent:
                self._page_in(tenant, next(arrivals))
            if lacking and to_complete:
                to_complete -= 1
                for expert in self._arrivals(tenant, sorted(tenant.experts.absent(unit))):
                    self._page_in(tenant, expert)
            elif lacking:
                yield from self._run_routed(tenant, unit, expert_room)
                start = unit + 1
            elif not fits and unit < len(tenant.expert_units):
                tenant.experts.overlook(unit)
            if unit not in kept:
                if start == unit:
                    runner.run(unit, start := unit + 1)
                self._displace(tenant, unit, _STREAMED, streamed=True)
        if start < stop:
            runner.run(start, stop)

    def preload(self, most_seconds: float) -> bool:
        """Pages in what would stay of the selected model, for a while. Returns whether that is done."""
        tenant, deadline = self.tenants[-1], time.monotonic() + most_seconds
        kept, expert_room = self._plan(tenant, len(tenant.unit_bytes))
        missing = list(kept - tenant.resident)
        expert_room -= tenant.resident_expert_bytes
        for expert in tenant.experts.absent() if tenant.expert_bytes else ():
            if (expert_room := expert_room - tenant.size_of(expert)) < 0:
                break
            missing.append(expert)
        for unit in self._arrivals(tenant, sorted(missing)):
            self._page_in(tenant, unit)
            if time.monotonic() > deadline:
                return False
        return True

    def unload(self, tenant: Tenant, reason: str) -> None:
        """Gives back all that a tenant with no sequence has on the device. Its conversations are spilled."""
        for unit in list(tenant.resident):
            self._evict(tenant, unit, reason)
        self._staging.drop(tenant)
        with self:
            self._kv.vacate(self, self.device.budget_bytes, inf, tenant)
        tenant.close_runner()
        if not any(other.resident or other.kv_bytes for other in self.tenants):
            self._resize_scratch(0)
        self.trim()

    def trim(self) -> None:
        if not self.lost:
            with suppress(DeviceError), self:
                self.device.trim()

    def forget(self, tenant: Tenant, reason: str) -> None:
        """Unloads a tenant that has no KV, for good."""
        if tenant in self.tenants:
            self.unload(tenant, reason)
            self.tenants = [other for other in self.tenants if other is not tenant]
            self._forecast.forget(tenant)

    def shrink(self, error: DeviceFullError) -> None:
        """What is charged beyond the new budget is given up as room is next made."""
        budget = self.ledger.budget_bytes
        # It always falls, or the same step could fail for ever.
        self.ledger.budget_bytes = error.usable_bytes if error.usable_bytes < budget else budget * 15 // 16
        self.notice = str(error)

    def regrow(self) -> None:
        if not self.lost and self.ledger.budget_bytes < self.device.budget_bytes:
            with suppress(DeviceError), self:
                self.ledger.budget_bytes = max(self.ledger.budget_bytes, self.device.regrow())
            if self.ledger.budget_bytes == self.device.budget_bytes:
                self.notice = None

    def _plan(self, tenant: Tenant, stop: int) -> tuple[set[int], int]:
        """Chooses the units to keep, and makes room for them and for the one being streamed. Also returns
        what is left for experts, which take it only as they come."""
        pins = sum(other.resident_bytes for other in self.tenants[:-1] if other.pinned)
        room = self.ledger.budget_bytes - tenant.costs.scratch_bytes - self.busy_kv_bytes - pins
        units, one_expert = tenant.unit_bytes, max(tenant.costs.expert_bytes, default=0)
        kept = units_to_keep(units, room - one_expert)
        streamed = [unit for unit in range(len(units)) if unit not in kept]
        for unit in tenant.resident.intersection(streamed):
            self._displace(tenant, unit, _own_reason(tenant, f"KV of {tenant.name}"))
        expert_room = room - sum(units[unit] for unit in kept) - (max(units) if streamed else 0)
        expert_room = max(expert_room, one_expert)
        self._take_experts(tenant, tenant.resident_expert_bytes - expert_room, _STREAMED)
        if tenant.expert_bytes and tenant.weight_bytes - tenant.resident_bytes > self.ledger.free_bytes:
            self._shrink_scratch()  # which can't be done once the step has begun
        wanted = set(range(stop)) - tenant.resident
        slot = max((units[unit] for unit in wanted - kept), default=0)
        self._make_room(tenant.bytes_of(wanted & kept) + slot, "weights", own_weights=False)
        return kept, expert_room

    def _layers_to_complete(self, tenant: Tenant) -> int:
        """In this step, of a model that fits. A layer that has all its experts no longer stops to route."""
        if self.remote:  # where each stop is a round trip
            return len(tenant.expert_units)
        spare = tenant.weight_bytes - tenant.resident_bytes <= self.ledger.free_bytes
        return spare or tenant.pinned or (self._steps_in_a_row > SETTLED_STEPS and len(self._busy) <= 1)

    def _run_routed(self, tenant: Tenant, layer: int, room: int) -> Iterator[Future[NDArray[np.int32]]]:
        if self.remote:
            yield (routed := cast(RemoteRunner, tenant.runner).submit_route(layer))
            choices = routed.result()
        else:
            choices = tenant.runner.route(layer)
        displace = partial(self._displace, tenant, reason=_STREAMED)
        arrivals = partial(self._arrivals, tenant, scattered=True)
        run_routed(tenant, layer, choices, room, arrivals, partial(self._page_in, tenant), displace)

    def _arrivals(self, tenant: Tenant, units: Sequence[int], scattered: bool = False) -> Iterator[int]:
        """Another machine has no use for this one's page cache."""
        return iter(units) if self.remote else self._read_ahead.through(tenant, units, scattered)

    def _make_room(self, size: int, purpose: str, own_weights: bool = True) -> None:
        """Takes what is cheapest to get back first."""
        *others, tenant = self.tenants
        if size <= self.ledger.free_bytes:
            return
        self._shrink_scratch()
        purpose = f"{purpose} of {tenant.name}"
        unpinned = [other for other in others if other.resident and not other.pinned]
        busy = {part for model in self._busy for part in model.parts}
        own = [tenant] if own_weights else []
        self._kv.vacate(self, size, time.monotonic() - CONVERSATION_SECONDS)
        self._take_weights([other for other in unpinned if other not in busy], size, purpose)
        self._kv.vacate(self, size, inf)
        self._take_weights(unpinned, size, purpose)
        self._take_weights(own, size, purpose)
        # Only a reply that began before a pin, and has no other way to finish, gets this far.
        self._take_weights(others, size, purpose)

    def _take_weights(self, tenants: Sequence[Tenant], size: int, purpose: str) -> None:
        if size <= self.ledger.free_bytes or not tenants:
            return
        order, why = self._forecast.eviction_order(tenants)
        for victim in sorted(order, key=lambda victim: victim.priority):
            if victim.priority < max(other.priority for other in tenants):
                reason = f"{purpose}; lower priority"
            else:
                reason = f"{purpose}; {why}" if len(tenants) > 1 else purpose
            if victim is self.tenants[-1]:
                reason = _own_reason(victim, reason)
            self._take_experts(victim, size - self.ledger.free_bytes, reason)
            for unit in units_to_evict(victim.unit_bytes, victim.resident, size - self.ledger.free_bytes):
                self._displace(victim, unit, reason)

    def _take_experts(self, tenant: Tenant, size: int, reason: str) -> None:
        left = max(tenant.resident_expert_bytes - size, 0)
        while tenant.resident_expert_bytes > left and (unit := tenant.experts.resident.coldest()) is not None:
            self._displace(tenant, unit, reason)

    def _shrink_scratch(self) -> None:
        if self.scratch_bytes > (needed := self.tenants[-1].costs.scratch_bytes):
            self._resize_scratch(needed)

    def _resize_scratch(self, size: int) -> None:
        growth = size - self.scratch_bytes
        with self.ledger.charging(max(growth, 0)):
            self.device.resize_scratch(size)
        self.ledger.refund(max(-growth, 0))
        self.scratch_bytes = size

    def _page_in(self, tenant: Tenant, unit: int) -> None:
        size = tenant.size_of(unit)
        self._make_room(size, "weights", own_weights=False)
        started = time.monotonic()
        with self.ledger.charging(size):
            tenant.runner.page_in(unit)
        tenant.note(unit, resident=True)
        self.paged_in_bytes += size
        tenant.paged_in_bytes += size
        self._history.page_in(tenant.name, size, started)

    def _displace(self, tenant: Tenant, unit: int, reason: str, streamed: bool = False) -> None:
        """Evicts a unit that will be wanted again."""
        self._evict(tenant, unit, reason)
        if tenant.is_expert(unit):
            offer_expert(self._staging, tenant, unit, time.monotonic())
        else:
            self._staging.offer(tenant, unit, time.monotonic(), streamed)

    def _evict(self, tenant: Tenant, unit: int, reason: str) -> None:
        size = tenant.size_of(unit)
        tenant.runner.evict(unit)
        tenant.note(unit, resident=False)
        self.ledger.refund(size)
        self.evicted_bytes += size
        self._history.evict(tenant.name, size, reason)


def _own_reason(tenant: Tenant, reason: str) -> str:
    """Experts come and go at every step. Under one reason, the history keeps one entry for it all."""
    return _STREAMED if tenant.expert_bytes else reason
