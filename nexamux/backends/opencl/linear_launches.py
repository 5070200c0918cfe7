"""A Linear op as launches. The structs here mirror those in the .cl files."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import pyopencl as cl

from nexamux.backends.activations import SPAN
from nexamux.backends.opencl.binder import Binder, Counts, Launch
from nexamux.backends.opencl.geometry import (
    ITEM_TOKENS,
    LANES,
    MOST_BATCH,
    PANEL_ROWS,
    SUMMARY_BYTES,
    chunk_columns,
    input_bytes,
    narrow_projections,
)
from nexamux.backends.opencl.kernels import Kernels
from nexamux.backends.opencl.row_launches import narrow_launches
from nexamux.backends.opencl.scratch import carry_of
from nexamux.backends.opencl.tiles import TILE_ROWS, blocks_of
from nexamux.backends.ops import Activation, Linear, Op, Projection, Source
from nexamux.backends.program import Program
from nexamux.sizes import divide_up, round_up
from nexamux.weights.tensor import Tensor, TensorType

_INPUT = struct.Struct("<3Q2I")
_PROJECTION = struct.Struct("<5Q4I")
_JOBS = struct.Struct("<6I")

_PARTIAL_BYTES = 4 * LANES * TILE_ROWS  # of a token
_PROJECTIONS_A_LAUNCH = 3
_NO_PROJECTION = _PROJECTION.pack(0, 0, 0, 0, 0, 0, 0, 2**32 - 1, 0)


def linear_launches(binder: Binder, ops: Sequence[Op], index: int) -> Iterator[Launch]:
    op, program = ops[index], binder.plan.program
    assert isinstance(op, Linear)
    if gating := _gating(program, ops, index):
        gate_first = sorted(op.projections, key=lambda p: p.out != gating.gate)
        op = replace(op, projections=tuple(gate_first))
    decoded = replace(op.source, gate=None) if _gating(program, ops, index - 1) else op.source

    # Types group their input differently, so each stages its own.
    for kind in dict.fromkeys(p.matrix.type for p in op.projections):
        same = [p for p in op.projections if p.matrix.type is kind]
        sets = [same[i : i + _PROJECTIONS_A_LAUNCH] for i in range(0, len(same), _PROJECTIONS_A_LAUNCH)]
        if same == narrow_projections(op):
            yield from narrow_launches(binder, ops, index)
        else:
            for projections in sets:
                yield from _decode(binder, kind, decoded, projections, gating.activation if gating else None)
        if not op.source.value.per_output:
            yield from _prefill(binder, kind, op.source, sets)


def _gating(program: Program, ops: Sequence[Op], index: int) -> Source | None:
    """The next op's source, if all that this op makes is its gate and value and nothing else wants them.
    `decode` then applies the gate once, as it writes, and not in every work-group that reads."""
    if not 0 <= index < len(ops) - 1:
        return None
    op, reader = ops[index : index + 2]
    if not (isinstance(op, Linear) and isinstance(reader, Linear) and len(op.projections) == 2):
        return None
    pair, (a, b) = {reader.source.value, reader.source.gate}, op.projections
    whole = all(p.matrix.rows == p.out.width and not p.accumulate for p in (a, b))
    if not whole or a.matrix.type is not b.matrix.type or {a.out, b.out} != pair or narrow_projections(op):
        return None
    later = (buffer.whole for other in ops[index + 2 :] for buffer in other.buffers())
    return reader.source if pair.isdisjoint((program.hidden, program.logits, *later)) else None


def _decode(
    binder: Binder, kind: TensorType, source: Source, projections: list[Projection], gate: Activation | None
) -> Iterator[Launch]:
    """One for batches, and one for a lone token, whose small local memory lets more work-groups run."""
    kernels, per_output = binder.kernels, source.value.per_output
    size = kernels.sizes.decode
    packed, tiles = pack_projections(binder, projections, TILE_ROWS)

    def launch(batch: int, most_groups: int, alone: bool) -> Launch:
        groups, arguments = decode_arguments(kernels, kind, tiles, most_groups, gate, batch, per_output)

        def grid(counts: Counts) -> tuple[int, int]:
            tokens = counts.outputs if per_output else counts.generated
            return groups, divide_up(tokens, batch) if (tokens == 1) == alone else 0

        kernel = kernels.linear(kind, "decode", size)
        return binder.bind(kernel, size, grid, binder.source(source), *packed, *arguments)

    yield launch(1, kernels.sizes.decode_groups, alone=True)
    yield launch(most_batch(kernels, kind), divide_up(kernels.sizes.decode_groups, 2), alone=False)


def most_batch(kernels: Kernels, kind: TensorType, other_local_bytes: int = 0) -> int:
    held = (kernels.local_bytes - other_local_bytes) // (_staged_bytes(kind) + _PARTIAL_BYTES)
    return min(MOST_BATCH, kernels.sizes.decode // TILE_ROWS, held)


def decode_arguments(
    kernels: Kernels,
    kind: TensorType,
    tiles: int,
    most_groups: int,
    gate: Activation | None,
    batch: int,
    per_output: bool,
) -> tuple[int, list[bytes | cl.LocalMemory]]:
    """How many work-groups share the tiles, and the arguments from Jobs on."""
    each = round_up(divide_up(tiles, most_groups), 2 if gate else 1)
    return divide_up(tiles, each), [
        _JOBS.pack(tiles, each, gate is not None, gate.value if gate else 0, batch, per_output),
        cl.LocalMemory(batch * _staged_bytes(kind)),
        cl.LocalMemory(max(batch * _PARTIAL_BYTES, 3 * 4 * kernels.sizes.decode)),
    ]


def _staged_bytes(kind: TensorType) -> int:
    chunk = chunk_columns(kind)
    return input_bytes(kind, chunk) + (SUMMARY_BYTES + 4) * blocks_of(kind).groups(chunk)


def _prefill(
    binder: Binder, kind: TensorType, source: Source, sets: list[list[Projection]]
) -> Iterator[Launch]:
    kernels, layout, size = binder.kernels, binder.plan.scratch, binder.kernels.sizes.prefill
    prepared = pack_input(sets[0][0].matrix, layout.input_words, layout.input_summaries, layout.input_factors)
    prepare = kernels.linear(kind, "prepare", size)
    yield binder.bind(prepare, size, lambda counts: (1, counts.prompt), binder.source(source), prepared)

    def multiply(projections: list[Projection]) -> Launch:
        packed, panels = pack_projections(binder, projections, PANEL_ROWS)
        tokens = size // TILE_ROWS * ITEM_TOKENS
        kernel = kernels.linear(kind, "prefill", size)
        return binder.bind(kernel, size, lambda c: (panels, divide_up(c.prompt, tokens)), prepared, *packed)

    yield from map(multiply, sets)


def pack_input(matrix: Tensor, *offsets: int) -> bytes:
    return _INPUT.pack(
        *offsets, matrix.columns, blocks_of(matrix.type).groups(round_up(matrix.columns, SPAN))
    )


def pack_projections(binder: Binder, projections: list[Projection], job_rows: int) -> tuple[list[bytes], int]:
    """A launch's three projections, and how many jobs they make."""
    *first_jobs, jobs = accumulate((divide_up(p.matrix.rows, job_rows) for p in projections), initial=0)
    packed = [_NO_PROJECTION] * _PROJECTIONS_A_LAUNCH
    for index, p in enumerate(projections):
        packed[index] = _PROJECTION.pack(
            *(binder.address(tensor) for tensor in (p.matrix, p.scale, p.bias)),
            *(binder.offset(buffer) + 4 * p.first_column for buffer in (p.out, carry_of(p))),
            p.matrix.rows,
            p.out.width,
            first_jobs[index],
            p.accumulate,
        )
    return packed, jobs
