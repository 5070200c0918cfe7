"""When a model's layers move between devices. `memory/placement.py` says where to.

A move loses the model's KV, so a model that has any stays where it is, with two exceptions: a sequence
doesn't fit there, or nothing has needed that placement for as long as a conversation is kept.
A sequence is parked when it arrives or outgrows its room, until its model's placement holds it.

Among nodes, a model also stays where its weights are, unless it streams there and more nodes have come.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import Generic
from weakref import WeakKeyDictionary, WeakSet

from nexamux.engine.prefetches import Prefetches, Watch
from nexamux.engine.scheduler import Progress, S, Scheduler
from nexamux.memory.memory import Memory
from nexamux.memory.pager import CONVERSATION_SECONDS, Pager
from nexamux.memory.placement import Range
from nexamux.memory.spread import Spread

FIRST_CONTEXT = 2048
_REPLY_TOKENS = 512  # of room beyond a prompt, without which a move would only be put off
_REGROW_SECONDS = 10.0
_SHUN_SECONDS = 600.0  # for which a node that has failed to run a model is its last resort
_SHUNNED_LOAD = 10_000


def planned_context(tokens: int) -> int:
    """2,048, 3,072, 4,096, 6,144 and so on, so that a growing conversation moves its model rarely."""
    power = max(FIRST_CONTEXT, 1 << (tokens - 1).bit_length())
    return power * 3 // 4 if FIRST_CONTEXT < tokens <= power * 3 // 4 else power


def loads_of(memory: Memory, sequences: Iterable[Progress], but: Spread | None = None) -> Counter[Pager]:
    """How many sequences pass through each device. A replica that is being paged in counts as one."""
    counts = Counter(sequence.model for sequence in sequences)
    counts.update(model for model in memory.models if model.warming)
    loads: Counter[Pager] = Counter()
    for model, count in counts.items():
        if model is not but and model.placed and not model.stranded:
            for part in model.parts:
                loads[part.pager] += count
    return loads


@dataclass(slots=True)
class _Tenure:
    tokens: int = 0  # that the placement was chosen for
    needed_at: float = -inf


class Placer(Generic[S]):
    def __init__(self, memory: Memory, scheduler: Scheduler[S], watch: Watch = lambda future: future) -> None:
        self._memory = memory
        self._scheduler = scheduler
        self._tenures: WeakKeyDictionary[Spread, _Tenure] = WeakKeyDictionary()
        self._anchors: WeakSet[S] = WeakSet()  # sequences that need their model's placement
        self._outgrown: WeakSet[Spread] = WeakSet()  # that will move once none of their sequences runs
        self._prefetches = Prefetches(watch)
        self._refusals: WeakKeyDictionary[Spread, WeakKeyDictionary[Pager, float]] = WeakKeyDictionary()
        self._regrown_at = -inf
        self.waiting: dict[Spread, None] = {}  # models with parked sequences

    def arrive(self, sequence: S, now: float) -> None:
        self.regrow(now)
        self._scheduler.add(sequence)
        self.park(sequence)

    def park(self, sequence: S) -> None:
        sequence.parked = True
        self.waiting[sequence.model] = None

    def leave(self, sequence: S, now: float) -> None:
        if sequence in self._anchors:
            self._tenures.setdefault(sequence.model, _Tenure()).needed_at = now
        self._memory.kv.release(sequence)
        self._scheduler.remove(sequence)

    def note_shrinking(self, now: float) -> None:
        """A budget has shrunk, so no sequence can be sure of its room."""
        self._regrown_at = now
        self.park_all()

    def park_all(self) -> None:
        """Has every busy model's placement looked at again."""
        for sequence in self._scheduler.sequences:
            self.park(sequence)

    def note_refusal(self, model: Spread, node: Pager, now: float) -> bool:
        """For a node's own reason, such as a full disk. Returns whether other nodes are worth a try."""
        memory, shunned = self._memory, self.shunned(model, now)
        self._refusals.setdefault(model.origin, WeakKeyDictionary())[node] = now
        others = {memory.pagers[at] for at in memory.usable} - {node, *shunned}
        return bool(others) and not (node in shunned or model.pinned or memory.shares)

    def shunned(self, model: Spread, now: float) -> list[Pager]:
        refusals = self._refusals.get(model.origin, WeakKeyDictionary())
        return [node for node, refused_at in refusals.items() if now < refused_at + _SHUN_SECONDS]

    def note_prefetches(self) -> None:
        for model in self._prefetches.collect():
            self._park_those_of(model)

    def regrow(self, now: float) -> None:
        if now >= self._regrown_at + _REGROW_SECONDS:
            self._regrown_at = now
            for pager in self._memory.pagers:
                pager.regrow()

    def settle(self, now: float) -> list[S]:
        """Lets the parked sequences go on that can. Returns those that fit nowhere, still parked."""
        homeless = []
        for model in list(self.waiting):
            if model in self._scheduler.busy and not self.place(model, now):
                continue
            del self.waiting[model]
            room = model.held_tokens()
            for sequence in self._scheduler.sequences:
                if sequence.model is model:
                    # One that began before a pin may take the pin's room.
                    fits = len(sequence.tokens) <= room
                    sequence.room_tokens = room if fits else model.held_tokens(beside_pins=False)
                    sequence.parked = len(sequence.tokens) > sequence.room_tokens
                    homeless += [sequence] * sequence.parked
        return homeless

    def place_idle(self, model: Spread, now: float) -> None:
        if model not in self._scheduler.busy:
            self.place(model, now)

    def place(self, model: Spread, now: float) -> bool:
        """Moves a model, if its sequences call for that. False if those that run have to end first."""
        if self._memory.alone:
            return True
        sequences = [sequence for sequence in self._scheduler.sequences if sequence.model is model]
        lengths = [len(sequence.tokens) for sequence in sequences]
        longest, most = max(lengths, default=0), model.most_tokens()
        # Pins, its own included, give way to a sequence that began before them and has no other way.
        beside_pins = longest <= most
        if model.pinned if beside_pins else longest <= model.held_tokens(beside_pins=False):
            return True
        if not beside_pins:
            most = model.most_tokens(beside_pins=False)
            longest = max((length for length in lengths if length <= most), default=0)
        needed = min(longest + _REPLY_TOKENS, most)
        tokens = min(planned_context(needed), most)
        tenure = self._tenures.setdefault(model, _Tenure())
        cramped = needed > model.held_tokens(beside_pins)
        running = any(sequence.writes or not (sequence.parked or sequence.held) for sequence in sequences)
        pins: dict[Pager, int] | None = None if beside_pins else {}
        if not (tokens and self._memory.remote):
            best = model.best_ranges(tokens, pins) if tokens else None
            if best and len(best) == 1 and self._memory.concurrent:
                best = self._best_gpu(model, tokens, pins) or best
        elif running and model in self._outgrown:
            return False
        else:
            best, cramped = self._best_nodes(model, tokens, pins, cramped, now)
        self._outgrown.discard(model)
        if best and not model.is_at(best):
            if cramped and running:
                self._outgrown.add(model)
                return False
            lapsed = not model.has_kv or now > tenure.needed_at + CONVERSATION_SECONDS
            if cramped or (lapsed and not any(sequence.kv_blocks for sequence in sequences)):
                for sequence in sequences:
                    self._memory.kv.release(sequence)
                self._memory.move(model, best)
                self._prefetches.forget(model)
            elif tokens <= tenure.tokens:
                return True
        if model.is_at(best):
            tenure.tokens = tokens
        tenure.needed_at = now
        self._anchors.update(sequences)
        model.placed = True
        return True

    def _best_gpu(
        self, model: Spread, tokens: int, pins: dict[Pager, int] | None
    ) -> tuple[Range, ...] | None:
        """Of those that hold it whole: the one that has its weights, or else the best that is free."""
        memory = self._memory
        whole_there = len(model.ranges) == 1 and model.ranges[0].device in memory.gpus
        if whole_there and model.has_weights and not model.streams(model.ranges, tokens):
            return model.ranges
        loads = loads_of(memory, self._scheduler.sequences, model)
        best = model.best_ranges(tokens, pins, False, loads, memory.gpus)
        return best if best and len(best) == 1 else None

    def _best_nodes(
        self, model: Spread, tokens: int, pins: dict[Pager, int] | None, cramped: bool, now: float
    ) -> tuple[tuple[Range, ...] | None, bool]:
        """Also returns whether the move is worth the model's KV."""
        shares = self._memory.shares
        settled = not cramped and (model.has_weights or model.fetching)
        if settled and not (shares or model.streams(model.ranges, tokens)):
            return model.ranges, False
        loads = loads_of(self._memory, self._scheduler.sequences, model)
        loads.update(dict.fromkeys(self.shunned(model, now), _SHUNNED_LOAD))
        best = model.best_ranges(tokens, pins, loads=loads)
        if not (best and settled) or model.is_at(best):
            return best, cramped or bool(shares)
        is_better = shares or len(best) > len(model.ranges) or not model.streams(best, tokens)
        if is_better and self._prefetches.is_done(model, best):
            self._park_those_of(model)  # rebuilding their KV costs less than streaming to their end
            return best, True
        return model.ranges, False

    def _park_those_of(self, model: Spread) -> None:
        for sequence in self._scheduler.sequences:
            if sequence.model is model:
                self.park(sequence)
