"""Finds how much of a sequence is stored. Pure: it moves no memory.

A full block is found by a digest of all the tokens up to its end, and is never written again. A
sequence's last, partial block is kept too, for the next one that starts the same way to take over. A
state is listed as the block in which, or at whose end, it stands. Each model has its own indexes, so
nothing passes between different weights.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING

from nexamux.backends.program import KV_BLOCK_TOKENS, Store
from nexamux.memory.blocks import Block
from nexamux.memory.cached import Cached, first_window_block, window_span
from nexamux.memory.fit import Footprint, blocks_for, held_window

if TYPE_CHECKING:
    from nexamux.memory.pager import Pager
    from nexamux.memory.spread import Spread


def key_of(parent: bytes, tokens: Sequence[int], at: int) -> bytes:
    own = array("I", tokens[at * KV_BLOCK_TOKENS : (at + 1) * KV_BLOCK_TOKENS])
    return blake2b(parent + own.tobytes(), digest_size=20).digest()


def key_before(blocks: Sequence[Block], at: int) -> bytes:
    return blocks[at - 1].key if at else b""


class Index:
    """One model's blocks of one store."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.full: dict[bytes, Block] = {}
        self.partial: dict[bytes, list[Block]] = {}
        self.blank: list[Block] = []  # states that hold nothing, kept because they are slow to allocate

    def __contains__(self, block: Block) -> bool:
        return self.full.get(block.key) is block or bool(block.tokens) or block in self.blank

    def remove(self, block: Block) -> None:
        if self.full.get(block.key) is block:
            del self.full[block.key]
        elif block.tokens:
            self.partial[block.parent].remove(block)
            if not self.partial[block.parent]:
                del self.partial[block.parent]
            block.tokens = ()
        elif block in self.blank:
            self.blank.remove(block)


@dataclass(slots=True)
class Prefix:
    """The blocks that a sequence can start from."""

    tokens: int
    matched: int  # tokens that have been read before, which is more if their window or state is gone
    kv_blocks: list[Block]
    window_blocks: list[Block] = field(default_factory=list)
    state: Block | None = None
    checkpointed: int = 0  # the latest position up to `tokens` whose state others may share

    @property
    def blocks(self) -> list[Block]:
        return [*self.kv_blocks, *self.window_blocks, *([self.state] if self.state else [])]

    @property
    def in_use(self) -> set[Block]:
        """Those that cost nothing more. Each user of a state is charged for one."""
        return {block for block in (*self.kv_blocks, *self.window_blocks) if block.users}


class Shelf:
    """What is stored of a model, on the devices where it is now."""

    def __init__(self, model: "Spread") -> None:
        self.window = held_window(model.program)
        self.footprints = [Footprint.of(part.costs, self.window) for part in model.parts]
        self.kv = Index(Store.KV)
        self.windows, self.states = (
            Index(store) if any(footprint[store] for footprint in self.footprints) else None
            for store in (Store.WINDOW, Store.STATE)
        )
        self.only_kv = not (self.windows or self.states)

    def wanted_blocks(self, sequence: Cached, prefix: Prefix) -> tuple[int, int, int]:
        """Of each store, to admit a sequence."""
        length, shared = len(sequence.tokens), [block.index.store for block in prefix.in_use]
        windows = len(window_span(prefix.tokens, self.window, length)) if self.windows else 0
        return blocks_for(length) - shared.count(Store.KV), windows - shared.count(Store.WINDOW), 1

    def lacking(self, model: "Spread", blocks: Sequence[int], tokens: int) -> dict["Pager", int]:
        """The bytes by which each device is short of room for more blocks. Pins give way to a sequence of
        `tokens` that began before them, and has no other way to finish."""
        lacking = {}
        for part, footprint in zip(model.parts, self.footprints, strict=True):
            if footprint.bytes_for(tokens) > (room := part.kv_room_beside_pins):
                room = part.kv_room_without_pins
            lacking[part.pager] = part.pager.busy_kv_bytes + footprint.bytes_of(blocks) - room
        return lacking

    def longest_prefix(self, sequence: Cached, most_tokens: int, partial: bool = True) -> Prefix:
        """On the device or spilled. Unless `partial`, it may stop short at the end of a block."""

        def full(index: Index, key: bytes, at: int) -> Block | None:
            block = index.full.get(key)
            fits = block and (at + 1) * KV_BLOCK_TOKENS <= _usable(block, sequence, most_tokens)
            return block if fits else None

        chain: list[Block] = []
        key = b""
        while block := full(self.kv, key := key_of(key, sequence.tokens, len(chain)), len(chain)):
            chain.append(block)
        matched = len(chain) * KV_BLOCK_TOKENS
        windows = [full(self.windows, b.key, at) for at, b in enumerate(chain)] if self.windows else []
        unbroken = [0]  # for each number of blocks, the first from which all their windows are there
        for at, block in enumerate(windows, 1):
            unbroken.append(unbroken[-1] if block else at)

        def prefix(at: int, tokens: int, last: Sequence[Block | None]) -> Prefix | None:
            kv, window, state = last
            first = first_window_block(tokens, self.window)
            if windows and first < unbroken[at]:
                return None
            behind = [*windows[first:at], window]
            found = Prefix(
                tokens, matched, list(filter(None, [*chain[:at], kv])), list(filter(None, behind)), state
            )
            if self.states:
                ends = (end for end in range(at, 0, -1) if chain[end - 1].key in self.states.full)
                found.checkpointed = KV_BLOCK_TOKENS * next(ends, 0)
            return found

        for at in range(len(chain), -1, -1):
            key, start = key_before(chain, at), at * KV_BLOCK_TOKENS
            if partial and key in self.kv.partial:
                count, last = self._longest_partial(sequence, key, start, most_tokens)
                if count and (found := prefix(at, start + count, last)):
                    return found
            state = full(self.states, key, at - 1) if self.states else None
            if (state or not self.states) and (found := prefix(at, start, (None, None, state))):
                return found
        return Prefix(0, matched, [])

    def _longest_partial(
        self, sequence: Cached, parent: bytes, start: int, most_tokens: int
    ) -> tuple[int, list[Block | None]]:
        """How many tokens from `start` on are in partial blocks of every store, and those blocks."""

        def shared(block: Block) -> int:
            stop = min(_usable(block, sequence, most_tokens), start + len(block.tokens))
            wanted = sequence.tokens[start:stop]
            return next((i for i, token in enumerate(wanted) if token != block.tokens[i]), len(wanted))

        count, last = KV_BLOCK_TOKENS, []
        for index in (self.kv, self.windows, self.states):
            blocks = index.partial.get(parent, []) if index else []
            if index is self.states:  # which can't be rewound
                blocks = [block for block in blocks if shared(block) == len(block.tokens) <= count]
            last.append(block := max(blocks, key=shared, default=None))
            if index:
                count = min(count, shared(block) if block else 0)
        return count, last


def _usable(block: Block, sequence: Cached, most_tokens: int) -> int:
    """A paused sequence resumes only on what the same kernels made, so that its text can't change."""
    origin = sequence.origin
    if origin == block.origin:
        return most_tokens
    if origin and origin.exact_tokens == origin.prompt_tokens:
        most_tokens = min(most_tokens, block.origin.exact_tokens)
    return min(most_tokens, sequence.prompt_tokens)
