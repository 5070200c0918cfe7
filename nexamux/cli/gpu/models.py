"""The report's models: random weights in the shapes of real ones, cut down where there is no room."""

import shutil
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np

from nexamux.backends import linux
from nexamux.sizes import MIB
from nexamux.weights.families import Gemma4Shape, LFM2Shape, Qwen35Shape
from nexamux.weights.noise import quick_matrix
from nexamux.weights.shape import Shape
from nexamux.weights.synthetic import random_tensors, rotation_metadata, vocabulary
from nexamux.weights.tensor import TensorType
from nexamux.weights.writer import write_gguf

TYPE = TensorType.Q2_0
TINY = Shape("qwen3", 6, 256, 768, 4, 2, 64, 1024, context=256)
TINY_BONSAI = Qwen35Shape(
    "qwen35",
    4,
    256,
    768,
    4,
    2,
    64,
    1024,
    context=256,
    rope_dims=16,
    key_heads=2,
    value_heads=4,
    state_size=64,
)
# With TINY_BONSAI, every kind of op. All the experts are used, since rounding may change a choice among them.
FAMILIES = {
    "Gemma 4": Gemma4Shape(
        "gemma4", 4, 256, 512, 4, 1, 64, 1024, context=256, window=20, softcap=30,
        global_layers=(1, 3), shared_kv_layers=2, per_layer_width=64,
    ),
    "LFM2": LFM2Shape("lfm2", 3, 256, 768, 4, 2, 64, 1024, context=256, attention_layers=(1,)),
    "Qwen3 MoE": Shape("qwen3moe", 2, 1280, 256, 4, 2, 64, 1024, context=256, experts=4, experts_used=4),
}  # fmt: skip
SHAPES = {
    "1.7B": Shape("qwen3", 28, 2048, 6144, 16, 8, 128, 151669),
    "8B": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151669),
    "Bonsai-2-2B": Qwen35Shape("qwen35", 24, 2048, 6144, 8, 2, 256, 248320, rope_base=1e7, rope_dims=64),
}
_ROTATED_BLOCK = 512
_BESIDE_WEIGHTS_BYTES = 256 * MIB  # scratch, upload buffers and KV


@dataclass(frozen=True, slots=True)
class Subject:
    name: str
    shape: Shape
    path: Path
    type: TensorType = TYPE

    @property
    def whole(self) -> bool:
        return self.shape == SHAPES.get(self.name)

    @property
    def label(self) -> str:
        if self.whole:
            return f"{self.name} shape"
        if self.shape in (TINY, TINY_BONSAI):
            return f"tiny stand-in for {self.name}"
        return f"{self.name} shape, {self.shape.layers} of {SHAPES[self.name].layers} layers"

    def written(self) -> Path:
        if not self.path.exists():
            shape, rng = self.shape, np.random.default_rng(0)
            metadata = {**shape.metadata(), **vocabulary(shape.vocab)}
            if isinstance(shape, Qwen35Shape):
                metadata |= rotation_metadata(shape, min(_ROTATED_BLOCK, shape.hidden), rng)
            write_gguf(self.path, metadata, random_tensors(shape, self.type, rng, quick_matrix))
        return self.path


def choose_subjects(folder: Path, budget_bytes: int, tiny: bool) -> dict[str, Subject]:
    # RAM holds a model twice in the pinned tier, and once in the page cache.
    disk, ram = shutil.disk_usage(folder).free * 3 // 4, linux.available_memory() // 4
    room = min(budget_bytes * 15 // 16 - _BESIDE_WEIGHTS_BYTES, disk, ram)

    def subject(name: str, shape: Shape) -> Subject:
        if not tiny:
            return Subject(name, cut_to(shape, room), folder / f"{name}.gguf")
        stand_in = TINY_BONSAI if isinstance(shape, Qwen35Shape) else TINY
        return Subject(name, stand_in, folder / f"tiny {stand_in.arch}.gguf")

    return {name: subject(name, shape) for name, shape in SHAPES.items()}


def cut_to(shape: Shape, room_bytes: int) -> Shape:
    """With as many of its layers as fit, and at least one."""
    cuts = (replace(shape, layers=layers) for layers in range(shape.layers, 0, -1))
    fitting = (
        cut for cut in cuts if TYPE.bytes_for(sum(map(prod, cut.tensor_shapes().values()))) <= room_bytes
    )
    return next(fitting, replace(shape, layers=1))
