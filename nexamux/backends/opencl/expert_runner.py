"""What a runner adds for experts: their part of the page table, and a layer run in three stages."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from nexamux.backends.device import Step
from nexamux.backends.opencl.expert_launches import routed_rows
from nexamux.backends.opencl.expert_layout import Work
from nexamux.backends.opencl.failures import device_errors
from nexamux.backends.opencl.geometry import MOST_EXPERTS
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.opencl.runner import Call, OpenCLRunner
from nexamux.backends.opencl.shared import Shared
from nexamux.weights.file import ModelFile

_ROUTE, _EXPERTS, _MIX = range(3)


class ExpertRunner(OpenCLRunner):
    def __init__(self, shared: Shared, plan: Plan, file: ModelFile) -> None:
        super().__init__(shared, plan, file)
        self._work = {
            layer: Work(op) for layer, unit in enumerate(plan.program.units) if (op := unit.experts)
        }
        self._stages: dict[int, list[list[Call]]] = {}  # each layer's, for as long as `_calls` last
        # A copy of the device's, so that another model's turn costs one write, and no walk over the experts.
        self._first_page = plan.experts.first_pages[0]
        self._table = np.zeros(plan.experts.first_pages[-1] - self._first_page, np.uint32)
        self._table_stamp = -1
        self._unwritten = range(0)

    def page_in(self, unit: int) -> None:
        super().page_in(unit)
        if unit >= len(self._plan.units):
            self._enter(unit)
            self._doubled.discard(unit)  # it may well be evicted soon, and should not then come from the disk

    def begin(self, step: Step) -> None:
        if self._work and self._shared.scratch_user is not self:
            if (stamp := self._shared.arena.stamp) != self._table_stamp:  # pages may have moved
                self._table_stamp = stamp
                for unit in self._resident.keys() - range(len(self._plan.units)):
                    self._enter(unit)
            self._unwritten = range(len(self._table))
        calls = self._calls
        try:
            super().begin(step)
        finally:
            if self._calls is not calls:
                self._stages.clear()

    def route(self, layer: int) -> NDArray[np.int32]:
        op = self._plan.program.units[layer].experts
        assert op
        chosen = np.empty(routed_rows(self._counts, op.source.value.per_output) * op.used, np.uint32)
        with device_errors("choose experts"):
            self._run_stage(layer, _ROUTE)
            if len(chosen):
                offset = self._plan.scratch.buffers[self._work[layer].chosen]
                cl.enqueue_copy(self._shared.queue, chosen, self._shared.scratch, src_offset=offset)
        return np.bincount(chosen, minlength=op.count).astype(np.int32)

    def run_experts(self, layer: int, experts: Sequence[int]) -> None:
        wanted = sum(1 << int(expert) for expert in experts).to_bytes(MOST_EXPERTS // 8, "little")
        with device_errors("run experts"):
            self._write(self._plan.scratch.buffers[self._work[layer].wanted], np.frombuffer(wanted, np.uint8))
            self._run_stage(layer, _EXPERTS)

    def mix(self, layer: int) -> None:
        with device_errors("run a step"):
            self._run_stage(layer, _MIX)

    def close(self) -> None:
        super().close()
        self._stages.clear()

    def _run_stage(self, layer: int, stage: int) -> None:
        queue = self._shared.queue
        self._make_ready(layer, layer + 1)
        if layer not in self._stages:
            launches = self._launches_of(layer)
            middle = [at for at, launch in enumerate(launches) if launch.of_experts]
            first, stop = middle[0], middle[-1] + 1
            parts = launches[:first], launches[first:stop], launches[stop:]
            self._stages[layer] = [self._calls_for(part) for part in parts]
        for kernel, items, group in self._stages[layer][stage]:
            cl.enqueue_nd_range_kernel(queue, kernel, items, group)
        queue.flush()

    def _make_ready(self, first_unit: int, stop_unit: int) -> None:
        super()._make_ready(first_unit, stop_unit)
        if span := self._unwritten:
            at = self._plan.scratch.weight_table + 4 * (self._first_page + span.start)
            self._write(at, self._table[span.start : span.stop].copy())
            self._unwritten = range(0)

    def _enter(self, unit: int) -> None:
        start, pages = self._plan.experts.first_page(unit) - self._first_page, self._resident[unit]
        stop = start + len(pages)
        self._table[start:stop] = pages
        before = self._unwritten or range(start, stop)
        self._unwritten = range(min(start, before.start), max(stop, before.stop))
