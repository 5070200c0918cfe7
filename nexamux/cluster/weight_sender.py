"""The daemon's side of getting weights to a node."""

import logging
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nexamux.backends.device import Costs
from nexamux.backends.program import Program
from nexamux.cluster.actor import Reference
from nexamux.cluster.digests import digest_of, identity_of
from nexamux.cluster.link import Link
from nexamux.cluster.weight_receiver import Key, Wanted
from nexamux.errors import DeviceError, ModelError
from nexamux.sizes import format_bytes
from nexamux.weights.file import ModelFile
from nexamux.weights.part import CHANGED

log = logging.getLogger(__name__)

# Steps share the connection, and wait behind no more than these.
_PIECE_BYTES = 1 << 20
_PIECES_IN_FLIGHT = 2


class WeightSender:
    def __init__(self, link: Link, key: Key, program: Program, file: ModelFile, costs: Costs) -> None:
        self._link, self._key, self._program, self._file, self._costs = link, key, program, file, costs

    def run(self, is_unwanted: Callable[[], bool]) -> None:
        """A failure is left with the node, for the runner's next step to meet."""
        with suppress(DeviceError):
            try:
                self._send(is_unwanted)
            except ModelError as error:
                self._ask("abandon", self._key, str(error))
            except DeviceError:
                raise
            except Exception as error:  # or a step there would wait for ever
                log.exception("Sending weights failed.")
                self._ask("abandon", self._key, f"its weights could not be sent: {error!r}.")

    def _send(self, is_unwanted: Callable[[], bool]) -> None:
        file, status = self._file, self._link.status
        program = pickle.dumps(replace(self._program))  # without all that it has cached
        wanted = Wanted(program, [part.size for part in file.parts], file.end, identity_of(file), self._costs)
        if self._ask("look", self._key, wanted):
            return
        self._call("hash_alike", wanted)
        if stretches := self._ask("offer", self._key, wanted, digest_of(file)):
            size = format_bytes(sum(stop - start for start, stop in stretches))
            log.info("Sending %s of %s to node %s.", size, file.path.name, status.name)
        writes: deque[Reference] = deque()
        for start, data in self._pieces(stretches):
            if is_unwanted():
                raise ModelError("its weights are no longer wanted.")
            if len(writes) == _PIECES_IN_FLIGHT:
                self._wait(writes.popleft())
            writes.append(self._call("write", self._key, start, data))
            status.fetched_bytes += len(data)
        for write in writes:
            self._wait(write)
        self._ask("commit", self._key)

    def _pieces(self, stretches: list[tuple[int, int]]) -> Iterator[tuple[int, bytes]]:
        for first, last in stretches:
            for start in range(first, last, _PIECE_BYTES):
                data = bytearray(min(_PIECE_BYTES, last - start))  # zeros stay where no part lies
                for part in self._file.parts:
                    low, high = max(start, part.start), min(start + len(data), part.start + part.size)
                    if low < high:
                        part.read_into(memoryview(data)[low - start : high - start], low - part.start)
                if self._file.changed():  # or the cache would keep these bytes under the old digest
                    raise ModelError(CHANGED)
                yield start, bytes(data)

    def _call(self, *arguments: object) -> Reference:
        return self._link.actor.call("weights", "weights", *arguments)

    def _wait(self, reference: Reference) -> Any:
        result, problem = self._link.wait(reference)
        if problem:
            raise ModelError(problem)
        return result

    def _ask(self, *arguments: object) -> Any:
        return self._wait(self._call(*arguments))
