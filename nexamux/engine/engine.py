"""The engine as other threads see it. What they ask for is mailed to the one thread that owns the devices."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Self

from nexamux.backends.device import Device
from nexamux.backends.probe import Speed
from nexamux.backends.program import KVType
from nexamux.backends.select import Selection, resolve_host_budget
from nexamux.engine.catalog import Catalog
from nexamux.engine.embedder import Embedder, Vector
from nexamux.engine.generation import Generation
from nexamux.engine.loader import Load
from nexamux.engine.model import Model
from nexamux.engine.options import ModelOptions
from nexamux.engine.report import device_statuses, model_statuses
from nexamux.engine.request import Event, Failed, Finished, Request
from nexamux.engine.worker import Worker
from nexamux.errors import BusyError, DeviceError, NexaMuxError
from nexamux.memory.memory import Memory
from nexamux.sizes import Share
from nexamux.status import Status

log = logging.getLogger(__name__)

MOST_SEQUENCES = 512
_STOPPING = "The daemon is shutting down."
_FAILED = "The engine failed; see the daemon's log."
_SECONDS_AFTER_FAILURE = 1.0


class Engine:
    def __init__(
        self,
        devices: Device | Selection,
        paths: Sequence[Path],
        context: int | None = None,
        speculate: bool = True,
        host_budget: int | Share | None = None,
        kv_type: KVType = "f16",
    ) -> None:
        chosen = devices if isinstance(devices, Selection) else Selection([devices])
        host_bytes = resolve_host_budget(chosen.devices, host_budget)
        self._memory = Memory(chosen.devices, host_bytes, chosen.speeds, chosen.shares, chosen.standby)
        self._failed_devices = chosen.failed
        self._speculate = speculate
        self._worker = Worker(self._memory, self.wake)
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._posting = Lock()
        self._stopping = self._dead = False
        self._active_since: float | None = None  # None while it sleeps
        self._thread = Thread(target=self._serve, name="engine", daemon=True)
        open_model = partial(Model, memory=self._memory, context=context, kv_type=kv_type)
        self.catalog = Catalog(paths, open_model, self.wake)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._posting:
            self._stopping = True
            self.wake()
        self._thread.join()
        self._memory.close()

    def submit(self, model: Model, request: Request, emit: Callable[[Event], None]) -> Generation:
        """`emit` is called on the engine's thread, last with `Finished` or `Failed`, unless cancelled."""
        model.check(request)
        self._enqueue(generation := Generation(model, request, emit, self._speculate))
        return generation

    def embed(self, model: Model, tokens: Sequence[int], emit: Callable[[Event], None]) -> Embedder:
        """As `submit`, for a text's vector. `Finished` or `Failed` is the only event."""
        model.check_embeds()
        model.check_text(tokens)
        self._enqueue(embedder := Embedder(model, tokens, emit))
        return embedder

    def _enqueue(self, generation: Generation) -> None:
        if sum(not generation.over for generation in list(self._worker.generations)) >= MOST_SEQUENCES:
            raise BusyError(f"{MOST_SEQUENCES} requests are already running or queued; try again shortly.")
        generation.timed_until = time.monotonic()
        self._worker.generations.add(generation)
        try:
            self._post(partial(self._worker.arrive, generation, generation.timed_until))
        except DeviceError:
            self._worker.generations.discard(generation)
            raise

    def complete(self, model: Model, request: Request) -> Iterator[Event]:
        """`submit` for callers that can block. A failure is raised."""
        events: SimpleQueue[Event] = SimpleQueue()
        generation = self.submit(model, request, events.put)
        try:
            while not isinstance(event := events.get(), Finished):
                if isinstance(event, Failed):
                    raise event.error
                yield event
            yield event
        finally:
            generation.cancel()

    def vectors(self, model: Model, texts: Sequence[Sequence[int]]) -> list[Vector]:
        """`embed` for callers that can block. A failure is raised."""
        events: SimpleQueue[Event] = SimpleQueue()
        embedders = [self.embed(model, tokens, events.put) for tokens in texts]
        for _ in embedders:
            if isinstance(event := events.get(), Failed):
                raise event.error
        return [embedder.vector for embedder in embedders]

    def configure(self, options: Mapping[Model, ModelOptions]) -> None:
        """All or nothing. Models that become pinned are paged in."""
        newly_pinned = [model for model, option in options.items() if option.pin and not model.pinned]
        self._call(partial(self._worker.residency.configure, options))
        for model in newly_pinned:
            with suppress(NexaMuxError):  # logged; the pin stands, and is tried again after the next request
                self.preload(model)

    def preload(self, model: Model) -> None:
        """Returns when as much of the model is resident as running requests leave room for."""
        self._post(partial(self._worker.load, load := Load(model)))
        load.done.result()

    def unload(self, model: Model) -> None:
        """Gives the model's weights back, now or when its requests end. Its conversations are kept."""
        self._call(partial(self._worker.residency.unload, model))

    def keep_for(self, model: Model, seconds: float) -> None:
        """Replaces a loaded model's TTL until it is next unloaded; infinity is none. Returns at once."""
        with suppress(DeviceError):
            self._post(partial(self._worker.residency.keep_for, model, seconds))

    def add_device(self, device: Device, speed: Speed) -> None:
        """A node that has joined, which the engine will close. Returns at once."""
        try:
            self._post(partial(self._worker.join, device, speed))
        except DeviceError:
            device.close()

    def remove_device(self, device: Device, reason: str) -> None:
        """A node that has gone; what it was running carries on elsewhere. Returns at once."""
        with suppress(DeviceError):
            self._post(partial(self._worker.membership.leave, device, reason))

    def status(self) -> Status:
        models = model_statuses(self.catalog.models, list(self._worker.generations))
        devices, history = device_statuses(self._memory, self._failed_devices), self._memory.history
        return Status(devices, models, self.catalog.rejected, list(history.evictions), list(history.page_ins))

    @property
    def stuck_seconds(self) -> float:
        """How long the thread has worked with no progress: 0 when idle, and infinite if it has died."""
        if self._dead:
            return inf
        since, paged_in = self._active_since, self._memory.history.last_paged_in
        return 0.0 if since is None else max(0.0, time.monotonic() - max(since, paged_in))

    def wake(self) -> None:
        """From any thread: has the engine look again, as it must once a sequence is no longer held."""
        self._inbox.put(lambda: None)

    def _post(self, action: Callable[[], object]) -> None:
        with self._posting:
            if self._stopping or self._dead:
                raise DeviceError(_STOPPING if self._stopping else _FAILED)
            self._inbox.put(action)

    def _call(self, action: Callable[[], object]) -> None:
        done: Future[None] = Future()

        def act() -> None:
            try:
                action()
                self._worker.sweep()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._post(act)
        done.result()

    def _serve(self) -> None:
        try:
            self._work_until_stopped()
        except Exception:
            log.exception("The engine can't go on.")
            with self._posting:
                self._dead = True
            while not self._inbox.empty():  # someone may be waiting for each
                with suppress(Exception):
                    self._inbox.get()()
            self._worker.fail_all(DeviceError(_FAILED))

    def _work_until_stopped(self) -> None:
        for pager in self._memory.pagers:
            pager.trim()  # it may never be used, and so never be unloaded
        failed = False
        while not (self._stopping and self._inbox.empty()):
            self._active_since = time.monotonic()
            try:
                idle_seconds = _SECONDS_AFTER_FAILURE if failed else self._worker.sweep()
                if failed or not (self._inbox.empty() and self._worker.advance()):
                    self._take_mail(idle_seconds)
                failed = False
            except Exception:
                log.exception("The engine failed, so it ends all requests and starts afresh.")
                self._worker.stop(DeviceError(_FAILED), "the engine failed")
                failed = True
        self._worker.stop(DeviceError(_STOPPING))

    def _take_mail(self, most_seconds: float) -> None:
        self._active_since = None
        try:
            action = self._inbox.get(timeout=most_seconds)
        except Empty:
            return
        self._active_since = time.monotonic()
        action()
        self._worker.restart_clock()
