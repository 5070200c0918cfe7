"""Where a program's weights lie in its address space. place.cl describes a tile."""

from dataclasses import dataclass, replace
from functools import cache
from math import gcd

from nexamux.backends.activations import group_columns
from nexamux.backends.ops import Linear
from nexamux.backends.program import Unit
from nexamux.sizes import divide_up, round_up
from nexamux.weights.tensor import Tensor, TensorType

TILE_ROWS = 16

_FLOAT_BLOCK_COLUMNS = 16
_PIECE_BYTES = 16
_FLAT_ROW_COLUMNS = 1024
_EXTRAS_LAST = {"TQ1_0", "PTQ1_0", "TQ2_0", "Q2_K", "Q3_K", "Q6_K"}


@dataclass(frozen=True, slots=True)
class Blocks:
    """A tensor type as the kernels see it, for which floats too come in blocks."""

    columns: int
    nbytes: int
    pieces_at: int
    group_columns: int
    quantized: bool

    def groups(self, columns: int) -> int:
        return divide_up(columns, self.group_columns)


@cache
def blocks_of(kind: TensorType) -> Blocks:
    groups = group_columns(kind)
    if groups is None:
        return Blocks(
            _FLOAT_BLOCK_COLUMNS, kind.bytes_for(_FLOAT_BLOCK_COLUMNS), 0, _FLOAT_BLOCK_COLUMNS, False
        )
    pieces_at = 0 if kind.name in _EXTRAS_LAST else kind.block_bytes % _PIECE_BYTES
    return Blocks(kind.block_weights, kind.block_bytes, pieces_at, groups.shape[1], True)


@dataclass(frozen=True, slots=True)
class Tiled:
    tensor: Tensor
    tile_rows: int  # 1 for a vector, which leaves it as it is
    offset: int  # within its unit

    @property
    def row_blocks(self) -> int:
        return divide_up(self.tensor.columns, blocks_of(self.tensor.type).columns)

    @property
    def nbytes(self) -> int:
        rows = round_up(self.tensor.rows, self.tile_rows)
        return rows * self.row_blocks * blocks_of(self.tensor.type).nbytes


class UnitLayout:
    def __init__(self, unit: Unit) -> None:
        matrices = {p.matrix for op in unit.ops if isinstance(op, Linear) for p in op.projections}
        self.tensors: dict[Tensor, Tiled] = {}
        self.nbytes = 0
        for tensor in dict.fromkeys(unit.tensors()):
            tiled = (
                Tiled(tensor, TILE_ROWS, self.nbytes)
                if tensor in matrices
                else Tiled(_flat(tensor), 1, self.nbytes)
            )
            self.tensors[tensor] = tiled
            self.nbytes += round_up(tiled.nbytes, TILE_ROWS * _PIECE_BYTES)


def _flat(tensor: Tensor) -> Tensor:
    """Floats that kernels read in the file's order, in rows that need no padding or else in one."""
    if tensor.rows == 1:
        return tensor
    count = tensor.rows * tensor.columns
    columns = count if count % _FLOAT_BLOCK_COLUMNS else gcd(count, _FLAT_ROW_COLUMNS)
    return replace(tensor, shape=(count // columns, columns))
