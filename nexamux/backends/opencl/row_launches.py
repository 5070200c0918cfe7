"""The ops that take each row by itself, as launches. The structs mirror those in the .cl files."""

import struct
from collections.abc import Iterator, Sequence

import pyopencl as cl

from nexamux.backends.opencl.binder import UINT, ULONG, Binder, Counts, Launch
from nexamux.backends.opencl.geometry import MOST_BATCH, SEGMENT_COLUMNS, narrow_projections
from nexamux.backends.opencl.kernels import ROTATE
from nexamux.backends.ops import Evaluate, LayerNorm, Linear, Op, Projection, Rotate, Select, Source
from nexamux.sizes import divide_up
from nexamux.weights.tensor import TensorType

_EVALUATION = struct.Struct("<2Q3I2f4x")
_ROTATION = struct.Struct("<2Q2If4x")
_NARROW = struct.Struct("<4Q5I4x")

_COLUMNS_AN_ITEM = 8  # where there are rows enough to fill a device


def evaluate_launch(binder: Binder, op: Evaluate | Select) -> Launch:
    selects = isinstance(op, Select) and not op.value.per_output
    if isinstance(op, Select):
        op = Evaluate(Source(op.value, norm=op.norm), op.out)
    source, out, size = op.source, op.out, binder.kernels.group_size
    # Every work-group reads the whole of a normed row, so no other may be writing it.
    alone = source.norm and out.whole in [buffer.whole for buffer in source.buffers()]

    def grid(counts: Counts) -> tuple[int, int]:
        rows = counts.rows(out)
        return 1 if alone else divide_up(
            out.width, size * (_COLUMNS_AN_ITEM if rows > MOST_BATCH else 1)
        ), rows

    offsets = binder.offset(out), binder.offset(op.row_gate)
    packed = _EVALUATION.pack(*offsets, out.whole.width, op.accumulate, selects, op.factor, op.cap)
    return binder.bind(binder.kernels.shared("evaluate"), size, grid, binder.source(source), packed)


def layer_norm_launch(binder: Binder, op: LayerNorm) -> Launch:
    return binder.bind(
        binder.kernels.shared("layer_norm"),
        binder.kernels.group_size,
        lambda counts: (1, counts.rows(op.value)),
        ULONG.pack(binder.offset(op.value)),
        UINT.pack(op.value.width),
        binder.norm(op.norm),
        ULONG.pack(binder.address(op.bias)),
    )


def rotate_launch(binder: Binder, ops: Sequence[Op], index: int) -> Launch:
    op = ops[index]
    assert isinstance(op, Rotate)
    return _rotate_rows(binder, op.source, op, _riders(ops, index))


def narrow_launches(binder: Binder, ops: Sequence[Op], index: int) -> Iterator[Launch]:
    """For generated tokens, unless a Rotate has done it."""
    op = ops[index]
    assert isinstance(op, Linear)
    if not _riders(ops, index - 2):
        yield _rotate_rows(binder, op.source, None, narrow_projections(op))


def packed_rotation(binder: Binder, op: Rotate | None, segment: int) -> bytes:
    if not op:
        return _ROTATION.pack(0, 0, 0, segment, 0)
    signs, block = binder.plan.scratch.rotations[op.rotation], op.rotation.block
    return _ROTATION.pack(signs, binder.offset(op.out), block, segment, block**-0.5)


def _riders(ops: Sequence[Op], index: int) -> list[Projection]:
    """Narrow matrices that read this Rotate's source, straight after those that read its result."""
    match ops[max(index, 0) : index + 3]:
        case [Rotate() as rotate, Linear() as between, Linear() as op] if op.source == rotate.source:
            touched = {buffer.whole for buffer in (rotate.out, *between.buffers())}
            if touched.isdisjoint(buffer.whole for buffer in op.buffers()):
                return narrow_projections(op)
    return []


def _rotate_rows(binder: Binder, source: Source, op: Rotate | None, narrow: list[Projection]) -> Launch:
    value, size = source.value, binder.kernels.group_size
    segment = max(op.rotation.block if op else 0, SEGMENT_COLUMNS)
    segments, matrix_rows = divide_up(value.width, segment) if op else 0, sum(p.matrix.rows for p in narrow)

    def grid(counts: Counts) -> tuple[int, int]:
        decoded = counts.outputs if value.per_output else counts.generated
        return segments + (matrix_rows if decoded else 0), counts.rows(value) if op else decoded

    packed = bytes(_NARROW.size)
    if narrow:
        pair, kind = (narrow[0], narrow[-1]), narrow[0].matrix.type
        packed = _NARROW.pack(
            *(binder.address(p.matrix) for p in pair),
            *(binder.offset(p.out) for p in pair),
            *(p.matrix.rows for p in pair),
            *(kind.bytes_for(1), kind is TensorType.BF16, value.per_output),
        )
    return binder.bind(
        binder.kernels.of(ROTATE, "rotate_rows", size),
        size,
        grid,
        *(binder.source(source), packed_rotation(binder, op, segment), packed, cl.LocalMemory(4 * segment)),
    )
