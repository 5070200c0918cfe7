"""A matrix whose rows are looked up by token, to make a step's input."""

from dataclasses import dataclass

from nexamux.backends.ops import Rotation
from nexamux.weights.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Table(Tensor):
    rotation: Rotation | None = None  # of the stored rows, to be undone
    factor: float = 1.0
    beside: tuple["Table", ...] = ()  # whose rows for the same token fill further columns

    @property
    def width(self) -> int:
        return self.columns + sum(table.width for table in self.beside)
