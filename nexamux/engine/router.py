"""Which copy of a model serves a request, and when a model gains or loses a copy. Pure.

A request goes to the copy that holds its conversation, and else to the one that will serve it soonest. A
model whose copies are all in use gets another on free nodes, and no request waits while that is paged in.
"""

from collections import Counter
from collections.abc import Collection
from math import inf
from typing import Generic
from weakref import WeakKeyDictionary, WeakSet

from nexamux.engine.placer import FIRST_CONTEXT, Placer, loads_of
from nexamux.engine.scheduler import S, Scheduler
from nexamux.memory.memory import Memory
from nexamux.memory.pager import Pager
from nexamux.memory.spread import Replica, Spread

REPLICA_SECONDS = 300.0  # idle, after which a copy goes if there is another
_RETRY_SECONDS = 60.0  # after a replica has failed
_LEAST_CONVERSATION = 16  # tokens that one copy has and another lacks
_MOST_REBUILT = 256  # tokens of KV that a sequence gives up to reach a less busy copy


class Router(Generic[S]):
    def __init__(self, memory: Memory, scheduler: Scheduler[S], placer: Placer[S]) -> None:
        self._memory = memory
        self._scheduler = scheduler
        self._placer = placer
        self._replicated: dict[Spread, None] = {}  # origins that have replicas
        self._used_at: WeakKeyDictionary[Spread, float] = WeakKeyDictionary()
        self._failed_at: WeakKeyDictionary[Spread, float] = WeakKeyDictionary()
        self._moving: dict[S, Spread] = {}  # once their steps have landed
        self._at_home: WeakSet[S] = WeakSet()  # with their conversations, and so not to be moved
        self._unsettled: dict[Spread, None] = {}  # origins whose load has changed

    def arrive(self, sequence: S, now: float) -> None:
        origin = sequence.model
        if origin.replicas:
            sequence.model = self._choose(sequence, origin)
        self._placer.arrive(sequence, now)
        if self._memory.remote:
            self._unsettled[origin] = None

    def leave(self, sequence: S, now: float) -> None:
        self._placer.leave(sequence, now)
        if self._memory.remote:
            self._moving.pop(sequence, None)
            self._used_at[sequence.model] = now
            if sequence.model.origin.replicas:
                self._unsettled[sequence.model.origin] = None

    def copy_to_load(self, origin: Spread) -> Spread:
        """For a user who wants the model resident."""
        ready = () if origin.pinned else self._ready(origin)
        return max(ready, key=lambda copy: copy.resident_bytes, default=origin)

    def note_devices(self) -> None:
        """A node has come or gone. Sequences whose copy is stranded go to another, if there is one."""
        for sequence in list(self._scheduler.sequences):
            origin = sequence.model.origin
            self._unsettled[origin] = None
            if sequence.model.stranded and (copy := self._choose(sequence, origin)) is not sequence.model:
                self._move(sequence, copy)

    def evacuate(self, copy: Spread) -> None:
        """A node has failed to run it. Its sequences go to another copy, or it is placed again."""
        for sequence in [sequence for sequence in self._scheduler.sequences if sequence.model is copy]:
            self._move(sequence, self._choose(sequence, copy.origin, but=copy))

    def note_loaded(self, replica: Spread, now: float, failed: bool) -> None:
        replica.warming, self._used_at[replica] = False, now
        self._unsettled[replica.origin] = None
        if (failed or not replica.has_weights) and not replica.stranded:
            self._failed_at[replica.origin] = now

    def settle(self, now: float) -> list[Spread]:
        """Evens out the copies' loads. Returns new replicas, which the caller pages in."""
        new = []
        for origin in [each for each in self._unsettled if each not in self._placer.waiting]:
            del self._unsettled[origin]
            self._balance(origin)
            if replica := self._replicate(origin, now):
                new.append(replica)
        for sequence in [sequence for sequence in self._moving if not sequence.writes]:
            if (copy := self._moving.pop(sequence)) in self._ready(sequence.model.origin):
                self._move(sequence, copy)
        return new

    def sweep(self, now: float, loading: Collection[Spread]) -> float:
        """Drops the copies that are lost, crowded out or idle. Returns the seconds until one may be."""
        wait, busy = inf, self._scheduler.busy
        for origin in list(self._replicated):
            live = [copy for copy in origin.copies if self._is_live(copy)]
            kept = max(live, key=self._worth, default=origin)
            for copy in origin.copies:
                if copy.spare != (copy is not kept):
                    copy.spare = copy is not kept
                    copy.label_parts()
                if copy is kept or copy in busy or copy in loading:
                    continue
                due = self._used_at.get(copy, -inf) + REPLICA_SECONDS
                if copy not in live or now >= due or copy.lacks_layers > kept.lacks_layers:
                    if copy is not origin or copy.placed:
                        self._memory.drop(copy, "a spare copy, no longer in use")
                else:
                    wait = min(wait, due - now)
            if not origin.replicas:
                del self._replicated[origin]
        return wait

    def _worth(self, copy: Spread) -> tuple[bool, ...]:
        """Of being the copy that is kept."""
        busy = copy in self._scheduler.busy
        return copy.pinned, not copy.warming, not copy.lacks_layers, copy.has_weights, busy, not copy.spare

    def _is_live(self, copy: Spread) -> bool:
        in_use = copy.pinned or copy.warming or copy in self._scheduler.busy
        return (in_use or copy.has_weights or copy.has_kv) and not copy.stranded

    def _ready(self, origin: Spread) -> list[Spread]:
        return [copy for copy in origin.copies if self._is_live(copy) and not copy.warming]

    def _choose(self, sequence: S, origin: Spread, but: Spread | None = None) -> Spread:
        ready = [copy for copy in self._ready(origin) if copy is not but]
        copies = [copy for copy in ready if copy.held_tokens() > len(sequence.tokens)] or ready or [origin]
        stored = {copy: self._stored_tokens(sequence, copy) for copy in copies}
        home = max(copies, key=stored.__getitem__)
        start, sequences = sequence.tokens[: stored[home]], self._scheduler.sequences
        # A start that others are using, or that every copy has, is a shared prompt and no conversation.
        if stored[home] - min(stored.values()) >= _LEAST_CONVERSATION and not any(
            other.model is home and other.tokens[: len(start)] == start for other in sequences
        ):
            self._at_home.add(sequence)
            return home
        loads = loads_of(self._memory, sequences)
        return min(copies, key=lambda copy: self._order(copy, loads))

    def _order(self, copy: Spread, loads: Counter[Pager]) -> tuple[bool, float]:
        """A spare one counts as a little slower, so that it is idle when one copy is enough."""
        seconds = self._seconds(copy, _load(copy, loads) + 1 + copy.spare / 2)
        return copy.fetching or not (copy.has_weights or copy in self._scheduler.busy), seconds

    def _stored_tokens(self, sequence: S, copy: Spread) -> int:
        if not (sequence.keeps_kv and copy.has_kv):
            return 0
        return self._memory.kv.shelf(copy).longest_prefix(sequence, sequence.first_output).tokens

    def _seconds(self, copy: Spread, load: float) -> float:
        """Roughly, a token's."""
        speeds = self._memory.speeds
        if not speeds:
            return load
        return load * sum(
            part.weight_bytes / speeds[each.device].read_bytes_per_second + speeds[each.device].hop_seconds
            for part, each in zip(copy.parts, copy.ranges, strict=True)
        )

    def _balance(self, origin: Spread) -> None:
        copies = [copy for copy in self._ready(origin) if copy.has_weights and not copy.fetching]
        if not (copies and origin.replicas):
            return
        sequences = self._scheduler.sequences
        loads = loads_of(self._memory, sequences)
        for sequence, copy in self._moving.items():
            _shift(loads, sequence.model, copy)
        own = [s for s in sequences if s.model.origin is origin and s not in self._moving]
        own = [s for s in own if not (s.held or s in self._at_home)]
        for sequence in sorted(own, key=lambda sequence: sequence.position):
            here = sequence.model
            # Another back end would round otherwise, and a reply's text must not depend on the load.
            alike = [c for c in copies if not sequence.origin or _backends(c) == _backends(here)]
            best = min(alike, key=lambda copy: self._seconds(copy, _load(copy, loads) + 1.5), default=here)
            seconds = inf if here.fetching else self._seconds(here, _load(here, loads))
            if (
                self._seconds(best, _load(best, loads) + 1.5) < seconds
                and best.held_tokens() > len(sequence.tokens)
                and self._tokens_lost(sequence, best) <= _MOST_REBUILT
            ):
                self._moving[sequence] = best
                _shift(loads, here, best)

    def _tokens_lost(self, sequence: S, copy: Spread) -> int:
        here = sequence.position or self._stored_tokens(sequence, sequence.model)
        return here - self._stored_tokens(sequence, copy)

    def _replicate(self, origin: Spread, now: float) -> Spread | None:
        memory, busy = self._memory, self._scheduler.busy
        if memory.shares or now < self._failed_at.get(origin, -inf) + _RETRY_SECONDS:
            return None
        copies = [copy for copy in origin.copies if self._is_live(copy)]
        if not any(copy in busy for copy in copies) or any(copy.warming for copy in copies):
            return None
        loads = loads_of(memory, self._scheduler.sequences)
        counts = [_load(copy, loads) for copy in copies]
        taken = {part.pager for copy in copies for part in copy.parts} | {*self._placer.shunned(origin, now)}
        # A node that is in use is worth sharing only if it is far less busy, and has the room to spare.
        most = max(counts) / 4
        free = [
            at for at in memory.usable if memory.pagers[at] not in taken and loads[memory.pagers[at]] <= most
        ]
        if not (free and 0 not in counts and max(counts) > 1):
            return None
        held = {
            pager: pager.ledger.used_bytes if loads[pager] else pager.pinned_bytes for pager in memory.pagers
        }
        tokens = min(FIRST_CONTEXT, origin.context_limit, *(copy.held_tokens() for copy in copies))
        if not (ranges := origin.best_ranges(max(1, tokens), held, False, loads, free)):
            return None
        replica = Replica(origin, ranges)
        worst = max(self._seconds(copy, count) for copy, count in zip(copies, counts, strict=True))
        if self._seconds(replica, _load(replica, loads) + 1.5) >= worst:
            return None
        replica.warming, origin.replicas = True, (*origin.replicas, replica)
        self._replicated[origin] = memory.models[replica] = None
        return replica

    def _move(self, sequence: S, copy: Spread) -> None:
        """It keeps its place in the line."""
        line = self._scheduler.sequences
        age = line.index(sequence)
        self._memory.kv.release(sequence)
        self._scheduler.remove(sequence)
        sequence.model = copy
        self._scheduler.add(sequence)
        line.insert(age, line.pop())
        self._placer.park(sequence)
        self._unsettled[copy.origin] = None


def _load(copy: Spread, loads: Counter[Pager]) -> int:
    return max(loads[part.pager] for part in copy.parts)


def _shift(loads: Counter[Pager], source: Spread, target: Spread) -> None:
    loads.subtract(part.pager for part in source.parts)
    loads.update(part.pager for part in target.parts)


def _backends(copy: Spread) -> list[str]:
    """Of each layer."""
    return [part.pager.device.backend for part in copy.parts for _ in range(part.program.layers)]
