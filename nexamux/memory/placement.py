"""Which device runs which layers. Pure: sizes and speeds in, ranges out.

Each device takes at most one range, in the order of the devices, and holds that range's KV. Weights that
don't fit beside the KV are streamed, so a slow device gets layers only where it computes them sooner than a
fast one could fetch them, or where the fast one has no room for their KV.

An offer's figures are tables, by the cut at which a range begins and the one at which it ends.
"""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from mmap import PAGESIZE
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.device import Costs
from nexamux.backends.probe import Speed
from nexamux.backends.program import KV_BLOCK_TOKENS, Program, Store
from nexamux.memory.fit import Footprint, blocks_for, held_window, working_bytes

# Placements are compared on a request that reads half of the planned context, and then replies.
_REPLY_TOKENS = 512
_HOP_SECONDS = 2e-4  # a step's wait for one range, and its copy to the next
# A full device counts as this much slower, so that equally fast ones fill in proportion to their memory.
_CROWDING = 0.25
_DISPLACING = 0.5  # and this much more, if all of the range's room is taken from other models
_WORTH_A_SPLIT = 1.5  # times as fast as the best node that holds the model whole
_WORTH_A_NODE = 0.05  # of the time, that one more must save: it could fail, or serve another model
_EVENNESS = 8  # the sum of the ranges' times to this power is about the slowest's alone

Table = NDArray[Any]


class Range(NamedTuple):
    device: int
    first_layer: int
    stop_layer: int  # the last range has the output matrix too


class Anatomy:
    """What placing needs to know of a program, on any device."""

    def __init__(self, program: Program) -> None:
        self.cuts = program.cuts
        self.window = held_window(program)
        self.token_bytes = 4 * program.hidden.width
        self.stores_before = np.cumsum([(0,) * len(Store), *program.layer_bytes], axis=0).T[:, self.cuts]
        experts = [unit.experts for unit in program.units[: program.layers]]
        self.experts = np.array([op.count if op else 0 for op in experts])
        self.used_experts = np.array([op.used if op else 0 for op in experts])

    def span(self, of: Range) -> tuple[int, int]:
        """Its place in a table."""
        return self.cuts.index(of.first_layer), self.cuts.index(of.stop_layer)

    def sums(self, sizes: Sequence[int] | Table) -> Table:
        """Of a size for each layer. Those beyond the layers go with the last."""
        before = np.concatenate([[0], np.cumsum(sizes)])
        return _differences(before[[*self.cuts[:-1], -1]])


@dataclass(frozen=True)
class Offer:
    """What one device has for one model."""

    device: int
    budget_bytes: int  # less what is pinned
    costs: Costs  # of the whole model
    anatomy: Anatomy
    speed: Speed | None = None  # needed only to choose between devices
    longest: int = sys.maxsize  # sequence, KV aside
    load: float = 0  # other work that it has; 1 halves its speed
    taken_bytes: int = 0  # by other models, which could be made to give them up

    def kv_bytes(self, tokens: int, first: int | None = None) -> Table:
        """No less than a range is charged. With `first`, only that row."""
        return _kv_bytes(self.anatomy, self.costs, tokens, first)

    def can_run(self, tokens: int, first: int | None = None) -> Table:
        fits = self.kv_bytes(tokens, first) <= self.budget_bytes - working_bytes(self.costs)
        return np.array(fits & (tokens <= self.longest))

    def excess_bytes(self, tokens: int) -> Table:
        """Of weights that don't fit beside the KV."""
        needed = _weights(self.anatomy, self.costs).held + self.kv_bytes(tokens) + self.costs.scratch_bytes
        return np.array(np.maximum(needed - self.budget_bytes, 0))

    def allowed(self, tokens: int, stream: bool) -> Table:
        fits: Table = self.can_run(tokens) & (stream | (self.excess_bytes(tokens) == 0))
        return np.triu(fits, 1)

    def seconds(self, tokens: int, stream: bool) -> Table:
        """What a range adds to a typical request. Infinite where it is not allowed."""
        assert self.speed
        speed, anatomy, costs = self.speed, self.anatomy, self.costs
        layers, held, experts, read, read_by_prompts = _weights(anatomy, costs)
        kv, excess = self.kv_bytes(tokens), self.excess_bytes(tokens)
        streamed = (excess + working_bytes(costs) - costs.scratch_bytes) * (excess > 0)
        # Experts give up their room first, and a token misses only those that it uses. Which those are is
        # asked at every layer.
        spared = np.minimum(streamed, experts) * (held - read) / np.maximum(experts, 1)
        trips = 1 + layers * (spared > 0)
        step = layers * speed.layer_seconds + _HOP_SECONDS + trips * speed.hop_seconds
        link = 2 * anatomy.token_bytes * speed.link_seconds_per_byte
        upload = 1 / speed.upload_bytes_per_second
        decode = step + link + (streamed - spared) * upload + (read + kv / 2) / speed.read_bytes_per_second
        prefill = (step + streamed * upload) / costs.step_tokens + link
        prefill += (read_by_prompts + kv / 4) / speed.prefill_bytes_per_second
        room, size = max(1, self.budget_bytes - costs.scratch_bytes), np.maximum(held + kv, 1)
        displaced = np.clip(self.taken_bytes + size - room, 0, self.taken_bytes)
        slowing = 1 + _CROWDING * np.minimum(1, size / room) + _DISPLACING * displaced / size
        seconds = (tokens / 2 * prefill + _REPLY_TOKENS * decode) * slowing * (1 + self.load)
        return np.where(self.allowed(tokens, stream), seconds, np.inf)


class _Weights(NamedTuple):
    layers: Table  # how many
    held: Table
    experts: Table  # of those
    read: Table  # by a generated token
    read_by_prompts: Table


# Many nodes are alike, and so share these tables.
@lru_cache(maxsize=64)
def _weights(anatomy: Anatomy, costs: Costs) -> _Weights:
    layers, units = anatomy.cuts[-1], anatomy.sums(costs.unit_bytes)
    sizes = np.array(costs.expert_bytes or [0] * layers)
    experts, used = anatomy.sums(anatomy.experts * sizes), anatomy.sums(anatomy.used_experts * sizes)
    in_layers = anatomy.sums(costs.unit_bytes[:layers])
    return _Weights(anatomy.sums([1] * layers), units + experts, experts, units + used, in_layers + used)


@lru_cache(maxsize=256)
def _kv_bytes(anatomy: Anatomy, costs: Costs, tokens: int, first: int | None) -> Table:
    sizes = []
    for store, before in zip(Store, anatomy.stores_before, strict=True):
        exact = _differences(before) if first is None else before - before[first]
        whole = costs.block_bytes(store)
        sizes.append(np.minimum(exact + max(whole - before[-1], PAGESIZE), whole) * (exact > 0))
    kv, window, state = sizes
    return cast(Table, Footprint(kv, window, state, anatomy.window).bytes_for(tokens))


def _differences(before: Table) -> Table:
    return np.array(before[None, :] - before[:, None])


@lru_cache(maxsize=256)
def place(offers: tuple[Offer, ...], tokens: int, stream: bool = True) -> tuple[Range, ...] | None:
    """On one machine: the fastest ranges that hold a sequence of `tokens`, if any do. The first device is
    the preferred one, and keeps a model that it can hold whole."""
    first = offers[0]
    if len(offers) == 1 or not first.excess_bytes(tokens)[0, -1]:
        return _whole(first) if first.allowed(tokens, stream)[0, -1] else None
    return _cheapest(offers, [offer.seconds(tokens, stream) for offer in offers])[1]


@lru_cache(maxsize=256)
def place_on_nodes(offers: tuple[Offer, ...], tokens: int, stream: bool = True) -> tuple[Range, ...] | None:
    """As `place`, on devices that are peers and work at the same time.

    The nodes are chosen to make one request fast, which takes few. The layers are then shared among those
    so that each takes as long, since the slowest range sets the pace of a full pipeline.
    """
    tables = [offer.seconds(tokens, stream) for offer in offers]
    seconds, ranges = _cheapest(offers, tables)
    if not ranges:
        return None
    alone = [
        np.inf if offer.excess_bytes(tokens)[0, -1] else table[0, -1]
        for offer, table in zip(offers, tables, strict=True)
    ]
    if min(alone) <= _WORTH_A_SPLIT * seconds:
        return _whole(offers[alone.index(min(alone))])
    ranges = _cheapest(offers, [table + _WORTH_A_NODE * seconds for table in tables])[1] or ranges
    devices = {each.device for each in ranges}
    chosen = [replace(offer, load=0, taken_bytes=0) for offer in offers if offer.device in devices]
    spans = map(offers[0].anatomy.span, ranges)
    stream = any(offer.excess_bytes(tokens)[span] for offer, span in zip(chosen, spans, strict=True))
    return _cheapest(chosen, [(offer.seconds(tokens, stream) / seconds) ** _EVENNESS for offer in chosen])[1]


def _whole(offer: Offer) -> tuple[Range, ...]:
    return (Range(offer.device, 0, offer.anatomy.cuts[-1]),)


def _cheapest(offers: Sequence[Offer], tables: Sequence[Table]) -> tuple[float, tuple[Range, ...] | None]:
    """The ranges whose entries have the least sum, and that sum."""
    if not offers:
        return np.inf, None
    cuts = offers[0].anatomy.cuts
    least = np.array([0.0] + [np.inf] * (len(cuts) - 1))  # in which the devices so far reach each cut
    starts = []
    for table in tables:
        totals = least[:, None] + table
        starts.append(np.where(totals.min(axis=0) < least, totals.argmin(axis=0), np.arange(len(cuts))))
        least = np.minimum(least, totals.min(axis=0))
    ranges: list[Range] = []
    stop = len(cuts) - 1
    for offer, start in zip(reversed(offers), reversed(starts), strict=True):
        if (first := int(start[stop])) < stop:
            ranges.insert(0, Range(offer.device, cuts[first], cuts[stop]))
            stop = first
    return float(least[-1]), tuple(ranges) or None


@lru_cache(maxsize=1024)
def most_tokens(offers: tuple[Offer, ...], limit: int, ranges: tuple[Range, ...] = ()) -> int:
    """The longest sequence, up to `limit`, that there are ranges for, or that the given ones hold."""
    by_device = {offer.device: offer for offer in offers}

    def too_many(blocks: int) -> bool:
        tokens, reached = min(limit, blocks * KV_BLOCK_TOKENS), 0
        if ranges:
            spans = ((by_device[each.device], *offers[0].anatomy.span(each)) for each in ranges)
            return not all(offer.can_run(tokens, first)[stop] for offer, first, stop in spans)
        for offer in offers:
            reached += int(offer.can_run(tokens, reached)[reached + 1 :].sum())
            if reached == len(offer.anatomy.cuts) - 1:
                return False
        return True

    return min(limit, KV_BLOCK_TOKENS * bisect_left(range(1, blocks_for(limit) + 1), True, key=too_many))


def ranges_by_share(shares: Sequence[float], cuts: Sequence[int]) -> tuple[Range, ...]:
    """A device whose share rounds to no layer is left out."""
    wanted = (round(cuts[-1] * before / sum(shares)) for before in accumulate(shares, initial=0.0))
    edges = [min(cuts, key=lambda cut: abs(cut - layer)) for layer in wanted]
    return tuple(Range(device, *span) for device, span in enumerate(pairwise(edges)) if span[0] < span[1])
