"""An Experts op as launches. The structs here mirror those in pairs.cl and experts.cl."""

import struct
from collections.abc import Iterator
from dataclasses import replace

from nexamux.backends.opencl.binder import UINT, ULONG, Binder, Counts, Launch
from nexamux.backends.opencl.expert_layout import Prepared, Work
from nexamux.backends.opencl.geometry import MOST_OUTPUTS, PANEL_ROWS
from nexamux.backends.opencl.kernels import ROUTING
from nexamux.backends.opencl.linear_launches import (
    decode_arguments,
    most_batch,
    pack_input,
    pack_projections,
)
from nexamux.backends.opencl.tiles import TILE_ROWS
from nexamux.backends.ops import Activation, Experts, Projection, Source
from nexamux.sizes import divide_up

_ROUTING = struct.Struct("<3Q2I")
_STACK = struct.Struct("<QI4x")

_LIST_BYTES = 4 * MOST_OUTPUTS + 16  # of local memory, in `decode_experts`
# A batch chooses more experts than a token does, so each needs fewer work-groups to fill the device.
_BATCH_SPREAD = 4


def expert_launches(binder: Binder, op: Experts) -> Iterator[Launch]:
    return _Launcher(binder, op).launches()


class _Launcher:
    def __init__(self, binder: Binder, op: Experts) -> None:
        self._binder, self._op, self._work = binder, op, Work(op)
        self._per_output = op.source.value.per_output
        plan, work = binder.plan, self._work
        self._first_expert = replace(binder, unit=plan.program.expert_units(binder.unit).start)
        self._stride = plan.experts.pages_each[binder.unit] * plan.budget.page_bytes
        offsets = map(binder.offset, (work.chosen, work.weights, work.wanted))
        self._routing = _ROUTING.pack(*offsets, op.count, op.used)

    def launches(self) -> Iterator[Launch]:
        op, work = self._op, self._work
        widening = [Projection(op.gate.first, work.gates), Projection(op.up.first, work.ups)]
        down = [Projection(op.down.first, work.results)]
        matrices = [
            *self._decode(op.source, op.used, widening, op.activation),
            *self._decode(Source(work.ups), 1, down, None),
        ]
        yield self._choose()
        if not self._per_output:
            yield self._prepare(op.source, work.source, widening, by_pairs=False)
            matrices += [
                self._prefill(work.source, op.used, widening),
                self._prepare(Source(work.ups, work.gates, op.activation), work.gated, down, by_pairs=True),
                self._prefill(work.gated, 1, down),
            ]
        yield from (launch._replace(of_experts=True) for launch in matrices)
        yield self._mix()

    def _choose(self) -> Launch:
        binder, op, per_output = self._binder, self._op, self._per_output
        return binder.bind(
            binder.kernels.of(ROUTING, "choose_experts", binder.kernels.group_size),
            binder.kernels.group_size,
            lambda counts: (1, routed_rows(counts, per_output)),
            self._routing,
            *map(ULONG.pack, (binder.offset(op.logits), binder.address(op.scales))),
        )

    def _mix(self) -> Launch:
        binder, op, per_output = self._binder, self._op, self._per_output
        size = binder.kernels.group_size
        return binder.bind(
            binder.kernels.of(ROUTING, "mix_experts", size),
            size,
            lambda counts: (divide_up(op.out.width, size), routed_rows(counts, per_output)),
            self._routing,
            *(ULONG.pack(binder.offset(buffer)) for buffer in (self._work.results, op.out)),
            *map(UINT.pack, (op.out.width, op.accumulate)),
        )

    def _decode(
        self, source: Source, pairs_a_row: int, projections: list[Projection], gate: Activation | None
    ) -> Iterator[Launch]:
        """One for a lone token, and one for batches."""
        binder, op, per_output = self._binder, self._op, self._per_output
        kernels, kind = binder.kernels, projections[0].matrix.type
        packed, tiles = pack_projections(self._first_expert, projections, TILE_ROWS)

        def launch(batch: int, spread: int, alone: bool) -> Launch:
            most_groups = divide_up(kernels.sizes.decode_groups, op.used * spread)
            groups, arguments = decode_arguments(kernels, kind, tiles, most_groups, gate, batch, per_output)

            def grid(counts: Counts) -> tuple[int, int]:
                tokens = counts.outputs if per_output else counts.generated
                return groups, (op.used if tokens == 1 else 0) if alone else (op.count if tokens > 1 else 0)

            return binder.bind(
                kernels.experts(kind, "decode_experts", kernels.sizes.decode),
                kernels.sizes.decode,
                grid,
                self._routing,
                _STACK.pack(self._stride, pairs_a_row),
                binder.source(source),
                *packed[:2],
                *arguments,
            )

        yield launch(1, 1, alone=True)
        yield launch(most_batch(kernels, kind, _LIST_BYTES), _BATCH_SPREAD, alone=False)

    def _prepare(self, source: Source, to: Prepared, projections: list[Projection], by_pairs: bool) -> Launch:
        binder, each = self._binder, self._op.used if by_pairs else 1
        matrix, size = projections[0].matrix, binder.kernels.sizes.prefill
        return binder.bind(
            binder.kernels.experts(matrix.type, "prepare_experts", size),
            size,
            lambda counts: (1, counts.prompt * each),
            self._routing,
            binder.source(source),
            pack_input(matrix, *map(binder.offset, to)),
            UINT.pack(by_pairs),
        )

    def _prefill(self, prepared: Prepared, pairs_a_row: int, projections: list[Projection]) -> Launch:
        binder, count = self._binder, self._op.count
        matrix, size = projections[0].matrix, binder.kernels.sizes.prefill
        packed, panels = pack_projections(self._first_expert, projections, PANEL_ROWS)
        return binder.bind(
            binder.kernels.experts(matrix.type, "prefill_experts", size),
            size,
            lambda counts: (panels, count if counts.prompt else 0),
            self._routing,
            _STACK.pack(self._stride, pairs_a_row),
            pack_input(matrix, *map(binder.offset, prepared)),
            *packed[:2],
        )


def routed_rows(counts: Counts, per_output: bool) -> int:
    return counts.outputs if per_output else counts.generated + counts.prompt
