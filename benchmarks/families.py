"""Write random weights in the shape of a published model, to time it.

    python -m benchmarks.families bonsai-2-2b PQ2_0 bonsai.gguf

A matrix whose rows aren't whole blocks of the type is Q8_0. llama.cpp opens no PQ2_0, PTQ1_0 or I2_S.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.noise import model_matrix
from nexamux.weights.families import Gemma3Shape, Gemma4Shape, LFM2Shape, Phi3Shape, Qwen35Shape
from nexamux.weights.noise import quick_matrix
from nexamux.weights.pack import CODE_SOURCED, FLOAT_SOURCED
from nexamux.weights.shape import Shape
from nexamux.weights.synthetic import random_tensors, rotation_metadata, vocabulary
from nexamux.weights.tensor import TensorType
from nexamux.weights.writer import write_gguf

_QWEN35_2B = Qwen35Shape(
    "qwen35", 24, 2048, 6144, 8, 2, 256, 248320, context=262144, rope_base=1e7, rope_dims=64
)
SHAPES = {
    "qwen3.5-2b": _QWEN35_2B,
    "bonsai-2-2b": _QWEN35_2B,
    "gemma-3-1b": Gemma3Shape("gemma3", 26, 1152, 6912, 4, 1, 256, 262144, context=32768, window=512),
    "gemma-4-e2b": Gemma4Shape(
        "gemma4", 35, 1536, 6144, 8, 1, 256, 262144, context=131072, window=512, softcap=30,
        global_layers=tuple(range(4, 35, 5)), shared_kv_layers=20, shared_ffn=12288, per_layer_width=256,
    ),
    "lfm2-1.2b": LFM2Shape(
        "lfm2", 16, 2048, 8192, 32, 8, 64, 65536, context=128000, eps=1e-5,
        attention_layers=(2, 5, 8, 10, 12, 14),
    ),
    "phi-3-mini": Phi3Shape(
        "phi3", 32, 3072, 8192, 32, 32, 96, 32064, tied=False, context=4096, eps=1e-5, rope_base=1e4,
        window=2047,
    ),
    # 8 of the 48 layers of Qwen3-30B-A3B: about 3 GB in Q4_K.
    "qwen3-moe-3gb": Shape(
        "qwen3moe", 8, 2048, 6144, 32, 4, 128, 151936, tied=False, context=40960,
        experts=128, experts_used=8, expert_ffn=768,
    ),
}  # fmt: skip
_HADAMARD_BLOCKS = {"bonsai-2-2b": 512}


def write_family(name: str, kind: TensorType, path: Path, layers: int | None = None) -> None:
    shape, rng = replace(SHAPES[name], layers=layers or SHAPES[name].layers), np.random.default_rng(0)
    metadata = {**shape.metadata(), **vocabulary(shape.vocab)}
    if name in _HADAMARD_BLOCKS:
        metadata |= rotation_metadata(shape, _HADAMARD_BLOCKS[name], rng)
    make_matrix = quick_matrix if kind in CODE_SOURCED + FLOAT_SOURCED else model_matrix
    write_gguf(path, metadata, random_tensors(shape, kind, rng, make_matrix))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("type", choices=[kind.name for kind in TensorType])
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, help="in place of the model's own")
    args = parser.parse_args()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    write_family(args.model, TensorType[args.type], args.output, args.layers)


if __name__ == "__main__":
    main()
