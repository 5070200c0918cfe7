"""Token embeddings, for every back end. Rows are read with pread, so the table is never resident."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.cpu.kernels import best_isa, ffi, kernels_for, lib, native_type
from nexamux.backends.ops import Rotation
from nexamux.backends.table import Table
from nexamux.weights.file import ModelFile


class Embedding:
    def __init__(
        self,
        file: ModelFile,
        table: Table,
        positions: Table | None = None,
        token_types: Table | None = None,
    ) -> None:
        self._positions = positions and Embedding(file, positions)
        self._token_types = token_types and Embedding(file, token_types)
        self._beside = [Embedding(file, other) for other in table.beside]
        self._file = file
        self._table = table
        self._row_bytes = table.row_bytes
        self._type = native_type(table.type)
        self._kernels = kernels_for(best_isa())

    def rows(self, tokens: Sequence[int], lengths: Iterable[int] = ()) -> NDArray[np.float32]:
        """A model with learnt positions needs the `lengths` of the whole texts that the tokens make up."""
        table, size = self._table, self._row_bytes
        packed = b"".join([self._file.read(table.offset + token * size, size) for token in tokens])
        rows = np.empty((len(tokens), table.columns), np.float32)
        out = ffi.from_buffer("float[]", rows)
        lib.nx_dequantize(self._kernels, self._type, packed, size, len(tokens), table.columns, out)
        if scale := table.trailing_scale():
            rows *= np.frombuffer(self._file.read(scale.offset, scale.nbytes), np.float32)
        if table.rotation:
            rows = _unrotated(rows, table.rotation)
        if table.factor != 1:
            rows *= table.factor
        if self._token_types:
            rows += self._token_types.rows([0])
        if self._positions:
            positions = np.concatenate([np.arange(length) for length in lengths])
            rows += self._positions.rows(range(positions.max() + 1))[positions]
        return np.hstack([rows, *(other.rows(tokens) for other in self._beside)]) if self._beside else rows


def _unrotated(rows: NDArray[np.float32], rotation: Rotation) -> NDArray[np.float32]:
    """H is the Kronecker product of two small ones. Each block is multiplied alone, whatever the batch."""
    height = 1 << rotation.block.bit_length() // 2
    width = rotation.block // height
    blocks = _hadamard(height) @ rows.reshape(-1, height, width) @ _hadamard(width)
    return blocks.reshape(rows.shape) * rotation.signs


@cache
def _hadamard(size: int) -> NDArray[np.float32]:
    index = np.arange(size)
    return np.asarray((-1.0) ** np.bitwise_count(index[:, None] & index) / size**0.5, np.float32)
