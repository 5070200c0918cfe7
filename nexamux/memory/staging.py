"""The pinned tier: which weights wait in host memory, from where they reach a device with no host copy.

A unit is staged when it loses its place on the device, so nothing is pinned while every model fits.
It stays staged after it is paged in again. Units that are streamed on every step come first.
Otherwise what is here stays until its model has long been idle: models that take turns would else
push each other out just before they are needed, and nothing would ever be found.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import filterfalse
from math import inf
from typing import Protocol

from nexamux.backends.stager import Stager
from nexamux.memory.ledger import Ledger

STALE_SECONDS = 120.0


class Owner(Protocol):
    @property
    def runner(self) -> object: ...

    @property
    def resident(self) -> Collection[int]: ...


@dataclass
class _Share:
    stager: Stager | None
    units: dict[int, int] = field(default_factory=dict)  # and their bytes
    streamed: set[int] = field(default_factory=set)
    nbytes: int = 0


class Staging:
    def __init__(self, host: Ledger) -> None:
        self.used_bytes = 0
        self._host = host
        self._shares: dict[Owner, _Share] = {}
        self._last_used: dict[Owner, float] = {}

    def touch(self, owner: Owner, now: float) -> None:
        self._last_used[owner] = now

    def offer(self, owner: Owner, unit: int, now: float, streamed: bool = False) -> bool:
        """The unit has just been evicted, and will be wanted again. Returns whether it has a place."""
        if not (share := self._shares.get(owner)):
            runner = owner.runner
            share = self._shares[owner] = _Share(runner if isinstance(runner, Stager) else None)
        if not share.stager:
            return False
        if unit not in share.units:
            size = share.stager.staging_bytes(unit)
            if not size or not self._displace(size, owner, now, streamed):
                return False
            with self._host.charging(size):
                share.stager.stage(unit)
            share.units[unit] = size
            share.nbytes += size
            self.used_bytes += size
        (share.streamed.add if streamed else share.streamed.discard)(unit)
        return True

    def withdraw(self, owner: Owner, unit: int) -> None:
        """If it is still here."""
        if (share := self._shares.get(owner)) and unit in share.units:
            self._unstage(owner, unit)

    def make_room(self, size: int) -> None:
        """For something worth more. Gives up nothing in vain."""
        if self._host.free_bytes < size <= self._host.free_bytes + self.used_bytes:
            self._free(size, self._shares, self._shares)

    def drop(self, owner: Owner) -> None:
        if share := self._shares.get(owner):
            for unit in reversed(list(share.units)):
                self._unstage(owner, unit)
            del self._shares[owner]
        self._last_used.pop(owner, None)

    def holds(self, owner: Owner, unit: int) -> bool:
        share = self._shares.get(owner)
        return bool(share and share.stager and share.stager.is_staged(unit))

    def bytes_of(self, owner: Owner) -> int:
        share = self._shares.get(owner)
        return (
            sum(size for unit, size in share.units.copy().items() if self.holds(owner, unit)) if share else 0
        )

    def _displace(self, size: int, newcomer: Owner, now: float, streamed: bool) -> bool:
        if size <= self._host.free_bytes:
            return True
        used = self._last_used.get(newcomer, now)
        stale = {o for o in self._shares if self._last_used.get(o, -inf) < min(used, now - STALE_SECONDS)}
        stale.discard(newcomer)
        owners = [owner for owner in self._shares if streamed or owner in stale]
        spare = sum(self._shares[owner].nbytes for owner in owners) - sum(
            self._shares[owner].units[unit]
            for owner in owners
            if owner not in stale
            for unit in self._streamed(owner)
        )
        if size > self._host.free_bytes + spare:
            return False
        self._free(size, owners, stale)
        return True

    def _free(self, size: int, owners: Collection[Owner], even_streamed: Collection[Owner]) -> None:
        victims, needed = [], size - self._host.free_bytes
        for owner, unit in self._cheapest_first(owners, even_streamed):
            victims.append((owner, unit))
            if (needed := needed - self._shares[owner].units[unit]) <= 0:
                break
        for victim in victims:
            self._unstage(*victim)

    def _cheapest_first(
        self, owners: Collection[Owner], even_streamed: Collection[Owner]
    ) -> Iterator[tuple[Owner, int]]:
        """Lazily, since a model may have thousands of experts here."""
        owners = sorted(owners, key=lambda owner: self._last_used.get(owner, -inf))
        for owner in owners:
            if owner.resident:
                yield from (
                    (owner, u) for u in filter(owner.resident.__contains__, self._shares[owner].units)
                )
        for owner in owners:
            share = self._shares[owner]
            absent = filterfalse(owner.resident.__contains__, share.units)
            yield from ((owner, unit) for unit in absent if unit not in share.streamed)
        for owner in owners:
            if owner in even_streamed:
                yield from ((owner, unit) for unit in self._streamed(owner))

    def _streamed(self, owner: Owner) -> list[int]:
        return [unit for unit in self._shares[owner].streamed if unit not in owner.resident]

    def _unstage(self, owner: Owner, unit: int) -> None:
        share = self._shares[owner]
        size = share.units.pop(unit)
        share.nbytes -= size
        share.streamed.discard(unit)
        if share.stager:
            share.stager.unstage(unit)
        self._host.refund(size)
        self.used_bytes -= size
