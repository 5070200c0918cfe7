"""A unit's ops as kernels with their arguments bound. The structs here mirror those in the .cl files."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import pyopencl as cl

from nexamux.backends.device import Step
from nexamux.backends.opencl.budget import ARENA_BUFFERS
from nexamux.backends.opencl.kernels import PREFILL_TOKENS, Kernels
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.opencl.tiles import TILE_ROWS, blocks_of
from nexamux.backends.program import Attention, Buffer, Linear, Norm, Projection, Select
from nexamux.sizes import divide_up
from nexamux.weights.tensor import Tensor, TensorType

_ABSENT = 2**64 - 1
_UINT = struct.Struct("<I")
_ULONG = struct.Struct("<Q")
_NORM = struct.Struct("<Qf4x")
_SOURCE = struct.Struct(f"<2Q{_NORM.size}sI4x")
_INPUT = struct.Struct("<2Q2I")
_PROJECTION = struct.Struct("<4Q4I")
_ATTENTION = struct.Struct(f"<4Q{_NORM.size}s{_NORM.size}sQ7I4x")

_PROJECTIONS_A_LAUNCH = 3
_NO_PROJECTION = _PROJECTION.pack(0, 0, 0, 0, 0, 0, 2**32 - 1, 0)
_PREPARED_AN_ITEM = 4


class Rows(Enum):
    """What a launch's second dimension counts. It is all that differs from one step to the next."""

    TOKENS = auto()
    GENERATED = auto()
    PROMPT_BATCHES = auto()
    OUTPUTS = auto()


def count_rows(step: Step) -> dict[Rows, int]:
    generated = sum(run.count for run in step.runs if run.generated)
    return {
        Rows.TOKENS: len(step.hidden),
        Rows.GENERATED: generated,
        Rows.PROMPT_BATCHES: divide_up(len(step.hidden) - generated, PREFILL_TOKENS),
        Rows.OUTPUTS: sum(run.outputs for run in step.runs),
    }


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: cl.Kernel
    items: int
    rows: Rows


@dataclass(frozen=True, slots=True)
class UnitBinder:
    """Sets every argument but the arena's."""

    kernels: Kernels
    scratch: cl.Buffer
    plan: Plan
    unit: int

    def launches(self) -> Iterator[Launch]:
        for op in self.plan.program.units[self.unit].ops:
            match op:
                case Linear():
                    # Types group their input differently, so each prepares its own.
                    for kind in dict.fromkeys(p.matrix.type for p in op.projections):
                        yield from self._linear(op, kind)
                case Attention():
                    yield from self._attention(op)
                case Select():
                    yield self._select(op)

    def _linear(self, op: Linear, kind: TensorType) -> Iterator[Launch]:
        source, blocks, layout = op.source, blocks_of(kind), self.plan.scratch
        groups = blocks.groups(source.value.width)
        prepared = _INPUT.pack(layout.input_values, layout.input_summaries, source.value.width, groups)
        packed_source = _SOURCE.pack(
            self._offset(source.value),
            self._offset(source.gate),
            self._norm(source.norm),
            source.activation.value,
        )
        work_groups = divide_up(groups * blocks.group_columns, _PREPARED_AN_ITEM * self.kernels.group_size)
        if source.value.per_output:
            all_rows, multipliers = Rows.OUTPUTS, {"decode": Rows.OUTPUTS}
        else:
            all_rows, multipliers = Rows.TOKENS, {"decode": Rows.GENERATED, "prefill": Rows.PROMPT_BATCHES}
        yield self._bind(self.kernels.linear(kind, "prepare"), work_groups, all_rows, packed_source, prepared)

        projections = [p for p in op.projections if p.matrix.type is kind]
        for first in range(0, len(projections), _PROJECTIONS_A_LAUNCH):
            packed, tiles = [_NO_PROJECTION] * _PROJECTIONS_A_LAUNCH, 0
            for index, projection in enumerate(projections[first : first + _PROJECTIONS_A_LAUNCH]):
                packed[index] = self._projection(projection, tiles)
                tiles += divide_up(projection.matrix.rows, TILE_ROWS)
            for name, rows in multipliers.items():
                yield self._bind(self.kernels.linear(kind, name), tiles, rows, prepared, *packed)

    def _projection(self, p: Projection, first_tile: int) -> bytes:
        addresses = (self._address(tensor) for tensor in (p.matrix, p.scale, p.bias))
        out = self._offset(p.out) + 4 * p.first_column
        return _PROJECTION.pack(*addresses, out, p.matrix.rows, p.out.width, first_tile, p.accumulate)

    def _attention(self, op: Attention) -> Iterator[Launch]:
        program = self.plan.program
        heads = op.q.width // program.head_size
        packed = _ATTENTION.pack(
            *(self._offset(buffer) for buffer in (op.q, op.k, op.v, op.out)),
            self._norm(op.q_norm),
            self._norm(op.k_norm),
            self.plan.kv_block_pages * self.plan.budget.page_bytes,
            op.kv_layer,
            program.layers,
            program.kv_heads,
            program.head_size,
            heads,
            len(program.rope.frequencies),
            program.rope.interleaved,
        )
        for name, work_groups in (("store_kv", program.kv_heads), ("attend", heads)):
            yield self._bind(self.kernels.attention(program.kv_type, name), work_groups, Rows.TOKENS, packed)

    def _select(self, op: Select) -> Launch:
        value, out = (_ULONG.pack(self._offset(buffer)) for buffer in (op.value, op.out))
        arguments = (value, out, *map(_UINT.pack, (op.value.width, op.value.per_output)), self._norm(op.norm))
        return self._bind(self.kernels.shared("select_rows"), 1, Rows.OUTPUTS, *arguments)

    def _bind(self, kernel: cl.Kernel, work_groups: int, rows: Rows, *arguments: bytes) -> Launch:
        kernel.set_arg(ARENA_BUFFERS + 1, self.scratch)
        for index, argument in enumerate((_ULONG.pack(self.plan.scratch.weight_table), *arguments)):
            kernel.set_arg(ARENA_BUFFERS + 2 + index, argument)
        return Launch(kernel, work_groups * self.kernels.group_size, rows)

    def _norm(self, norm: Norm | None) -> bytes:
        return _NORM.pack(self._address(norm.weight), norm.eps) if norm else _NORM.pack(_ABSENT, 0)

    def _address(self, tensor: Tensor | None) -> int:
        return self.plan.address(self.unit, tensor) if tensor else _ABSENT

    def _offset(self, buffer: Buffer | None) -> int:
        return self.plan.scratch.buffers[buffer] if buffer else _ABSENT
