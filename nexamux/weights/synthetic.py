"""Models with random weights and a made-up vocabulary: they run like real ones and need no network."""

from collections.abc import Callable
from functools import partial
from itertools import product
from math import prod, sqrt
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from nexamux.weights.pack import CODE_SOURCED, Bytes, pack_codes, pack_floats
from nexamux.weights.shape import Shape, is_always_f32
from nexamux.weights.tensor import TensorType
from nexamux.weights.writer import Metadata, PendingTensor, write_gguf

MatrixMaker = Callable[[TensorType, int, int, np.random.Generator], Bytes]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_OFTEN_BF16 = ("ssm_alpha.weight", "ssm_beta.weight", "per_layer_model_proj.weight")
_NEVER_ROTATED = ("ssm_alpha.weight", "ssm_beta.weight", "ffn_down_exps.weight")
_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

# About 4, 8 and 12 MiB. Small layers and one KV head let each run well inside a budget of 10 MiB.
_DEMO_MODELS = {
    "small": (Shape("qwen3", 15, 256, 1024, 4, 1, 64, 512, context=256), TensorType.Q2_0),
    "medium": (Shape("llama", 18, 512, 1024, 8, 1, 64, 512, context=256), TensorType.TQ1_0),
    "large": (Shape("bitnet", 22, 512, 1024, 8, 1, 64, 512, context=256), TensorType.TQ2_0),
}


def write_demo_models(folder: Path) -> list[Path]:
    """Three ternary models, smallest first."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for seed, (name, (shape, matrix_type)) in enumerate(_DEMO_MODELS.items()):
        paths.append(folder / f"{name}.gguf")
        tensors = random_tensors(shape, matrix_type, np.random.default_rng(seed))
        write_gguf(paths[-1], {**shape.metadata(), **vocabulary(shape.vocab)}, tensors)
    return paths


def random_matrix(matrix_type: TensorType, rows: int, columns: int, rng: np.random.Generator) -> Bytes:
    """Weights near 1/sqrt(columns) in size, which keeps activations near 1."""
    if matrix_type not in CODE_SOURCED:
        return pack_floats(matrix_type, rng.standard_normal((rows, columns), np.float32) * columns**-0.5)
    if matrix_type is TensorType.Q1_0:
        codes = rng.integers(0, 2, (rows, columns), np.uint8) * np.uint8(2)
    else:
        codes = rng.integers(0, 3, (rows, columns), np.uint8)
    scale_count = 1 if matrix_type is TensorType.I2_S else codes.size // matrix_type.block_weights
    return pack_codes(matrix_type, codes, rng.uniform(0.7, 1.5, scale_count) * columns**-0.5)


def random_tensors(
    shape: Shape, matrix_type: TensorType, rng: np.random.Generator, make_matrix: MatrixMaker = random_matrix
) -> list[PendingTensor]:
    """A matrix whose rows aren't whole blocks of `matrix_type` is Q8_0."""

    def tensor(name: str, dims: tuple[int, ...]) -> PendingTensor:
        if len(dims) == 1:
            kind = TensorType.F32
            return PendingTensor(
                name, kind, dims, lambda: pack_floats(kind, _vector(shape, name, dims[0], rng))
            )
        kind = TensorType.Q8_0 if dims[-1] % matrix_type.block_weights else matrix_type
        if is_always_f32(name, dims):
            kind = TensorType.F32
        elif name.endswith(_OFTEN_BF16) and kind.block_weights > 1:
            kind = TensorType.BF16
        return PendingTensor(name, kind, dims, partial(make_matrix, kind, prod(dims[:-1]), dims[-1], rng))

    return [tensor(name, dims) for name, dims in shape.tensor_shapes().items()]


def _vector(shape: Shape, name: str, length: int, rng: np.random.Generator) -> NDArray[np.float64]:
    noise = rng.uniform(-0.5, 0.5, length)
    if name.endswith(".bias"):
        return noise
    if name.endswith("ssm_a"):
        return -0.1 * 30**noise
    if name.endswith("ffn_gate_inp_shexp.weight"):
        return np.asarray(noise * (12 / length) ** 0.5)
    if name.startswith("rope_factors"):
        return np.linspace(1, 8 if "long" in name else 2, length)
    if name == "rope_freqs.weight":  # Gemma 4 turns a quarter of the pairs
        return np.where(np.arange(length) < length // 4, 1, 1e30)
    if name.endswith("attn_k_norm.weight") and shape.arch == "gemma4":  # which doesn't scale its scores
        return (1 + noise) / sqrt(length)
    return 1 + noise


def rotation_metadata(shape: Shape, block: int, rng: np.random.Generator) -> Metadata:
    """Declares the embedding and the large matrices rotated, as Ternary-Bonsai 2's files do."""
    shapes = shape.tensor_shapes()
    names = [
        name
        for name, dims in shapes.items()
        if (name.startswith("blk.") or name == "output.weight")
        and not (is_always_f32(name, dims) or name.endswith(_NEVER_ROTATED) or ".nextn." in name)
    ]
    widths = sorted({shapes[name][-1] for name in names})
    own: Metadata = {
        "version": 2 if shape.tied else 1,
        "tied_output": shape.tied,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": rng.choice([-1, 1], sum(widths)).tolist(),
        "weight_names": names,
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": any("ssm_out" in name for name in names),
    }
    return {f"prism.hadamard.{key}": value for key, value in own.items()}


def vocabulary(size: int) -> Metadata:
    """Byte-level BPE: ids 0-255 are the bytes, 256-258 the ChatML markers, and the rest join letters."""
    # Byte-level BPE spells a visible Latin-1 byte as itself, and the others from U+0100 up.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    letters = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    tokens = letters + _CONTROL_TOKENS
    if size <= len(tokens):
        raise ValueError(f"A vocabulary needs more than {len(tokens)} tokens.")
    pairs = list(product([letters[32], *ascii_lowercase], ascii_lowercase))[: size - len(tokens)]
    tokens += [left + right for left, right in pairs]
    tokens += [f"[pad{index}]" for index in range(len(tokens), size)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [
            TokenType.CONTROL if token in _CONTROL_TOKENS else TokenType.NORMAL for token in tokens
        ],
        "tokenizer.ggml.merges": [f"{left} {right}" for left, right in pairs],
        "tokenizer.ggml.bos_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }
