"""The ops that architectures are written in. They compute nothing: they record, and fuse as they go."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from nexamux.backends.ops import (
    Activation,
    Attention,
    Buffer,
    Cache,
    LayerNorm,
    Linear,
    Norm,
    Op,
    Projection,
    Rope,
    Select,
    Source,
)
from nexamux.backends.program import Program, Unit
from nexamux.errors import ModelError
from nexamux.models.config import Config
from nexamux.weights.tensor import Tensor, TensorType

Layer = Callable[["Recorder", Buffer], Buffer]

_OUTPUT_ROW_STEP = 64


@dataclass(frozen=True, slots=True)
class Architecture:
    layer: Layer
    interleaved_rope: bool = False
    encoder: bool = False  # each token sees the whole text
    learnt_positions: bool = False  # in place of RoPE


class Recorder:
    """Tensors are named as within a layer: "attn_q" is blk.N.attn_q.weight, with any .bias and .scale."""

    def __init__(self, config: Config, tensors: Mapping[str, Tensor]) -> None:
        self.config = config
        self._unused = dict(tensors)
        self._layer = 0
        self._ops: list[Op] = []

    def rms_norm(self, x: Buffer | Source, name: str) -> Source:
        source = _source(x)
        return replace(source, norm=self._norm(self._in_layer(name), source.value.width))

    def layer_norm(self, x: Buffer, name: str) -> Buffer:
        """In place."""
        self._ops.append(self._layer_norm(x, self._in_layer(name)))
        return x

    def glu(self, gate: Buffer, value: Buffer, activation: Activation = Activation.SILU) -> Source:
        return Source(value, gate, activation)

    def matmul(self, x: Buffer | Source, name: str, width: int) -> Buffer:
        source = _source(x)
        out = Buffer(name, width, source.value.per_output)
        self._project(source, name, out, accumulate=False)
        return out

    def matmuls(self, x: Buffer, widths: Mapping[str, int], stacked: str) -> list[Buffer]:
        """A `matmul` for each name. A file may instead hold all their rows in one matrix, `stacked`."""
        source, stacked = Source(x), self._in_layer(stacked)
        if not (matrix := self.optional(f"{stacked}.weight", sum(widths.values()), x.width)):
            return [self.matmul(source, name, width) for name, width in widths.items()]
        whole, start, parts = self._projection(stacked, matrix, x), 0, []
        for name, width in widths.items():
            parts.append(replace(_rows_of(whole, start, width), out=Buffer(name, width)))
            start += width
        self._ops.append(Linear(source, tuple(parts)))
        return [part.out for part in parts]

    def add_matmul(self, total: Buffer, x: Buffer | Source, name: str) -> Buffer:
        """total + matmul(x), which takes the place of `total`."""
        source = _source(x)
        if source.value.per_output and not total.per_output:
            total = self._select(total)
        self._project(source, name, total, accumulate=True)
        return total

    def attention(self, q: Buffer, k: Buffer, v: Buffer, head_norms: tuple[str, str] | None = None) -> Buffer:
        """RoPE, then attention. `head_norms` name the RMS norms of each q and k head before it."""
        norms: list[Norm] | list[None] = [
            self._norm(self._in_layer(name), self.config.head_size) for name in head_norms or ()
        ] or [None] * 2
        cache = Cache(self._layer, self.config.kv_heads, self.config.head_size)
        out = Buffer("attention", q.width)
        self._ops.append(Attention(q, k, v, out, cache, self._rope, norms[0], norms[1]))
        # Past the last attention no token is seen by another, so only those with outputs go on.
        return self._select(out) if self._layer == self.config.layers - 1 and not self.config.encoder else out

    def embedding(self) -> Tensor:
        return self.table("token_embd.weight")

    def table(self, name: str, least_rows: int = 0) -> Tensor:
        """A matrix whose rows are looked up."""
        rows = self._unused[name].rows if name in self._unused else 0
        return self._take(name, max(rows, least_rows), self.config.hidden)

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self._take(name, *shape) if name in self._unused else None

    def record(self, layer: Layer, embedding: Tensor, rope: Rope, generates: bool) -> Program:
        """Unless it `generates`, it ends at the last norm, and leaves any output matrix out."""
        config, self._rope = self.config, rope
        hidden = Buffer("hidden", config.hidden)
        final = Buffer("final", config.hidden, per_output=True)
        logits = Buffer("logits", embedding.rows, per_output=True)
        units: list[Unit] = []
        for self._layer in range(config.layers):
            self._ops = []
            x = layer(self, hidden)
            if self._layer == config.layers - 1:
                self._ops.append(Select(x, self._norm("output_norm", config.hidden), final))
            units.append(Unit(f"layer {self._layer}", tuple(self._ops)))

        head = self._projection(
            "output", self.optional("output.weight", *embedding.shape) or embedding, logits
        )
        if not generates:
            return self._program(units, hidden, final, rope)
        layer_bytes = max(sum(tensor.nbytes for tensor in unit.tensors()) for unit in units)
        return self._program(units + _output_units(final, head, layer_bytes), hidden, logits, rope)

    def record_encoder(self, layer: Layer, rope: Rope) -> Program:
        """Its result is the hidden row of every token."""
        hidden, self._rope = Buffer("hidden", self.config.hidden), rope
        units: list[Unit] = []
        for index in range(self.config.layers):
            self._layer = index
            self._ops = [] if index else [self._layer_norm(hidden, "token_embd_norm")]
            layer(self, hidden)
            units.append(Unit(f"layer {self._layer}", tuple(self._ops)))
        return replace(self._program(units, hidden, hidden, rope), encoder_context=self.config.context)

    def _program(self, units: list[Unit], hidden: Buffer, result: Buffer, rope: Rope) -> Program:
        if self._unused:
            raise ModelError(f"Its architecture has no use for the tensor {next(iter(self._unused))!r}.")
        config = self.config
        return Program(tuple(units), config.layers, hidden, result)

    def _layer_norm(self, x: Buffer, name: str) -> LayerNorm:
        return LayerNorm(x, self._norm(name, x.width), self._take(f"{name}.bias", x.width))

    def _select(self, x: Buffer) -> Buffer:
        self._ops.append(Select(x, None, out := replace(x, per_output=True)))
        return out

    def _project(self, source: Source, name: str, out: Buffer, accumulate: bool) -> None:
        name = self._in_layer(name)
        matrix = self._take(f"{name}.weight", out.width, source.value.width)
        projection = replace(self._projection(name, matrix, out), accumulate=accumulate)
        last = self._ops[-1] if self._ops else None
        if isinstance(last, Linear) and last.source is source:
            self._ops[-1] = Linear(source, (*last.projections, projection))
        else:
            self._ops.append(Linear(source, (projection,)))

    def _projection(self, name: str, matrix: Tensor, out: Buffer) -> Projection:
        # An I2_S matrix with a .scale as well leaves that tensor unused, and so is refused.
        scale = matrix.trailing_scale() or self.optional(f"{name}.scale", 1)
        return Projection(matrix, out, scale=scale, bias=self.optional(f"{name}.bias", matrix.rows))

    def _norm(self, name: str, width: int) -> Norm:
        return Norm(self._take(f"{name}.weight", width), self.config.eps)

    def _in_layer(self, name: str) -> str:
        return f"blk.{self._layer}.{name}"

    def _take(self, name: str, *shape: int) -> Tensor:
        tensor = self._unused.pop(name, None)
        if tensor is None:
            raise ModelError(f"The tensor {name} is missing.")
        if tensor.shape != shape:
            raise ModelError(f"{name} has the shape {tensor.shape}, but the metadata calls for {shape}.")
        if len(shape) == 1 and tensor.type is not TensorType.F32:
            raise ModelError(f"{name} is {tensor.type.name}, but vectors must be F32.")
        return tensor


def _source(x: Buffer | Source) -> Source:
    return Source(x) if isinstance(x, Buffer) else x


def _rows_of(whole: Projection, start: int, rows: int) -> Projection:
    bias = whole.bias and replace(whole.bias, shape=(rows,), offset=whole.bias.offset + 4 * start)
    return replace(whole, matrix=whole.matrix.row_range(start, start + rows), bias=bias)


def _output_units(final: Buffer, head: Projection, most_bytes: int) -> list[Unit]:
    """Ranges no larger than a layer, so that the output matrix never decides the smallest budget."""
    step = max(1, most_bytes // head.matrix.row_bytes // _OUTPUT_ROW_STEP) * _OUTPUT_ROW_STEP
    units = []
    for start in range(0, head.matrix.rows, step):
        part = replace(_rows_of(head, start, min(step, head.matrix.rows - start)), first_column=start)
        units.append(Unit(f"output rows from {start}", (Linear(Source(final), (part,)),)))
    return units
