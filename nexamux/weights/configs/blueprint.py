"""What a checkpoint's config.json calls for, in GGUF's names and conventions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nexamux.weights.shape import Shape, Shapes
from nexamux.weights.writer import Metadata

Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Change:
    """How GGUF's form of a tensor differs from the checkpoint's."""

    rows: NDArray[np.intp] | None = None  # where each comes from
    columns: NDArray[np.intp] | None = None
    values: Callable[[Floats], Floats] | None = None


PLUS_ONE = Change(values=lambda weights: weights + 1)  # for a norm whose weights are kept around zero


@dataclass(frozen=True, slots=True)
class Blueprint:
    shape: Shape
    keys: Metadata = field(default_factory=dict)  # of the architecture, beyond or in place of the shape's
    changes: Mapping[str, Change] = field(default_factory=dict)  # by how a tensor's name ends; the first wins
    computed: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # tensors that no checkpoint holds
    unused: frozenset[str] = frozenset()  # tensors that some hold, and no model needs

    def metadata(self) -> Metadata:
        return {**self.shape.metadata(), **{f"{self.shape.arch}.{key}": self.keys[key] for key in self.keys}}

    def tensor_shapes(self) -> Shapes:
        """Of those that come from the checkpoint."""
        absent = self.unused.union(self.computed)
        return {name: dims for name, dims in self.shape.tensor_shapes().items() if name not in absent}

    def change(self, name: str) -> Change:
        return next((change for ending, change in self.changes.items() if name.endswith(ending)), Change())


def transposed(outer: int, inner: int, size: int = 1) -> NDArray[np.intp]:
    """The order that turns `outer` groups of `inner` runs of `size` into `inner` groups of `outer`."""
    return np.arange(outer * inner * size).reshape(outer, inner, size).swapaxes(0, 1).ravel()
