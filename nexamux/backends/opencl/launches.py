"""A unit's ops as launches."""

from collections.abc import Iterator

from nexamux.backends.opencl.attention_launches import attention_launches
from nexamux.backends.opencl.binder import Binder, Launch
from nexamux.backends.opencl.expert_launches import expert_launches
from nexamux.backends.opencl.linear_launches import linear_launches
from nexamux.backends.opencl.recurrent_launches import convolution_launch, delta_launches, fused_rotate
from nexamux.backends.opencl.row_launches import evaluate_launch, layer_norm_launch, rotate_launch
from nexamux.backends.ops import (
    Attention,
    Convolution,
    DeltaNet,
    Evaluate,
    Experts,
    LayerNorm,
    Linear,
    Rotate,
    Select,
)


def unit_launches(binder: Binder) -> Iterator[Launch]:
    ops = binder.plan.program.units[binder.unit].ops
    for index, op in enumerate(ops):
        match op:
            case Linear():
                yield from linear_launches(binder, ops, index)
            case Attention():
                yield from attention_launches(binder, op)
            case Experts():
                yield from expert_launches(binder, op)
            case Convolution():
                yield convolution_launch(binder, ops, index)
            case DeltaNet():
                yield from delta_launches(binder, ops, index)
            case Rotate() if not fused_rotate(ops, index - 1):
                yield rotate_launch(binder, ops, index)
            case Evaluate() | Select():
                yield evaluate_launch(binder, op)
            case LayerNorm():
                yield layer_norm_launch(binder, op)
