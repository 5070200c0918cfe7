"""Converts a safetensors checkpoint to GGUF, holding one tensor in memory at a time."""

from pathlib import Path

from gguf import GGML_QUANT_VERSION

from nexamux.errors import ModelError
from nexamux.weights.checkpoint import Checkpoint
from nexamux.weights.checkpoint_tokenizer import tokenizer_metadata
from nexamux.weights.pack import pack_floats
from nexamux.weights.tensor import TensorType
from nexamux.weights.writer import Metadata, PendingTensor, write_gguf


def convert(folder: Path, path: Path, matrix_type: TensorType, provenance: Metadata | None = None) -> None:
    """Matrices become `matrix_type`, one of pack.FLOAT_SOURCED, and vectors F32."""
    checkpoint = Checkpoint(folder)
    shape = checkpoint.shape

    def pending(name: str, dims: tuple[int, ...]) -> PendingTensor:
        kind = matrix_type if len(dims) == 2 else TensorType.F32
        if dims[-1] % kind.block_weights:
            raise ModelError(
                f"{name} has rows of {dims[-1]} weights, which is not whole {kind.name} blocks; ask for F16."
            )
        return PendingTensor(name, kind, dims, lambda: pack_floats(kind, checkpoint.read(name)))

    tensors = [pending(name, dims) for name, dims in shape.tensor_shapes().items()]
    if checkpoint.rope_divisors is not None:
        tensors.insert(0, PendingTensor.of_floats("rope_freqs.weight", checkpoint.rope_divisors))
    metadata = {
        **shape.metadata(),
        "general.quantization_version": GGML_QUANT_VERSION,
        **(provenance or {}),
        **tokenizer_metadata(folder, shape.vocab),
    }
    write_gguf(path, metadata, tensors)
