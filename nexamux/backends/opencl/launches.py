"""A unit's ops as launches."""

from collections.abc import Iterator

from nexamux.backends.opencl.attention_launches import attention_launches
from nexamux.backends.opencl.binder import UINT, ULONG, Binder, Launch
from nexamux.backends.opencl.linear_launches import linear_launches
from nexamux.backends.ops import Attention, LayerNorm, Linear, Select
from nexamux.sizes import divide_up

_SELECTED_AN_ITEM = 4


def unit_launches(binder: Binder) -> Iterator[Launch]:
    ops = binder.plan.program.units[binder.unit].ops
    for index, op in enumerate(ops):
        match op:
            case Linear():
                yield from linear_launches(binder, ops, index)
            case Attention():
                yield from attention_launches(binder, op)
            case Select():
                yield _select(binder, op)
            case LayerNorm():
                yield _layer_norm(binder, op)


def _select(binder: Binder, op: Select) -> Launch:
    size = binder.kernels.group_size
    groups = divide_up(op.value.width, _SELECTED_AN_ITEM * size)
    return binder.bind(
        binder.kernels.shared("select_rows"),
        size,
        lambda counts: (groups, counts.outputs),
        *(ULONG.pack(binder.offset(buffer)) for buffer in (op.value, op.out)),
        *map(UINT.pack, (op.value.width, op.value.per_output)),
        binder.norm(op.norm),
    )


def _layer_norm(binder: Binder, op: LayerNorm) -> Launch:
    return binder.bind(
        binder.kernels.shared("layer_norm"),
        binder.kernels.group_size,
        lambda counts: (1, counts.generated + counts.prompt),
        ULONG.pack(binder.offset(op.value)),
        UINT.pack(op.value.width),
        binder.norm(op.norm),
        ULONG.pack(binder.address(op.bias)),
    )
