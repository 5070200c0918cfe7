"""Steps on their way through the devices. Pure, but for the clock that it is given.

A step is a small state machine. A range on this machine is run there and then. One on another is sent, and
the step goes on when its future is done. A device answers in the order in which it was asked, so a model's
steps land in the order in which they began. A range that lacks experts takes a leg for each layer that does,
and keeps its node meanwhile: whatever else needs that node's pager first waits for the rest.

Where a machine has several GPUs, a range is left running on one while another is given work. It is waited
for when its device is next needed, or when there is nothing else to do.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, cast
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.device import Run, Runner, Step
from nexamux.backends.remote import Outcome, RemoteDevice, RemoteRunner
from nexamux.engine.runs import prepare
from nexamux.engine.scheduler import Plan, S
from nexamux.errors import DeviceError, NexaMuxError
from nexamux.memory.memory import Memory
from nexamux.memory.pager import Pager
from nexamux.memory.spread import Spread

Floats = NDArray[np.float32]


class CrowdedOutError(NexaMuxError):
    """Another model's KV has taken the room of a range while a step was on its way there."""


@dataclass(eq=False, slots=True)
class Flight(Generic[S]):
    model: Spread
    plan: Plan[S]
    began: float
    runs: Sequence[Sequence[Run]] = ()  # for each range
    values: Floats | None = None  # the hidden state from range to range, and at last the logits
    at: int = 0  # the range that has it
    stages: Iterator[Future[Any]] | None = None  # the rest of that range, while its node chooses experts
    range_seconds: float = 0.0  # of that range's legs so far
    paging_seconds: float = 0.0
    busy_seconds: float = 0.0  # of the device that it kept longest, paging aside
    abandoned: bool = False

    def rows(self) -> Iterator[Floats]:
        """Once it has landed: the logits of each piece of work, or an encoder's hidden rows."""
        assert self.values is not None
        start = 0
        for work in self.plan.work:
            count = work.count if self.model.program.encoder_context else work.outputs
            yield self.values[start : (start := start + count)]


@dataclass(slots=True)
class Leg(Generic[S]):
    """One range of a step, on a device that is working on its own."""

    flight: Flight[S]
    pager: Pager
    future: Future[Any]  # an `Outcome`, unless the flight has `stages` left
    sent: float
    seconds: float = 0.0  # that it had the device, once it is done


class Flights(Generic[S]):
    def __init__(self, memory: Memory, clock: Callable[[], float], wake: Callable[[], None]) -> None:
        """`wake` is called from any thread when a leg is done."""
        self._memory = memory
        self._clock = clock
        self._wake = wake
        self._legs: dict[Pager, deque[Leg[S]]] = {}  # oldest first, and never empty
        self._answered: deque[Pager] = deque()
        self._running: dict[Pager, Callable[[], None]] = {}  # local devices, and what waits for each
        self._watched: WeakSet[Future[None]] = WeakSet()
        self.by_model: dict[Spread, list[Flight[S]]] = {}  # oldest first, and never empty

    def starting_on(self, pager: Pager) -> int:
        """How many steps' first ranges it has to do. Those passing through don't keep a new one out."""
        return sum(leg.flight.at == 0 for leg in self._legs.get(pager, ()))

    def is_routing(self, model: Spread) -> bool:
        """Whether one of its nodes is kept by a step that is paging experts in."""
        return any(part.pager.remote and part.pager.finish_step for part in model.parts)

    def is_fetched(self, model: Spread) -> bool:
        """Whether its nodes have its weights. If not they begin to fetch them, and wake the engine later."""
        self._memory.models[model] = None
        runners = [cast(RemoteRunner, part.runner) for part in model.parts if part.pager.remote]
        missing = [self.watch(ready) for runner in runners if not (ready := runner.ready).done()]
        model.fetching = bool(missing)
        return not missing

    def watch(self, future: Future[None]) -> Future[None]:
        if future not in self._watched:
            self._watched.add(future)
            future.add_done_callback(lambda _: self._wake())
        return future

    def launch(self, plan: Plan[S], began: float, embed: Callable[[Sequence[int]], Floats]) -> Flight[S]:
        """For the selected model. Takes the step's blocks; `proceed` then runs it."""
        flight = Flight(plan.work[0].sequence.model, plan, began)
        tokens = []
        for work in plan.work:
            sequence, start = work.sequence, work.sequence.position
            known = sequence.tokens[start : start + work.count]
            tokens += known + sequence.guesses[: work.count - len(known)]
        self.by_model.setdefault(flight.model, []).append(flight)
        flight.runs = prepare(self._memory.kv, plan.work)
        flight.values = embed(tokens)
        return flight

    def proceed(self, flight: Flight[S], busy: Collection[Spread]) -> bool:
        """Takes a step as far as it goes without waiting. Returns whether it has landed."""
        for part in flight.model.parts[flight.at :]:
            pager = part.pager
            if self._memory.concurrent and flight.at and not flight.stages:
                if pager.busy_kv_bytes > max(part.kv_room_beside_pins, part.kv_room_without_pins):
                    raise CrowdedOutError
                pager.select(part, busy)
            assert flight.values is not None
            with pager:
                step = Step(flight.runs[flight.at], flight.values)
                if pager.remote:
                    flight.stages = flight.stages or pager.stages(step)
                    self._await(leg := Leg(flight, pager, _send(flight), self._clock()))
                    if flight.stages:
                        pager.finish_step = partial(self._finish_routing, leg)
                    return False
                runner = pager.start(step)
                if self._memory.concurrent and pager.device.backend != "cpu":
                    self._await(leg := Leg(flight, pager, Future(), self._clock()))
                    pager.finish_step = self._running[pager] = partial(self._finish_leg, leg, runner)
                    return False
                flight.values = runner.finish()
            flight.at += 1
        return True

    def finish(self, flight: Flight[S]) -> None:
        """Its results have been taken in."""
        flights = self.by_model[flight.model]
        flights.remove(flight)
        if not flights:
            del self.by_model[flight.model]

    def wait_for_a_gpu(self) -> bool:
        """For the one on this machine that has been running longest. Returns whether any was."""
        if finish_step := next(iter(self._running.values()), None):
            finish_step()
        return bool(finish_step)

    def done_legs(self) -> Iterator[Leg[S]]:
        while self._answered:
            pager = self._answered.popleft()
            while (legs := self._legs.get(pager)) and legs[0].future.done():
                leg, now = legs.popleft(), self._clock()
                leg.seconds = now - leg.sent
                if legs:
                    legs[0].sent = now
                else:
                    del self._legs[pager]
                yield leg

    def take(self, leg: Leg[S]) -> None:
        """Raises what the device met with."""
        if isinstance(error := leg.future.exception(), DeviceError):
            leg.pager.fault = error
        outcome, flight = leg.future.result(), leg.flight
        if flight.abandoned:
            return
        flight.range_seconds += leg.seconds
        if flight.stages:
            leg.pager.finish_step = None
            return
        seconds, flight.range_seconds = flight.range_seconds, 0.0
        flight.values, flight.at = outcome.values, flight.at + 1
        # Unless this step asked for paging, what the node reports was a load's.
        paging = min(outcome.paging_seconds, seconds) if flight.paging_seconds else 0.0
        if paging:
            self._memory.history.add_seconds(flight.model.name, paging)
        flight.paging_seconds += paging
        flight.busy_seconds = max(flight.busy_seconds, seconds - paging)

    def abandon(self, model: Spread) -> None:
        """Gives up all its steps. What was sent is still run, before whatever frees its blocks."""
        for flight in self.by_model.pop(model, ()):
            flight.abandoned = True
            if flight.stages:
                flight.stages = model.parts[flight.at].pager.finish_step = None
            for work in flight.plan.work:
                self._memory.kv.abandon(work.sequence)

    def flush(self) -> None:
        """Sends what was asked of the nodes that have no step coming to carry it."""
        if not self._memory.remote:
            return
        carried = {part.pager for model in self.by_model for part in model.parts}
        for pager in self._memory.pagers:
            if pager.remote and not (pager.lost or pager in carried):
                cast(RemoteDevice, pager.device).flush()

    def _finish_leg(self, leg: Leg[S], runner: Runner) -> None:
        leg.pager.finish_step = None
        del self._running[leg.pager]
        try:
            leg.future.set_result(Outcome(runner.finish().copy()))
        except Exception as error:
            leg.future.set_exception(error)

    def _finish_routing(self, leg: Leg[S]) -> None:
        """Waits at each layer that is left. The leg then stands for the whole range."""
        leg.pager.finish_step = None
        try:
            while leg.flight.stages:
                leg.future = _send(leg.flight)
        except Exception as error:
            leg.flight.stages, leg.future = None, Future()
            leg.future.set_exception(error)
        leg.future.add_done_callback(partial(self._answer, leg.pager))

    def _await(self, leg: Leg[S]) -> None:
        self._legs.setdefault(leg.pager, deque()).append(leg)
        leg.future.add_done_callback(partial(self._answer, leg.pager))

    def _answer(self, pager: Pager, _: object) -> None:
        self._answered.append(pager)
        self._wake()


def _send(flight: Flight[S]) -> Future[Any]:
    """The next message of the range that has it."""
    if flight.stages and (routed := next(flight.stages, None)):
        return routed
    flight.stages = None
    return cast(RemoteRunner, flight.model.parts[flight.at].runner).submit()
