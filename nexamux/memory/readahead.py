"""Keeps the disk busy while the device computes, when the page cache doesn't hold a model."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from nexamux.backends import linux
from nexamux.memory.tenant import Tenant
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import Tensor

# Far enough to hide a layer's compute, and little enough to stay cached where RAM is short.
_AHEAD_BYTES = 96 << 20
_READERS = 2
_ADVICE_BYTES = 128 << 10  # Linux may ignore the rest of a longer request


class ReadAhead:
    def __init__(self, is_staged: Callable[[Tenant, int], bool] = lambda *_: False) -> None:
        self._is_staged = is_staged
        # A new thread would otherwise inherit the engine's one core.
        self._readers = ThreadPoolExecutor(_READERS, "reader", linux.pin_thread, tuple(linux.allowed_cpus()))

    def through(self, tenant: Tenant, units: Sequence[int], scattered: bool = False) -> Iterator[int]:
        """Yields the units, having started on those that come soon after each. The first start at once.

        Reads are rounded out to huge pages, unless the units are `scattered`, and their neighbours unwanted.
        """
        upcoming, started_bytes = deque(units), 0

        def start(ahead_bytes: int) -> None:
            nonlocal started_bytes
            while upcoming and started_bytes < ahead_bytes:
                started_bytes += tenant.size_of(later := upcoming.popleft())
                where = tenant.file.locate(tenant.probe(later))
                if self._is_staged(tenant, later) or linux.is_cached(*where):
                    continue
                if scattered:
                    _request(tenant.file, tenant.program.tensors_of(later))
                else:
                    self._readers.submit(_read, tenant.file, tenant.program.tensors_of(later))

        def arrivals() -> Iterator[int]:
            nonlocal started_bytes
            for unit in units:
                start(tenant.size_of(unit) + _AHEAD_BYTES)
                started_bytes -= tenant.size_of(unit)
                yield unit

        start(_AHEAD_BYTES)
        return arrivals()


def _request(file: ModelFile, tensors: list[Tensor]) -> None:
    """Queues the reads with the disk, and waits for none."""
    for tensor in tensors:
        fd, start = file.locate(tensor.offset)
        with suppress(OSError):
            for at in range(0, tensor.nbytes, _ADVICE_BYTES):
                os.posix_fadvise(
                    fd, start + at, min(tensor.nbytes - at, _ADVICE_BYTES), os.POSIX_FADV_WILLNEED
                )


def _read(file: ModelFile, tensors: list[Tensor]) -> None:
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        linux.read_into_cache(*file.locate(tensor.offset), tensor.nbytes)
