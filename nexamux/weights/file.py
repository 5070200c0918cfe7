"""An open GGUF file. All reads here are by `pread`, so a file that shrinks gives an error and no signal."""

import os
import stat
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import EllipsisType
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from nexamux.errors import ModelError
from nexamux.weights.header import LENGTH, NUMBER_FORMATS, STRING, Array, Value, parse_header, quoted
from nexamux.weights.tensor import Tensor

T = TypeVar("T", int, float, bool, str)

_KIND_NAMES = {int: "an integer", float: "a number", bool: "a boolean", str: "a string", Array: "an array"}
_CHANGED = "The file changed while it was being read."


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # Without O_NONBLOCK, opening a FIFO waits for a writer.
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            raise ModelError(f"The file can't be opened: {error.strerror}.") from error
        self._close_fd = weakref.finalize(self, os.close, self.fd)
        try:
            self._opened = os.fstat(self.fd)
            if not stat.S_ISREG(self._opened.st_mode):
                raise ModelError("This is not a regular file.")
            header = parse_header(self.read, self._opened.st_size)
        except BaseException:
            self.close()
            raise
        self.size: int = self._opened.st_size
        self.modified: float = self._opened.st_mtime
        self.metadata: Mapping[str, Value] = header.metadata
        self.tensors: Mapping[str, Tensor] = header.tensors

    @overload
    def get(self, key: str, kind: type[T], default: T = ...) -> T: ...
    @overload
    def get(self, key: str, kind: type[T], default: None) -> T | None: ...
    def get(self, key: str, kind: type[T], default: T | EllipsisType | None = ...) -> T | None:
        """A scalar or string from the metadata, required unless a default is given."""
        if key not in self.metadata and not isinstance(default, EllipsisType):
            return default
        return kind(self._lookup(key, kind))

    def strings(self, key: str) -> list[str]:
        array: Array = self._lookup(key, Array)
        if array.type != STRING:
            raise ModelError(f"The metadata key {quoted(key)} should hold strings, but holds numbers.")
        raw = self.read(array.offset, array.nbytes)
        strings, end = [], 0
        for _ in range(array.count):
            start = end + LENGTH.size
            if start > len(raw):
                raise ModelError(_CHANGED)
            end = start + LENGTH.unpack_from(raw, end)[0]
            strings.append(raw[start:end].decode(errors="replace"))
        if end != len(raw):
            raise ModelError(_CHANGED)
        return strings

    def numbers(self, key: str) -> NDArray[Any]:
        array: Array = self._lookup(key, Array)
        if array.type == STRING:
            raise ModelError(f"The metadata key {quoted(key)} should hold numbers, but holds strings.")
        return np.frombuffer(self.read(array.offset, array.nbytes), NUMBER_FORMATS[array.type])

    def array_length(self, key: str) -> int:
        array: Array = self._lookup(key, Array)
        return array.count

    def read(self, offset: int, nbytes: int) -> bytes:
        try:
            data = os.pread(self.fd, nbytes, offset)
        except OSError as error:
            raise ModelError(f"The file can't be read: {error.strerror}.") from error
        if len(data) != nbytes:
            raise ModelError(_CHANGED)
        return data

    def changed(self) -> bool:
        """Whether the open file has been written to since its header was read."""
        try:
            now = os.fstat(self.fd)
        except OSError:  # as when another machine deletes it from a network share
            return True
        return now.st_size != self._opened.st_size or now.st_mtime_ns != self._opened.st_mtime_ns

    def replaced(self) -> bool:
        """Whether opening the path again could give something else."""
        try:
            return self.changed() or not os.path.samestat(self.path.stat(), self._opened)
        except OSError:
            return True

    def close(self) -> None:
        self._close_fd()
        self.fd = -1  # the number may be reused for another file

    def _lookup(self, key: str, kind: type) -> Any:
        if key not in self.metadata:
            raise ModelError(f"The metadata key {quoted(key)} is missing.")
        found = type(self.metadata[key])
        if found is not kind and (found, kind) != (int, float):
            raise ModelError(
                f"The metadata key {quoted(key)} should be {_KIND_NAMES[kind]}, but is {_KIND_NAMES[found]}."
            )
        return self.metadata[key]
