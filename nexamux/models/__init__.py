"""One short file an architecture: its forward pass, run once to record a program."""

from dataclasses import dataclass

import numpy as np

from nexamux.backends.ops import Rope
from nexamux.backends.program import Program
from nexamux.errors import ModelError
from nexamux.models import bert, bitnet, llama, qwen
from nexamux.models.config import read_config
from nexamux.models.pooling import Pooling, read_pooling
from nexamux.models.recorder import Recorder
from nexamux.models.rope import read_rope
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import Tensor

ARCHITECTURES = {
    "llama": llama.LLAMA,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "bitnet": bitnet.BITNET,
    "bitnet-b1.58": bitnet.BITNET_B1_58,
    "bitnet-25": bitnet.BITNET_B1_58,
    "bert": bert.BERT,
    "nomic-bert": bert.NOMIC_BERT,
}


@dataclass(frozen=True, slots=True)
class Network:
    program: Program
    embedding: Tensor
    trained_context: int
    pooling: Pooling | None = None  # of a model that embeds, whose program ends in hidden rows, not logits
    positions: Tensor | None = None  # a row for each, added to the token's
    token_types: Tensor | None = None  # the first row is added to every token's


def load_model(file: ModelFile) -> Network:
    """Raises ModelError unless every tensor in the file has its place in the forward pass."""
    if not file.tensors:
        raise ModelError("This is a vocabulary with no weights, not a model.")
    name = file.get("general.architecture", str)
    if name not in ARCHITECTURES:
        raise ModelError(f"The architecture {name[:64]!r} is not supported, only {', '.join(ARCHITECTURES)}.")
    architecture = ARCHITECTURES[name]
    pooling = read_pooling(file, name, architecture.encoder)
    config = read_config(file, name, architecture.encoder)
    recorder = Recorder(config, file.tensors)
    embedding = recorder.embedding()
    if architecture.learnt_positions:
        positions, rope = recorder.table("position_embd.weight", config.context), Rope(np.empty(0), False)
    else:
        divisors = recorder.optional("rope_freqs.weight", config.rotated // 2)
        positions, rope = None, read_rope(file, name, config.rotated, architecture.interleaved_rope, divisors)
    if not architecture.encoder:
        program = recorder.record(architecture.layer, embedding, rope, generates=not pooling)
        return Network(program, embedding, config.context, pooling)
    token_types = recorder.table("token_types.weight") if "token_types.weight" in file.tensors else None
    program = recorder.record_encoder(architecture.layer, rope)
    return Network(program, embedding, config.context, pooling, positions, token_types)
