"""A node's side of getting weights: its own copy of a model if it has one, else the cache."""

import os
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nexamux.backends.device import Costs
from nexamux.backends.program import Program
from nexamux.cluster.cache import Cache, Entry, NoRoomError, chunks_of, stretches
from nexamux.cluster.digests import digest_of, identity_of
from nexamux.cluster.hosted_device import HostedDevice
from nexamux.cluster.hosted_runner import HostedRunner
from nexamux.engine.discovery import discover
from nexamux.errors import ModelError
from nexamux.weights.file import ModelFile
from nexamux.weights.split import present_parts

_IDLE_SECONDS = 2.0  # a model with no step for this long gives up its place in a full cache
_PATIENCE_SECONDS = 30.0  # for one to become so

Key = tuple[int, int]  # a device, and one of its runners


class Wanted(NamedTuple):
    program: bytes  # pickled
    part_sizes: list[int]
    end: int
    identity: str
    costs: Costs  # as the daemon worked them out


class WeightReceiver:
    def __init__(self, devices: Sequence[HostedDevice], folders: Sequence[Path], cache: Cache) -> None:
        self.cache = cache
        self.cache_bytes = cache.used_bytes()
        self._devices = devices
        self._folders = folders
        self._filling: dict[Key, tuple[Program, Entry]] = {}

    def look(self, key: Key, wanted: Wanted) -> bool:
        """Returns whether the runner has its weights, with no need of a digest."""
        if not self._runner(key).lacks_weights():
            return True
        program = pickle.loads(wanted.program)
        self._devices[key[0]].check(program, wanted.costs)
        file = next((file for file in self._alike(wanted) if identity_of(file) == wanted.identity), None)
        if file:
            self._deliver(key, program, file)
        return bool(file)

    def hash_alike(self, wanted: Wanted) -> None:
        """While the daemon hashes its own."""
        with suppress(ModelError):
            if file := next(self._alike(wanted), None):
                digest_of(file)

    def offer(self, key: Key, wanted: Wanted, digest: str) -> list[tuple[int, int]]:
        """Returns the stretches to `write` before `commit`."""
        program = pickle.loads(wanted.program)
        for file in self._alike(wanted):
            with suppress(ModelError):
                if digest_of(file) == digest:
                    self._deliver(key, program, file)
                    return []
        entry = self._entry(digest, program, wanted.end)
        self._filling[key], self.cache_bytes = (program, entry), self.cache.used_bytes()
        return stretches(entry.missing())

    def write(self, key: Key, start: int, data: bytes) -> None:
        if filling := self._filling.get(key):
            filling[1].write(start, data)

    def commit(self, key: Key) -> None:
        if filling := self._filling.get(key):
            if filling[1].missing().any():
                raise ModelError("its cache was changed while it was being filled.")
            self._deliver(key, *self._filling.pop(key))

    def abandon(self, key: Key, reason: str) -> None:
        if filling := self._filling.pop(key, None):
            filling[1].close()
        with self._devices[key[0]].turn:
            self._runner(key).fail(ModelError(reason))

    def _runner(self, key: Key) -> HostedRunner:
        return self._devices[key[0]].runner(key[1])

    def _deliver(self, key: Key, program: Program, file: ModelFile) -> None:
        with self._devices[key[0]].turn:
            if (runner := self._runner(key)).in_step:  # which fails as it ends, since its file has changed
                file.close()
            else:
                runner.deliver(program, file)

    def _alike(self, wanted: Wanted) -> Iterator[ModelFile]:
        """The node's whole files of the right sizes, whatever their names."""
        for found in discover(self._folders)[0]:
            with suppress(OSError, ModelError):
                if list(map(os.path.getsize, present_parts(found.path))) == wanted.part_sizes:
                    yield ModelFile(found.path)

    def _entry(self, digest: str, program: Program, end: int) -> Entry:
        chunks, deadline = chunks_of(program, end), time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return self.cache.open(digest, chunks)
            except NoRoomError:
                if not (self.cache.could_hold(chunks) and self._release(deadline)):
                    raise

    def _release(self, deadline: float) -> bool:
        """Takes its entry from the model that has been idle longest, if that is long enough by `deadline`."""
        holders = [
            (runner, device)
            for device in self._devices
            for runner in list(device.runners.values())
            if isinstance(runner.file, Entry)
        ]
        if not holders:
            return False
        runner, device = min(holders, key=lambda holder: holder[0].last_used)
        if (idle_from := runner.last_used + _IDLE_SECONDS) > deadline:
            return False
        time.sleep(max(0.0, idle_from - time.monotonic()))
        with device.turn:
            if runner.in_step:
                runner.last_used = time.monotonic()
            elif runner.last_used + _IDLE_SECONDS <= time.monotonic():
                runner.give_up_file()
        return True
