"""Byte counts as people write and read them."""

import re
from dataclasses import dataclass
from decimal import Decimal
from math import ceil

from nexamux.errors import NexaMuxError

MIB = 1 << 20

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z%]*)")
_UNIT_BYTES = {"": 1, "b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for ending, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
# Whoever writes `700` means MiB or GiB, and we don't guess which.
_SMALLEST_BARE_NUMBER = 1 << 16


@dataclass(frozen=True, slots=True)
class Share:
    """A budget given as a fraction of the memory that is free at start."""

    fraction: float


def parse_budget(text: str) -> int | Share:
    """`GB` and its kin count in powers of 1000; `GiB` and a bare `g`, in powers of 1024."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match or (match[2] != "%" and match[2] not in _UNIT_BYTES):
        raise NexaMuxError(f"{text!r} is not a size; write it like 512MiB, 4GB, 1.5g or 80%.")
    number, unit = Decimal(match[1]), match[2]
    if number == 0:
        raise NexaMuxError(f"{text!r} leaves no room; give a size above zero.")
    if unit == "%":
        if number > 100:
            raise NexaMuxError(f"{text!r} is more memory than there is; the most is 100%.")
        return Share(float(number / 100))
    if not unit and number < _SMALLEST_BARE_NUMBER:
        raise NexaMuxError(f"{text!r} needs a unit, as in {number}MiB or {number}GiB.")
    return ceil(number * _UNIT_BYTES[unit])


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return divide_up(count, size) * size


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
