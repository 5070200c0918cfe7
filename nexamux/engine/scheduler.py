"""Decides what each step holds. Pure: it has no clock, thread or device.

Sequences stand in a line, oldest first, but with each call's second behind every call's first, and so on.
KV and the places in a step go to the front of the line. One that needs room may pause those behind it, which
resume later, so the oldest always finishes. One that is held goes to the back. A step's tokens go to replies
first, then to the calls with least to read.
"""

import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from nexamux.backends.program import KV_BLOCK_TOKENS
from nexamux.engine.extras import Extras
from nexamux.engine.request import Timing
from nexamux.engine.turns import Turns
from nexamux.memory.blocks import Block, Worth
from nexamux.memory.cached import Cached
from nexamux.memory.kv import KVStore
from nexamux.memory.pager import Pager
from nexamux.memory.prefixes import Prefix
from nexamux.memory.spread import Spread

# A step can't be interrupted, so prompts are cut into chunks that take about this long.
STEP_SECONDS = 0.7
_SMALLEST_CHUNK = 10
_EFFICIENT_CHUNK = 40  # below this, unpacking the weights is over a tenth of the work
_EFFICIENT_EXPERT_CHUNK = 160  # an expert is read for only a few of the tokens
_CHUNK_MULTIPLE = 30  # whole tiles, for any kernels
# A prompt holds KV for all its tokens from the start, so only a few are read at a time.
_MOST_LONG_PROMPTS = 2
_MOST_PASSED_OVER = 32  # queued sequences that a step looks past for one that can begin
# Looking a prompt up costs as much as it is long, so one that found no room is left for so many steps, or
# until a sequence ends.
_STEPS_UNTIL_RETRY = 32
# Past this many tokens a step is bound by arithmetic, and a guess costs as much as it could save.
_MOST_TOKENS_WITH_GUESSES = 8


@dataclass(eq=False, kw_only=True)
class Progress(Cached):
    """How far a sequence has come. It has no KV blocks while it is queued or paused."""

    model: Spread
    first_output: int  # the first position whose logits are still wanted
    call: Hashable = field(default_factory=object)  # equal for those that came together
    guesses: list[int] = field(default_factory=list)  # at what follows `tokens`
    candidates: int = 0  # how many of the largest logits its sampling needs; 0 is all
    chooser: Callable[..., int] | None = None  # as `Run.chooser`
    held: bool = False  # its reader has stalled, so it takes no step and is the first to be paused
    parked: bool = False  # as `held`, but it waits for its model to be placed
    room_tokens: int = 0  # past this many, it is parked again
    timing: Timing = field(default_factory=Timing)
    timed_until: float = 0.0

    @property
    def prompt_left(self) -> int:
        return max(0, self.prompt_tokens - self.computed)

    @property
    def prompt_unplanned(self) -> int:
        """What is left beyond the steps that are under way."""
        return max(0, self.prompt_tokens - (self.writes[-1].stop if self.writes else self.computed))


S = TypeVar("S", bound=Progress)


@dataclass(slots=True)
class Work(Generic[S]):
    sequence: S
    count: int  # tokens from `position` on, and then guesses
    outputs: int
    generated: bool
    keeps_state: bool = False  # it writes another, and the one that it starts from stays
    checkpoint: Worth | None = None  # of the state that it writes


@dataclass(slots=True)
class Plan(Generic[S]):
    """Either admits a sequence, which may find much of its KV stored, or runs a step."""

    paused: list[S] = field(default_factory=list)  # these give their KV back first
    admitted: S | None = None
    work: list[Work[S]] = field(default_factory=list)  # all for one model, generated tokens first


class Scheduler(Generic[S]):
    def __init__(self, kv: KVStore) -> None:
        self._kv = kv  # only read
        self._turns = Turns()
        self._chunks: WeakKeyDictionary[Spread, int] = WeakKeyDictionary()
        self._steps = 0
        self._retry_at: dict[S, int] = {}
        self.sequences: list[S] = []  # oldest first

    @property
    def busy(self) -> Collection[Spread]:
        """A live view."""
        return self._turns.models

    def add(self, sequence: S) -> None:
        self.sequences.append(sequence)
        self._turns.arrive(sequence.model)

    def remove(self, sequence: S) -> None:
        self.sequences.remove(sequence)
        self._retry_at.clear()
        if not any(other.model is sequence.model for other in self.sequences):
            self._turns.leave(sequence.model)

    def record(self, plan: Plan[S], seconds: float, paging_seconds: float) -> None:
        """Notes how long a plan's step took. Paging costs the same whatever the chunk, so it is left out."""
        model = plan.work[0].sequence.model
        self._steps += 1
        self._turns.record(model, seconds)
        if sum(work.count for work in plan.work if not work.generated) >= _SMALLEST_CHUNK:
            tokens = int(
                sum(work.count for work in plan.work) * STEP_SECONDS / max(seconds - paging_seconds, 1e-6)
            )
            self._chunks[model] = tokens - tokens % _CHUNK_MULTIPLE or max(tokens, _SMALLEST_CHUNK)

    def plan(self) -> Plan[S] | None:
        """None if every sequence is held or parked, or waits for a step that is under way."""
        models = self._turns.models
        return self._first_plan(self._turns.order(fit_together(models)) if len(models) > 1 else models)

    def plan_for(self, model: Spread, most_prompt_tokens: int = sys.maxsize) -> Plan[S] | None:
        """Whether or not it is this model's turn."""
        return self._first_plan([model], most_prompt_tokens)

    def _first_plan(self, models: Iterable[Spread], most_prompt_tokens: int = sys.maxsize) -> Plan[S] | None:
        line: list[S] = []
        held: list[S] = []
        for sequence in self.sequences:  # another thread may change `held`, so it is read once
            (held if sequence.held or sequence.parked else line).append(sequence)
        if len(line) > 2:
            line = _call_by_call(line)
        for model in models:
            plan = self._plan_for(model, line, held, most_prompt_tokens)
            if plan.work or plan.admitted:
                return plan
        return None

    def _plan_for(self, model: Spread, line: list[S], held: list[S], most_prompt_tokens: int) -> Plan[S]:
        overdrawn = any(part.pager.busy_kv_bytes > part.kv_room_beside_pins for part in model.parts)
        plan: Plan[S] = Plan()
        ready: list[S] = []
        under_way: list[S] = []  # that have no more to do until a step comes back
        waiting: list[S] = []
        taken = (0, 0, 0)  # blocks of each store
        passed_over = 0
        for age, sequence in enumerate(line):
            if len(ready) == model.step_outputs:
                break
            if sequence.model is not model or sequence in plan.paused:
                continue
            if sequence.writes and not sequence.prompt_unplanned:
                under_way.append(sequence)
                continue
            if not (overdrawn or sequence.missing_blocks or (sequence.window and sequence.missing_windows)):
                ready.append(sequence)
                continue
            shelf = self._kv.shelf(model)
            if sequence.kv_blocks:
                own, shared = (sequence.missing_blocks, sequence.missing_windows, 0), set()
            else:
                passed_over += 1
                too_soon = ready and self._steps < self._retry_at.get(sequence, 0)
                if too_soon or passed_over > _MOST_PASSED_OVER:
                    continue
                prefix = shelf.longest_prefix(sequence, sequence.first_output, partial=not shelf.only_kv)
                if _should_wait(sequence, prefix, ready + under_way):
                    waiting.append(sequence)
                    continue
                own, shared = shelf.wanted_blocks(sequence, prefix), prefix.in_use
            wanted = (taken[0] + own[0], taken[1] + own[1], taken[2] + own[2])
            # A long sequence may take a pin's room, but not so as to crowd out an older one that may not.
            lacking = shelf.lacking(model, wanted, min(len(each.tokens) for each in (sequence, *ready)))
            if (paused := _pauses(lacking, plan.paused, line[age + 1 :] + held, shared)) is None:
                self._retry_at[sequence] = self._steps + _STEPS_UNTIL_RETRY
                continue
            plan.paused, taken = paused, wanted
            if not sequence.kv_blocks:
                plan.admitted = sequence
                return plan
            ready.append(sequence)
        prompts = [sequence for sequence in ready if sequence.computed < sequence.prompt_tokens]
        chunk = min(self._chunk_for(model, prompts), most_prompt_tokens) if prompts else 0
        share_out = _whole_texts if model.program.encoder_context else _share_out
        plan.work = share_out(model, ready, prompts, chunk)
        if ready and (ready[0].state or ready[0].window):
            # One more pass costs a streamed model about as much as a chunk.
            pass_tokens = min(chunk, model.step_tokens) if prompts and not fit_together([model]) else 0
            plan.work = Extras(model, self._kv.shelf(model), taken, waiting, pass_tokens).fit(plan.work)
        return plan

    def _chunk_for(self, model: Spread, prompts: list[S]) -> int:
        chunk = self._chunks.get(model, _EFFICIENT_CHUNK)
        if len(self.sequences) == 1:
            has_experts = any(part.expert_bytes for part in model.parts)
            chunk = max(chunk, _EFFICIENT_EXPERT_CHUNK if has_experts else _EFFICIENT_CHUNK)
        left = sum(sequence.prompt_unplanned for sequence in prompts)
        return max(chunk, left) if left <= chunk * 1.2 else chunk  # a few tokens are not worth a pass


def fit_together(models: Iterable[Spread], pager: Pager | None = None) -> bool:
    """On one device, or on all of theirs."""
    weights: Counter[Pager] = Counter()
    scratch: Counter[Pager] = Counter()
    for part in (part for model in models for part in model.parts if pager in (None, part.pager)):
        weights[part.pager] += 0 if part.pinned else part.weight_bytes
        scratch[part.pager] = max(scratch[part.pager], part.costs.scratch_bytes)
    return all(
        size + each.pinned_bytes + scratch[each] + each.busy_kv_bytes <= each.ledger.budget_bytes
        for each, size in weights.items()
    )


def _call_by_call(line: list[S]) -> list[S]:
    places: defaultdict[object, Iterator[int]] = defaultdict(itertools.count)
    return sorted(line, key=lambda sequence: next(places[sequence.call]))


def _pauses(
    lacking: dict[Pager, int], paused: list[S], younger: list[S], kept: Collection[Block]
) -> list[S] | None:
    """`paused`, and enough more of the youngest to free what each device lacks, if that can be done."""
    released: Counter[Block] = Counter()
    short = Counter(lacking)

    def release(sequence: S) -> None:
        freed = {
            write.state for write in sequence.writes if write.state and write.state is not sequence.state
        }
        if state := sequence.state:
            released[state] += 1
            if released[state] == state.users or released[state] <= len(state.spares):
                freed.add(state)  # or a spare of its size
        for block in (*sequence.kv_blocks, *sequence.window_blocks):
            released[block] += 1
            if released[block] == block.users and block not in kept:
                freed.add(block)
        for piece in (piece for block in freed for piece in block.pieces):
            short[piece.tenant.pager] -= piece.size

    paused = paused.copy()
    for sequence in paused:
        release(sequence)
    for sequence in reversed(younger):
        if max(short.values()) <= 0:
            break
        helps = any(short[part.pager] > 0 for part in sequence.model.parts)
        if helps and sequence.kv_blocks and sequence not in paused:
            paused.append(sequence)
            release(sequence)
    return paused if max(short.values()) <= 0 else None


def _should_wait(sequence: Progress, prefix: Prefix, ready: list[S]) -> bool:
    """Whether a prompt is better begun later: it is long and enough long ones are under way, or an older
    one is about to compute a block or a checkpoint that it can share."""
    reading, long = [other for other in ready if other.prompt_left], sequence.model.step_tokens
    unread = sequence.prompt_tokens - prefix.tokens
    is_long = unread > long
    if is_long and sum(other.prompt_left > long for other in reading) >= _MOST_LONG_PROMPTS:
        return True
    if not sequence.keeps_kv:  # it shares nothing, and needs no KV until the next step has room for it
        ahead = sum(other.prompt_left for other in reading if other.prompt_left <= long)
        return not is_long and ahead + unread > long
    return any(
        max(other.computed, prefix.tokens) < end <= min(other.prompt_tokens, sequence.first_output)
        and other.tokens[:end] == sequence.tokens[:end]
        for other in reading
        for end in (prefix.matched + KV_BLOCK_TOKENS, *other.marks)
    )


def _share_out(model: Spread, ready: list[S], prompts: list[S], chunk: int) -> list[Work[S]]:
    """A run never crosses the end of its prompt, since the kernels differ on either side of it."""
    tokens_left, slots_left = model.step_tokens, model.step_outputs
    works = []
    for sequence in ready:
        left = len(sequence.tokens) - sequence.computed
        if sequence.computed >= sequence.prompt_tokens and (count := min(left, tokens_left, slots_left)):
            works.append(Work(sequence, count, int(count == left), True))
            tokens_left -= count
            slots_left -= count
    if prompts:
        # However many short prompts arrive, the oldest keeps half of the chunk.
        reserved = min(min(chunk, model.step_tokens) // 2, prompts[0].prompt_unplanned)
        unread: Counter[object] = Counter()
        for sequence in prompts:
            unread[sequence.call] += sequence.prompt_unplanned
        for sequence in sorted(prompts, key=lambda each: (unread[each.call], each.prompt_unplanned)):
            start = sequence.position
            reserved *= sequence is not prompts[0]
            scored = max(0, sequence.first_output - start) + slots_left
            count = min(sequence.prompt_unplanned, min(chunk, tokens_left) - reserved, scored)
            if count > 0 and slots_left:
                outputs = max(0, start + count - max(start, sequence.first_output))
                works.append(Work(sequence, count, outputs, False))
                tokens_left -= count
                chunk -= count
                slots_left -= max(1, outputs)
    used = model.step_tokens - tokens_left
    spare = min(tokens_left, slots_left, _MOST_TOKENS_WITH_GUESSES - used) // max(1, len(works))
    return [_with_guesses(work, spare) for work in works] if spare > 0 else works


def _whole_texts(model: Spread, _: list[S], texts: list[S], chunk: int) -> list[Work[S]]:
    """An encoder's tokens all see each other, so a text is one run. The oldest goes, however long."""
    works: list[Work[S]] = []
    tokens_left = min(chunk, model.step_tokens)
    for sequence in texts:
        if not works or sequence.prompt_tokens <= tokens_left:
            works.append(Work(sequence, sequence.prompt_tokens, 0, False))
            tokens_left -= sequence.prompt_tokens
    return works


def _with_guesses(work: Work[S], most: int) -> Work[S]:
    """Guesses take no KV block of their own, so they never cause a pause or an eviction."""
    sequence = work.sequence
    if not (sequence.guesses and work.generated and work.outputs):
        return work
    count = min(most, len(sequence.guesses), -len(sequence.tokens) % KV_BLOCK_TOKENS)
    return replace(work, count=work.count + count, outputs=work.outputs + count)
