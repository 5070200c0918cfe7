"""Blocks of every store: charged, kept while idle, spilled to host memory under pressure, and dropped.

A block has a piece on each device whose layers keep something in its store. Pieces spill one by one, as
their own device needs the room, but a block is dropped whole.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from nexamux.backends.program import Store
from nexamux.memory.ledger import Ledger
from nexamux.memory.staging import Staging
from nexamux.memory.tenant import Tenant

if TYPE_CHECKING:
    from nexamux.memory.pager import Pager
    from nexamux.memory.prefixes import Index
    from nexamux.memory.spread import Spread

# Idle states of one worth take at most this share of the budgets, unless they are as few as a system prompt
# and one conversation need.
_PARTS_FOR_STATES = 4
_FEWEST_STATES = 3
# A model with no KV has blocks of no bytes, which only remember what has been read. No budget bounds those.
_MOST_WEIGHTLESS = 1 << 14


class Worth(IntEnum):
    """What an idle block may push out."""

    SPARE = 0  # nothing: it is dropped as soon as its device needs the room
    MINOR = 1  # nothing, but it spills while the host has room free
    MAJOR = 2  # the weights of idle models


class Origin(NamedTuple):
    """Which kernels made a sequence's blocks."""

    prompt_tokens: int
    exact_tokens: int  # this many are as a cold prefill makes them; fewer if it reused an earlier reply


@dataclass(eq=False, slots=True)
class Piece:
    """What a block holds for one range of layers."""

    tenant: Tenant
    at: int  # in the model's parts
    size: int
    handle: int  # valid unless `spilled`
    spilled: object = None


@dataclass(eq=False, slots=True)
class Block:
    model: "Spread"
    index: "Index"  # that it is, or would be, listed in
    pieces: list[Piece]
    worth: Worth
    lasting: bool = False  # different conversations resume from it, so a later turn doesn't supersede it
    users: int = 1
    idle_since: float = 0.0
    key: bytes = b""  # once full; of a state, that of the block at whose end it stands
    parent: bytes = b""  # of a kept partial block, the key of the one before
    tokens: Sequence[int] = ()  # of a kept partial block
    origin: Origin = field(default=Origin(0, 0))
    spares: tuple["Block", ...] = ()  # of a state: one to write into, for each of its users but one

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


class Pool:
    """Its queues hold blocks with no user, by worth: least recently used first."""

    def __init__(self, host: Ledger, staging: Staging) -> None:
        self._host = host
        self._node_hosts: WeakKeyDictionary[Pager, Ledger] = WeakKeyDictionary()
        self._staging = staging
        self._idle: defaultdict[Pager, list[dict[Piece, Block]]] = defaultdict(lambda: [{} for _ in Worth])
        self._spilled: list[dict[Block, None]] = [{} for _ in Worth]  # in whole or in part
        self._states: list[dict[Block, None]] = [{} for _ in Worth]
        self._state_bytes = [0 for _ in Worth]
        self._weightless: dict[Block, None] = {}

    def new(self, model: "Spread", index: "Index") -> Block:
        """It has one user."""
        pieces, store = [], index.store
        try:
            for at, part in enumerate(model.parts):
                if size := part.costs.block_bytes(store):
                    with part.pager.taking_kv(part, store):
                        pieces.append(Piece(part, at, size, part.runner.new_kv_block(store)))
        except Exception:
            for piece in pieces:
                piece.tenant.pager.busy_kv_bytes -= piece.size
                _free(piece)
            raise
        return Block(model, index, pieces, Worth.MAJOR if store is Store.KV else Worth.SPARE)

    def use(self, block: Block) -> None:
        """Use all the blocks that are wanted before restoring any, since that may push idle ones out."""
        if not block.users:
            self._dequeue(block)
            _count_busy(block, 1)
        block.users += 1

    def restore(self, block: Block) -> None:
        for piece in block.pieces:
            if piece.spilled is not None:
                with piece.tenant.pager.taking_kv(piece.tenant, block.index.store):
                    piece.handle = piece.tenant.runner.restore_kv_block(piece.spilled)
                self._unspill(piece)

    def let_go(self, block: Block) -> None:
        """A block that loses its last user is kept if its index lists it."""
        block.users -= 1
        if not block.users:
            _count_busy(block, -1)
            if block in block.index:
                self._enqueue(block)
            else:
                self._free(block)

    def rank(self, block: Block, worth: Worth) -> None:
        """Also makes it the most recently used."""
        if block.users:
            block.worth = worth
        else:
            self._dequeue(block)
            block.worth = worth
            self._enqueue(block)

    def drop(self, block: Block) -> None:
        """An idle one."""
        block.index.remove(block)
        self._dequeue(block)
        self._free(block)

    def vacate(self, pager: "Pager", needed_bytes: int, expired_before: float, tenant: Tenant | None) -> None:
        for worth, idle in zip(Worth, self._idle.get(pager, ()), strict=False):
            # All the queue is gone through only for one tenant, and then only once.
            pieces = [piece for piece in idle if piece.tenant is tenant] if tenant else _fronts(idle)
            for piece in pieces:
                while piece in idle:
                    if pager.ledger.free_bytes >= needed_bytes:
                        return
                    if not self._make_way(idle[piece], piece, worth, expired_before):
                        return

    def forget(self, model: "Spread") -> None:
        """Drops all the idle blocks of a model."""
        idle = (block for part in model.parts for queue in self._idle[part.pager] for block in queue.values())
        others = (block for queue in (*self._spilled, self._weightless) for block in queue)
        for block in dict.fromkeys(block for block in (*idle, *others) if block.model is model):
            self.drop(block)
        for pager in [pager for pager, queues in self._idle.items() if not any(queues)]:
            del self._idle[pager]  # it may be a node that has left

    def _host_of(self, piece: Piece) -> Ledger:
        """What a cluster's node spills stays in that node's RAM."""
        pager = piece.tenant.pager
        if (budget := getattr(pager.device, "host_budget_bytes", None)) is None:
            return self._host
        return self._node_hosts.setdefault(pager, Ledger(budget))

    def _make_way(self, block: Block, piece: Piece, worth: Worth, expired_before: float) -> bool:
        """Spills the piece or drops something, unless the host is full of conversations still worth more."""
        host = self._host_of(piece)
        if worth is Worth.MAJOR and host is self._host:
            self._staging.make_room(piece.size)
        if worth is not Worth.SPARE and piece.size <= host.free_bytes:
            self._spill(block, piece)
            return True
        if worth is Worth.MAJOR and piece.size <= host.budget_bytes:
            spilled = (other for queue in self._spilled for other in queue)
            block = next((other for other in spilled if self._takes_room(other, host)), block)
        if block.worth is Worth.MAJOR and block.idle_since >= expired_before:
            return False
        self.drop(block)
        return True

    def _takes_room(self, block: Block, host: Ledger) -> bool:
        return any(piece.spilled is not None and self._host_of(piece) is host for piece in block.pieces)

    def _enqueue(self, block: Block) -> None:
        block.idle_since = time.monotonic()
        for piece in block.pieces:
            if piece.spilled is None:
                self._idle[piece.tenant.pager][block.worth][piece] = block
            else:
                self._spilled[block.worth][block] = None
        if block.index.store is Store.STATE:
            self._states[block.worth][block] = None
            self._state_bytes[block.worth] += block.size
            self._bound_states(block)
        elif not block.pieces:
            self._weightless[block] = None
            if len(self._weightless) > _MOST_WEIGHTLESS:
                self.drop(next(iter(self._weightless)))

    def _dequeue(self, block: Block) -> None:
        self._spilled[block.worth].pop(block, None)
        for piece in block.pieces:
            if piece.spilled is None:
                del self._idle[piece.tenant.pager][block.worth][piece]
        if block.index.store is Store.STATE:
            del self._states[block.worth][block]
            self._state_bytes[block.worth] -= block.size
        elif not block.pieces:
            del self._weightless[block]

    def _bound_states(self, newest: Block) -> None:
        worth, states = newest.worth, self._states[newest.worth]
        budgets = sum(pager.ledger.budget_bytes for pager in newest.model.memory.pagers)
        allowed = (budgets + self._host.budget_bytes) // _PARTS_FOR_STATES
        while len(states) > _FEWEST_STATES and self._state_bytes[worth] > allowed:
            if worth is Worth.MAJOR:
                self.rank(next(iter(states)), Worth.MINOR)
            else:
                self.drop(next(iter(states)))

    def _spill(self, block: Block, piece: Piece) -> None:
        tenant = piece.tenant
        with self._host_of(piece).charging(piece.size):
            piece.spilled = tenant.runner.spill_kv_block(piece.handle)
        del self._idle[tenant.pager][block.worth][piece]
        self._spilled[block.worth][block] = None
        tenant.pager.ledger.refund(piece.size)
        tenant.kv_bytes -= piece.size
        tenant.spilled_bytes += piece.size

    def _unspill(self, piece: Piece) -> None:
        piece.spilled = None
        self._host_of(piece).refund(piece.size)
        piece.tenant.spilled_bytes -= piece.size

    def _free(self, block: Block) -> None:
        for piece in block.pieces:
            if piece.spilled is None:
                _free(piece)
            else:
                self._unspill(piece)


def _fronts(queue: dict[Piece, Block]) -> Iterator[Piece]:
    while queue:
        yield next(iter(queue))


def _count_busy(block: Block, sign: int) -> None:
    for piece in block.pieces:
        if piece.spilled is None:
            piece.tenant.pager.busy_kv_bytes += sign * piece.size


def _free(piece: Piece) -> None:
    piece.tenant.runner.free_kv_block(piece.handle)
    piece.tenant.pager.ledger.refund(piece.size)
    piece.tenant.kv_bytes -= piece.size
