"""Converts a safetensors checkpoint to GGUF, holding a few MiB of one tensor in memory at a time."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from gguf import GGML_QUANT_VERSION

from nexamux.errors import ModelError, NexaMuxError
from nexamux.weights.bert import FLOAT_TABLES
from nexamux.weights.checkpoint import Checkpoint
from nexamux.weights.checkpoint_tokenizer import vocabulary_metadata
from nexamux.weights.header import quoted, stored_bytes
from nexamux.weights.pack import FLOAT_SOURCED, Bytes, pack_floats
from nexamux.weights.shape import is_always_f32
from nexamux.weights.staging import Progress, check_room, move_in, no_progress, refuse_to_overwrite, staging
from nexamux.weights.tensor import TensorType
from nexamux.weights.ternary import TERNARY, first_exact, pack_ternary
from nexamux.weights.writer import Metadata, PendingTensor, write_gguf

SOURCE_KEY = "general.source.huggingface.repository"
DEFAULT_TYPES = (TensorType.Q8_0, *TERNARY)  # what a conversion may come to when no type is asked for
EMBEDDING_TYPE = TensorType.F16  # the default of embedding models: Q8_0 moves short texts' vectors too far

_SELDOM_TERNARY = ("ssm_alpha.weight", "ssm_beta.weight")  # even in a ternary model
_TARGETS = {kind.name: kind for kind in (*FLOAT_SOURCED, *TERNARY, TensorType.TQ1_0, TensorType.PTQ1_0)}


def target_type(name: str | None) -> TensorType | None:
    if name and name.upper() not in _TARGETS:
        raise NexaMuxError(f"Safetensors convert to {', '.join(_TARGETS)}, and not to {quoted(name)}.")
    return _TARGETS[name.upper()] if name else None


def file_name(model: str, label: str) -> str:
    name = re.sub(r"[-_.]gguf(?=$|-)", "", model, flags=re.IGNORECASE)
    label = re.sub(r"[^\w.+-]", "-", label)
    return f"{label}.gguf" if label.lower().startswith(name.lower()) else f"{name}-{label}.gguf"


def convert_into(
    source: Path,
    folder: Path,
    model: str,
    matrix_type: TensorType | None,
    progress: Progress = no_progress,
    repo: str | None = None,
) -> Path:
    """Adds a file to `folder` that is named after `model` and its type, and returns its path."""
    checkpoint = Checkpoint(source)
    metadata = {**_metadata(checkpoint, source), **({SOURCE_KEY: repo} if repo else {})}
    types = _matrix_types(checkpoint, matrix_type, progress)
    label = matrix_type or Counter(types.values()).most_common(1)[0][0]
    path = folder / file_name(model, label.name)
    refuse_to_overwrite(path)
    with staging(folder, path.name) as place:
        for leftover in place.iterdir():  # a conversion starts afresh
            leftover.unlink()
        shapes = checkpoint.blueprint.tensor_shapes()
        check_room((folder, sum(stored_bytes(kind, shapes[name]) for name, kind in types.items())))
        _write(checkpoint, place / "converted", metadata, types, progress)
        move_in(place / "converted", path, repo or str(source))
    return path


def convert(folder: Path, path: Path, matrix_type: TensorType | None) -> None:
    """To exactly `path`, which is replaced if it exists."""
    checkpoint = Checkpoint(folder)
    types = _matrix_types(checkpoint, matrix_type, no_progress)
    _write(checkpoint, path, _metadata(checkpoint, folder), types, no_progress)


def _metadata(checkpoint: Checkpoint, folder: Path) -> Metadata:
    return {
        **checkpoint.blueprint.metadata(),
        "general.quantization_version": GGML_QUANT_VERSION,
        **vocabulary_metadata(folder, checkpoint.shape),
    }


def _matrix_types(
    checkpoint: Checkpoint, wanted: TensorType | None, progress: Progress
) -> dict[str, TensorType]:
    """A ternary checkpoint loses nothing: what isn't ternary in it keeps its own type."""
    shapes = checkpoint.blueprint.tensor_shapes()
    matrices = {
        name: dims
        for name, dims in shapes.items()
        if not is_always_f32(name, dims) and name not in FLOAT_TABLES
    }
    wanted = wanted or (EMBEDDING_TYPE if checkpoint.shape.pooling else None)
    if wanted is None and not first_exact(TERNARY, checkpoint.pieces("blk.0.ffn_up.weight")):
        wanted = TensorType.Q8_0
    if wanted in FLOAT_SOURCED:
        for name, (_, columns) in matrices.items():
            if columns % wanted.block_weights:
                blocks = f"whole {wanted.name} blocks"
                raise ModelError(f"{name} has rows of {columns} weights, which is not {blocks}; ask for F16.")
        return dict.fromkeys(matrices, wanted)
    types = {}
    sizes = {name: stored_bytes(checkpoint.float_type(name), dims) for name, dims in matrices.items()}
    with progress("Checking") as advance:
        for name in matrices:
            exact = first_exact([wanted] if wanted else TERNARY, checkpoint.pieces(name))
            if wanted and not exact and name.startswith("blk.") and not name.endswith(_SELDOM_TERNARY):
                raise ModelError(f"{wanted.name} can't hold {name} without loss; leave the type out.")
            types[name] = exact or checkpoint.float_type(name)
            advance(sum(sizes[done] for done in types), sum(sizes.values()))
    return types


@dataclass(frozen=True, slots=True)
class _Streamed:
    """All that gguf's writer asks of an array, as with its own lazy tensors."""

    nbytes: int
    pieces: Iterator[Bytes]

    def tofile(self, file: BinaryIO) -> None:
        file.writelines(piece.data for piece in self.pieces)


def _write(
    checkpoint: Checkpoint,
    path: Path,
    metadata: Metadata,
    types: Mapping[str, TensorType],
    progress: Progress,
) -> None:
    shapes = checkpoint.blueprint.tensor_shapes()
    kinds = {name: types.get(name, TensorType.F32) for name in shapes}
    total, done = sum(stored_bytes(kinds[name], dims) for name, dims in shapes.items()), 0

    def packed(name: str) -> Iterator[Bytes]:
        nonlocal done
        kind, scale = kinds[name], np.zeros(0, np.uint8)
        for piece in checkpoint.pieces(name):
            data = pack_floats(kind, piece) if kind in FLOAT_SOURCED else pack_ternary(kind, piece)
            rows, trailer = np.split(data, [kind.bytes_for(piece.size)])
            scale = scale if scale.any() else trailer  # I2_S has one, after all its rows
            yield rows
            done += len(rows)
            advance(done, total)
        yield scale
        done += len(scale)

    def pack(name: str) -> Bytes:
        return cast(Bytes, _Streamed(stored_bytes(kinds[name], shapes[name]), packed(name)))

    tensors = [
        *starmap(PendingTensor.of_floats, checkpoint.blueprint.computed.items()),
        *(PendingTensor(name, kinds[name], dims, partial(pack, name)) for name, dims in shapes.items()),
    ]
    with progress("Converting") as advance:
        write_gguf(path, metadata, tensors)
