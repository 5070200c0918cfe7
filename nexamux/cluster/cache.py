"""A node's bounded store of fetched weights, which processes may share.

An entry is named after a model's digest. Its `.weights` is a sparse file with the model's own offsets, so
that back ends read it as they would the model. Its `.index` has a checksum for each chunk that is there, and
the stamp that our last write left. Under any other stamp, as after a crash, a reboot or a stranger's write,
every chunk is checked again. So nothing needs to be synced, or written in a particular order.
"""

import fcntl
import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from nexamux.backends import linux
from nexamux.backends.program import Program
from nexamux.errors import ModelError
from nexamux.sizes import Share, divide_up, format_bytes, resolve_budget
from nexamux.weights.file import ModelFile
from nexamux.weights.part import Part

CHUNK_BYTES = 64 << 10  # parts begin at multiples of it
_DISK_SHARE = Share(0.5)
_SPARE_DISK_BYTES = 256 << 20
_STAMP_BYTES = 32
_ABSENT, _RESERVED = 0, 1  # in place of a checksum
_NAMES = "[0-9a-f]" * 64 + ".weights"

Chunks = NDArray[np.bool_]  # for each of a file's, whether it is meant


class NoRoomError(ModelError):
    pass


def chunks_of(program: Program, end: int) -> Chunks:
    chunks = np.zeros(divide_up(end, CHUNK_BYTES), bool)
    experts = [unit for layer in range(program.layers) for unit in program.expert_units(layer)]
    for unit in (*range(len(program.units)), *experts):
        for tensor in program.tensors_of(unit):
            stop = divide_up(tensor.offset + tensor.nbytes, CHUNK_BYTES)
            chunks[tensor.offset // CHUNK_BYTES : stop] = True
    return chunks


def stretches(chunks: Chunks) -> list[tuple[int, int]]:
    """As (start, stop) in bytes."""
    edges = (np.flatnonzero(np.diff(chunks, prepend=False, append=False)) * CHUNK_BYTES).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


class Cache:
    def __init__(self, folder: Path, budget: int | Share | None) -> None:
        """A share is of the disk that is free, or that this cache already holds."""
        self.folder = folder
        self.budget_bytes = resolve_budget(
            _DISK_SHARE if budget is None else budget, self._free_bytes() + self.used_bytes()
        )

    def used_bytes(self) -> int:
        return sum(map(_bytes_on_disk, self.folder.glob(_NAMES)))

    def open(self, digest: str, wanted: Chunks) -> "Entry":
        """With room set aside for what it lacks."""
        path = self.folder / f"{digest}.weights"
        with _explained(), self._locked():
            entry = Entry(self, path, wanted)
            try:
                try:
                    self._make_room(entry.unreserved_bytes())
                except NoRoomError:
                    if not (entry.checksums()[~wanted].any() and self.could_hold(wanted)):
                        raise
                    # The same model's other layers may be what is in the way.
                    entry.close()
                    self._remove(path)
                    entry = Entry(self, path, wanted)
                    self._make_room(entry.unreserved_bytes())
                entry.reserve()
            except BaseException:
                entry.close()
                if not _bytes_on_disk(path):
                    self._remove(path)
                raise
            return entry

    def could_hold(self, chunks: Chunks) -> bool:
        return int(chunks.sum()) * CHUNK_BYTES <= self.budget_bytes

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with (self.folder / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _free_bytes(self) -> int:
        return shutil.disk_usage(next(filter(os.path.exists, (self.folder, *self.folder.parents)))).free

    def _make_room(self, needed: int) -> None:
        """Evicts nothing in vain."""
        over_budget = self.used_bytes() + needed - self.budget_bytes
        shortfall = max(over_budget, needed and needed + _SPARE_DISK_BYTES - self._free_bytes())
        idle = sorted(filter(_is_idle, self.folder.glob(_NAMES)), key=_last_use)
        if needed and shortfall > (spare := sum(map(_bytes_on_disk, idle))):
            budget = f"its `cache_budget` of {format_bytes(self.budget_bytes)}"
            limit = budget if over_budget > spare else f"the disk of {self.folder}"
            raise NoRoomError(f"{limit} has no room for {format_bytes(needed, True)} more.")
        for path in idle:
            if shortfall > 0:
                shortfall -= _bytes_on_disk(path)
                self._remove(path)

    def _remove(self, path: Path) -> None:
        if _is_idle(path):
            path.with_suffix(".index").unlink(missing_ok=True)
            path.unlink()


class Entry(ModelFile):
    """Stands in for a model's file, of which it has no header. It is not evicted until it is closed."""

    def __init__(self, cache: Cache, path: Path, wanted: Chunks) -> None:
        self.path, self.end, self._cache, self._wanted = path, len(wanted) * CHUNK_BYTES, cache, wanted
        self._data, self._index = (
            os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0)
            for file in (path, path.with_suffix(".index"))
        )
        self._closing = Lock()  # a write must not meet a descriptor that now means another file
        self._boot = linux.boot_id()
        fcntl.flock(self._data, fcntl.LOCK_SH)
        with self._locked():
            self._repair()
        os.utime(self._index.fileno())
        self.parts, self._starts, self.size = [Part(path)], [0], self.end
        self._trusted = b""

    def checksums(self) -> NDArray[np.uint32]:
        size = 4 * len(self._wanted)
        return np.frombuffer(os.pread(self._index.fileno(), size, _STAMP_BYTES).ljust(size, b"\0"), np.uint32)

    def missing(self) -> Chunks:
        return self._wanted & (self.checksums() <= _RESERVED)

    def unreserved_bytes(self) -> int:
        return int((self._wanted & (self.checksums() == _ABSENT)).sum()) * CHUNK_BYTES

    def reserve(self) -> None:
        with self._locked():
            self._repair()
            missing = self.missing()
            for start, stop in stretches(missing):
                os.posix_fallocate(self._data.fileno(), start, stop - start)
            self._note(0, np.where(missing, np.uint32(_RESERVED), self.checksums()))
            self._seal()

    def write(self, start: int, data: bytes) -> None:
        """Whole chunks."""
        view = memoryview(data)
        sums = [_checksum(view[at : at + CHUNK_BYTES]) for at in range(0, len(data), CHUNK_BYTES)]
        with self._closing, _explained(), self._locked():
            self._repair()
            if os.pwrite(self._data.fileno(), data, start) != len(data):
                raise ModelError(f"the disk of {self._cache.folder} is full.")
            self._note(start // CHUNK_BYTES, np.array(sums, np.uint32))
            self._seal()

    def changed(self) -> bool:
        try:
            if (stamp := self._stamp()) != self._trusted:
                with self._locked(fcntl.LOCK_NB):
                    if not self._is_sealed() or self.missing().any():
                        return True
                    self._trusted = stamp
        except BlockingIOError:  # a fetch of this very model is writing
            return False
        except (OSError, ValueError):  # another thread has closed it
            return True
        return False

    def close(self) -> None:
        with self._closing:
            if not self._data.closed:
                os.utime(self._index.fileno())
            super().close()
            self._data.close()
            self._index.close()

    @contextmanager
    def _locked(self, flags: int = 0) -> Iterator[None]:
        """Its index is opened afresh, so that the lock keeps out our own threads too."""
        with Path(f"/proc/self/fd/{self._index.fileno()}").open("rb", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | flags)
            yield

    def _stamp(self) -> bytes:
        status = os.fstat(self._data.fileno())
        stamp = (self._boot, status.st_ino, status.st_size, status.st_mtime_ns)
        return hashlib.sha256(repr(stamp).encode()).digest()

    def _is_sealed(self) -> bool:
        return os.pread(self._index.fileno(), _STAMP_BYTES, 0) == self._stamp()

    def _seal(self) -> None:
        os.pwrite(self._index.fileno(), self._stamp(), 0)

    def _note(self, first_chunk: int, sums: NDArray[np.uint32]) -> None:
        os.pwrite(self._index.fileno(), sums.tobytes(), _STAMP_BYTES + 4 * first_chunk)

    def _repair(self) -> None:
        if self._is_sealed():
            return
        sums = self.checksums().copy()
        sums[os.fstat(self._data.fileno()).st_size // CHUNK_BYTES :] = _ABSENT
        if not sums.any():
            self._data.truncate(0)
        self._data.truncate(self.end)
        for chunk in np.flatnonzero(sums > _RESERVED).tolist():
            if _checksum(os.pread(self._data.fileno(), CHUNK_BYTES, chunk * CHUNK_BYTES)) != sums[chunk]:
                sums[chunk] = _RESERVED
        self._note(0, sums)
        self._seal()


def _checksum(chunk: bytes | memoryview) -> int:
    return max(zlib.crc32(chunk), _RESERVED + 1)


def _bytes_on_disk(path: Path) -> int:
    try:
        return path.lstat().st_blocks * 512
    except FileNotFoundError:
        return 0


def _last_use(path: Path) -> int:
    index = path.with_suffix(".index")
    return index.stat().st_mtime_ns if index.exists() else 0


def _is_idle(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"its cache can't be written: {error.strerror}.") from error
