"""KV blocks: shared by prefix, kept after their request ends, and spilled to host memory under pressure.

A full block is found by a digest of all the tokens up to its end, and is never written again. A
sequence's last, partial block is kept too, for the next one that starts the same way to take over.
Each model has its own index, so KV never passes between different weights.
"""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

from nexamux.backends.program import KV_BLOCK_TOKENS
from nexamux.memory.ledger import Ledger
from nexamux.memory.tenant import Tenant


@dataclass(eq=False, slots=True)
class Block:
    tenant: Tenant
    handle: int  # valid unless `spilled`
    spilled: object = None
    users: int = 1
    idle_since: float = 0.0
    key: bytes = b""  # once full
    parent: bytes = b""  # of a kept partial block, the key of the one before
    tokens: Sequence[int] = ()  # of a kept partial block
    prompt_tokens: int = 0  # of the sequence that wrote it

    @property
    def size(self) -> int:
        return self.tenant.costs.kv_block_bytes


@dataclass(eq=False)
class Cached:
    """What a sequence has in KV."""

    tokens: list[int]
    prompt_tokens: int
    computed: int = 0  # positions whose KV is stored
    kv_blocks: list[Block] = field(default_factory=list)


@dataclass
class _Index:
    full: dict[bytes, Block] = field(default_factory=dict)
    partial: defaultdict[bytes, list[Block]] = field(default_factory=lambda: defaultdict(list))


def _key(parent: bytes, tokens: Sequence[int], index: int) -> bytes:
    own = array("I", tokens[index * KV_BLOCK_TOKENS : (index + 1) * KV_BLOCK_TOKENS])
    return blake2b(parent + own.tobytes(), digest_size=20).digest()


def _usable(block: Block, sequence: Cached, most_tokens: int) -> int:
    """A paused reply resumes only on KV that the same kernels made, so that its text can't change."""
    alike = block.prompt_tokens == sequence.prompt_tokens
    return most_tokens if alike else min(most_tokens, sequence.prompt_tokens)


class KVStore:
    def __init__(self, ledger: Ledger, host: Ledger, make_room: Callable[[int], None]) -> None:
        self._ledger = ledger
        self._host = host
        self._make_room = make_room
        self._indexes: defaultdict[Tenant, _Index] = defaultdict(_Index)
        # Blocks with no user, least recently used first, and a sequence's last before its first.
        self._idle: dict[Block, None] = {}
        self._spilled: dict[Block, None] = {}
        self.busy_bytes = 0  # on the device, with a user

    def stored(self, tenant: Tenant, sequence: Cached, most_tokens: int) -> list[Block]:
        """The full blocks that a sequence could start with, on the device or spilled."""
        blocks: list[Block] = []
        while True:
            key = _key(blocks[-1].key if blocks else b"", sequence.tokens, len(blocks))
            block = self._indexes[tenant].full.get(key)
            if not block or (len(blocks) + 1) * KV_BLOCK_TOKENS > _usable(block, sequence, most_tokens):
                return blocks
            blocks.append(block)

    def reuse(self, tenant: Tenant, sequence: Cached, most_tokens: int) -> None:
        """Starts a sequence off with the longest prefix that is stored."""
        for block in self.stored(tenant, sequence, most_tokens):
            self._use(block, sequence, KV_BLOCK_TOKENS)
        index, blocks = self._indexes[tenant], sequence.kv_blocks
        parent = blocks[-1].key if blocks else b""

        def shared(block: Block) -> int:
            wanted = sequence.tokens[
                sequence.computed : min(
                    _usable(block, sequence, most_tokens), sequence.computed + len(block.tokens)
                )
            ]
            return next((i for i, token in enumerate(wanted) if token != block.tokens[i]), len(wanted))

        if (best := max(index.partial.get(parent, ()), key=shared, default=None)) and (count := shared(best)):
            self._unlist(best)
            self._use(best, sequence, count)
        for block in blocks:
            if block.spilled is not None:
                self._restore(block)

    def grow(self, tenant: Tenant, sequence: Cached, count: int) -> None:
        for _ in range(count):
            self._make_room(tenant.costs.kv_block_bytes)
            with self._ledger.charging(tenant.costs.kv_block_bytes):
                block = Block(tenant, tenant.runner.new_kv_block())
            tenant.kv_bytes += block.size
            self.busy_bytes += block.size
            sequence.kv_blocks.append(block)

    def share(self, sequence: Cached) -> None:
        """Offers the blocks that have filled up to other sequences."""
        blocks, full = sequence.kv_blocks, sequence.computed // KV_BLOCK_TOKENS
        first = full
        while first and not blocks[first - 1].key:
            first -= 1
        for at in range(first, full):
            block = blocks[at]
            block.key = _key(blocks[at - 1].key if at else b"", sequence.tokens, at)
            block.prompt_tokens = sequence.prompt_tokens
            self._indexes[block.tenant].full.setdefault(block.key, block)

    def release(self, sequence: Cached) -> None:
        """Takes a sequence's blocks back, and keeps those that hold anything not stored already."""
        self.share(sequence)
        blocks, now = sequence.kv_blocks, time.monotonic()
        while blocks:
            block = blocks.pop()
            block.users -= 1
            if block.users:
                continue
            on_device = block.spilled is None
            self.busy_bytes -= block.size * on_device
            block.idle_since = now
            (self._idle if on_device else self._spilled)[block] = None
            index = self._indexes[block.tenant]
            if block.key:
                if index.full.setdefault(block.key, block) is not block:
                    self._drop(block)
            elif tokens := sequence.tokens[len(blocks) * KV_BLOCK_TOKENS : sequence.computed]:
                block.parent = blocks[-1].key if blocks else b""
                block.tokens, block.prompt_tokens = tokens, sequence.prompt_tokens
                index.partial[block.parent].append(block)
            else:
                self._drop(block)
        sequence.computed = 0

    def vacate(self, needed_bytes: int, expired_before: float, tenant: Tenant | None = None) -> None:
        """Spills idle blocks, all or one model's, until the ledger has `needed_bytes` free. Where host
        memory is full, the oldest blocks are dropped, if they have been idle since `expired_before`."""
        while self._ledger.free_bytes < needed_bytes:
            block = next((block for block in self._idle if tenant in (None, block.tenant)), None)
            if block is None:
                return
            oldest = next(iter(self._spilled), block) if block.size <= self._host.budget_bytes else block
            if block.size <= self._host.free_bytes:
                self._spill(block)
            elif oldest.idle_since < expired_before:
                self._drop(oldest)
            else:
                return

    def forget(self, tenant: Tenant) -> None:
        """Drops all the blocks of a model that has no sequence left."""
        for block in [block for block in (*self._idle, *self._spilled) if block.tenant is tenant]:
            self._drop(block)
        self._indexes.pop(tenant, None)

    def _use(self, block: Block, sequence: Cached, tokens: int) -> None:
        if not block.users:
            del (self._idle if block.spilled is None else self._spilled)[block]
            self.busy_bytes += block.size * (block.spilled is None)
        block.users += 1
        sequence.kv_blocks.append(block)
        sequence.computed += tokens

    def _spill(self, block: Block) -> None:
        with self._host.charging(block.size):
            block.spilled = block.tenant.runner.spill_kv_block(block.handle)
        self._spilled[block] = self._idle.pop(block)
        self._ledger.refund(block.size)
        block.tenant.kv_bytes -= block.size
        block.tenant.spilled_bytes += block.size

    def _restore(self, block: Block) -> None:
        self._make_room(block.size)
        with self._ledger.charging(block.size):
            block.handle = block.tenant.runner.restore_kv_block(block.spilled)
        block.spilled = None
        self._host.refund(block.size)
        block.tenant.spilled_bytes -= block.size
        block.tenant.kv_bytes += block.size
        self.busy_bytes += block.size

    def _drop(self, block: Block) -> None:
        self._unlist(block)
        if block.spilled is None:
            del self._idle[block]
            block.tenant.runner.free_kv_block(block.handle)
            self._ledger.refund(block.size)
            block.tenant.kv_bytes -= block.size
        else:
            del self._spilled[block]
            block.spilled = None
            self._host.refund(block.size)
            block.tenant.spilled_bytes -= block.size

    def _unlist(self, block: Block) -> None:
        index = self._indexes[block.tenant]
        if index.full.get(block.key) is block:
            del index.full[block.key]
        elif block.tokens:
            index.partial[block.parent].remove(block)
            if not index.partial[block.parent]:
                del index.partial[block.parent]
            block.tokens = ()
