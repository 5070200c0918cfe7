"""Carries the policy out on a device, and charges every byte to its ledger first."""

import time
from collections import deque
from collections.abc import Collection
from functools import cached_property

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from nexamux.backends.device import Device, Runner, Step
from nexamux.backends.program import Program
from nexamux.memory.ledger import Ledger
from nexamux.memory.policy import Holding, units_to_keep, victims
from nexamux.status import Eviction
from nexamux.weights.file import ModelFile

_EVICTIONS_KEPT = 50


class Tenant(Holding):
    """A model, as one device's memory sees it."""

    def __init__(self, name: str, device: Device, program: Program, file: ModelFile) -> None:
        self.name = name
        self.program = program
        self.file = file
        self.costs = device.costs(program, device.budget_bytes)
        self.kv_blocks = 0
        self.retired = False  # no longer offered: released once its last request ends
        self.device = device
        super().__init__(self.costs.unit_bytes)

    @cached_property
    def runner(self) -> Runner:
        return self.device.open(self.program, self.file)

    def close_runner(self) -> None:
        if runner := self.__dict__.pop("runner", None):
            runner.close()


class Pager:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.ledger = Ledger(device.budget_bytes)
        self.scratch_bytes = 0
        self.kv_bytes = 0
        self.paged_in_bytes = 0
        self.evicted_bytes = 0
        self.evictions: deque[Eviction] = deque(maxlen=_EVICTIONS_KEPT)
        self.tenants: list[Tenant] = []  # least recently used first
        self._busy: Collection[Tenant] = ()

    def select(self, tenant: Tenant, busy: Collection[Tenant]) -> None:
        """Makes `tenant` the one that the calls below serve. The `busy` are spared where possible."""
        if tenant in self.tenants:
            self.tenants.remove(tenant)
        self.tenants.append(tenant)
        self._busy = busy
        if (growth := tenant.costs.scratch_bytes - self.scratch_bytes) > 0:
            self._make_room(growth, f"scratch for {tenant.name}")
            self._resize_scratch(tenant.costs.scratch_bytes)

    def new_kv_block(self) -> int:
        tenant = self.tenants[-1]
        size = tenant.costs.kv_block_bytes
        self._make_room(size, f"KV for {tenant.name}")
        with self.ledger.charging(size):
            block = tenant.runner.new_kv_block()
        tenant.kv_blocks += 1
        self.kv_bytes += size
        return block

    def free_kv_blocks(self, tenant: Tenant, blocks: list[int]) -> None:
        while blocks:
            tenant.runner.free_kv_block(blocks.pop())
            tenant.kv_blocks -= 1
            self.kv_bytes -= tenant.costs.kv_block_bytes
            self.ledger.refund(tenant.costs.kv_block_bytes)

    def run(self, step: Step) -> NDArray[np.float32]:
        """Runs each stretch of resident units in one call, and pages the others in on the way."""
        tenant = self.tenants[-1]
        runner = tenant.runner
        stop = len(tenant.unit_bytes) if any(run.outputs for run in step.runs) else tenant.program.layers
        whole = tenant.resident.issuperset(range(stop))
        kept = tenant.resident if whole else self._plan(tenant, stop)
        runner.begin(step)
        start = 0
        for unit in [unit for unit in range(stop) if unit not in tenant.resident]:
            if start < unit:
                runner.run(start, unit)
            self._page_in(tenant, unit)
            start = unit
            if unit not in kept:
                runner.run(unit, start := unit + 1)
                self._evict(tenant, unit, "streamed: the model is larger than its room")
        if start < stop:
            runner.run(start, stop)
        return runner.finish()

    def release(self, tenant: Tenant, reason: str) -> None:
        """Gives back all of a model that has no KV left."""
        for unit in list(tenant.resident):
            self._evict(tenant, unit, reason)
        tenant.close_runner()
        if tenant in self.tenants:
            self.tenants.remove(tenant)

    def _plan(self, tenant: Tenant, stop: int) -> set[int]:
        """Chooses the units to keep, and makes room for them and for the one being streamed."""
        room = self.ledger.budget_bytes - tenant.costs.scratch_bytes - self.kv_bytes
        kept = units_to_keep(tenant.unit_bytes, room)
        for unit in tenant.resident - kept:
            self._evict(tenant, unit, f"KV for {tenant.name}")
        wanted = set(range(stop)) - tenant.resident
        slot = max((tenant.unit_bytes[unit] for unit in wanted - kept), default=0)
        self._make_room(tenant.bytes_of(wanted & kept) + slot, f"weights of {tenant.name}", own_weights=False)
        return kept

    def _make_room(self, size: int, purpose: str, own_weights: bool = True) -> None:
        *others, tenant = self.tenants
        if size > self.ledger.free_bytes and self.scratch_bytes > tenant.costs.scratch_bytes:
            self._resize_scratch(tenant.costs.scratch_bytes)
        candidates = self.tenants if own_weights else others
        for victim, unit in victims(candidates, {tenant, *self._busy}, size - self.ledger.free_bytes):
            self._evict(victim, unit, purpose)

    def _resize_scratch(self, size: int) -> None:
        growth = size - self.scratch_bytes
        with self.ledger.charging(max(growth, 0)):
            self.device.resize_scratch(size)
        self.ledger.refund(max(-growth, 0))
        self.scratch_bytes = size

    def _page_in(self, tenant: Tenant, unit: int) -> None:
        size = tenant.unit_bytes[unit]
        with self.ledger.charging(size):
            tenant.runner.page_in(unit)
        tenant.resident.add(unit)
        self.paged_in_bytes += size

    def _evict(self, tenant: Tenant, unit: int, reason: str) -> None:
        size = tenant.unit_bytes[unit]
        tenant.runner.evict(unit)
        tenant.resident.remove(unit)
        self.ledger.refund(size)
        self.evicted_bytes += size
        last = self.evictions[-1] if self.evictions else None
        if last and (last.model, last.reason) == (tenant.name, reason):
            self.evictions[-1] = replace(
                last, time=time.time(), units=last.units + 1, bytes=last.bytes + size
            )
        else:
            self.evictions.append(
                Eviction(last.serial + 1 if last else 1, time.time(), tenant.name, 1, size, reason)
            )
