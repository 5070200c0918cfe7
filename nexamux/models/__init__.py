"""One short file an architecture: its forward pass, run once to record a program."""

from dataclasses import dataclass

from nexamux.backends.program import Program, Store
from nexamux.backends.table import Table
from nexamux.errors import ModelError
from nexamux.models import bert, bitnet, gemma3, gemma4, lfm2, llama, mistral3, qwen, qwen35
from nexamux.models.config import read_configs
from nexamux.models.hadamard import EMBEDDING, Hadamard
from nexamux.models.inventory import Inventory
from nexamux.models.pooling import Pooling, read_pooling
from nexamux.models.recorder import Recorder
from nexamux.models.settings import LARGEST_WIDTH, Settings
from nexamux.weights.file import ModelFile

ARCHITECTURES = {
    "llama": llama.LLAMA,
    "mistral3": mistral3.MISTRAL3,
    "phi3": llama.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3moe": qwen.QWEN3,
    "qwen35": qwen35.QWEN35,
    "qwen35moe": qwen35.QWEN35,
    "gemma3": gemma3.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "lfm2": lfm2.LFM2,
    "bitnet": bitnet.BITNET,
    "bitnet-b1.58": bitnet.BITNET_B1_58,
    "bitnet-25": bitnet.BITNET_B1_58,
    "bert": bert.BERT,
    "nomic-bert": bert.NOMIC_BERT,
}

_LARGEST_BLOCK_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class Network:
    program: Program
    embedding: Table
    trained_context: int
    pooling: Pooling | None = None  # of a model that embeds, whose program ends in hidden rows, not logits
    positions: Table | None = None  # a row for each, added to the token's
    token_types: Table | None = None  # the first row is added to every token's


def load_model(file: ModelFile) -> Network:
    """Raises ModelError unless every tensor and setting in the file has its place in the forward pass."""
    if not file.tensors:
        raise ModelError("This is a vocabulary with no weights, not a model.")
    name = file.get("general.architecture", str)
    if name not in ARCHITECTURES:
        raise ModelError(f"The architecture {name[:64]!r} is not supported, only {', '.join(ARCHITECTURES)}.")
    architecture = ARCHITECTURES[name]
    settings, tensors, hadamard = Settings(file, name), Inventory(file), Hadamard(file)
    pooling = read_pooling(file, settings, architecture.encoder)
    configs = read_configs(settings, tensors, architecture)
    r = Recorder(settings, tensors, hadamard, configs[0])
    hidden, context = r.config.hidden, r.config.context
    embedding = architecture.inputs(r, r.table(EMBEDDING, hidden))
    if pooling and embedding.beside:
        raise ModelError("It has both pooling and an embedding for each layer, which is not supported.")
    positions = r.table("position_embd.weight", hidden, context) if architecture.learnt_positions else None
    if architecture.encoder:
        token_types = r.table("token_types.weight", hidden) if "token_types.weight" in tensors else None
        program = architecture.record_encoder(r, configs)
    else:
        token_types, program = None, architecture.record_decoder(r, configs, embedding, generates=not pooling)
    settings.check_all_honoured(architecture.plain and not r.config.experts)
    tensors.check_all_used()
    hadamard.check_all_honoured(tensors.skipped)
    _check_sizes(program)
    return Network(program, embedding, context, pooling, positions, token_types)


def _check_sizes(program: Program) -> None:
    """Each setting has its limit, but kernels also hold their products in 32 bits."""
    for buffer in program.buffers:
        if buffer.width > LARGEST_WIDTH and buffer is not program.logits:
            raise ModelError(f"Its {buffer.name} is {buffer.width} wide; the limit is {LARGEST_WIDTH}.")
    if max(map(program.block_bytes, Store)) > _LARGEST_BLOCK_BYTES:
        raise ModelError("Its recurrent state, or a block of its KV, is larger than the limit of 1 GiB.")
