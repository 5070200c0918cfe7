"""An open GGUF model. The parts of a split one lie one after another in a single range of offsets."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import EllipsisType
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from nexamux.errors import ModelError
from nexamux.sizes import round_up
from nexamux.weights.header import LENGTH, MAX_TENSORS, NUMBER_FORMATS, STRING, Array, Header, Value, quoted
from nexamux.weights.ollama import in_usual_form
from nexamux.weights.part import CHANGED, Part
from nexamux.weights.split import first_part, part_names
from nexamux.weights.tensor import Tensor
from nexamux.weights.unfinished import read_finished

T = TypeVar("T", int, float, bool, str)

_KIND_NAMES = {int: "an integer", float: "a number", bool: "a boolean", str: "a string", Array: "an array"}
_PART_ALIGNMENT = 2 << 20  # a huge page, so that every part can be mapped with those


class ModelFile:
    def __init__(self, path: Path) -> None:
        """`path` is the file, or any of its parts."""
        self.path = path.parent / first_part(path.name)
        self.parts: list[Part] = []
        self.tensors: dict[str, Tensor] = {}
        names = list(part_names(path.name))
        try:
            first = self._add_part(names, None)
            self.metadata: Mapping[str, Value] = first.metadata
            if self.get("split.count", int, 0) > 1:
                self._add_other_parts(names, first)
            usual = in_usual_form(Header(self.metadata, self.tensors), self.parts[0].read)
            self.metadata, self.tensors = usual.metadata, dict(usual.tensors)
        except BaseException:
            self.close()
            raise
        self._starts = [part.start for part in self.parts]
        self.size = sum(part.size for part in self.parts)  # on disk
        self.end = self.parts[-1].start + self.parts[-1].size  # of the offsets
        self.modified = max(part.opened.st_mtime for part in self.parts)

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
        return list(self.each_string(key))

    def each_string(self, key: str) -> Iterator[str]:
        array: Array = self._lookup(key, Array)
        if array.type != STRING:
            raise ModelError(f"The metadata key {quoted(key)} should hold strings, but holds numbers.")
        raw = self.read(array.offset, array.nbytes)
        end = 0
        for _ in range(array.count):
            start = end + LENGTH.size
            if start > len(raw):
                raise ModelError(CHANGED)
            end = start + LENGTH.unpack_from(raw, end)[0]
            yield raw[start:end].decode(errors="replace")
        if end != len(raw):
            raise ModelError(CHANGED)

    def numbers(self, key: str) -> NDArray[Any]:
        array: Array = self._lookup(key, Array)
        if array.type == STRING:
            raise ModelError(f"The metadata key {quoted(key)} should hold numbers, but holds strings.")
        return np.frombuffer(self.read(array.offset, array.nbytes), NUMBER_FORMATS[array.type])

    def array_length(self, key: str) -> int:
        array: Array = self._lookup(key, Array)
        return array.count

    def locate(self, offset: int) -> tuple[int, int]:
        """The descriptor of the part that holds `offset`, and the offset within it."""
        part = self._part_at(offset)
        return part.fd, offset - part.start

    def read(self, offset: int, nbytes: int) -> bytes:
        part = self._part_at(offset)
        return part.read(offset - part.start, nbytes)

    def read_into(self, target: memoryview, offset: int) -> None:
        part = self._part_at(offset)
        part.read_into(target, offset - part.start)

    def changed(self) -> bool:
        """Whether the open file has been written to since its header was read."""
        return any(map(Part.changed, self.parts))

    def replaced(self) -> bool:
        """Whether opening the path again could give something else."""
        return any(map(Part.replaced, self.parts))

    def close(self) -> None:
        for part in self.parts:
            part.close()

    def _part_at(self, offset: int) -> Part:
        return self.parts[bisect_right(self._starts, offset) - 1]

    def _add_part(self, names: list[str], first: Header | None) -> Header:
        path = self.path.parent / names[len(self.parts)]
        start = round_up(self.parts[-1].start + self.parts[-1].size, _PART_ALIGNMENT) if first else 0
        which = f"Part {len(self.parts) + 1} of {len(names)}, {quoted(path.name, 300)},"
        try:
            self.parts.append(Part(path, start))
            header = read_finished(self.parts[-1], (self.parts[0], first) if first else None)
        except ModelError as error:
            if len(names) == 1:
                raise
            if isinstance(error.__cause__, FileNotFoundError):
                raise ModelError(f"{which} is missing.") from error
            raise type(error)(f"{which} can't be used. {error}") from error.__cause__
        if header.metadata.get("split.no", 0) != len(self.parts) - 1 and len(names) > 1:
            raise ModelError(f"{which} is not that part of a split GGUF.")
        for name, tensor in header.tensors.items():
            if name in self.tensors:
                raise ModelError(f"{which} repeats the tensor {quoted(name)}.")
            self.tensors[name] = replace(tensor, offset=start + tensor.offset) if start else tensor
        return header

    def _add_other_parts(self, names: list[str], first: Header) -> None:
        count, tensors = self.get("split.count", int), self.get("split.tensors.count", int)
        if count != len(names):
            raise ModelError(
                f"This is one of the {count} parts of a split GGUF, "
                f"which must be named from NAME-00001-of-{count:05}.gguf on."
            )
        while len(self.parts) < count and len(self.tensors) <= min(tensors, MAX_TENSORS):
            self._add_part(names, first)
        if len(self.tensors) != tensors or len(self.parts) < count:
            raise ModelError(f"Its parts don't hold the {tensors} tensors that the first one announces.")

    def _lookup(self, key: str, kind: type) -> Any:
        if key not in self.metadata:
            raise ModelError(f"The metadata key {quoted(key)} is missing.")
        found = type(self.metadata[key])
        if found is not kind and (found, kind) != (int, float):
            raise ModelError(
                f"The metadata key {quoted(key)} should be {_KIND_NAMES[kind]}, but is {_KIND_NAMES[found]}."
            )
        return self.metadata[key]
