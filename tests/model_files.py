"""Model files for tests: random tensors, tiny models, and the real SmolLM2 in two forms."""

from dataclasses import asdict, replace

import gguf
import numpy as np
from platformdirs import user_cache_path

from benchmarks.make_model import OLD_Q2, make_model, tensor_type
from benchmarks.noise import model_matrix
from nexamux.models import load_model
from nexamux.weights.families import (
    Gemma3Shape,
    Gemma4Shape,
    LFM2Shape,
    Mistral3Shape,
    Phi3Shape,
    Qwen35Shape,
)
from nexamux.weights.file import ModelFile
from nexamux.weights.shape import Shape, Yarn, is_always_f32
from nexamux.weights.synthetic import random_tensors, rotation_metadata, vocabulary
from nexamux.weights.tensor import Tensor, TensorType
from nexamux.weights.writer import PendingTensor, write_gguf

ARCHITECTURES = ("llama", "qwen2", "qwen3", "bitnet", "bitnet-b1.58")

TINY = Shape("llama", 2, 256, 512, 4, 2, 64, 384, context=512, eps=1e-5, rope_base=1e4)


def _tiny(kind, arch, **changes):
    return kind(**asdict(TINY) | {"arch": arch, **changes})


_EXPERTS = {"experts": 8, "experts_used": 3, "expert_ffn": 256}
_DELTA_NET = {"layers": 3, "attention_every": 2, "key_heads": 2, "value_heads": 8, "state_size": 64}
_GEMMA4 = {"window": 40, "softcap": 4, "rope_base": 1e6, "global_head_size": 128}
# The architectures beyond ARCHITECTURES, each with every feature switched on.
FAMILIES = {
    "mistral": _tiny(Shape, "llama", window=40),
    "mistral3": _tiny(Mistral3Shape, "mistral3", yarn=Yarn(16, 32), growth=0.5),
    "mixtral": _tiny(Shape, "llama", ffn=256, experts=4, experts_used=2),
    "phi3": _tiny(Phi3Shape, "phi3", tied=False, window=40, rope_dims=48, original_context=64),
    "qwen3moe": _tiny(Shape, "qwen3moe", tied=False, **_EXPERTS),
    "qwen35": _tiny(Qwen35Shape, "qwen35", rope_dims=16, **_DELTA_NET),
    "qwen35moe": _tiny(Qwen35Shape, "qwen35moe", ffn=256, rope_dims=16, **_DELTA_NET, **_EXPERTS),
    "lfm2": _tiny(LFM2Shape, "lfm2", layers=3, attention_layers=(1,)),
    "gemma3": _tiny(
        Gemma3Shape, "gemma3", layers=7, ffn=256, window=40, softcap=4, rope_base=1e6, rope_stretch=8
    ),
    "gemma4": _tiny(
        Gemma4Shape, "gemma4", layers=6, ffn=256, global_layers=(1, 3, 5), shared_kv_layers=2, shared_ffn=512,
        per_layer_width=128, **_GEMMA4,
    ),
    "gemma4-moe": _tiny(
        Gemma4Shape, "gemma4", ffn=256, global_layers=(1,), global_kv_heads=1, **_GEMMA4, **_EXPERTS
    ),
}  # fmt: skip


def dequantize(type, data, rows, columns):
    """The weights as float64 (rows, columns). For I2_S, `data` goes on to the scale after the last row."""
    raw = np.frombuffer(data, np.uint8)
    body = raw[: type.bytes_for(rows * columns)]
    blocks, j = body.reshape(-1, type.block_bytes), np.arange(type.block_weights, dtype=np.uint8)
    match type:
        case TensorType.I2_S:
            codes = blocks[:, j % 32] >> (6 - 2 * (j // 32)) & 3
            scales = raw[len(body) : len(body) + 4].copy().view(np.float32)
        case TensorType.Q2_0 | TensorType.PQ2_0:
            codes = blocks[:, 2 + j // 4] >> 2 * (j % 4) & 3
            scales = blocks[:, :2].copy().view(np.float16)
        case TensorType.PTQ1_0:
            runs = (0, 16, 5), (16, 8, 5), (24, 2, 4)  # first byte, bytes, digits in each
            places = [(start + k % size, k // size) for start, size, n in runs for k in range(size * n)]
            at, digit = np.array(places).T
            codes = (blocks[:, at] * 3**digit & 255) * 3 >> 8
            scales = blocks[:, 26:].copy().view(np.float16)
        case TensorType.Q1_0:
            codes = 2 * (blocks[:, 2 + j // 8] >> j % 8 & 1)
            scales = blocks[:, :2].copy().view(np.float16)
        case _:
            values = gguf.quants.dequantize(body.reshape(rows, -1), gguf.GGMLQuantizationType(type.gguf_id))
            return values.astype(np.float64)
    return ((codes - 1.0) * scales).reshape(rows, columns)


def write_tensors(path, tensors, metadata=None):
    """A GGUF of {name: (type, shape, bytes) or a float array}, which need not make up a model."""
    pending = [_pending(name, tensor) for name, tensor in tensors.items()]
    if any(tensor.type is TensorType.Q2_0 for tensor in pending):
        # A row of 64 can't be in groups of 128, so even the smallest tensors leave no doubt about type 42.
        pending.append(_pending("q2_0_witness", (TensorType.Q2_0, (1, 64), bytes(18))))
    write_gguf(path, {"general.architecture": "none", **(metadata or {})}, pending)
    return path


def write_tiny_model(
    path,
    arch="llama",
    type=TensorType.TQ2_0,
    seed=0,
    *,
    embedding_type=None,
    rope_freqs=False,
    scales=None,
    yarn=None,
    rotated=False,
    metadata=None,
    tensors=None,
    **shape,
):
    """A random model with a byte-level vocabulary (id = byte value) and a ChatML template.

    arch: one of ARCHITECTURES or FAMILIES.
    type: a TensorType, its name, or OLD_Q2 for PQ2_0's layout under Q2_0's type id.
    shape: any field of `Shape`, such as layers, head_size, tied or rope_dims; TINY or FAMILIES has the
        defaults.
    embedding_type: of the embedding and output matrices, if not `type`.
    rope_freqs: add Llama 3's `rope_freqs.weight`.
    scales: give each layer's matrices a `.scale`; the default is to do so for `bitnet` alone.
    yarn: (factor, original context length).
    rotated: declare the weights Hadamard-rotated, as Ternary-Bonsai 2's are.
    metadata, tensors: add or replace entries, or drop those set to None. Tensors are as in `write_tensors`.
    """
    base = FAMILIES.get(arch) or replace(TINY, arch=arch)
    shape = replace(base, yarn=Yarn(*yarn) if yarn else base.yarn, **shape)
    rng = np.random.default_rng(seed)
    made = {t.name: t for t in random_tensors(shape, tensor_type(_type_name(type)), rng, model_matrix)}
    if embedding_type:
        for tensor in random_tensors(shape, embedding_type, rng, model_matrix):
            if tensor.name in ("token_embd.weight", "output.weight"):
                made[tensor.name] = tensor
    if rope_freqs:
        pairs = (shape.rope_dims or shape.head_size) // 2
        made["rope_freqs.weight"] = _pending("rope_freqs.weight", rng.uniform(1, 8, pairs))

    ordered = {}
    for name, tensor in made.items():
        ordered[name] = tensor
        if (arch == "bitnet" if scales is None else scales) and "blk" in name and len(tensor.shape) == 2:
            scale_name = name.replace(".weight", ".scale")
            ordered[scale_name] = _pending(scale_name, rng.uniform(0.5, 2, 1))
    for name, tensor in (tensors or {}).items():
        ordered[name] = None if tensor is None else _pending(name, tensor)

    rotation = rotation_metadata(shape, 128, np.random.default_rng(seed)) if rotated else {}
    keys = {**shape.metadata(), **vocabulary(shape.vocab), **rotation, **(metadata or {})}
    keys = {key: value for key, value in keys.items() if value is not None}
    write_gguf(path, keys, [tensor for tensor in ordered.values() if tensor], old_q2_id=type == OLD_Q2)
    return path


def program_without_file(shape, type):
    """For costs and placement, at any size. Not for a shape whose layers differ in size."""
    file, offset = ModelFile.__new__(ModelFile), 0
    file.metadata, file.tensors = shape.metadata(), {}
    for name, dims in shape.tensor_shapes().items():
        file.tensors[name] = Tensor(name, TensorType.F32 if is_always_f32(name, dims) else type, dims, offset)
        offset += file.tensors[name].nbytes
    return load_model(file).program


def smol(type=TensorType.Q8_0):
    """SmolLM2-135M-Instruct, downloaded and converted on first use. Don't modify the file."""
    return _cached("smol", _type_name(type))


def lift(type=TensorType.TQ2_0):
    """The same network as 1.8B ternary weights, made on first use. Don't modify the file."""
    return _cached("lift", _type_name(type))


def _cached(model, type_name):
    path = user_cache_path("nexamux-tests", ensure_exists=True) / f"{model}-{type_name.lower()}.gguf"
    if not path.exists():
        make_model(model, type_name, path)
    return path


def _type_name(type):
    return type if isinstance(type, str) else type.name


def _pending(name, tensor):
    if isinstance(tensor, np.ndarray):
        return PendingTensor.of_floats(name, tensor)
    type, shape, data = tensor
    return PendingTensor(name, type, tuple(shape), lambda: np.frombuffer(data, np.uint8))
