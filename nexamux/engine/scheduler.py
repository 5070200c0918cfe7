"""Decides what each step holds. Pure: it has no clock, thread or device.

Sequences are served oldest first. One that needs room for KV may pause younger ones, which later
rebuild theirs, so the oldest always finishes. Among models, the one that has had the least time goes next.
"""

from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from nexamux.backends.device import Costs
from nexamux.backends.program import KV_BLOCK_TOKENS
from nexamux.memory.fit import blocks_for, working_bytes

# Models that can't be resident together switch no sooner than this, so a turn pays for its page-in.
TURN_SECONDS = 0.4
# Past this many tokens a step is bound by arithmetic, and a guess costs as much as it could save.
_MOST_TOKENS_WITH_GUESSES = 8


class Costed(Protocol):
    costs: Costs


M = TypeVar("M", bound=Costed)


@dataclass(eq=False)
class Progress(Generic[M]):
    """How far a sequence has come."""

    model: M
    tokens: list[int]
    prompt_tokens: int
    first_output: int  # the first position whose logits are still wanted
    computed: int = 0  # positions whose KV is stored
    kv_blocks: list[int] = field(default_factory=list)
    guesses: list[int] = field(default_factory=list)  # at what follows `tokens`

    @property
    def kv_bytes(self) -> int:
        return len(self.kv_blocks) * self.model.costs.kv_block_bytes


S = TypeVar("S", bound=Progress)  # type: ignore[type-arg]


@dataclass(frozen=True, slots=True)
class Work(Generic[S]):
    sequence: S
    count: int  # tokens from `computed` on, and then guesses
    outputs: int
    generated: bool
    new_blocks: int


@dataclass(frozen=True, slots=True)
class Plan(Generic[S]):
    paused: list[S]  # these lose their KV first
    work: list[Work[S]]  # all for one model, generated tokens first


class Scheduler(Generic[S]):
    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self.sequences: list[S] = []  # oldest first
        self._seconds: dict[Costed, float] = {}  # for each model that has sequences
        self._last: Costed | None = None

    def add(self, sequence: S) -> None:
        self.sequences.append(sequence)
        self._seconds.setdefault(sequence.model, min(self._seconds.values(), default=0.0))

    def remove(self, sequence: S) -> None:
        self.sequences.remove(sequence)
        if not any(other.model is sequence.model for other in self.sequences):
            del self._seconds[sequence.model]

    def record(self, model: Costed, seconds: float) -> None:
        self._last = model
        if model in self._seconds:
            self._seconds[model] += seconds

    def plan(self) -> Plan[S]:
        """Needs a sequence to be waiting. The oldest one's model always has a plan."""
        kv_bytes = sum(sequence.kv_bytes for sequence in self.sequences)
        plans = (self._plan_for(model, kv_bytes) for model in self._models_in_turn(kv_bytes))
        return next(plan for plan in plans if plan.work)

    def _models_in_turn(self, kv_bytes: int) -> list[Costed]:
        models = list(self._seconds)
        if len(models) == 1:
            return models
        together = sum(sum(m.costs.unit_bytes) for m in models) + max(m.costs.scratch_bytes for m in models)
        turn = 0.0 if together + kv_bytes <= self._budget_bytes else TURN_SECONDS
        return sorted(models, key=lambda model: self._seconds[model] - turn * (model is self._last))

    def _plan_for(self, model: Costed, kv_bytes: int) -> Plan[S]:
        costs = model.costs
        room = self._budget_bytes - working_bytes(costs) - kv_bytes
        tokens_left, slots_left = costs.step_tokens, costs.step_outputs
        plan: Plan[S] = Plan([], [])
        for age, sequence in enumerate(self.sequences):
            if not (tokens_left and slots_left):
                break
            if sequence.model is not model or sequence in plan.paused:
                continue
            work = _next_work(sequence, tokens_left, slots_left)
            room -= work.new_blocks * costs.kv_block_bytes
            if room < 0:
                younger = [
                    other
                    for other in self.sequences[age + 1 :]
                    if other.kv_blocks and other not in plan.paused
                ]
                if room + sum(other.kv_bytes for other in younger) < 0:
                    room += work.new_blocks * costs.kv_block_bytes
                    continue
                while room < 0:
                    plan.paused.append(younger.pop())
                    room += plan.paused[-1].kv_bytes
            plan.work.append(work)
            tokens_left -= work.count
            slots_left -= work.count if work.generated else max(1, work.outputs)
        used = costs.step_tokens - tokens_left
        spare = min(tokens_left, slots_left, _MOST_TOKENS_WITH_GUESSES - used) // max(1, len(plan.work))
        if spare > 0:
            plan.work[:] = [_with_guesses(work, spare) for work in plan.work]
        plan.work.sort(key=lambda work: not work.generated)
        return plan


def _with_guesses(work: Work[S], most: int) -> Work[S]:
    """Guesses take no KV block of their own, so they never cause a pause or an eviction."""
    sequence = work.sequence
    if not (sequence.guesses and work.generated and work.outputs):
        return work
    count = min(most, len(sequence.guesses), -len(sequence.tokens) % KV_BLOCK_TOKENS)
    return replace(work, count=work.count + count, outputs=work.outputs + count)


def _next_work(sequence: S, tokens_left: int, slots_left: int) -> Work[S]:
    """A run never crosses the end of the prompt, since the kernels differ on either side of it."""
    start = sequence.computed
    generated = start >= sequence.prompt_tokens
    if generated:
        stop = min(len(sequence.tokens), start + tokens_left, start + slots_left)
    else:
        stop = min(
            sequence.prompt_tokens, start + tokens_left, max(start, sequence.first_output) + slots_left
        )
    outputs = max(0, stop - max(start, sequence.first_output))
    # Room for all its tokens is taken at once, so a prompt that can't finish is not begun.
    new_blocks = blocks_for(len(sequence.tokens)) - len(sequence.kv_blocks)
    return Work(sequence, stop - start, outputs, generated, new_blocks)
