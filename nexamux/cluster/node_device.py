"""A node's device, as the engine sees it. Calls gather in a queue, and a step's travel as one message."""

import pickle
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.device import Costs, Step
from nexamux.backends.program import Program, Store
from nexamux.backends.remote import Outcome
from nexamux.cluster.actor import Reference, unpickled
from nexamux.cluster.costs import costs_on
from nexamux.cluster.link import Link
from nexamux.cluster.weight_sender import WeightSender
from nexamux.cluster.wire import Call, DeviceFacts, unpack_rows
from nexamux.errors import DeviceError, ModelError
from nexamux.weights.file import ModelFile

Unpack = Callable[[Any], object] | None  # of the last call's result, if that is wanted

_SHRUNK = "Another program took some of its memory. Restart the node to have that back."

_costs: weakref.WeakKeyDictionary[Program, dict[tuple[str, str, int], Costs]] = weakref.WeakKeyDictionary()


class NodeDevice:
    def __init__(
        self, link: Link, index: int, facts: DeviceFacts, first_serial: int, usable_bytes: int | None = None
    ) -> None:
        """`usable_bytes` is what other programs were last found to leave of its memory."""
        self.node = link.status.name
        self.name = f"{facts.name} on {self.node}"
        self.backend = facts.backend
        self.usable_bytes: int | None = None  # if that is why it was lost
        self.budget_bytes = min(facts.budget_bytes, usable_bytes or facts.budget_bytes)
        self.host_budget_bytes = facts.host_budget_bytes
        self.notice = facts.notice if self.budget_bytes == facts.budget_bytes else _SHRUNK
        self.link = link
        self.index = index
        self.calls: deque[Call] = deque()  # any thread may add to it, a finalizer included
        self.numbers = count(1)  # of runners and of blocks
        self.runners: weakref.WeakValueDictionary[int, NodeRunner] = weakref.WeakValueDictionary()
        self._facts = facts
        self._thread_name = f"device{index}"
        self._serials = count(first_serial)
        self._sending = Lock()
        self._sent: SimpleQueue[tuple[Reference, Future[Any], Unpack] | None] = SimpleQueue()
        self._stopped = False
        self._receiver = Thread(target=self._receive, name="node-replies", daemon=True)
        self._receiver.start()

    def costs(self, program: Program, budget_bytes: int) -> Costs:
        facts = self._facts
        if budget_bytes != self.budget_bytes:
            return costs_on(facts.backend, facts.isa, program, budget_bytes)
        known, kind = _costs.setdefault(program, {}), (facts.backend, facts.isa, facts.budget_bytes)
        if kind not in known:
            known[kind] = costs_on(facts.backend, facts.isa, program, facts.budget_bytes)
        return known[kind]

    def adopt_thread(self) -> None:
        """Nothing to do: the node has a thread for it."""

    def resize_scratch(self, scratch_bytes: int) -> None:
        self.calls.append((0, "resize_scratch", scratch_bytes))

    def trim(self) -> None:
        self.calls.append((0, "trim"))

    def regrow(self) -> int:
        return self.budget_bytes

    def open(self, program: Program, file: ModelFile) -> "NodeRunner":
        runner = NodeRunner(self, program, file)
        self.runners[runner.number] = runner
        return runner

    def flush(self) -> Future[None] | None:
        return self.send(None) if self.calls else None

    def close(self) -> None:
        with self._sending:
            self._stopped = True
            self._sent.put(None)

    def join(self) -> None:
        """Once its link is cut."""
        self.close()
        self._receiver.join()

    def send(self, unpack: Unpack, *last: Call) -> Future[Any]:
        future: Future[Any] = Future()
        with self._sending:
            calls = [self.calls.popleft() for _ in range(len(self.calls))] + list(last)
            if self._stopped or self.link.reason:
                future.set_exception(DeviceError(self.link.reason or f"{self.name} is closed."))
            else:
                message = pickle.dumps((self.index, next(self._serials), calls))
                self._sent.put((self.link.actor.call(self._thread_name, "step", message), future, unpack))
        return future

    def _receive(self) -> None:
        while sent := self._sent.get():
            self._resolve(*sent)
            del sent  # its future may hold a model's file open

    def _resolve(self, reference: Reference, future: Future[Any], unpack: Unpack) -> None:
        with suppress(InvalidStateError):  # it was cancelled
            try:
                result = self._result(reference, unpack)
            except (DeviceError, ModelError) as error:
                future.set_exception(error.with_traceback(None))
            except Exception as error:  # or this future and all later ones would never be done
                self.link.cut(f"sent what can't be read: {error!r}.")
                future.set_exception(DeviceError(self.link.reason))
            else:
                future.set_result(result)

    def _result(self, reference: Reference, unpack: Unpack) -> object:
        result, last_failure, any_failure, fault = self.link.wait(reference, get=unpickled)
        if fault:
            cause, usable_bytes = fault
            if usable_bytes is not None:
                self.usable_bytes = min(usable_bytes, self.budget_bytes * 15 // 16)
            self.link.cut(f"lost {self._facts.name}: {cause}")
            raise DeviceError(self.link.reason)
        if failure := last_failure if unpack else any_failure:
            raise ModelError(f"On node {self.node}, {failure[:1].lower()}{failure[1:]}")
        return unpack and unpack(result)


class _Spilled:
    """Stands for a block in its node's host memory, which goes when this does."""

    __slots__ = ("__weakref__", "number")

    def __init__(self, number: int, calls: deque[Call]) -> None:
        self.number = number
        weakref.finalize(self, calls.append, (0, "drop_spilled", number)).atexit = False


class NodeRunner:
    def __init__(self, device: NodeDevice, program: Program, file: ModelFile) -> None:
        self.number = next(device.numbers)
        self._device = device
        self._calls = device.calls
        costs = device.costs(program, device.budget_bytes)
        self._sender = WeightSender(device.link, (device.index, self.number), program, file, costs)
        self._starting = Lock()
        self._closed = False
        self._lacking = False
        self._ready = self._send_weights()

    @property
    def ready(self) -> Future[None]:
        """Done while the node has the weights. If it has given them up, asking sends them again."""
        if self._lacking:
            with self._starting:
                if self._lacking and self._ready.done() and not self._closed:
                    self._ready = self._send_weights()
                self._lacking = False
        return self._ready

    def note_lack(self, is_awaited: bool) -> None:
        if self._ready.done():
            self._lacking = True
            if is_awaited:
                _ = self.ready

    def page_in(self, unit: int) -> None:
        self._calls.append((self.number, "page_in", unit))

    def evict(self, unit: int) -> None:
        self._calls.append((self.number, "evict", unit))

    def new_kv_block(self, store: Store = Store.KV) -> int:
        self._calls.append((self.number, "new_block", block := next(self._device.numbers), int(store)))
        return block

    def free_kv_block(self, block: int) -> None:
        self._calls.append((self.number, "free_block", block))

    def spill_kv_block(self, block: int) -> object:
        self._calls.append((self.number, "spill_block", block))
        return _Spilled(block, self._calls)

    def restore_kv_block(self, spilled: object) -> int:
        block = next(self._device.numbers)
        self._calls.append((self.number, "restore_block", block, cast(_Spilled, spilled).number))
        return block

    def begin(self, step: Step) -> None:
        runs = [
            (
                *(list(run.kv_blocks), list(run.window_blocks), [run.state, run.next_state]),
                *(run.position, run.count, run.generated, run.outputs, run.candidates, run.chooser),
            )
            for run in step.runs
        ]
        hidden = np.asarray(step.hidden, np.float32)
        self._calls.append((self.number, "begin", runs, hidden.tobytes(), hidden.shape[1]))

    def run(self, first_unit: int, stop_unit: int) -> None:
        self._calls.append((self.number, "run", first_unit, stop_unit))

    def submit_route(self, layer: int) -> Future[NDArray[np.int32]]:
        return self._device.send(np.asarray, (self.number, "route", layer))

    def route(self, layer: int) -> NDArray[np.int32]:
        return self.submit_route(layer).result()

    def run_experts(self, layer: int, experts: Sequence[int]) -> None:
        self._calls.append((self.number, "run_experts", layer, list(experts)))

    def mix(self, layer: int) -> None:
        self._calls.append((self.number, "mix", layer))

    def submit(self) -> Future[Outcome]:
        return self._device.send(_outcome, (self.number, "finish"))

    def finish(self) -> NDArray[np.float32]:
        return self.submit().result().values

    def close(self) -> None:
        with self._starting:
            self._closed = True
        # Weights that were still on their way would else find no runner, and make one.
        calls, call = self._calls, (0, "close_runner", self.number)
        self._ready.add_done_callback(lambda _: calls.append(call))

    def _send_weights(self) -> Future[None]:
        ready: Future[None] = Future()

        def send() -> None:
            try:
                self._sender.run(lambda: self._closed)
            finally:
                ready.set_result(None)

        Thread(target=send, name="node-weights", daemon=True).start()
        return ready


def _outcome(result: Any) -> Outcome:
    rows, paging_seconds = result
    return Outcome(unpack_rows(rows), paging_seconds)
