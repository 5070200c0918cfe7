"""Parses and checks a GGUF header. Nothing in it is trusted: each count is bounded before it is used."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from nexamux.errors import ModelError
from nexamux.weights.tensor import Tensor, TensorType

# Each is several times what the largest published models need.
MAX_HEADER_BYTES = 64 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 16
MAX_ARRAY_STRINGS = 1 << 21  # in all arrays together, since they must be walked one by one
MAX_KEY_BYTES = 65535
MAX_NAME_BYTES = 63
MAX_RANK = 4

STRING, ARRAY = 8, 9
# Both struct and NumPy read these codes.
NUMBER_FORMATS = {
    0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d",
}  # fmt: skip
LENGTH = struct.Struct("<Q")

_WINDOW_BYTES = 1 << 18
_TYPES = {tensor_type.gguf_id: tensor_type for tensor_type in TensorType}
_COMPANIONS = {
    **dict.fromkeys(("clip", "mmproj", "projector"), "an image or audio projector"),
    "adapter": "a LoRA adapter",
    "controlvector": "a control vector",
    "imatrix": "an importance matrix",
}


@dataclass(frozen=True, slots=True)
class Array:
    """Where an array's items lie in the file, so that a vocabulary costs no memory."""

    type: int
    count: int
    offset: int
    nbytes: int


Value = int | float | bool | str | Array


@dataclass(frozen=True, slots=True)
class Header:
    metadata: Mapping[str, Value]
    tensors: Mapping[str, Tensor]


def quoted(untrusted: object, limit: int = 80) -> str:
    """Short, and safe to print on a terminal."""
    text = repr(untrusted)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def parse_header(read: Callable[[int, int], bytes], file_bytes: int) -> Header:
    """`read(offset, nbytes)` returns exactly those bytes of the file."""
    cursor = _Cursor(read, file_bytes)
    if file_bytes < 4 or cursor.take(4) != b"GGUF":
        raise ModelError("This is not a GGUF file: it does not start with 'GGUF'.")
    version = cursor.number("<I")
    if version in (2 << 24, 3 << 24):
        raise ModelError("Big-endian GGUF files are not supported.")
    if version not in (2, 3):
        raise ModelError(f"GGUF version {version} is not supported; versions 2 and 3 are.")
    tensor_count = cursor.count("tensors", MAX_TENSORS)
    key_count = cursor.count("metadata keys", MAX_KEYS)

    metadata: dict[str, Value] = {}
    for _ in range(key_count):
        key = cursor.name("metadata key", MAX_KEY_BYTES)
        if key in metadata:
            raise ModelError(f"The metadata key {quoted(key)} appears twice.")
        metadata[key] = _read_value(cursor, key)
    _refuse_companions(metadata)
    _refuse_unsupported_variants(metadata)
    check_vocabulary(metadata)

    entries: dict[str, _Entry] = {}
    for _ in range(tensor_count):
        entry = _read_entry(cursor)
        if entry.name in entries:
            raise ModelError(f"The tensor {quoted(entry.name)} appears twice.")
        entries[entry.name] = entry
    alignment = _alignment(metadata)
    tensors = _place(list(entries.values()), _padded(cursor.position, alignment), alignment, file_bytes)
    return Header(metadata, {tensor.name: tensor for tensor in tensors})


def shortened(array: Array, count: int, read: Callable[[int, int], bytes]) -> Array:
    """Its first `count` items."""
    if array.type != STRING:
        return replace(array, count=count, nbytes=array.nbytes // array.count * count)
    cursor = _Cursor(read, array.offset + array.nbytes)
    cursor.skip(array.offset)
    cursor.skip_strings(count)
    return replace(array, count=count, nbytes=cursor.position - array.offset)


class _Cursor:
    """Reads forwards through a small window of the file."""

    def __init__(self, read: Callable[[int, int], bytes], file_bytes: int) -> None:
        self._read = read
        self._file_bytes = file_bytes
        self._window = b""
        self._window_start = 0
        self._strings_left = MAX_ARRAY_STRINGS
        self.position = 0

    def skip(self, nbytes: int) -> None:
        self.position += nbytes
        if self.position > self._file_bytes:
            raise ModelError("The header runs past the end of the file; the file is incomplete or damaged.")
        if self.position > MAX_HEADER_BYTES:
            raise ModelError(f"The header is larger than the limit of {MAX_HEADER_BYTES >> 20} MiB.")

    def take(self, nbytes: int) -> bytes:
        start = self.position
        self.skip(nbytes)
        if self.position > self._window_start + len(self._window):
            self._window = self._read(start, min(max(nbytes, _WINDOW_BYTES), self._file_bytes - start))
            self._window_start = start
        return self._window[start - self._window_start : self.position - self._window_start]

    def number(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def count(self, things: str, limit: int) -> int:
        count: int = self.number("<Q")
        if count > limit:
            raise ModelError(f"The header claims {count} {things}; the limit is {limit}.")
        return count

    def name(self, what: str, limit: int) -> str:
        raw = self.take(self.count(f"bytes for a {what}", limit))
        try:
            return raw.decode()
        except UnicodeDecodeError:
            raise ModelError(f"The {what} {quoted(raw)} is not UTF-8.") from None

    def skip_strings(self, count: int) -> None:
        self._strings_left -= count
        if self._strings_left < 0:
            raise ModelError(f"The header's arrays hold more than the limit of {MAX_ARRAY_STRINGS} strings.")
        unpack = LENGTH.unpack_from
        while count:
            # One checked read moves the window; the rest of it is walked in a bare loop, for speed.
            self.skip(self.number("<Q"))
            count -= 1
            window, last = self._window, len(self._window) - LENGTH.size
            at = first = self.position - self._window_start
            while count and at <= last:
                at += 8 + unpack(window, at)[0]
                count -= 1
            self.skip(at - first)


def _read_value(cursor: _Cursor, key: str) -> Value:
    value_type = cursor.number("<I")
    if value_type == STRING:
        return cursor.take(cursor.number("<Q")).decode(errors="replace")
    if value_type != ARRAY:
        number: int | float = cursor.number(_number_format(value_type, key))
        return number
    item_type, count = cursor.number("<I"), cursor.number("<Q")
    start = cursor.position
    if item_type == ARRAY:
        raise ModelError(f"The metadata key {quoted(key)} holds nested arrays, which are not supported.")
    if item_type == STRING:
        cursor.skip_strings(count)
    else:
        cursor.skip(count * struct.calcsize(_number_format(item_type, key)))
    return Array(item_type, count, start, cursor.position - start)


def _number_format(value_type: int, key: str) -> str:
    if value_type not in NUMBER_FORMATS:
        raise ModelError(f"The metadata key {quoted(key)} has the unknown value type {value_type}.")
    return NUMBER_FORMATS[value_type]


def _refuse_companions(metadata: Mapping[str, Value]) -> None:
    """Files that are published beside models."""
    for key in ("general.type", "general.architecture"):
        if companion := _COMPANIONS.get(str(metadata.get(key))):
            raise ModelError(f"This is {companion}, not a model.")


def _refuse_unsupported_variants(metadata: Mapping[str, Value]) -> None:
    """These files would otherwise look sound, and run to give nonsense."""
    if any(key.startswith("oxibonsai.") for key in metadata) or isinstance(
        metadata.get("general.quantization_version"), str
    ):
        raise ModelError("The file is in OxiBonsai's own Q2_0 layout, which is not supported.")


def check_vocabulary(metadata: Mapping[str, Value]) -> None:
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, Array):
        return
    for key in ("tokenizer.ggml.token_type", "tokenizer.ggml.scores"):
        values = metadata.get(key)
        if isinstance(values, Array) and values.count != tokens.count:
            raise ModelError(f"{key} has {values.count} entries for {tokens.count} tokens.")
    # Only the ids that are used: published files often have a meaningless padding id.
    for role in ("bos", "eos", "eot", "eom"):
        key = f"tokenizer.ggml.{role}_token_id"
        token = metadata.get(key)
        if isinstance(token, int) and not 0 <= token < tokens.count:
            raise ModelError(f"{key} is {token}, outside the vocabulary of {tokens.count} tokens.")


def _alignment(metadata: Mapping[str, Value]) -> int:
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise ModelError(f"general.alignment is {quoted(alignment)}, which is not a power of two.")
    if alignment < 4:  # kernels read floats in place
        raise ModelError(f"general.alignment is {alignment}; the least supported is 4.")
    return alignment


def _padded(nbytes: int, alignment: int) -> int:
    return -(-nbytes // alignment) * alignment


class _Entry(NamedTuple):
    name: str
    type: TensorType
    shape: tuple[int, ...]
    offset: int  # from the start of the data


def _read_entry(cursor: _Cursor) -> _Entry:
    name = cursor.name("tensor name", MAX_NAME_BYTES)
    rank = cursor.number("<I")
    if not 1 <= rank <= MAX_RANK:
        raise ModelError(f"The tensor {quoted(name)} has {rank} dimensions; 1 to {MAX_RANK} are allowed.")
    *dimensions, type_id, offset = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
    shape = tuple(reversed(dimensions))
    if not 0 < prod(shape) < 1 << 63:
        raise ModelError(f"The tensor {quoted(name)} has the impossible shape {shape}.")
    if type_id not in _TYPES:
        raise ModelError(f"The tensor {quoted(name)} has type {_type_name(type_id)}, which is not supported.")
    return _Entry(name, _TYPES[type_id], shape, offset)


def _type_name(type_id: int) -> str:
    from gguf import GGMLQuantizationType  # slow to import, and only this message needs it

    names = {known.value: known.name for known in GGMLQuantizationType}
    return names.get(type_id, f"id {type_id}")


def _place(entries: list[_Entry], data_start: int, alignment: int, file_bytes: int) -> list[Tensor]:
    if any(entry.type is TensorType.Q2_0 for entry in entries):
        entries = _settle_q2_layout(entries, alignment, file_bytes - data_start)
    _replay_offsets(entries, alignment)
    for entry in entries:
        if data_start + entry.offset + stored_bytes(entry.type, entry.shape) > file_bytes:
            raise ModelError(
                f"The tensor {quoted(entry.name)} ends past the end of the file; the file is incomplete."
            )
    return [Tensor(entry.name, entry.type, entry.shape, data_start + entry.offset) for entry in entries]


def _replay_offsets(entries: list[_Entry], alignment: int) -> int:
    """The padded size of the data, if each tensor starts where the one before it ends."""
    end = 0
    for name, tensor_type, shape, offset in entries:
        if shape[-1] % tensor_type.block_weights:
            raise ModelError(
                f"The tensor {quoted(name)} has rows of {shape[-1]} weights, "
                f"which is not whole {tensor_type.name} blocks of {tensor_type.block_weights}."
            )
        if offset != end:
            raise ModelError(f"The tensor {quoted(name)} is at offset {offset}, where {end} was expected.")
        end += _padded(stored_bytes(tensor_type, shape), alignment)
    return end


def _settle_q2_layout(entries: list[_Entry], alignment: int, data_bytes: int) -> list[_Entry]:
    """Type id 42 has meant groups of 128 and groups of 64. Only the tensors' sizes tell which."""
    in_128s = [e._replace(type=TensorType.PQ2_0) if e.type is TensorType.Q2_0 else e for e in entries]
    fitting, faults = [], []
    for reading in (entries, in_128s):
        try:
            fitting.append((reading, _replay_offsets(reading, alignment)))
        except ModelError as fault:
            faults.append(fault)
    if not fitting:
        raise ModelError(f"The Q2_0 tensors fit neither groups of 64 nor groups of 128. {faults[0]}")
    if len(fitting) == 2:  # the end of the file stands in for the offset after the last tensor
        fitting = [(reading, end) for reading, end in fitting if end == _padded(data_bytes, alignment)]
    if len(fitting) != 1:
        raise ModelError("The file does not show whether its Q2_0 tensors are in groups of 64 or of 128.")
    return fitting[0][0]


def stored_bytes(tensor_type: TensorType, shape: tuple[int, ...]) -> int:
    """What a tensor takes in a file: its rows, and for I2_S the trailer that holds the scale."""
    return tensor_type.bytes_for(prod(shape)) + (32 if tensor_type is TensorType.I2_S else 0)
