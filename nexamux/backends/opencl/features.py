"""What a program needs of the kernels that only some models do. Each set is built, and checked, by itself."""

from enum import Enum, auto

from nexamux.backends.opencl.geometry import narrow_projections
from nexamux.backends.ops import Convolution, DeltaNet, Experts, Linear, Op, Rotate
from nexamux.backends.program import Program
from nexamux.weights.tensor import Tensor, TensorType


class Feature(Enum):
    ROTATIONS = auto()  # and narrow matrices
    RECURRENCE = auto()


def features_of(program: Program) -> set[Feature]:
    return {feature for op in program.ops if (feature := _feature_of(op))}


def matrices_of(program: Program) -> tuple[dict[TensorType, Tensor], dict[TensorType, Tensor]]:
    """One of each type: of its Linear ops, and of its experts."""
    return (
        {p.matrix.type: p.matrix for op in program.ops if isinstance(op, Linear) for p in op.projections},
        {matrix.type: matrix for op in program.ops if isinstance(op, Experts) for matrix in op.matrices(0)},
    )


def _feature_of(op: Op) -> Feature | None:
    if isinstance(op, Rotate) or (isinstance(op, Linear) and narrow_projections(op)):
        return Feature.ROTATIONS
    return Feature.RECURRENCE if isinstance(op, Convolution | DeltaNet) else None
