"""The kinds of op whose kernels only some models need. They are built, and trusted, apart from the rest."""

from enum import StrEnum

from nexamux.backends.opencl.geometry import narrow_projections
from nexamux.backends.ops import Convolution, DeltaNet, Experts, Linear, Op, Rotate
from nexamux.backends.program import Program


class Feature(StrEnum):
    ROTATIONS = "rotations and narrow matrices"
    RECURRENCE = "recurrent layers"
    EXPERTS = "experts"


def features_of(program: Program) -> set[Feature]:
    return {feature for op in program.ops if (feature := _feature_of(op))}


def _feature_of(op: Op) -> Feature | None:
    if isinstance(op, Rotate) or (isinstance(op, Linear) and narrow_projections(op)):
        return Feature.ROTATIONS
    if isinstance(op, Convolution | DeltaNet):
        return Feature.RECURRENCE
    return Feature.EXPERTS if isinstance(op, Experts) else None
