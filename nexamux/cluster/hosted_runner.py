"""A range of a model on a node: its real runner, under the block numbers that the daemon chose."""

import time
from collections.abc import Sequence
from threading import Condition
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.device import Device, Run, Runner, Step
from nexamux.backends.program import Program, Store
from nexamux.cluster.wire import Rows, pack_rows
from nexamux.errors import ModelError
from nexamux.weights.file import ModelFile

_STORES = tuple(Store)


class HostedRunner:
    """It can give its file up between steps, and carries on once it has another with the same content.

    All but `lacks_weights` is called with `turn` held.
    """

    def __init__(self, device: Device, turn: Condition, spilled: dict[int, object]) -> None:
        self.error: ModelError | None = None
        self.waiting = False  # for weights
        self.in_step = False
        self.last_used = time.monotonic()
        self.file: ModelFile | None = None
        self._device = device
        self._turn = turn
        self._spilled = spilled  # by the daemon's number, and shared by all the device's runners
        self._program: Program | None = None
        self._runner: Runner | None = None
        self._resident: set[int] = set()
        self._blocks: dict[int, int] = {}
        self._set_aside: dict[int, object] = {}  # the blocks, while there is no runner
        self._runs: list[Run] = []
        self._paging_seconds = 0.0

    def lacks_weights(self) -> bool:
        file = self.file
        return not self.error and (file is None or file.changed())

    def deliver(self, program: Program, file: ModelFile) -> None:
        self.give_up_file()
        self._program, self.file, self.last_used = program, file, time.monotonic()
        self._turn.notify_all()

    def fail(self, error: ModelError) -> None:
        self.error, self.in_step = self.error or error, False
        self._turn.notify_all()

    def give_up_file(self) -> None:
        if runner := self._runner:
            while self._blocks:
                number, block = self._blocks.popitem()
                self._set_aside[number] = runner.spill_kv_block(block)
            for unit in self._resident:
                runner.evict(unit)
            self._runner = None
            runner.close()
        if file := self.file:
            self.file = None
            file.close()

    def page_in(self, unit: int) -> None:
        runner, started = self._opened(), time.monotonic()
        runner.page_in(unit)
        self._resident.add(unit)
        self._paging_seconds += time.monotonic() - started

    def evict(self, unit: int) -> None:
        if self._runner and unit in self._resident:
            self._runner.evict(unit)
        self._resident.discard(unit)

    def new_block(self, number: int, store: int) -> None:
        block = self._opened().new_kv_block(_STORES[store])
        self._blocks[number] = block

    def free_block(self, number: int) -> None:
        if self._runner and number in self._blocks:
            self._runner.free_kv_block(self._blocks.pop(number))
        self._set_aside.pop(number, None)

    def spill_block(self, number: int) -> None:
        if self._runner and number in self._blocks:
            self._spilled[number] = self._runner.spill_kv_block(self._blocks.pop(number))
        elif number in self._set_aside:
            self._spilled[number] = self._set_aside.pop(number)

    def restore_block(self, number: int, spilled: int) -> None:
        block = self._opened().restore_kv_block(self._spilled.pop(spilled))
        self._blocks[number] = block

    def begin(self, runs: Sequence[tuple[Any, ...]], hidden: bytes, width: int) -> None:
        self.in_step = False  # the last may have been given up
        runner, ours = self._opened(), [self._run_of(*fields) for fields in runs]
        self._runs, self.in_step = ours, True
        runner.begin(Step(ours, np.frombuffer(hidden, np.float32).reshape(-1, width)))

    def run(self, first_unit: int, stop_unit: int) -> None:
        self._opened().run(first_unit, stop_unit)

    def route(self, layer: int) -> NDArray[np.int32]:
        return self._opened().route(layer)

    def run_experts(self, layer: int, experts: Sequence[int]) -> None:
        self._opened().run_experts(layer, experts)

    def mix(self, layer: int) -> None:
        self._opened().mix(layer)

    def finish(self) -> tuple[Rows, float]:
        values = self._opened().finish()
        assert self.file and self._program
        if self.file.changed():
            raise ModelError("its copy of the weights changed while it was in use.")
        self.in_step, self.last_used = False, time.monotonic()
        paging_seconds, self._paging_seconds = self._paging_seconds, 0.0
        return pack_rows(values, self._runs if self._program.logits.per_output else ()), paging_seconds

    def close(self) -> None:
        for number in [*self._blocks, *self._set_aside]:
            self.free_block(number)
        self.give_up_file()

    def _run_of(self, kv: list[int], window: list[int], states: list[int], *others: Any) -> Run:
        """Block numbers that the program ignores may be any."""
        position, count, generated, outputs, candidates, chooser = others
        kv, window, (state, after) = ([self._blocks.get(n, 0) for n in each] for each in (kv, window, states))
        return Run(position, count, kv, generated, outputs, candidates, window, state, after, chooser)

    def _opened(self) -> Runner:
        if not self.in_step and self.lacks_weights():
            started, self.waiting = time.monotonic(), True
            try:
                self.give_up_file()
                self._turn.wait_for(lambda: self.file or self.error)
            finally:
                self.waiting = False
            self._paging_seconds += time.monotonic() - started
        if self.error:
            raise self.error.with_traceback(None)
        return self._runner or self._open()

    def _open(self) -> Runner:
        assert self._program and self.file
        resident, self._resident = self._resident, set()
        runner = self._runner = self._device.open(self._program, self.file)
        for unit in resident:
            self.page_in(unit)
        for number in list(self._set_aside):
            self._blocks[number] = runner.restore_kv_block(self._set_aside.pop(number))
        return runner
