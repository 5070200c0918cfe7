"""What a budget can hold."""

from bisect import bisect_left

from nexamux.backends.device import Costs, Device
from nexamux.backends.program import KV_BLOCK_TOKENS, Program

_KIB = 1024


def blocks_for(tokens: int) -> int:
    return -(-tokens // KV_BLOCK_TOKENS)


def working_bytes(costs: Costs) -> int:
    """The least that a model runs in, apart from KV: its scratch, and a slot to stream units through."""
    return costs.scratch_bytes + max(costs.unit_bytes)


def tokens_that_fit(costs: Costs, budget_bytes: int) -> int:
    return max(0, budget_bytes - working_bytes(costs)) // costs.kv_block_bytes * KV_BLOCK_TOKENS


def smallest_budget(device: Device, program: Program, tokens: int) -> int:
    def fits(kib: int) -> bool:
        return tokens_that_fit(device.costs(program, kib * _KIB), kib * _KIB) >= tokens

    return bisect_left(range(1 << 34), True, lo=1, key=fits) * _KIB
