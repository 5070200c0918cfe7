"""One model's steps on an OpenCL device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from nexamux.backends.device import Step
from nexamux.backends.opencl.binder import Binder, Counts, Launch
from nexamux.backends.opencl.candidates import Candidates
from nexamux.backends.opencl.failures import device_errors
from nexamux.backends.opencl.holdings import Holdings
from nexamux.backends.opencl.launches import unit_launches
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.opencl.shared import Shared
from nexamux.errors import DeviceError
from nexamux.weights.file import ModelFile

Call = tuple[cl.Kernel, tuple[int, int], tuple[int, int]]  # with its global and local size


class OpenCLRunner(Holdings):
    def __init__(self, shared: Shared, plan: Plan, file: ModelFile) -> None:
        super().__init__(shared, plan, file)
        shared.kernels.build_for(plan.program)
        self._candidates = Candidates(shared.kernels, shared.scratch, plan)
        self._launches: dict[int, list[Launch]] = {}  # bound at a unit's first run, while others upload
        self._arena_stamp = -1
        self._counts = Counts()
        self._calls: dict[int, list[Call]] = {}  # each unit's, for as long as steps have the same counts
        self._wanted = 0  # candidates
        self._writes: list[cl.Event] = []  # kept, since dropping a host copy's event waits for it

    def begin(self, step: Step) -> None:
        layout, counts = self._plan.scratch, Counts.of(step)
        outputs = max(counts.outputs, counts.generated, len(step.runs))
        if len(step.hidden) > layout.step_tokens or outputs > layout.step_outputs:
            raise DeviceError("The step is larger than the OpenCL device's scratch.")
        if counts != self._counts:
            self._counts, self._calls = counts, {}
        self._wanted = self._candidates.wanted(step)
        with device_errors("start a step"):
            if self._writes:  # of a step that was abandoned
                self._shared.drop_events(self._writes)
            if self._shared.scratch_user is not self:
                self._shared.scratch_user = None  # whatever becomes of the write
                self._in_table.clear()
                self._write(layout.signs_at, layout.signs)
                self._shared.scratch_user = self
            self._write(0, layout.describe(step, self._kv_blocks, self._wanted))
            self._write(
                layout.buffers[self._plan.program.hidden], np.array(step.hidden, np.float32, order="C")
            )

    def run(self, first_unit: int, stop_unit: int) -> None:
        queue, enqueue = self._shared.queue, cl.enqueue_nd_range_kernel
        with device_errors("run a step"):
            self._make_ready(first_unit, stop_unit)
            for unit in range(first_unit, stop_unit):
                for kernel, items, group in self._calls_of(unit):
                    enqueue(queue, kernel, items, group)
                if unit in (first_unit, stop_unit - 1):  # the device starts while the rest is queued
                    queue.flush()

    def finish(self) -> NDArray[np.float32]:
        with device_errors("finish a step"):
            logits = self._read()
            self._writes.clear()
        self._settle()
        return logits

    def close(self) -> None:
        super().close()
        self._launches.clear()
        self._calls.clear()
        self._shared.drop_events(self._writes)
        if self._shared.scratch_user is self:
            self._shared.scratch_user = None

    def _launches_of(self, unit: int) -> list[Launch]:
        if unit not in self._launches:
            shared = self._shared
            launches = list(unit_launches(Binder(shared.kernels, shared.scratch, self._plan, unit)))
            shared.arena.bind((launch.kernel for launch in launches), -1)
            self._launches[unit] = launches
        return self._launches[unit]

    def _calls_of(self, unit: int) -> list[Call]:
        if unit not in self._calls:
            self._calls[unit] = self._calls_for(self._launches_of(unit))
        return self._calls[unit]

    def _calls_for(self, launches: Sequence[Launch]) -> list[Call]:
        grids = ((launch, *launch.grid(self._counts)) for launch in launches)
        return [
            (launch.kernel, (groups * launch.group_size, rows), (launch.group_size, 1))
            for launch, groups, rows in grids
            if groups and rows
        ]

    def _read(self) -> NDArray[np.float32]:
        shared, counts, buffer = self._shared, self._counts, self._plan.program.logits
        if self._wanted:
            return self._candidates.read(shared.queue, counts.outputs, self._wanted)
        rows = counts.rows(buffer)
        logits = np.empty((rows, buffer.width), np.float32)
        if rows:
            offset = self._plan.scratch.buffers[buffer]
            cl.enqueue_copy(shared.queue, logits, shared.scratch, src_offset=offset)
        else:
            shared.queue.finish()
        return logits

    def _make_ready(self, first_unit: int, stop_unit: int) -> None:
        """Brings the kernels' buffers and the page table up to date."""
        kernels = (launch.kernel for launches in self._launches.values() for launch in launches)
        self._arena_stamp = self._shared.arena.bind(kernels, self._arena_stamp)
        units = range(first_unit, stop_unit)
        if not self._in_table.issuperset(units):
            table = np.concatenate([self._resident[unit] for unit in units])
            self._write(self._plan.scratch.weight_table + 4 * self._plan.first_pages[first_unit], table)
            self._in_table.update(units)

    def _write(self, offset: int, data: NDArray[Any]) -> None:
        if data.size:
            queue, scratch = self._shared.queue, self._shared.scratch
            self._writes.append(cl.enqueue_copy(queue, scratch, data, dst_offset=offset, is_blocking=False))
