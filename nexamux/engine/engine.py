"""The thread that owns a device, and its loop: plan a step, make room, run it, hand the tokens out."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Self

from nexamux.backends.device import Device, Run, Step
from nexamux.engine.catalog import Catalog
from nexamux.engine.generation import Generation
from nexamux.engine.model import Model
from nexamux.engine.request import Event, Failed, Finished, Request
from nexamux.engine.scheduler import Plan, Scheduler
from nexamux.errors import DeviceError, ModelError, NexaMuxError
from nexamux.memory.pager import Pager
from nexamux.status import DeviceStatus, ModelStatus, Status

log = logging.getLogger(__name__)

_STOPPING = "The daemon is shutting down."


class Engine:
    def __init__(
        self, device: Device, paths: Sequence[Path], context: int | None = None, speculate: bool = True
    ) -> None:
        self._speculate = speculate
        self._device = device
        self._pager = Pager(device)
        self._scheduler: Scheduler[Generation] = Scheduler(device.budget_bytes)
        self._inbox: SimpleQueue[Generation | None] = SimpleQueue()  # None only wakes the thread
        self._admitting = Lock()
        self._stopping = False
        self._thread = Thread(target=self._serve, name="engine", daemon=True)
        self.catalog = Catalog(device, paths, context, on_retire=lambda: self._inbox.put(None))

    def __enter__(self) -> Self:
        self.catalog.refresh()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._admitting:
            self._stopping = True
            self._inbox.put(None)
        self._thread.join()
        self._device.close()

    def submit(self, model: Model, request: Request, emit: Callable[[Event], None]) -> Generation:
        """`emit` is called on the engine's thread, last with `Finished` or `Failed`, unless cancelled."""
        model.check(request)
        generation = Generation(model, request, emit, self._speculate)
        with self._admitting:
            if self._stopping:
                raise DeviceError(_STOPPING)
            self._inbox.put(generation)
        return generation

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

    def status(self) -> Status:
        pager, ledger = self._pager, self._pager.ledger
        device = DeviceStatus(
            name=self._device.name,
            backend=self._device.backend,
            budget_bytes=ledger.budget_bytes,
            used_bytes=ledger.used_bytes,
            peak_bytes=ledger.peak_bytes,
            scratch_bytes=pager.scratch_bytes,
            paged_in_bytes=pager.paged_in_bytes,
            evicted_bytes=pager.evicted_bytes,
        )
        live = [generation for generation in list(self._scheduler.sequences) if not generation.over]
        models = [_model_status(model, live) for model in self.catalog.models]
        return Status([device], models, self.catalog.rejected, list(pager.evictions))

    def _serve(self) -> None:
        self._device.adopt_thread()
        scheduler = self._scheduler
        while not (self._stopping and self._inbox.empty()):
            if scheduler.sequences and self._inbox.empty():
                self._take_step(scheduler.plan())
            elif generation := self._inbox.get():
                scheduler.add(generation)
            self._sweep()
        for generation in scheduler.sequences:
            generation.fail(DeviceError(_STOPPING))
        self._sweep()
        for tenant in list(self._pager.tenants):
            self._pager.release(tenant, "shutdown")

    def _take_step(self, plan: Plan[Generation]) -> None:
        model = plan.work[0].sequence.model
        started = time.monotonic()
        try:
            self._run(model, plan)
        except NexaMuxError as error:
            self._fail(model, error)
        except Exception as error:  # the other models go on
            log.exception("A step of %r failed", model.name)
            self._fail(
                model, DeviceError(f"The step failed with {type(error).__name__}; see the daemon's log.")
            )
        self._scheduler.record(model, time.monotonic() - started)

    def _run(self, model: Model, plan: Plan[Generation]) -> None:
        pager = self._pager
        for generation in plan.paused:
            pager.free_kv_blocks(generation.model, generation.kv_blocks)
            generation.computed = 0
        pager.select(model, busy={generation.model for generation in self._scheduler.sequences})
        runs, tokens = [], []
        for work in plan.work:
            generation, start = work.sequence, work.sequence.computed
            for _ in range(work.new_blocks):
                generation.kv_blocks.append(pager.new_kv_block())
            runs.append(Run(start, work.count, generation.kv_blocks, work.generated, work.outputs))
            known = generation.tokens[start : start + work.count]
            tokens += known + generation.guesses[: work.count - len(known)]

        logits = pager.run(Step(runs, model.embedding.rows(tokens)))
        if model.file.changed():
            raise ModelError("Its file changed while it was in use.")
        for work in plan.work:
            rows, logits = logits[: work.outputs], logits[work.outputs :]
            try:
                work.sequence.advance(work.count, rows)
            except ModelError as error:
                work.sequence.fail(error)

    def _fail(self, model: Model, error: NexaMuxError) -> None:
        """Ends the model's requests and drops all of it, so that the next request starts clean."""
        log.warning("%r failed: %s", model.name, error)
        for generation in self._scheduler.sequences:
            if generation.model is model:
                generation.fail(error)
        self._sweep()
        self._pager.release(model, "the model failed")

    def _sweep(self) -> None:
        """Frees what finished requests and retired models hold."""
        for generation in [generation for generation in self._scheduler.sequences if generation.over]:
            self._pager.free_kv_blocks(generation.model, generation.kv_blocks)
            self._scheduler.remove(generation)
        for tenant in [t for t in self._pager.tenants if t.retired and not t.kv_blocks]:
            self._pager.release(tenant, "its file is gone or changed")


def _model_status(model: Model, live: Sequence[Generation]) -> ModelStatus:
    resident = model.resident.copy()
    running = [bool(generation.kv_blocks) for generation in live if generation.model is model]
    return ModelStatus(
        name=model.name,
        weight_bytes=sum(model.unit_bytes),
        resident_bytes=model.bytes_of(resident),
        kv_bytes=model.kv_blocks * model.costs.kv_block_bytes,
        running=sum(running),
        queued=len(running) - sum(running),
        context_length=model.context_length,
        layers=model.program.layers,
        resident_units=[unit in resident for unit in range(len(model.unit_bytes))],
    )
