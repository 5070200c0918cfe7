"""Carries the policies out on a device, and charges every byte to its ledger first."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import inf
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.device import Device, Step
from nexamux.backends.program import Store
from nexamux.errors import DeviceError, DeviceFullError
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


class Pager:
    """Used as a context manager, it takes any DeviceError raised inside as its own device's."""

    def __init__(self, device: Device, kv: KVStore, staging: Staging, history: History) -> None:
        self.device = device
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
        self._kv = kv
        self._staging = staging
        self._history = history
        self._forecast: Forecast[Tenant] = Forecast()
        self._read_ahead = ReadAhead(staging.holds)
        self._busy: Collection[Spread] = ()

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, DeviceError):
            self.fault = error

    def select(self, tenant: Tenant, busy: Collection["Spread"]) -> None:
        """Makes `tenant` the one that room is made for. The `busy` are spared where possible."""
        if self.tenants[-1:] != [tenant]:
            self.tenants = [*(other for other in self.tenants if other is not tenant), tenant]
            self._forecast.record(tenant)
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
        """Runs each stretch of resident units in one call, and pages the others in on the way."""
        tenant = self.tenants[-1]
        runner = tenant.runner
        stop = len(tenant.unit_bytes) if any(run.outputs for run in step.runs) else tenant.program.layers
        kept = tenant.resident if tenant.resident.issuperset(range(stop)) else self._plan(tenant, stop)
        runner.begin(step)
        start = 0
        missing = [unit for unit in range(stop) if unit not in tenant.resident]
        for unit in self._read_ahead.through(tenant, missing):
            if start < unit:
                runner.run(start, unit)
            self._page_in(tenant, unit)
            start = unit
            if unit not in kept:
                runner.run(unit, start := unit + 1)
                self._displace(tenant, unit, "streamed: the model is larger than its room", streamed=True)
        if start < stop:
            runner.run(start, stop)
        return runner.finish()

    def preload(self, most_seconds: float) -> bool:
        """Pages in what would stay of the selected model, for a while. Returns whether that is done."""
        tenant, deadline = self.tenants[-1], time.monotonic() + most_seconds
        missing = sorted(self._plan(tenant, len(tenant.unit_bytes)) - tenant.resident)
        for unit in self._read_ahead.through(tenant, missing):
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

    def _plan(self, tenant: Tenant, stop: int) -> set[int]:
        """Chooses the units to keep, and makes room for them and for the one being streamed."""
        pins = sum(other.bytes_of(other.resident) for other in self.tenants[:-1] if other.pinned)
        room = self.ledger.budget_bytes - tenant.costs.scratch_bytes - self.busy_kv_bytes - pins
        kept = units_to_keep(tenant.unit_bytes, room)
        for unit in tenant.resident - kept:
            self._displace(tenant, unit, f"KV of {tenant.name}")
        wanted = set(range(stop)) - tenant.resident
        slot = max((tenant.unit_bytes[unit] for unit in wanted - kept), default=0)
        self._make_room(tenant.bytes_of(wanted & kept) + slot, "weights", own_weights=False)
        return kept

    def _make_room(self, size: int, purpose: str, own_weights: bool = True) -> None:
        """Takes what is cheapest to get back first."""
        *others, tenant = self.tenants
        if size <= self.ledger.free_bytes:
            return
        if self.scratch_bytes > tenant.costs.scratch_bytes:
            self._resize_scratch(tenant.costs.scratch_bytes)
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
            for unit in units_to_evict(victim.unit_bytes, victim.resident, size - self.ledger.free_bytes):
                self._displace(victim, unit, reason)

    def _resize_scratch(self, size: int) -> None:
        growth = size - self.scratch_bytes
        with self.ledger.charging(max(growth, 0)):
            self.device.resize_scratch(size)
        self.ledger.refund(max(-growth, 0))
        self.scratch_bytes = size

    def _page_in(self, tenant: Tenant, unit: int) -> None:
        size, started = tenant.unit_bytes[unit], time.monotonic()
        with self.ledger.charging(size):
            tenant.runner.page_in(unit)
        tenant.resident.add(unit)
        self.paged_in_bytes += size
        tenant.paged_in_bytes += size
        self._history.page_in(tenant.name, size, started)

    def _displace(self, tenant: Tenant, unit: int, reason: str, streamed: bool = False) -> None:
        """Evicts a unit that will be wanted again."""
        self._evict(tenant, unit, reason)
        self._staging.offer(tenant, unit, time.monotonic(), streamed)

    def _evict(self, tenant: Tenant, unit: int, reason: str) -> None:
        size = tenant.unit_bytes[unit]
        tenant.runner.evict(unit)
        tenant.resident.remove(unit)
        self.ledger.refund(size)
        self.evicted_bytes += size
        self._history.evict(tenant.name, size, reason)
