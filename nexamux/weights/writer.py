"""Writes GGUF files, a tensor at a time, so that a reader sees either the whole file or none."""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from nexamux.weights.header import stored_bytes
from nexamux.weights.pack import Bytes, pack_floats
from nexamux.weights.tensor import TensorType

Value = bool | int | float | str | Sequence[int] | Sequence[float] | Sequence[str]
Metadata = Mapping[str, Value]


@dataclass(frozen=True, slots=True)
class PendingTensor:
    name: str
    type: TensorType
    shape: tuple[int, ...]
    pack: Callable[[], Bytes]  # called once, in the order of the tensors

    @classmethod
    def of_floats(cls, name: str, values: NDArray[Any]) -> Self:
        return cls(name, TensorType.F32, values.shape, lambda: pack_floats(TensorType.F32, values))


def write_gguf(
    path: Path, metadata: Metadata, tensors: Sequence[PendingTensor], *, old_q2_id: bool = False
) -> None:
    """With `old_q2_id`, PQ2_0 tensors take Q2_0's type id, as in the first Ternary-Bonsai files."""
    # The name does not end in .gguf, so a daemon that watches the folder passes it by.
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with closing(gguf.GGUFWriter(partial, str(metadata["general.architecture"]))) as writer:
            _add_metadata(writer, metadata)
            for tensor in tensors:
                labelled = TensorType.Q2_0 if old_q2_id and tensor.type is TensorType.PQ2_0 else tensor.type
                type_id = cast(gguf.GGMLQuantizationType, labelled.gguf_id)
                nbytes = stored_bytes(tensor.type, tensor.shape)
                # For any dtype but uint8 the writer takes the shape and id as given, even an id it lacks.
                writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.int8), nbytes, type_id)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in tensors:
                writer.write_tensor_data(tensor.pack())
        with partial.open("rb") as file:  # so that a power cut can't leave a hollow model
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _add_metadata(writer: gguf.GGUFWriter, metadata: Metadata) -> None:
    for key, value in metadata.items():
        if key == "general.architecture":  # the writer has added it
            continue
        if key == "general.alignment":
            writer.add_custom_alignment(cast(int, value))
        elif type(value) is int and value >= 0:  # llama.cpp insists on unsigned counts and ids
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
