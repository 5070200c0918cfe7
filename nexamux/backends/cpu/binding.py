"""A program as the C structs that `nx_run_ops` replays, with every address filled in."""

from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any

from nexamux.backends.cpu.kernels import CData, ffi, lib, native_type
from nexamux.backends.cpu.scratch import Scratch, stride
from nexamux.backends.ops import Attention, Buffer, LayerNorm, Linear, Norm, Op, Projection, Select, Source
from nexamux.backends.program import Program
from nexamux.weights.tensor import Tensor

Fields = dict[str, Any]


class Binding:
    def __init__(self, program: Program, weights: CData, scratch: Scratch, scratch_start: CData) -> None:
        self._program = program
        self._weights = weights
        self._scratch = scratch
        self._scratch_start = scratch_start
        units = [[fields for op in unit.ops for fields in self._op(op)] for unit in program.units]
        self.ops = ffi.new("nx_op[]", [fields for unit in units for fields in unit])
        self.first_op = [0, *accumulate(map(len, units))]

    def _op(self, op: Op) -> Iterator[Fields]:
        match op:
            case Linear():
                yield from ({"kind": lib.NX_LINEAR, "linear": fields} for fields in self._linears(op))
            case Attention():
                yield {"kind": lib.NX_ATTENTION, "attention": self._attention(op)}
            case Select():
                source = self._source(Source(op.value, norm=op.norm))
                fields = {"source": source, "per_output": op.value.per_output, "out": self._buffer(op.out)}
                yield {"kind": lib.NX_SELECT, "select": fields}
            case LayerNorm():
                fields = {
                    "source": self._source(Source(op.value, norm=op.norm)),
                    "bias": self._tensor(op.bias),
                }
                yield {"kind": lib.NX_LAYER_NORM, "layer_norm": fields}

    def _linears(self, op: Linear) -> Iterator[Fields]:
        """The input is laid out to suit the weights, so each type needs an op of its own."""
        for matrix_type, group in groupby(op.projections, lambda projection: projection.matrix.type):
            matrices = [self._matrix(projection) for projection in group]
            for start in range(0, len(matrices), lib.NX_MOST_MATRICES):
                batch = matrices[start : start + lib.NX_MOST_MATRICES]
                yield {
                    "source": self._source(op.source),
                    "per_output": op.source.value.per_output,
                    "type": native_type(matrix_type),
                    "row_bytes": matrix_type.bytes_for(op.source.value.width),
                    "matrix_count": len(batch),
                    "matrices": batch,
                }

    def _matrix(self, projection: Projection) -> Fields:
        return {
            "weights": self._tensor(projection.matrix),
            "scale": self._tensor(projection.scale),
            "bias": self._tensor(projection.bias),
            "rows": projection.matrix.rows,
            "out": self._buffer(projection.out, projection.first_column),
            "accumulate": projection.accumulate,
        }

    def _attention(self, op: Attention) -> Fields:
        program = self._program
        return {
            **{name: self._buffer(getattr(op, name)) for name in ("q", "k", "v", "out")},
            "q_norm": self._norm(op.q_norm),
            "k_norm": self._norm(op.k_norm),
            "heads": op.heads,
            "kv_heads": op.cache.heads,
            "head_size": op.cache.head_size,
            "rope_pairs": len(op.rope.frequencies),
            "rope_interleaved": op.rope.interleaved,
            "causal": not program.encoder_context,
            "kv_type": getattr(lib, f"NX_KV_{program.kv_type.upper()}"),
            "kv_offset": program.offsets[op.cache],
        }

    def _source(self, source: Source) -> Fields:
        return {
            "value": self._buffer(source.value),
            "gate": self._buffer(source.gate) if source.gate else {},
            "activation": source.activation.value,
            "norm": self._norm(source.norm),
            "width": source.value.width,
        }

    def _norm(self, norm: Norm | None) -> Fields:
        return {"weight": self._tensor(norm.weight), "eps": norm.eps} if norm else {}

    def _buffer(self, buffer: Buffer, first_column: int = 0) -> Fields:
        start = ffi.cast("float *", self._scratch_start + self._scratch.buffers[buffer])
        return {"data": start + first_column, "stride": stride(buffer)}

    def _tensor(self, tensor: Tensor | None) -> CData:
        return self._weights + tensor.offset if tensor else ffi.NULL
