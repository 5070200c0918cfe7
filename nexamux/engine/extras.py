"""Fits a step to windows and states. Pure, as the scheduler is.

A sequence holds the least that it can go on with. Whatever more a step would like is taken only from room
that no sequence needs, so it pauses no one: windows for a long run, and a second state, by which the first
stays as a checkpoint or for guesses that turn out wrong.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from nexamux.backends.program import KV_BLOCK_TOKENS, Store
from nexamux.memory.blocks import Block, Worth
from nexamux.memory.fit import blocks_for
from nexamux.memory.marks import SHORTEST_OPENING, block_start
from nexamux.memory.prefixes import Shelf
from nexamux.memory.spread import Spread

if TYPE_CHECKING:
    from nexamux.engine.scheduler import Progress, S, Work

# Along a prompt, checkpoints are at least so many tokens apart, and at most so many.
_SPARSE_TOKENS = 1024
_SPARSE_CHECKPOINTS = 8


class Extras:
    def __init__(
        self,
        model: Spread,
        shelf: Shelf,
        taken: Sequence[int],
        waiting: Sequence["Progress"],
        pass_tokens: int,
    ) -> None:
        """`taken` are the blocks of each store that the step must have. A run is cut short for a checkpoint
        only if that could save `pass_tokens`. The `waiting` may start as a prompt in the step does."""
        self._model = model
        self._shelf = shelf
        self._taken = list(taken)
        self._waiting = waiting
        self._pass_tokens = pass_tokens
        self._spares_taken: Counter[Block] = Counter()

    def fit(self, works: list["Work[S]"]) -> list["Work[S]"]:
        """Windows come first, since they save passes now."""
        if self._shelf.windows:
            works = [fitted for work in works if (fitted := self._with_windows(work)).count]
        if self._shelf.states:
            works = [stated for work in works if (stated := self._with_state(work))]
        return works

    def _with_windows(self, work: "Work[S]") -> "Work[S]":
        sequence = work.sequence
        held = sequence.window_stop + sequence.missing_windows
        if (wanted := blocks_for(sequence.position + work.count) - held) <= 0:
            return work
        granted = min(wanted, self._room_for(Store.WINDOW))
        self._taken[Store.WINDOW] += granted
        return work if granted == wanted else _up_to(work, (held + granted) * KV_BLOCK_TOKENS)

    def _with_state(self, work: "Work[S]") -> "Work[S] | None":
        """None if it shares its state with runs that have taken all the spares, and so goes next time."""
        sequence, keeps = work.sequence, False
        state, known = sequence.state, len(sequence.tokens)
        assert state
        if sequence.writes:
            kept = sequence.writes[-1].checkpoint
        elif state.users > 1:
            self._spares_taken[state] += 1
            if not (keeps := self._spares_taken[state] <= len(state.spares) or self._take_state()):
                return None
        else:
            kept = state.worth if state in state.index else None
        if not keeps and kept is not None:
            keeps = (kept is not Worth.SPARE or self._has_unused_state()) and self._take_state()
        if sequence.position + work.count > known and not (keeps := keeps or self._take_state()):
            work = _up_to(work, known)
        stop, checkpoint = sequence.position + work.count, None
        if work.generated:
            checkpoint = None if stop % KV_BLOCK_TOKENS else Worth.SPARE
        elif sequence.marks:
            stop, checkpoint = self._next_checkpoint(sequence, stop, 1 - keeps)
            work = _up_to(work, stop)
        work.keeps_state, work.checkpoint = keeps, checkpoint
        return work

    def _next_checkpoint(self, sequence: "Progress", stop: int, more_states: int) -> tuple[int, Worth | None]:
        """Where a run of a prompt should end, and what its state is then worth."""
        start, last = sequence.position, sequence.checkpointed
        if self._room_for(Store.STATE) < more_states:  # the next step would write over it
            return stop, None
        forks = (_fork(sequence.tokens, other, start, stop + self._pass_tokens) for other in self._waiting)
        marks = [*sequence.marks, *(fork for fork in forks if fork >= last + SHORTEST_OPENING)]
        for mark in sorted(mark for mark in marks if start < mark <= stop):
            if mark == stop or mark - last >= self._pass_tokens:
                return mark, Worth.MAJOR
        if (end := block_start(stop)) <= start or stop == sequence.prompt_tokens:
            return stop, None
        if any(stop < mark < end + self._pass_tokens for mark in marks):
            return end, Worth.MAJOR  # near enough, and for no more passes
        spacing = max(_SPARSE_TOKENS, sequence.prompt_tokens // _SPARSE_CHECKPOINTS)
        if last + spacing <= end <= sequence.prompt_tokens - _SPARSE_TOKENS // 2:
            return end, Worth.MINOR
        return stop, None

    def _take_state(self) -> bool:
        granted = self._room_for(Store.STATE) > 0
        self._taken[Store.STATE] += granted
        return granted

    def _has_unused_state(self) -> bool:
        """Whether one more would push nothing out."""
        assert self._shelf.states
        count = self._taken[Store.STATE] + 1 - len(self._shelf.states.blank)
        return all(
            count * footprint.state_bytes <= max(0, part.pager.ledger.free_bytes)
            for part, footprint in zip(self._model.parts, self._shelf.footprints, strict=True)
        )

    def _room_for(self, store: Store) -> int:
        """In blocks."""
        return max(
            0,
            min(
                (room - footprint.bytes_of(self._taken)) // footprint[store]
                for room, footprint in zip(self._rooms, self._shelf.footprints, strict=True)
                if footprint[store]
            ),
        )

    @cached_property
    def _rooms(self) -> list[int]:
        return [part.kv_room_beside_pins - part.pager.busy_kv_bytes for part in self._model.parts]


def _up_to(work: "Work[S]", stop: int) -> "Work[S]":
    dropped = work.sequence.position + work.count - stop
    return replace(work, count=work.count - dropped, outputs=max(0, work.outputs - dropped))


def _fork(tokens: list[int], other: "Progress", start: int, stop: int) -> int:
    """The start of the block in which another sequence parts from these tokens, if within a span, or 0."""
    for at in range(block_start(start), stop + 1, KV_BLOCK_TOKENS):
        end = at + KV_BLOCK_TOKENS
        if end > other.first_output or tokens[at:end] != other.tokens[at:end]:
            return at if at > start and tokens[:at] == other.tokens[:at] else 0
    return 0
