"""A file's tensors, each handed out once. One that is left over has no place in the forward pass."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import dropwhile

import numpy as np
from numpy.typing import NDArray

from nexamux.errors import ModelError
from nexamux.weights.file import ModelFile
from nexamux.weights.header import quoted
from nexamux.weights.tensor import Tensor, TensorType


class Inventory:
    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._unused = dict(file.tensors)
        self.skipped: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._unused

    def rows(self, name: str) -> int:
        return self._unused[name].rows if name in self else 0

    def columns(self, name: str) -> int:
        return self._find(name).columns

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self._find(name)
        del self._unused[name]
        if tensor.shape == shape:
            return tensor
        if _trimmed(tensor.shape) != _trimmed(shape):
            raise ModelError(f"{name} has the shape {tensor.shape}, but the metadata calls for {shape}.")
        return replace(tensor, shape=shape)

    def floats(self, name: str, *shape: int) -> Tensor:
        """One that kernels read as it is."""
        tensor = self.take(name, *shape)
        if tensor.type is not TensorType.F32:
            raise ModelError(f"{name} is {tensor.type.name}, but must be F32.")
        return tensor

    def shared(self, name: str, *shape: int) -> Tensor:
        """One that several layers take. A vector must be F32."""
        if name in self._file.tensors:
            self._unused[name] = self._file.tensors[name]
        return self.floats(name, *shape) if len(shape) == 1 else self.take(name, *shape)

    def optional_floats(self, name: str, length: int) -> Tensor | None:
        return self.floats(name, length) if name in self else None

    def values(self, name: str, length: int) -> NDArray[np.float32]:
        """A vector that goes into the program itself."""
        tensor = self.floats(name, length)
        values = np.frombuffer(self._file.read(tensor.offset, tensor.nbytes), np.float32)
        if np.isnan(values).any():
            raise ModelError(f"{name} holds values that are not numbers.")
        return values

    def skip(self, names: Iterable[str]) -> None:
        """Those that the file may hold, but that never affect the answer."""
        self.skipped.update(name for name in names if self._unused.pop(name, None))

    def skip_layers(self, layers: range) -> None:
        numbers = set(map(str, layers))
        self.skip([name for name in self._unused if name[:4] == "blk." and name.split(".")[1] in numbers])

    def check_all_used(self) -> None:
        if self._unused:
            raise ModelError(
                f"Its architecture has no use for the tensor {quoted(next(iter(self._unused)))}."
            )

    def _find(self, name: str) -> Tensor:
        if name not in self._unused:
            raise ModelError(f"The tensor {name} is missing.")
        return self._unused[name]


def _trimmed(shape: tuple[int, ...]) -> list[int]:
    """llama.cpp's quantizer drops leading dimensions of 1."""
    return list(dropwhile(lambda size: size == 1, shape))
