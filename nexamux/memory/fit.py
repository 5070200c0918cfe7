"""What a budget can hold."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from nexamux.backends.device import Costs, Device
from nexamux.backends.program import KV_BLOCK_TOKENS, Program
from nexamux.sizes import divide_up

_KIB = 1024


def blocks_for(tokens: int) -> int:
    return divide_up(tokens, KV_BLOCK_TOKENS)


def held_window(program: Program) -> int:
    """How far back a sequence needs its window blocks. 0 is all the way: an encoder's text is one run."""
    return 0 if program.encoder_context else program.window


def most_window_blocks(window: int) -> int:
    """That a sequence must hold. A step whose tokens reach past them takes more only if there is room."""
    return blocks_for(window - 1) + 1 if window else sys.maxsize


class Footprint(NamedTuple):
    """The least that a sequence holds on one device. It begins with a block's bytes for each `Store`."""

    kv_block_bytes: int
    window_block_bytes: int
    state_bytes: int
    window: int  # `held_window` of the whole model, since its ranges give their blocks up together

    @classmethod
    def of(cls, costs: Costs, window: int) -> "Footprint":
        return cls(costs.kv_block_bytes, costs.window_block_bytes, costs.state_bytes, window)

    def bytes_for(self, tokens: int) -> int:
        blocks = blocks_for(tokens)
        return self.bytes_of((blocks, min(blocks, most_window_blocks(self.window)), tokens > 0))

    def bytes_of(self, blocks: Sequence[int]) -> int:
        """For so many of each store."""
        kv, windows, states = blocks
        return kv * self.kv_block_bytes + windows * self.window_block_bytes + states * self.state_bytes

    def tokens_in(self, room_bytes: int) -> int:
        """The longest sequence that fits, which is `sys.maxsize` if it stops growing in time."""
        if (room_bytes := room_bytes - self.state_bytes) < 0:
            return 0
        windows, both = most_window_blocks(self.window), self.kv_block_bytes + self.window_block_bytes
        if room_bytes < windows * both:
            return room_bytes // both * KV_BLOCK_TOKENS
        if not self.kv_block_bytes:
            return sys.maxsize
        return (room_bytes - windows * self.window_block_bytes) // self.kv_block_bytes * KV_BLOCK_TOKENS


def working_bytes(costs: Costs, pinned_bytes: int = 0, pinned: bool = False) -> int:
    """The least that a model runs in, apart from KV: its scratch, all pinned weights, and unless it is
    pinned itself, a slot to stream its units through."""
    slot = max(costs.unit_bytes) + max(costs.expert_bytes, default=0)  # experts pass a layer one at a time
    return costs.scratch_bytes + pinned_bytes + (0 if pinned else slot)


def tokens_that_fit(
    costs: Costs, budget_bytes: int, pinned_bytes: int = 0, pinned: bool = False, window: int = 0
) -> int:
    return Footprint.of(costs, window).tokens_in(budget_bytes - working_bytes(costs, pinned_bytes, pinned))


def longest_run(program: Program, costs: Costs) -> int:
    """The most tokens that a sequence may have, KV aside. An encoder takes each in one step."""
    return costs.step_tokens if program.encoder_context else sys.maxsize


def smallest_budget(
    device: Device, program: Program, tokens: int, pinned_bytes: int = 0, pinned: bool = False
) -> int:
    def fits(kib: int) -> bool:
        costs = device.costs(program, kib * _KIB)
        held = tokens_that_fit(costs, kib * _KIB, pinned_bytes, pinned, held_window(program))
        return min(held, longest_run(program, costs)) >= tokens

    return bisect_left(range(1 << 34), True, lo=1, key=fits) * _KIB
