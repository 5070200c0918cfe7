"""Byte counts as people write and read them."""

from dataclasses import dataclass
from math import ceil

MIB = 1 << 20


@dataclass(frozen=True, slots=True)
class Share:
    """A budget given as a fraction of the memory that is free at start."""

    fraction: float


def resolve_budget(budget: int | Share, free_bytes: int) -> int:
    return int(free_bytes * budget.fraction) if isinstance(budget, Share) else budget


def format_bytes(count: int, round_up: bool = False) -> str:
    """Text that `--budget` accepts. With `round_up`, it never stands for less than `count`."""
    for unit, size in (("GiB", 1 << 30), ("MiB", MIB), ("KiB", 1 << 10)):
        if count >= size:
            digits = 2 if unit == "GiB" else 1
            steps = count * 10**digits / size
            return f"{(ceil(steps) if round_up else round(steps)) / 10**digits:g} {unit}"
    return f"{count} B"
