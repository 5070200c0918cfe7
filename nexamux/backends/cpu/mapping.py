"""A mapped model file, of which only the units that are paged in are resident."""

import os
from collections import Counter
from collections.abc import Iterable
from functools import cache
from mmap import PAGESIZE

from nexamux.backends.cpu.kernels import ffi, lib
from nexamux.backends.cpu.pool import Pool
from nexamux.backends.program import Program
from nexamux.errors import ModelError
from nexamux.sizes import round_up
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import Tensor

# Each may take two of a process's 65,530 memory areas, and a mixture of experts has three for each expert.
_MOST_SEPARATE_EXTENTS = 16_000


def extents(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """The whole pages that tensors touch, as (start, stop) in bytes."""
    merged: list[tuple[int, int]] = []
    for offset, nbytes in sorted((tensor.offset, tensor.nbytes) for tensor in tensors):
        start, stop = offset - offset % PAGESIZE, round_up(offset + nbytes, PAGESIZE)
        if merged and start <= merged[-1][1]:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, stop))
    return merged


class Mapping:
    _resident_extents = 0  # of all mappings

    def __init__(self, program: Program, file: ModelFile, pool: Pool) -> None:
        self._pool = pool
        first, *others = file.parts
        self._native = lib.nx_map_file(first.fd, file.end)
        if not (self._native and all(lib.nx_map_part(self._native, p.fd, p.start, p.size) for p in others)):
            reason = os.strerror(ffi.errno)
            if self._native:
                self.close()
            raise ModelError(f"It can't be mapped: {reason}.")
        self.start = self._native.data
        self._extents = cache(lambda unit: extents(program.tensors_of(unit)))
        self._edge_users: Counter[int] = Counter()  # neighbouring extents share their end pages

    @property
    def faulted(self) -> bool:
        return bool(self._native.faulted)

    def page_in(self, unit: int) -> None:
        for start, stop in self._extents(unit):
            self._edge_users.update({start, stop - PAGESIZE})
            lib.nx_populate(self._pool.handle, self._native, start, stop)
            Mapping._resident_extents += 1
            if Mapping._resident_extents > _MOST_SEPARATE_EXTENTS:
                lib.nx_merge(self._native, start, stop)

    def evict(self, unit: int) -> None:
        for start, stop in self._extents(unit):
            self._edge_users.subtract({start, stop - PAGESIZE})
            Mapping._resident_extents -= 1
            first = start + PAGESIZE * bool(self._edge_users[start])
            end = stop - PAGESIZE * bool(self._edge_users[stop - PAGESIZE])
            if first < end:
                lib.nx_drop(self._pool.handle, self._native, first, end)

    def close(self) -> None:
        lib.nx_unmap_file(self._native)
