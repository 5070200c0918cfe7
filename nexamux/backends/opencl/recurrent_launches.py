"""Convolution and DeltaNet as launches. The structs mirror those in convolve.cl and delta.cl."""

import struct
from collections.abc import Iterator, Sequence

import pyopencl as cl

from nexamux.backends.opencl.binder import NORM, SOURCE, Binder, Counts, Grid, Launch
from nexamux.backends.opencl.geometry import CONVOLVED_TOKENS, SEGMENT_COLUMNS, STATE_LANES
from nexamux.backends.opencl.kernels import RECURRENT
from nexamux.backends.opencl.row_launches import packed_rotation
from nexamux.backends.ops import Convolution, DeltaNet, Op, Rotate, Source
from nexamux.sizes import divide_up

_CONVOLUTION = struct.Struct(f"<{SOURCE.size}s3Q2I")
_DELTA_NET = struct.Struct(f"<8Q{NORM.size}s4I")


def convolution_launch(binder: Binder, ops: Sequence[Op], index: int) -> Launch:
    op, size = ops[index], binder.kernels.recurrent_size
    assert isinstance(op, Convolution)
    groups, is_fused = divide_up(op.out.width, size), _fused_convolution(ops, index + 1) is not None

    def grid(counts: Counts) -> tuple[int, int]:
        longest = max(counts.longest_prompt_run, counts.generated - counts.generated_runs + 1)
        return groups * divide_up(
            longest, CONVOLVED_TOKENS
        ), counts.runs if counts.prompt or not is_fused else 0

    return _launch(binder, "convolve", grid, _packed_convolution(binder, op))


def delta_launches(binder: Binder, ops: Sequence[Op], index: int) -> Iterator[Launch]:
    op, size = ops[index], binder.kernels.recurrent_size
    assert isinstance(op, DeltaNet)
    packed = _DELTA_NET.pack(
        *map(binder.offset, op.buffers()),
        *(binder.address(op.rates), binder.address(op.alpha_bias), binder.plan.program.offsets[op]),
        *(binder.norm(op.norm), op.heads, op.key_heads, op.head_size, op.grouped),
    )
    fused, rotate = _fused_convolution(ops, index), fused_rotate(ops, index)
    segment = _segment(op, rotate)
    rotation = packed_rotation(binder, rotate, segment), cl.LocalMemory(5 * segment)

    def launches(convolution: Convolution | None) -> Iterator[Launch]:
        def applies(counts: Counts) -> bool:
            return convolution is (None if counts.prompt else fused)

        arguments = packed, _packed_convolution(binder, convolution)
        groups = op.out.width * STATE_LANES // size
        yield _launch(binder, "delta_rule", lambda c: (groups * applies(c), c.runs), *arguments)
        shares = divide_up(op.out.width, segment) + (divide_up(op.qkv.width, size) if convolution else 0)
        yield _launch(
            binder, "finish_heads", lambda c: (shares * applies(c), c.rows(op.out)), *arguments, *rotation
        )

    yield from launches(None)
    if fused:
        yield from launches(fused)


def fused_rotate(ops: Sequence[Op], index: int) -> Rotate | None:
    """The next op, if this is a DeltaNet whose `finish_heads` can rotate what it makes."""
    match ops[max(index, 0) : index + 2]:
        case [DeltaNet() as op, Rotate() as rotate] if rotate.source == Source(op.out):
            segment, before = _segment(op, rotate), ops[max(index - 1, 0)]
            in_use = {buffer.whole for buffer in (*op.buffers(), *before.buffers())}
            if not (segment % op.head_size or segment % rotate.rotation.block or rotate.out in in_use):
                return rotate
    return None


def _fused_convolution(ops: Sequence[Op], index: int) -> Convolution | None:
    """The op before a DeltaNet that can convolve its own input when no token is a prompt's."""
    match ops[max(index - 1, 0) : index + 1]:
        case [Convolution() as before, DeltaNet() as op] if before.out == op.qkv:
            if all(buffer.whole != op.out for buffer in before.source.buffers()):
                return before
    return None


def _segment(op: DeltaNet, rotate: Rotate | None) -> int:
    return max(SEGMENT_COLUMNS // op.head_size * op.head_size, rotate.rotation.block if rotate else 0)


def _packed_convolution(binder: Binder, op: Convolution | None) -> bytes:
    if not op:
        return bytes(_CONVOLUTION.size)
    places = binder.address(op.weights), binder.offset(op.out), binder.plan.program.offsets[op]
    return _CONVOLUTION.pack(binder.source(op.source), *places, op.weights.columns, op.silu)


def _launch(binder: Binder, name: str, grid: Grid, *arguments: bytes | cl.LocalMemory) -> Launch:
    size = binder.kernels.recurrent_size
    return binder.bind(binder.kernels.of(RECURRENT, name, size), size, grid, *arguments)
