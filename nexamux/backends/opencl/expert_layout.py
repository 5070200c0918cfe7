"""Where experts lie in a program's address space, and what they need of scratch."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from nexamux.backends.activations import SPAN
from nexamux.backends.opencl.budget import Budget
from nexamux.backends.opencl.geometry import MOST_EXPERTS, SUMMARY_BYTES, input_bytes
from nexamux.backends.opencl.tiles import UnitLayout, blocks_of
from nexamux.backends.ops import Buffer, Experts, Linear, Projection
from nexamux.backends.program import Program, Unit
from nexamux.sizes import round_up
from nexamux.weights.tensor import Tensor


class ExpertSpace:
    """Each expert has whole pages, after those of the units. A layer's are evenly spaced."""

    def __init__(self, program: Program, budget: Budget, first_page: int) -> None:
        self._ops = [unit.experts for unit in program.units[: program.layers]]
        self._first_units = [program.expert_units(layer).start for layer in range(program.layers)]
        self.layouts = {layer: _layout(op, 0) for layer, op in enumerate(self._ops) if op}
        sizes = [self.layouts[layer].nbytes if op else 0 for layer, op in enumerate(self._ops)]
        self.pages_each = [budget.pages_for(nbytes) for nbytes in sizes]
        pages = (op.count * each if op else 0 for op, each in zip(self._ops, self.pages_each, strict=True))
        self.first_pages = list(accumulate(pages, initial=first_page))  # of each layer, and the end
        self.charges = tuple(nbytes and budget.expert_charge(nbytes) for nbytes in sizes if self.layouts)

    def layout(self, unit: int) -> UnitLayout:
        layer, expert = self._find(unit)
        op = self._ops[layer]
        assert op
        return _layout(op, expert) if expert else self.layouts[layer]

    def page_count(self, unit: int) -> int:
        return self.pages_each[self._find(unit)[0]]

    def first_page(self, unit: int) -> int:
        layer, expert = self._find(unit)
        return self.first_pages[layer] + expert * self.pages_each[layer]

    def _find(self, unit: int) -> tuple[int, int]:
        layer = bisect_right(self._first_units, unit) - 1
        return layer, unit - self._first_units[layer]


def _layout(op: Experts, expert: int) -> UnitLayout:
    """Its matrices are tiled as a Linear op's are."""
    projections = tuple(Projection(matrix, op.out) for matrix in op.matrices(expert))
    return UnitLayout(Unit("expert", (Linear(op.source, projections),)))


class Prepared(NamedTuple):
    """Input, in prefill.cl."""

    words: Buffer
    summaries: Buffer
    factors: Buffer


class Work:
    """An op's own buffers. All but `source` and `wanted` have a row for each pair; see pairs.cl."""

    def __init__(self, op: Experts) -> None:
        self._op = op
        self.wanted = Buffer("experts wanted", MOST_EXPERTS // 32, per_output=True)  # one row is used
        self.chosen, self.weights = Buffer("experts chosen", 1), Buffer("experts' weights", 1)
        self.gates, self.ups = (Buffer(f"experts' {name}", op.gate.first.rows) for name in ("gates", "ups"))
        self.results = Buffer("experts' results", op.out.width)
        # The source outlasts the others, since a layer's experts may run in several goes.
        self.source, self.gated = (
            Prepared(*(Buffer(f"experts' {name} {part}", 1) for part in Prepared._fields))
            for name in ("source", "gated")
        )

    def row_bytes(self) -> Iterator[tuple[Buffer, int]]:
        """For a token."""
        op = self._op
        yield self.wanted, 4 * self.wanted.width
        for buffer in (self.chosen, self.weights, self.gates, self.ups, self.results):
            yield buffer, op.used * 4 * buffer.width
        yield from zip(self.source, _prepared_bytes(op.gate.first), strict=True)
        yield from zip(self.gated, (op.used * n for n in _prepared_bytes(op.down.first)), strict=True)


def working_rows(program: Program) -> dict[Buffer, int]:
    """Bytes for each token, which all layers share."""
    rows: dict[Buffer, int] = {}
    for op in filter(None, (unit.experts for unit in program.units)):
        for buffer, nbytes in Work(op).row_bytes():
            rows[buffer] = max(rows.get(buffer, 0), nbytes)
    return rows


def _prepared_bytes(matrix: Tensor) -> tuple[int, int, int]:
    blocks, columns = blocks_of(matrix.type), round_up(matrix.columns, SPAN)
    return input_bytes(matrix.type, columns), SUMMARY_BYTES * blocks.groups(columns) * blocks.quantized, 4
