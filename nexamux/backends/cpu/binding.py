"""A program as the C structs that `nx_run_ops` replays, with every address filled in."""

from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any

from nexamux.backends.cpu.kernels import CData, ffi, lib, native_type
from nexamux.backends.cpu.scratch import Scratch, expert_shape, stride
from nexamux.backends.ops import (
    Attention,
    Buffer,
    Convolution,
    DeltaNet,
    Evaluate,
    Experts,
    LayerNorm,
    Linear,
    Norm,
    Op,
    Projection,
    Rotate,
    Select,
    Source,
    Stack,
)
from nexamux.backends.program import Program
from nexamux.weights.tensor import Tensor

Fields = dict[str, Any]


def _copied(source: object, *names: str) -> Fields:
    return {name: getattr(source, name) for name in names}


class Binding:
    def __init__(self, program: Program, weights: CData, scratch: Scratch, scratch_start: CData) -> None:
        self._program = program
        self._weights = weights
        self._scratch = scratch
        self._scratch_start = scratch_start
        units = [[fields for op in unit.ops for fields in self._op(op)] for unit in program.units]
        self.ops = ffi.new("nx_op[]", [fields for unit in units for fields in unit])
        self.first_op = [0, *accumulate(map(len, units))]
        self.experts_op = {  # by layer; the op before it routes, and the one after it mixes
            layer: self.first_op[layer] + index
            for layer, unit in enumerate(units)
            for index, fields in enumerate(unit)
            if fields["kind"] == lib.NX_EXPERTS
        }

    def _op(self, op: Op) -> Iterator[Fields]:
        match op:
            case Linear():
                yield from ({"kind": lib.NX_LINEAR, "linear": fields} for fields in self._linears(op))
            case Attention():
                yield {"kind": lib.NX_ATTENTION, "attention": self._attention(op)}
            case Convolution():
                yield {"kind": lib.NX_CONVOLUTION, "convolution": self._convolution(op)}
            case DeltaNet():
                yield {"kind": lib.NX_DELTA_NET, "delta_net": self._delta_net(op)}
            case Experts():
                fields = self._experts(op)
                yield from (
                    {"kind": kind, "experts": fields} for kind in (lib.NX_ROUTE, lib.NX_EXPERTS, lib.NX_MIX)
                )
            case Select():
                yield {"kind": lib.NX_SELECT, "select": self._rows(Source(op.value, norm=op.norm), op.out)}
            case Evaluate():
                fields = self._rows(op.source, op.out) | _copied(op, "accumulate", "factor", "cap")
                fields["row_gate"] = self._buffer(op.row_gate)
                yield {"kind": lib.NX_EVALUATE, "evaluate": fields}
            case Rotate():
                fields = {"signs": ffi.from_buffer("float[]", op.rotation.signs), "block": op.rotation.block}
                yield {"kind": lib.NX_ROTATE, "rotate": self._rows(op.source, op.out) | fields}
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
            **self._buffers(op, "q", "k", "v", "out"),
            **_copied(op, "heads", "gated", "growth", "growth_period"),
            **_copied(op.cache, "head_size", "window"),
            "per_output": op.q.per_output,
            "kv_heads": op.cache.heads,
            "q_norm": self._norm(op.q_norm),
            "k_norm": self._norm(op.k_norm),
            "norms_values": op.v_eps is not None,
            "v_eps": op.v_eps or 0,
            "scale": op.score_scale,
            "first_pair": program.first_pairs[op.rope],
            "rope_pairs": len(op.rope.frequencies),
            "rope_interleaved": op.rope.interleaved,
            "causal": not program.encoder_context,
            "kv_type": getattr(lib, f"NX_KV_{program.kv_type.upper()}"),
            "kv_offset": program.offsets[op.cache],
        }

    def _convolution(self, op: Convolution) -> Fields:
        return {
            "source": self._source(op.source),
            "weights": self._tensor(op.weights),
            "taps": op.weights.columns,
            "silu": op.silu,
            "out": self._buffer(op.out),
            "state_offset": self._program.offsets[op],
        }

    def _delta_net(self, op: DeltaNet) -> Fields:
        return {
            **self._buffers(op, "qkv", "alpha", "beta", "gate", "out"),
            **_copied(op, "heads", "key_heads", "head_size", "grouped"),
            "rates": self._tensor(op.rates),
            "alpha_bias": self._tensor(op.alpha_bias),
            "norm": self._norm(op.norm),
            "state_offset": self._program.offsets[op],
        }

    def _experts(self, op: Experts) -> Fields:
        def stack(matrices: Stack) -> Fields:
            return {"first": self._tensor(matrices.first), "stride": matrices.stride_bytes}

        return self._rows(op.source, op.out) | {
            "shape": expert_shape(op),
            "logits": self._buffer(op.logits),
            "gate": stack(op.gate),
            "up": stack(op.up),
            "down": stack(op.down),
            "scales": self._tensor(op.scales),
            "activation": op.activation.value,
            "accumulate": op.accumulate,
        }

    def _rows(self, source: Source, out: Buffer) -> Fields:
        return {
            "source": self._source(source),
            "per_output": source.value.per_output,
            "out": self._buffer(out),
        }

    def _source(self, source: Source) -> Fields:
        return {
            "value": self._buffer(source.value),
            "gate": self._buffer(source.gate),
            "activation": source.activation.value,
            "norm": self._norm(source.norm),
            "width": source.value.width,
        }

    def _norm(self, norm: Norm | None) -> Fields:
        return {"weight": self._tensor(norm.weight), "eps": norm.eps} if norm else {}

    def _buffers(self, op: Op, *names: str) -> Fields:
        return {name: self._buffer(getattr(op, name)) for name in names}

    def _buffer(self, buffer: Buffer | None, first_column: int = 0) -> Fields:
        if not buffer:
            return {}
        start = ffi.cast("float *", self._scratch_start + self._scratch.buffers[buffer.whole])
        return {"data": start + buffer.first_column + first_column, "stride": stride(buffer.whole)}

    def _tensor(self, tensor: Tensor | None) -> CData:
        return self._weights + tensor.offset if tensor else ffi.NULL
