"""The `devices` and `split` settings, as people write them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nexamux.errors import NexaMuxError
from nexamux.sizes import Share, parse_budget

_NEXT_ENTRY = re.compile(r"[,;]|(?<![\s:=])\s+(?=cpu|opencl)", re.IGNORECASE)
_ENTRY = re.compile(r"(cpu|opencl)(?:\s*:\s*([0-9]{1,4}))?\s*(?:=(.*))?", re.IGNORECASE | re.DOTALL)
_SHARE = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9})?|\.[0-9]{1,9}")


@dataclass(frozen=True, slots=True)
class Choice:
    backend: str
    number: int = 0
    budget: int | Share | None = None

    @property
    def name(self) -> str:
        return "cpu" if self.backend == "cpu" else f"opencl:{self.number}"


def parse_devices(words: Sequence[str]) -> list[Choice]:
    """`opencl:1=3.5GiB,cpu`, however a flag, a variable or a list has cut it into words."""
    choices: dict[str, Choice] = {}
    for entry in filter(None, map(str.strip, _NEXT_ENTRY.split(" ".join(words)))):
        match = _ENTRY.fullmatch(entry)
        if not match or (match[1].lower() == "cpu" and int(match[2] or 0)):
            examples = "opencl:0,cpu or opencl:0=3.5GiB,cpu=8GiB"
            raise NexaMuxError(f"{entry[:80]!r} is not a device; write `devices` like {examples}.")
        try:
            budget = None if match[3] is None else parse_budget(match[3].strip())
        except NexaMuxError as error:
            raise NexaMuxError(f"In `devices`, {error}") from None
        choice = Choice(match[1].lower(), int(match[2] or 0), budget)
        if choices.setdefault(choice.name, choice) is not choice:
            raise NexaMuxError(f"`devices` names {choice.name} twice.")
    return list(choices.values())


def parse_split(words: Sequence[str], device_count: int, devices: str = "`devices`") -> list[float]:
    shares = [word.removesuffix("%") for word in re.findall(r"[^\s,;:/]+", " ".join(words))]
    if not all(_SHARE.fullmatch(share) and float(share) for share in shares):
        raise NexaMuxError("`split` takes a number above zero for each device, such as 3,1.")
    if shares and len(shares) != device_count:
        raise NexaMuxError(
            f"`split` needs a share for each of {devices}, but has {len(shares)} for {device_count}."
        )
    return [float(share) for share in shares]
