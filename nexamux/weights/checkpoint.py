"""A Hugging Face safetensors checkpoint, presented under GGUF's names and conventions."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import ml_dtypes  # noqa: F401  (lets safetensors hand bfloat16 to NumPy)
import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from nexamux.errors import ModelError
from nexamux.weights import bert
from nexamux.weights.configs import Identity, read_blueprint
from nexamux.weights.header import quoted
from nexamux.weights.json_file import read_json
from nexamux.weights.shape import Shape
from nexamux.weights.tensor import TensorType

_PIECE_WEIGHTS = 1 << 22
_SUB_NORM = re.compile(r"model\.layers\.(\d+)\.(?:self_attn|mlp)\.(\w+_sub_norm\.weight)")
# A cache that older checkpoints saved, and Qwen3.5's layers for guessing ahead.
_UNUSED = re.compile(r".*rotary_emb\.inv_freq|(model\.)?mtp\..*")
_TEXT_PART = re.compile(r"(?:model\.)?language_model\.(?:model\.)?(.*)|(lm_head\..*)")
# To the names that the gguf package knows.
_RENAMED = {".dt_bias": ".dt_proj.bias", ".layer_scalar": ".layer_scalar.weight"}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return ["model.safetensors"]
    names = sorted(set(read_json(index, _Index).weight_map.values()))
    for name in names:
        if Path(name).name != name:
            raise ModelError(f"{index.name} names a file outside its folder: {quoted(name)}.")
    return names


class _Place(NamedTuple):
    shard: Path
    name: str
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """Opening it checks that the tensors are exactly those that config.json calls for."""

    def __init__(self, folder: Path) -> None:
        self.blueprint = read_blueprint(folder)
        identity = read_json(folder / "config.json", Identity)
        shards = [folder / name for name in shard_names(folder)]
        self._places = self._find_tensors(shards, multimodal=identity.text_config is not None)
        self._scales = self._take_scales(identity.quantization_config)
        # The positions past the longest text were not trained for embedding.
        if (table := self._places.get(bert.POSITIONS)) and table.shape[:1] > (self.shape.context,):
            self._places[bert.POSITIONS] = table._replace(shape=(self.shape.context, *table.shape[1:]))
        found = {
            name: place.shape for name, place in self._places.items() if name not in self.blueprint.unused
        }

        # Some tied checkpoints store the matrix twice.
        if self.shape.tied and {"output.weight", "token_embd.weight"} <= found.keys():
            twins = zip(self.pieces("output.weight"), self.pieces("token_embd.weight"), strict=True)
            if found["output.weight"] == found["token_embd.weight"] and all(starmap(np.array_equal, twins)):
                del found["output.weight"]
            else:
                self.blueprint = replace(self.blueprint, shape=replace(self.shape, tied=False))

        for name, wanted in self.blueprint.tensor_shapes().items():
            if name not in found:
                raise ModelError(f"The checkpoint has no tensor for {name}.")
            if (actual := found.pop(name)) != wanted:
                raise ModelError(f"{name} has shape {actual}, but config.json calls for {wanted}.")
        if found:
            extra = self._places[next(iter(found))].name
            raise ModelError(f"The tensor {quoted(extra)} is not supported in a {self.shape.arch} model.")

    @property
    def shape(self) -> Shape:
        return self.blueprint.shape

    def float_type(self, name: str) -> TensorType:
        """The one that holds a tensor exactly."""
        return TensorType.F32 if name in self._scales else TensorType[self._places[name].dtype]

    def read(self, name: str) -> NDArray[np.float32]:
        return np.concatenate(list(self.pieces(name)))

    def pieces(self, name: str) -> Iterator[NDArray[np.float32]]:
        """A tensor's rows, a few MiB at a time."""
        place, change = self._places[name], self.blueprint.change(name)
        step = max(1, _PIECE_WEIGHTS // max(1, prod(place.shape[1:])))
        codes = self._codes(place) if name in self._scales else None
        for start in range(0, place.shape[0], step):
            rows = np.arange(start, min(start + step, place.shape[0]))
            rows = rows if change.rows is None else change.rows[rows]
            if codes is None:
                span = slice(int(rows.min()), int(rows.max()) + 1)
                stored = _load(place, span).reshape(-1, *place.shape[1:])
                values = stored[rows - span.start].astype(np.float32)
            else:
                values = (codes[rows].astype(np.float32) - 1) * self._scales[name]
            values = values if change.columns is None else values.take(change.columns, axis=1)
            yield change.values(values) if change.values else values

    def _codes(self, place: _Place) -> NDArray[np.uint8]:
        """Each pair of bits holds a quarter of the rows, the lowest pair the first."""
        packed = _load(place, slice(0, place.shape[0] // 4))
        return np.concatenate([packed >> shift & 3 for shift in (0, 2, 4, 6)])

    def _take_scales(self, quantization: dict[str, Any] | None) -> dict[str, np.float32]:
        """BitNet packs a matrix into bytes, beside a scale that its usual layer divides by."""
        scales = {}
        for name, place in list(self._places.items()):
            if place.dtype == "U8" and quantization and len(place.shape) == 2:
                stored = self._places.pop(f"{name}_scale", None)
                scale = np.float32(_load(stored).item() if stored and prod(stored.shape) == 1 else 0)
                if not (np.isfinite(scale) and scale):
                    raise ModelError(f"The packed tensor {quoted(place.name)} has no usable weight_scale.")
                scales[name] = scale if quantization.get("linear_class") == "autobitlinear" else 1 / scale
                self._places[name] = place._replace(shape=(4 * place.shape[0], place.shape[1]))
            elif place.dtype not in ("F32", "F16", "BF16"):
                raise ModelError(f"The tensor {quoted(place.name)} is {place.dtype}, which is not supported.")
        return scales

    def _find_tensors(self, shards: list[Path], multimodal: bool) -> dict[str, _Place]:
        arch = "llama" if self.shape.arch == "bitnet-b1.58" else self.shape.arch
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], self.shape.layers)
        places, unused = {}, bert.UNUSED_TENSORS if arch == "bert" else _UNUSED
        for shard in shards:
            try:
                with safe_open(shard, "numpy") as tensors:
                    slices = {name: tensors.get_slice(name) for name in tensors.offset_keys()}
            except (SafetensorError, FileNotFoundError) as error:
                raise ModelError(f"{quoted(shard.name)} can't be read: {quoted(str(error), 200)}.") from error
            for source_name, tensor in slices.items():
                own = _in_text_part(source_name) or ("" if multimodal else source_name)
                if not own or unused.fullmatch(own):
                    continue
                stem, dot, ending = bert.current_name(own).rpartition(".")
                known_as = stem + _RENAMED.get(dot + ending, dot + ending)
                name = names.get_name(known_as, try_suffixes=(".weight", ".bias", ".weight_scale"))
                dims = tuple(tensor.get_shape())
                dims = dims[::2] if len(dims) == 3 and dims[1] == 1 else dims  # a convolution's taps
                place = _Place(shard, source_name, tensor.get_dtype(), dims)
                places[name or _SUB_NORM.sub(r"blk.\1.\2", own)] = place
        return places


def _in_text_part(name: str) -> str | None:
    """Its usual name in a text model. One saved from a multimodal model can keep the prefix too."""
    if not (match := _TEXT_PART.fullmatch(name)):
        return None
    inner = match[1] or match[2]
    return inner if inner.startswith("lm_head.") else f"model.{inner}"


def _load(place: _Place, rows: slice | None = None) -> NDArray[Any]:
    with safe_open(place.shard, "numpy") as tensors:
        values = tensors.get_slice(place.name)[rows] if rows else tensors.get_tensor(place.name)
    return np.asarray(values)
