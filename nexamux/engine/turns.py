"""Which model has the device. Pure: its only clock is the sum of the steps' durations.

Models take turns, the one that has waited longest first. Those that fit in the budget together change
at every step; those that don't keep the device long enough to pay for their page-in.
"""

from collections.abc import Collection

from nexamux.memory.spread import Spread

TURN_SECONDS = 0.5
# A new request for another model cuts a turn to this, and moves its model up the line by the lead.
HURRIED_TURN_SECONDS = 0.15
_NEWCOMER_LEAD_SECONDS = 5.0
_SECONDS_PER_PRIORITY = 0.1


class Turns:
    def __init__(self) -> None:
        self._now = 0.0
        self._waiting_since: dict[Spread, float] = {}  # for each model that has sequences
        self._newcomers: set[Spread] = set()
        self._quick: set[Spread] = set()  # whose last step was short
        self._newcomer_ran = 0.0
        self._current: Spread | None = None
        self._turn_began = 0.0

    @property
    def models(self) -> Collection[Spread]:
        return self._waiting_since.keys()

    def arrive(self, model: Spread) -> None:
        if model is not self._current:
            self._waiting_since.setdefault(model, self._now)
            self._newcomers.add(model)

    def leave(self, model: Spread) -> None:
        del self._waiting_since[model]
        self._newcomers.discard(model)
        self._quick.discard(model)
        if model is self._current:
            self._current = None

    def record(self, model: Spread, seconds: float) -> None:
        self.begin(model)
        self.spend(model, seconds)

    def begin(self, model: Spread) -> None:
        """It has started a step."""
        if model is not self._current:
            self._current, self._turn_began = model, self._now

    def spend(self, model: Spread, seconds: float) -> None:
        """Its step is done, though another model's may have begun since."""
        self._now += seconds
        self._waiting_since[model] = self._now
        (self._quick.add if seconds < HURRIED_TURN_SECONDS else self._quick.discard)(model)
        if model in self._newcomers:
            self._newcomers.remove(model)
            self._newcomer_ran = self._now

    def order(self, fit_together: bool) -> list[Spread]:
        """Every model with sequences, the one whose turn it is first."""
        since, current = self._waiting_since, self._current

        def place(model: Spread) -> float:
            # A stream lets one newcomer past and no more, since its own steps cost the others little.
            passed = model in self._quick and since[model] < self._newcomer_ran
            return since[model] - _NEWCOMER_LEAD_SECONDS * (passed or model in self._newcomers)

        line = sorted(since, key=place)
        if current is None:
            return line
        line.remove(current)
        return [current, *line] if self.holder(fit_together) else [*line, current]

    def holder(self, fit_together: bool) -> Spread | None:
        """The model whose turn is not over yet."""
        if not (current := self._current):
            return None
        turn = 0.0 if fit_together else TURN_SECONDS
        turn += _SECONDS_PER_PRIORITY * (current.priority - min(model.priority for model in self.models))
        if self._newcomers:
            turn = min(turn, HURRIED_TURN_SECONDS)
        return current if self._now - self._turn_began < turn else None
