"""Sequences' blocks, from admission to release: shared by prefix, and kept after their request ends."""

from collections.abc import Iterable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from nexamux.backends.program import KV_BLOCK_TOKENS
from nexamux.memory.blocks import Block, Origin, Pool, Worth
from nexamux.memory.cached import Cached, Write, first_window_block
from nexamux.memory.fit import blocks_for
from nexamux.memory.ledger import Ledger
from nexamux.memory.marks import checkpoint_worth, marks_for, marks_over, window_worth
from nexamux.memory.prefixes import Index, Prefix, Shelf, key_before, key_of
from nexamux.memory.staging import Staging
from nexamux.memory.states import States
from nexamux.memory.tenant import Tenant

if TYPE_CHECKING:
    from nexamux.memory.pager import Pager
    from nexamux.memory.spread import Spread

_MOST_ENDINGS = 32  # partial blocks that follow one full one, since a lookup compares with each


class KVStore:
    """What allocates is for the selected model."""

    def __init__(self, host: Ledger, staging: Staging) -> None:
        self._pool = Pool(host, staging)
        self._states = States(self._pool)
        self._shelves: WeakKeyDictionary[Spread, Shelf] = WeakKeyDictionary()

    def shelf(self, model: "Spread") -> Shelf:
        return self._shelves.get(model) or self._shelves.setdefault(model, Shelf(model))

    def admit(self, model: "Spread", sequence: Cached, most_tokens: int) -> None:
        """Starts a sequence off with the longest prefix that is stored, and the blocks that it must hold."""
        shelf = self.shelf(model)
        prefix = shelf.longest_prefix(sequence, most_tokens)
        # Making room for scratch may have dropped the window or state that the plan counted on.
        wanted = shelf.wanted_blocks(sequence, prefix)
        if not shelf.only_kv and max(shelf.lacking(model, wanted, len(sequence.tokens)).values()) > 0:
            return
        if not sequence.origin:
            sequence.origin, sequence.resumed = _origin(sequence, prefix), prefix.tokens
            if not shelf.only_kv and sequence.keeps_kv and most_tokens:
                sequence.marks = marks_for(sequence, prefix)
        try:
            self._reuse(model, shelf, sequence, prefix)
            self.grow(model, sequence, 0)
            if shelf.states:
                self._states.begin(model, shelf.states, sequence)
        except Exception:
            self.release(sequence)  # some of its blocks may still be spilled
            raise

    def grow(self, model: "Spread", sequence: Cached, stop: int) -> None:
        """Gives an admitted sequence the blocks that it must hold, and windows for a run up to `stop`."""
        shelf = self.shelf(model)
        for _ in range(sequence.missing_blocks):
            sequence.kv_blocks.append(block := self._pool.new(model, shelf.kv))
            _add_handles(sequence.kv_handles, [block])
        if shelf.windows:
            for _ in range(max(sequence.missing_windows, blocks_for(stop) - sequence.window_stop)):
                sequence.window_blocks.append(block := self._pool.new(model, shelf.windows))
                _add_handles(sequence.window_handles, [block])

    def write_state(
        self, sequence: Cached, stop: int, elsewhere: bool, checkpoint: Worth | None
    ) -> tuple[Block, Block]:
        """Notes a run of a sequence that has a state. Returns the blocks that it is to read and write."""
        source = sequence.writes[-1].state if sequence.writes else sequence.state
        assert source
        written = self._states.next_block(source, elsewhere)
        sequence.writes.append(Write(sequence.position, stop, written, checkpoint))
        if checkpoint:
            sequence.checkpointed = stop
        if checkpoint is Worth.MAJOR:
            sequence.marks.setdefault(stop, False)
        return source, written

    def share(self, sequence: Cached) -> None:
        """Once a run's result has been taken in. Offers what it has completed to other sequences."""
        write = sequence.writes.pop(0)
        is_checkpoint = write.state and self._states.settle(sequence, write)
        if write.start // KV_BLOCK_TOKENS < sequence.computed // KV_BLOCK_TOKENS:
            self._list_full(sequence)
        if is_checkpoint:
            assert write.state and write.checkpoint is not None
            write.state.worth = write.checkpoint
            self._list_last(sequence, write.state, sequence.computed // KV_BLOCK_TOKENS)
            if write.checkpoint is Worth.SPARE:
                self._states.roll(sequence)
        if sequence.window:
            while sequence.passed_windows < first_window_block(sequence.computed, sequence.window):
                self._pass_window(sequence)

    def abandon(self, sequence: Cached) -> None:
        """For a sequence whose step failed. One with more than KV is paused, to resume from what is sound."""
        if sequence.state or sequence.window_handles:
            self.release(sequence)
        sequence.writes.clear()

    def release(self, sequence: Cached) -> None:
        """Takes a sequence's blocks back, and keeps those that hold anything not stored already. They go last
        first, so that under pressure a conversation gets shorter and stays usable."""
        if sequence.state:
            self._states.abandon(sequence)
        sequence.writes.clear()
        if not sequence.keeps_kv:
            sequence.computed = 0
        self._list_full(sequence)
        blocks, superseded = sequence.kv_blocks, False
        if state := sequence.state:
            if sequence.computed and not sequence.spoilt:
                state.worth = Worth.MAJOR
                self._list_last(sequence, state, sequence.computed // KV_BLOCK_TOKENS)
            self._states.end(sequence)
        shelf = self.shelf(blocks[0].model) if blocks else None
        while shelf and blocks:
            at, block = len(blocks) - 1, blocks[-1]
            if shelf.states and (checkpoint := shelf.states.full.get(block.key)):
                position = (at + 1) * KV_BLOCK_TOKENS
                checkpoint.lasting |= sequence.marks.get(position, False)
                self._rank(checkpoint, checkpoint_worth(sequence, checkpoint, position, superseded))
                superseded |= position <= sequence.resumed
            if shelf.windows:
                self._release_window(sequence, shelf.windows, at)
            self._let_go(sequence, block, at)
            if (twin := shelf.kv.full.get(block.key)) and twin is not block:
                self._pool.rank(twin, Worth.MAJOR)
            blocks.pop()
        sequence.computed = sequence.passed_windows = 0
        sequence.window_handles, sequence.rolling = [], None

    def vacate(
        self, pager: "Pager", needed_bytes: int, expired_before: float, tenant: Tenant | None = None
    ) -> None:
        """Gives up a device's idle blocks, all or one tenant's, until its ledger has `needed_bytes` free.
        Where host memory is full, the oldest conversations are dropped, if idle since `expired_before`."""
        self._pool.vacate(pager, needed_bytes, expired_before, tenant)

    def forget(self, model: "Spread") -> None:
        """Drops all the blocks of a model whose sequences hold none."""
        self._pool.forget(model)
        self._shelves.pop(model, None)

    def _reuse(self, model: "Spread", shelf: Shelf, sequence: Cached, prefix: Prefix) -> None:
        for block in (blocks := prefix.blocks):
            self._pool.use(block)
            if block.tokens:
                block.index.remove(block)
        sequence.computed, sequence.kv_blocks, sequence.state = prefix.tokens, prefix.kv_blocks, prefix.state
        sequence.checkpointed = prefix.checkpointed
        if prefix.state:
            prefix.state.worth = Worth.MAJOR
        if shelf.windows:
            sequence.window = shelf.window
            sequence.passed_windows = first_window_block(prefix.tokens, shelf.window)
            sequence.window_blocks.extend(prefix.window_blocks)
            sequence.window_handles = [[0] * sequence.passed_windows for _ in model.parts]
        for block in blocks:
            self._pool.restore(block)
        sequence.kv_handles = [[] for _ in model.parts]
        _add_handles(sequence.kv_handles, sequence.kv_blocks)
        _add_handles(sequence.window_handles, sequence.window_blocks)

    def _list_full(self, sequence: Cached) -> None:
        blocks, full = sequence.kv_blocks, sequence.computed // KV_BLOCK_TOKENS * sequence.keeps_kv
        first = full
        while first and not blocks[first - 1].key:
            first -= 1
        for at in range(first, full):
            key = key_of(key_before(blocks, at), sequence.tokens, at)
            self._list(sequence, blocks[at], key, at + 1)
            if sequence.window_handles:
                self._list(sequence, sequence.window_blocks[at - sequence.passed_windows], key, at + 1)

    def _list(self, sequence: Cached, block: Block, key: bytes, stop_block: int) -> None:
        """A block that is as a cold prefill makes it replaces one that isn't."""
        assert sequence.origin
        if not block.key:
            block.key, block.origin = key, sequence.origin
        listed = block.index.full.setdefault(key, block)
        if listed.origin.exact_tokens < stop_block * KV_BLOCK_TOKENS <= block.origin.exact_tokens:
            block.index.full[key] = block
            if not listed.users:
                self._pool.drop(listed)

    def _list_last(self, sequence: Cached, block: Block, at: int) -> None:
        """Lists what holds the tokens from the start of block `at` to `computed`."""
        assert sequence.origin
        parent = key_before(sequence.kv_blocks, at)
        if tokens := sequence.tokens[at * KV_BLOCK_TOKENS : sequence.computed]:
            block.parent, block.tokens, block.origin = parent, tokens, sequence.origin
            (endings := block.index.partial.setdefault(parent, [])).append(block)
            if len(endings) > _MOST_ENDINGS:
                self._pool.drop(endings[0])
        else:
            self._list(sequence, block, parent, at)

    def _let_go(self, sequence: Cached, block: Block, at: int) -> None:
        if block.key:
            block.index.full.setdefault(block.key, block)
        elif at * KV_BLOCK_TOKENS < sequence.computed and sequence.keeps_kv:
            self._list_last(sequence, block, at)
        self._pool.let_go(block)

    def _pass_window(self, sequence: Cached) -> None:
        at, block = sequence.passed_windows, sequence.window_blocks.popleft()
        sequence.passed_windows += 1
        if marks_over(sequence, at):
            block.worth = Worth.MAJOR
        self._let_go(sequence, block, at)

    def _release_window(self, sequence: Cached, index: Index, at: int) -> None:
        if sequence.passed_windows <= at < sequence.window_stop:
            block = sequence.window_blocks.pop()
            block.worth = Worth.MAJOR
            self._let_go(sequence, block, at)
        if listed := index.full.get(sequence.kv_blocks[at].key):
            listed.lasting |= any(marks_over(sequence, at))
            self._rank(listed, window_worth(sequence, listed, at))

    def _rank(self, block: Block, worth: Worth | None) -> None:
        if worth is not None:
            self._pool.rank(block, worth)


def _origin(sequence: Cached, prefix: Prefix) -> Origin:
    exact = sequence.prompt_tokens
    stops = range(KV_BLOCK_TOKENS, prefix.tokens + KV_BLOCK_TOKENS, KV_BLOCK_TOKENS)
    used = [
        *zip(prefix.kv_blocks, stops, strict=True),
        *zip(reversed(prefix.window_blocks), reversed(stops), strict=False),
    ]
    for block, stop in used + ([(prefix.state, prefix.tokens)] if prefix.state else []):
        if block.origin.exact_tokens < min(stop, prefix.tokens):
            exact = min(exact, block.origin.exact_tokens)
    return Origin(sequence.prompt_tokens, exact)


def _add_handles(handles: list[list[int]], blocks: Iterable[Block]) -> None:
    for block in blocks:
        for piece in block.pieces:
            handles[piece.at].append(piece.handle)
