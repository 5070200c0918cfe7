"""PrismML's rotated weights. The matrices that a file lists expect their input rotated."""

from collections.abc import Set

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.ops import Rotation
from nexamux.errors import ModelError
from nexamux.weights.file import ModelFile
from nexamux.weights.header import quoted
from nexamux.weights.tensor import Tensor

EMBEDDING = "token_embd.weight"

_PREFIX = "prism.hadamard."
_CHOICES = {
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("identity", "explicit"),
}
_OTHER_KEYS = (
    *("version", "tied_output", "block_size", "sign_widths", "sign_values"),
    *("weight_names", "inverse_weight_names", "gdn_v_grouped"),
)
_KEYS = {_PREFIX + name for name in (*_CHOICES, *_OTHER_KEYS)}
_BLOCKS = [1 << power for power in range(4, 13)]


class Hadamard:
    """Of any file: most list nothing."""

    def __init__(self, file: ModelFile) -> None:
        self._listed: set[str] = set()
        self._honoured: set[str] = set()
        self._rotations: dict[int, Rotation] = {}
        self._rotates_embedding = self._groups_heads = False
        if keys := [key for key in file.metadata if "hadamard" in key]:
            try:
                self._read(file, keys)
            except ModelError as error:
                raise ModelError(f"Its Hadamard rotation can't be applied. {error}") from None

    def before(self, matrix: Tensor) -> Rotation | None:
        """Which the caller must apply to the matrix's input."""
        if matrix.name not in self._listed:
            return None
        self._honoured.add(matrix.name)
        return self._rotation(matrix)

    def of_rows(self, table: Tensor) -> Rotation | None:
        return self._rotation(table) if table.name == EMBEDDING and self._rotates_embedding else None

    def groups_heads(self, matrix_name: str) -> bool:
        """Whether it expects the delta net's value heads grouped by key head."""
        return self._groups_heads and matrix_name in self._listed

    def check_all_honoured(self, skipped: Set[str]) -> None:
        if names := self._listed - self._honoured - skipped:
            raise ModelError(f"{quoted(min(names))} is Hadamard-rotated, which is not supported for it.")

    def _rotation(self, tensor: Tensor) -> Rotation:
        width = tensor.columns
        if width % self._block:
            raise ModelError(
                f"{tensor.name}'s {width} columns aren't whole Hadamard blocks of {self._block}."
            )
        if width not in self._rotations:
            if self._signed:
                raise ModelError(f"{_PREFIX}sign_widths lacks {width}, the width of {tensor.name}.")
            self._rotations[width] = Rotation(self._block, np.ones(width, np.float32))
        return self._rotations[width]

    def _read(self, file: ModelFile, keys: list[str]) -> None:
        if unknown := set(keys) - _KEYS:
            raise ModelError(f"It sets {quoted(min(unknown))}, which is not supported.")
        version, tied = file.get(_PREFIX + "version", int), file.get(_PREFIX + "tied_output", bool, False)
        if version not in (1, 2):
            raise ModelError(f"{_PREFIX}version is {version}; only 1 and 2 are supported.")
        if tied != (version == 2):
            raise ModelError(f"{_PREFIX}tied_output must be set in version 2, and only there.")
        for name, choices in _CHOICES.items():
            if (value := file.get(_PREFIX + name, str)) not in choices:
                raise ModelError(f"{_PREFIX}{name} is {quoted(value)}, which is not supported.")
        self._block = file.get(_PREFIX + "block_size", int)
        if self._block not in _BLOCKS:
            raise ModelError(f"{_PREFIX}block_size is {self._block}, not a power of two from 16 to 4,096.")
        self._signed = file.get(_PREFIX + "sign_mode", str) == "explicit"
        if self._signed:
            self._rotations = {len(signs): Rotation(self._block, signs) for signs in _read_signs(file)}
        self._groups_heads = file.get(_PREFIX + "gdn_v_grouped", bool, False)

        self._listed = _read_names(file, "weight_names")
        if not self._listed or EMBEDDING in self._listed:
            raise ModelError(f"{_PREFIX}weight_names must list some matrices, and not {EMBEDDING}.")
        name = "inverse_weight_names"
        inverse = _read_names(file, name) if _PREFIX + name in keys else set()
        if inverse - {EMBEDDING}:
            raise ModelError(f"{_PREFIX}{name} may list only {EMBEDDING}.")
        self._rotates_embedding = bool(inverse)
        if tied != (self._rotates_embedding and "output.weight" not in file.tensors):
            raise ModelError(
                f"{_PREFIX}tied_output must be set exactly if a rotated embedding is the output matrix."
            )
        if tied:
            self._listed.add(EMBEDDING)


def _read_names(file: ModelFile, name: str) -> set[str]:
    key = _PREFIX + name
    if (count := file.array_length(key)) > len(file.tensors):
        raise ModelError(f"{key} has more entries than the file has tensors.")
    names = set(file.strings(key)) if count else set()
    if absent := names - file.tensors.keys():
        raise ModelError(f"{key} lists {quoted(min(absent))}, which is not in the file.")
    if len(names) < count:
        raise ModelError(f"{key} lists a tensor twice.")
    return names


def _read_signs(file: ModelFile) -> list[NDArray[np.float32]]:
    """A vector for each width."""
    widths, values = (file.numbers(f"{_PREFIX}sign_{name}") for name in ("widths", "values"))
    if not ((values == 1) | (values == -1)).all():
        raise ModelError(f"{_PREFIX}sign_values may hold only 1 and -1.")
    vectors: dict[int, NDArray[np.float32]] = {}
    for width in widths:
        if widths.dtype.kind not in "iu" or not 0 < width <= len(values) or width in vectors:
            raise ModelError(
                f"{_PREFIX}sign_widths holds {width}, which is a repeat or doesn't fit sign_values."
            )
        vectors[width], values = values[:width].astype(np.float32), values[width:]
    if len(values):
        raise ModelError(f"{_PREFIX}sign_values is longer than sign_widths calls for.")
    return list(vectors.values())
