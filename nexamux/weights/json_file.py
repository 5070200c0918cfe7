"""A checkpoint's settings files."""

from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from nexamux.errors import ModelError
from nexamux.weights.header import quoted

T = TypeVar("T")

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


def read_json(path: Path, schema: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=schema)
    except FileNotFoundError:
        raise ModelError(f"The checkpoint has no {path.name}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _unusable(path.name, error) from error


def parse_as(value: object, schema: type[T], file_name: str) -> T:
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise _unusable(file_name, error) from error


def _unusable(file_name: str, error: Exception) -> ModelError:
    return ModelError(f"{file_name} is damaged or not supported: {quoted(str(error), 200)}.")
