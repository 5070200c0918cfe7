"""Recurrent state: one block for each sequence, and checkpoints of it.

A checkpoint is never a copy: the next step just writes another block. A sequence that begins from a
checkpoint which is in use brings a spare to write into. So each is charged for exactly one state between
steps, and none can need more to go on.
"""

from typing import TYPE_CHECKING

from nexamux.memory.blocks import Block, Pool, Worth
from nexamux.memory.cached import Cached, Write
from nexamux.memory.prefixes import Index

if TYPE_CHECKING:
    from nexamux.memory.spread import Spread


class States:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def begin(self, model: "Spread", index: Index, sequence: Cached) -> None:
        """For one that uses its checkpoint already, if it has one."""
        if not (state := sequence.state):
            sequence.state = self._new(model, index)
        elif state.users > 1:
            state.spares += (self._new(model, index),)

    def next_block(self, source: Block, elsewhere: bool) -> Block:
        """For a run to write."""
        if not elsewhere:
            assert source.users == 1
            source.index.remove(source)
            source.key, source.worth, source.lasting = b"", Worth.SPARE, False
            return source
        if source.spares:
            spare, source.spares = source.spares[0], source.spares[1:]
            return spare
        return self._new(source.model, source.index)

    def settle(self, sequence: Cached, write: Write) -> bool:
        """Moves on to the state that a run wrote, or back to where it began if only some of its tokens were
        right. Returns whether that is a checkpoint to list."""
        source, written = sequence.state, write.state
        assert source and written
        if sequence.computed != write.stop:
            if written is not source and not (sequence.writes or sequence.spoilt):
                sequence.computed = write.start
                source.spares += (written,)
                self._trim_spares(source, source.users)
                return False
            sequence.spoilt = True
        if written is not source:
            sequence.state = written
            self._leave(source)
        overwritten = sequence.spoilt or any(later.state is written for later in sequence.writes)
        return write.checkpoint is not None and not overwritten

    def roll(self, sequence: Cached) -> None:
        """Makes its state the checkpoint that follows its reply, whose last one is written over."""
        last, sequence.rolling = sequence.rolling, sequence.state
        if last and last.key and last in last.index and not last.users and last.worth is Worth.SPARE:
            last.index.remove(last)
            last.key = b""
            last.index.blank.append(last)

    def abandon(self, sequence: Cached) -> None:
        """Forgets the runs that are under way, which may have written all, some or none of their states."""
        if writes := sequence.writes:
            sequence.computed = min(sequence.computed, writes[0].start)
            sequence.spoilt |= writes[0].state is sequence.state
            for block in {write.state for write in writes if write.state is not sequence.state}:
                assert block
                self._pool.let_go(block)

    def end(self, sequence: Cached) -> None:
        state = sequence.state
        assert state
        sequence.state, sequence.spoilt = None, False
        self._leave(state)
        for blank in state.index.blank.copy():
            self._pool.drop(blank)

    def _new(self, model: "Spread", index: Index) -> Block:
        if not index.blank:
            return self._pool.new(model, index)
        self._pool.use(block := index.blank.pop())
        return block

    def _leave(self, state: Block) -> None:
        self._trim_spares(state, state.users - 1)
        if state.users == 1 and state not in state.index and all(p.spilled is None for p in state.pieces):
            self._recycle(state)
        else:
            self._pool.let_go(state)

    def _trim_spares(self, state: Block, users: int) -> None:
        needed = max(0, users - 1)
        surplus, state.spares = state.spares[needed:], state.spares[:needed]
        for spare in surplus:
            self._recycle(spare)

    def _recycle(self, block: Block) -> None:
        block.key, block.worth, block.lasting = b"", Worth.SPARE, False
        block.index.blank.append(block)
        self._pool.let_go(block)
