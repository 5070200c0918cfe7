"""Which step starts next, when devices work at the same time. Pure: the scheduler says what it holds.

Each device has its own turns, and takes one new step at a time, or two on a node with one model. A model has
as many steps in flight as it has ranges, each with its share of the replies and a chunk of the prompts, so
that no range is idle.
"""

import sys
from typing import Generic

from nexamux.engine.flights import Flights, Leg
from nexamux.engine.scheduler import Plan, S, Scheduler, fit_together
from nexamux.engine.turns import Turns
from nexamux.memory.pager import Pager
from nexamux.memory.spread import Spread
from nexamux.memory.tenant import Tenant
from nexamux.sizes import divide_up, round_up

_CHUNKS_A_RANGE = 4  # so a pipeline is filling or draining for under a fifth of a prompt
_SMALLEST_CHUNK = 60  # whole tiles, and enough to pay for unpacking the weights


class Dispatcher(Generic[S]):
    def __init__(self, scheduler: Scheduler[S], flights: Flights[S]) -> None:
        self._scheduler = scheduler
        self._flights = flights
        self._turns: dict[Pager, Turns] = {}
        self._seated: dict[Spread, tuple[Tenant, ...]] = {}  # where each model is in the turns
        # A model that must pause sequences in flight, and their models, which start nothing until it has.
        self._owed: dict[Spread, set[Spread]] = {}
        self._admitting: Spread | None = None
        self._plans: dict[Spread, Plan[S] | None] = {}  # of one call to `plan`

    def arrive(self, model: Spread) -> None:
        for part in self._seated.get(model, ()):
            self._turns[part.pager].arrive(model)

    def note(self, leg: Leg[S]) -> None:
        turns = self._turns.get(leg.pager)
        if turns and leg.flight.model in turns.models:
            turns.spend(leg.flight.model, leg.seconds)

    def spend_locally(self, model: Spread, seconds: float) -> None:
        """For a model that has a range on this machine's CPU."""
        for part in self._seated.get(model, ()):
            if part.pager.device.backend == "cpu" and not part.pager.remote:
                self._turns[part.pager].spend(model, seconds)

    def plan(self) -> Plan[S] | None:
        """A plan that can be carried out now, and must be."""
        self._seat()
        try:
            return self._choose()
        finally:
            self._plans.clear()

    def _choose(self) -> Plan[S] | None:
        # An admission is followed by its step, or two models could pause each other's for ever.
        admitting, self._admitting = self._admitting, None
        if admitting and admitting in self._seated and (plan := self._take(admitting)):
            return plan
        for model, victims in list(self._owed.items()):
            if model not in self._seated:
                del self._owed[model]
            elif not (victims & self._flights.by_model.keys() or self._is_behind(model)):
                del self._owed[model]
                if plan := self._take(model):
                    return plan
        for pager, turns in self._turns.items():
            if self._is_taken(pager):
                continue
            crowded = self._is_crowded(pager)
            for model in turns.order(not crowded):
                may_start = model.parts[0].pager is pager and self._may_start(model)
                if may_start and (plan := self._take(model)):
                    return plan
                if crowded and self._wants(model):
                    break  # the next would evict it, or take the turn that it waits for
        return None

    def _seat(self) -> None:
        busy = self._scheduler.busy
        for model, parts in list(self._seated.items()):
            if model not in busy or model.parts is not parts:
                for part in self._seated.pop(model):
                    self._turns[part.pager].leave(model)
                    if not self._turns[part.pager].models:
                        del self._turns[part.pager]
        for model in busy:
            if model not in self._seated:
                self._seated[model] = model.parts
                for part in model.parts:
                    self._turns.setdefault(part.pager, Turns()).arrive(model)

    def _is_behind(self, model: Spread) -> bool:
        full = len(self._flights.by_model.get(model, ())) >= len(model.parts)
        return full or self._is_taken(model.parts[0].pager) or self._flights.is_routing(model)

    def _is_taken(self, pager: Pager) -> bool:
        """A node with one model is sent its next step early, and so is not idle for a hop after each."""
        return self._flights.starting_on(pager) > (pager.remote and len(self._turns[pager].models) == 1)

    def _is_crowded(self, pager: Pager) -> bool:
        models = self._turns[pager].models
        return len(models) > 1 and not fit_together(models, pager)

    def _wants(self, model: Spread) -> bool:
        return model in self._flights.by_model or bool(self._plan_for(model))

    def _may_start(self, model: Spread) -> bool:
        if self._is_behind(model) or any(model in victims for victims in self._owed.values()):
            return False
        for part in model.parts[1:]:
            holder = self._is_crowded(part.pager) and self._turns[part.pager].holder(False)
            if holder and holder is not model and self._holds_all(holder) and self._wants(holder):
                return False
        return True

    def _holds_all(self, model: Spread) -> bool:
        """A turn on only some of its devices counts for nothing, or two models could wait on each other."""
        pagers = (part.pager for part in model.parts)
        return all(self._turns[pager].holder(False) is model for pager in pagers if self._is_crowded(pager))

    def _take(self, model: Spread) -> Plan[S] | None:
        if not (plan := self._plan_for(model)):
            return None
        if victims := {sequence.model for sequence in plan.paused if sequence.writes}:
            self._owed[model] = victims
            return None
        if plan.admitted:
            self._admitting = model
        else:
            for part in model.parts:
                self._turns[part.pager].begin(model)
        return plan

    def _plan_for(self, model: Spread) -> Plan[S] | None:
        if model not in self._plans:
            plan = self._share_for(model)
            self._plans[model] = plan if plan and self._flights.is_fetched(model) else None
        return self._plans[model]

    def _share_for(self, model: Spread) -> Plan[S] | None:
        ranges = len(model.parts)
        if ranges == 1:
            return self._scheduler.plan_for(model)
        own = [s for s in self._scheduler.sequences if s.model is model and not (s.held or s.parked)]
        reading = sum(sequence.prompt_tokens for sequence in own if sequence.prompt_left)
        chunk = round_up(divide_up(reading, _CHUNKS_A_RANGE * ranges) or 1, _SMALLEST_CHUNK)
        streams = reading and model.has_weights and model.lacks_layers  # each chunk would pay for that
        if plan := self._scheduler.plan_for(model, sys.maxsize if streams else chunk):
            share = divide_up(sum(not sequence.prompt_left for sequence in own), ranges)
            replies = sorted((w for w in plan.work if w.generated), key=lambda w: w.sequence.timed_until)
            plan.work = [*replies[: max(1, share)], *(work for work in plan.work if not work.generated)]
        return plan
