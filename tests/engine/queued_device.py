"""Makes a node of any device: its calls wait in a queue, until the test has a message carried out."""

from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from itertools import count

import numpy as np

from nexamux.backends.program import Store
from nexamux.backends.remote import Outcome
from nexamux.errors import DeviceError, ModelError


class Awaited(Future):
    def __init__(self, device):
        super().__init__()
        self.on_wait = device.on_wait

    def result(self):
        self.on_wait(self)
        return super().result()


class QueuedDevice:
    notice = None
    paging_seconds = 0.0  # that each step reports

    def __init__(self, inner, name):
        self.inner, self.name = inner, name
        self.backend, self.budget_bytes, self.costs = inner.backend, inner.budget_bytes, inner.costs
        self.calls = []  # not sent yet
        self.messages = deque()  # each has calls and a future
        self.fetches = deque()  # futures
        self.dead = self.closed = False
        self.refuses = False  # its next step
        self.steps = []  # the runs of each
        self.on_message = self.on_fetch = lambda: None
        self.on_wait = lambda future: None

    def send(self):
        future, calls, self.calls = Awaited(self), self.calls, []
        self.messages.append((calls, future))
        self.on_message()
        return future

    def flush(self):
        return self.send() if self.calls else None

    def fetch(self):
        self.fetches.popleft().set_result(None)

    def work(self):
        """Carries out the oldest message."""
        calls, future = self.messages.popleft()
        if self.dead:
            return future.set_exception(DeviceError(f"{self.name} died."))
        try:
            result = [call() for call in calls][-1]
        except ModelError as error:
            return future.set_exception(error)
        return future.set_result(result if isinstance(result, Outcome | np.ndarray) else None)

    def adopt_thread(self):
        raise AssertionError("another machine has no say over the engine's thread")

    def resize_scratch(self, size):
        self.calls.append(lambda: self.inner.resize_scratch(size))

    def trim(self):
        self.calls.append(self.inner.trim)

    def regrow(self):
        return self.budget_bytes

    def open(self, program, file):
        return QueuedRunner(self, program, file)

    def close(self):
        assert not self.closed
        self.closed = True


class QueuedRunner:
    numbers = count(1)

    def __init__(self, device, program, file):
        self.device, self.inner = device, device.inner.open(program, file)
        self.handles = {}
        self.ready = Future()
        device.fetches.append(self.ready)
        device.on_fetch()

    def later(self, call, *arguments):
        assert not self.device.closed or self.device.dead
        self.device.calls.append(lambda: call(*arguments))

    def page_in(self, unit):
        assert self.ready.done(), "this would hold the node up"
        self.later(self.inner.page_in, unit)

    def evict(self, unit):
        self.later(self.inner.evict, unit)

    def new_block(self, make):
        number = next(self.numbers)
        self.later(lambda: self.handles.__setitem__(number, make()))
        return number

    def new_kv_block(self, store=Store.KV):
        return self.new_block(lambda: self.inner.new_kv_block(store))

    def free_kv_block(self, block):
        self.later(lambda: self.inner.free_kv_block(self.handles.pop(block)))

    def spill_kv_block(self, block):
        spilled = []
        self.later(lambda: spilled.append(self.inner.spill_kv_block(self.handles.pop(block))))
        return spilled

    def restore_kv_block(self, spilled):
        return self.new_block(lambda: self.inner.restore_kv_block(spilled.pop()))

    def begin(self, step):
        runs = [replace(r, kv_blocks=[*r.kv_blocks], window_blocks=[*r.window_blocks]) for r in step.runs]
        self.device.steps.append(runs)
        self.later(lambda: self.inner.begin(replace(step, runs=list(map(self.translated, runs)))))

    def translated(self, run):
        own = self.handles.get
        return replace(
            run,
            kv_blocks=[own(block, 0) for block in run.kv_blocks],
            window_blocks=[own(block, 0) for block in run.window_blocks],
            state=own(run.state, 0),
            next_state=own(run.next_state, 0),
        )

    def run(self, first_unit, stop_unit):
        self.later(self.inner.run, first_unit, stop_unit)

    def submit_route(self, layer):
        self.later(self.inner.route, layer)
        return self.device.send()

    def run_experts(self, layer, experts):
        self.later(self.inner.run_experts, layer, experts)

    def mix(self, layer):
        self.later(self.inner.mix, layer)

    def submit(self):
        self.later(self.outcome)
        return self.device.send()

    def outcome(self):
        values = self.inner.finish().copy()
        if self.device.refuses:
            self.device.refuses = False
            raise ModelError("Its weights could not be read.")
        return Outcome(values, self.device.paging_seconds)

    def close(self):
        self.later(self.inner.close)
