"""What the engine's thread does: plan a step, make room, start it, and hand its tokens out when it lands."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial

from nexamux.backends.device import Device
from nexamux.backends.probe import Speed
from nexamux.engine.dispatcher import Dispatcher
from nexamux.engine.faults import no_room
from nexamux.engine.flights import CrowdedOutError, Flight, Flights
from nexamux.engine.generation import Generation
from nexamux.engine.loader import Load, Loader
from nexamux.engine.membership import Membership
from nexamux.engine.meters import charge_time
from nexamux.engine.placer import Placer
from nexamux.engine.residency import Residency
from nexamux.engine.router import Router
from nexamux.engine.scheduler import Plan, Scheduler
from nexamux.errors import DeviceError, DeviceFullError, ModelError, NexaMuxError
from nexamux.memory.memory import Memory
from nexamux.memory.pager import Pager
from nexamux.memory.spread import Spread

log = logging.getLogger(__name__)

_LONGEST_SLEEP_SECONDS = 3600.0
_HELD_SLEEP_SECONDS = 1.0  # a cancellation wakes no one


class Worker:
    def __init__(self, memory: Memory, wake: Callable[[], None]) -> None:
        """`wake` is called from any thread when `advance` has more to do."""
        self._memory = memory
        self._unadopted = {pager.device for pager in memory.pagers if not pager.remote}
        self._scheduler = scheduler = Scheduler[Generation](memory.kv)
        self._flights = flights = Flights[Generation](memory, time.monotonic, wake)
        self._dispatcher = Dispatcher(scheduler, flights)
        self._placer = placer = Placer(memory, scheduler, flights.watch)
        self._router = Router(memory, scheduler, placer)
        self._timed_until = 0.0  # so that a step is charged the sampling and planning before it
        self.membership = Membership(memory, scheduler, placer, self._router, flights)
        self.residency = Residency(memory, scheduler.busy)
        self._loader = Loader(memory, placer, self.residency, flights, self._selected)
        self.generations: set[Generation] = set()  # added by any thread, before the scheduler sees them

    def arrive(self, generation: Generation, now: float) -> None:
        self._router.arrive(generation, now)
        self._dispatcher.arrive(generation.model)

    def load(self, load: Load) -> None:
        self._loader.loads.append(load)
        self._placer.regrow(time.monotonic())
        load.model = self._router.copy_to_load(load.model)

    def join(self, device: Device, speed: Speed) -> None:
        self.membership.join(device, speed)
        self._load_pins()

    def advance(self) -> bool:
        """Takes in what devices have done, and starts one step and one slice of a load. Returns whether
        there may be more to do before it is woken."""
        if self._memory.concurrent:
            self._collect()
        if plan := self._plan():
            self._carry_out(plan)
            self._rest_if_done()
        if self._loader.loads and self._loader.advance():
            self.restart_clock()
        elif not plan:
            self._flights.flush()
            return self._flights.wait_for_a_gpu()
        return True

    def restart_clock(self) -> None:
        """The time since the last step was not spent on the next."""
        self._timed_until = time.monotonic()

    def sweep(self) -> float:
        """Frees what is no longer needed. Returns the seconds until that may next be so."""
        self._remove_finished()
        now = time.monotonic()
        try:
            wait = self.residency.sweep(now) or _LONGEST_SLEEP_SECONDS
        except DeviceError as error:
            log.warning("Unloading failed: %s", error)
            wait = 0
        self._attend_to_faults()
        if self._memory.remote:
            wait = min(wait, self._router.sweep(now, self._loader.models), self.membership.sweep(now))
        return _HELD_SLEEP_SECONDS if self._scheduler.sequences else min(wait, _LONGEST_SLEEP_SECONDS)

    def fail_all(self, error: DeviceError) -> None:
        """Relies on nothing that a failure could have left in disorder."""
        while self._loader.loads:
            self._loader.loads.pop().done.set_exception(error)
        for generation in list(self.generations):
            generation.fail(error)
            self.generations.discard(generation)

    def stop(self, error: DeviceError, reason: str = "shutdown") -> None:
        """Ends all work and gives all memory back. New work may follow."""
        self.fail_all(error)
        for model in list(self._flights.by_model):
            self._flights.abandon(model)
        self.sweep()
        for model in list(self._memory.models):
            self._memory.forget(model, reason)

    def _plan(self) -> Plan[Generation] | None:
        now = time.monotonic()
        if self._placer.waiting:
            self._settle(now)
        if self._scheduler.sequences:
            self._placer.regrow(now)  # after `settle`, or what fits nowhere could be tried for ever
        if not self._memory.concurrent:
            return self._scheduler.plan()
        for replica in self._router.settle(now):
            self._loader.loads.append(load := Load(replica))
            load.done.add_done_callback(partial(self._note_loaded, replica))
        self._placer.note_prefetches()
        self._settle(now)  # those that have just been parked
        return self._dispatcher.plan()

    def _settle(self, now: float) -> None:
        for generation in self._placer.settle(now):
            if not self.membership.expects_nodes:
                if generation.writes:
                    self._flights.abandon(generation.model)
                generation.fail(no_room(self._memory, generation.model, len(generation.tokens)))

    def _note_loaded(self, replica: Spread, done: Future[None]) -> None:
        self._router.note_loaded(replica, time.monotonic(), failed=bool(done.exception()))

    def _select(self, model: Spread) -> None:
        # A device that is never used, such as the CPU behind a GPU, has no say over the thread.
        for device in self._unadopted and self._unadopted & {part.pager.device for part in model.parts}:
            self._unadopted.remove(device)
            device.adopt_thread()
        self._memory.select(model, self._scheduler.busy)

    @contextmanager
    def _selected(self, model: Spread, pager: Pager | None) -> Iterator[None]:
        try:
            self._select(model)
            yield
        except Exception as cause:
            raise self._recover(model, cause, pager) from None

    def _carry_out(self, plan: Plan[Generation]) -> None:
        kv, history = self._memory.kv, self._memory.history
        first = plan.admitted or plan.work[0].sequence
        model = first.model
        started, paging = time.monotonic(), history.paging_seconds
        try:
            for generation in plan.paused:
                kv.release(generation)
            self._select(model)
            if admitted := plan.admitted:
                kv.admit(model, admitted, admitted.first_output)
                if admitted.kv_blocks:
                    admitted.note_admission()
                now = time.monotonic()
                self._charge_time([admitted], self._timed_until, now, now - started)
                self.residency.touch(first.served, now)
            else:
                embed = partial(first.served.embedding.rows, lengths=(work.count for work in plan.work))
                self._proceed(self._flights.launch(plan, self._timed_until, embed), started, paging)
        except Exception as cause:
            self._recover(model, cause)

    def _collect(self) -> None:
        for leg in self._flights.done_legs():
            self._dispatcher.note(leg)
            flight = leg.flight
            if flight.abandoned:
                with suppress(Exception):  # a lost node is still noted
                    self._flights.take(leg)
                continue
            try:
                self._flights.take(leg)
                self._proceed(flight, time.monotonic(), self._memory.history.paging_seconds)
            except Exception as cause:
                self._recover(flight.model, cause, leg.pager if leg.future.exception() else None)
            if flight.at == len(flight.model.parts):
                self._remove_finished()
                if flight.model not in self._scheduler.busy:  # a cluster may never be idle as a whole
                    self._load_pins()
        self._attend_to_faults()

    def _proceed(self, flight: Flight[Generation], started: float, paging_before: float) -> None:
        landed = self._flights.proceed(flight, self._scheduler.busy)
        paging = self._memory.history.paging_seconds - paging_before
        flight.paging_seconds += paging
        if landed:
            self._land(flight)
        seconds = time.monotonic() - started
        flight.busy_seconds = max(flight.busy_seconds, seconds - paging)
        if self._memory.concurrent:
            self._dispatcher.spend_locally(flight.model, seconds)
        if landed:
            self._scheduler.record(flight.plan, flight.busy_seconds + paging, paging)

    def _land(self, flight: Flight[Generation]) -> None:
        kv, works = self._memory.kv, flight.plan.work
        model = works[0].sequence.served
        if model.file.changed():
            raise ModelError("Its file changed while it was in use.")
        now = time.monotonic()
        self._charge_time([work.sequence for work in works], flight.began, now, flight.paging_seconds)
        read = decoded = 0
        spoilt = False
        for work, rows in zip(works, flight.rows(), strict=True):
            sequence, length = work.sequence, len(work.sequence.tokens)
            try:
                sequence.advance(work.count, rows)
            except ModelError as error:
                sequence.fail(error)
                spoilt |= len(sequence.writes) > 1
            kv.share(sequence)
            if len(sequence.tokens) > sequence.room_tokens and not sequence.over:
                self._placer.park(sequence)
            model.decode.tokens += len(sequence.tokens) - length
            if work.generated:
                decoded += len(sequence.tokens) - length
            else:
                read += work.count
        self._flights.finish(flight)
        if spoilt:  # a later step would give a failed request more events
            self._flights.abandon(flight.model)
        if read:
            model.prefill.tokens += read
            model.prefill.add(read, flight.began, now)
        if decoded:
            model.decode.add(decoded, flight.began, now)
        self.residency.touch(model, now)

    def _charge_time(self, sequences: Sequence[Generation], began: float, now: float, paging: float) -> None:
        charge_time(sequences, began, now, paging)
        self._timed_until = now

    def _rest_if_done(self) -> None:
        if all(generation.over for generation in self._scheduler.sequences):
            self.sweep()
            self._load_pins()

    def _load_pins(self) -> None:
        loading = self._loader.models
        self._loader.loads += [Load(pin) for pin in self.residency.pins_not_resident() if pin not in loading]

    def _recover(self, model: Spread, cause: Exception, pager: Pager | None = None) -> NexaMuxError:
        """From a failure, which `pager`'s device reported. Unless a device is to blame, ends the model's
        requests and drops all of it, so that its next one starts clean."""
        error = (
            cause if isinstance(cause, NexaMuxError) else DeviceError("A step failed; see the daemon's log.")
        )
        node_lost = any(part.pager.remote and part.pager.fault for part in model.parts)
        self._flights.abandon(model)
        if node_lost or isinstance(cause, DeviceFullError | CrowdedOutError):
            self._attend_to_faults()  # nothing is lost, and the step is planned again in what is left
            return error
        goes_elsewhere = False
        if pager and pager.remote and not model.file.changed():
            goes_elsewhere = self._placer.note_refusal(model, pager, time.monotonic())
        log.warning("%r failed: %s", model.name, cause, exc_info=error is not cause)
        self._attend_to_faults()
        for generation in self._scheduler.sequences:
            if generation.model is model:
                self._memory.kv.release(generation)
                if not (goes_elsewhere or (generation.parked and model.stranded)):
                    generation.fail(error)
        self._remove_finished()
        self.residency.forget(model, "the model failed")
        if goes_elsewhere:
            self._router.evacuate(model)
        return error

    def _attend_to_faults(self) -> None:
        for pager in self._memory.pagers:
            if pager.fault:
                for generation, error in self.membership.attend(pager, time.monotonic()):
                    generation.fail(error)
                self._remove_finished()
                if pager.lost:
                    self._load_pins()

    def _remove_finished(self) -> None:
        for generation in [generation for generation in self._scheduler.sequences if generation.over]:
            if generation.writes:
                generation.held = True  # its blocks are still being written
            else:
                self._router.leave(generation, time.monotonic())
                self.generations.discard(generation)
