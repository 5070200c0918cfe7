"""The ops that architectures are written in. They compute nothing: they record, and fuse as they go."""

from collections.abc import Mapping
from dataclasses import replace

from nexamux.backends.ops import (
    Activation,
    Attention,
    Buffer,
    Cache,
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
from nexamux.backends.table import Table
from nexamux.errors import ModelError
from nexamux.models.config import Config
from nexamux.models.hadamard import Hadamard
from nexamux.models.inventory import Inventory
from nexamux.models.settings import LARGEST_WIDTH, Settings
from nexamux.weights.tensor import Tensor, TensorType

_MOST_EXPERTS_USED = 16
_MOST_TAPS = 8


class Recorder:
    """Tensors are named as within a layer: "attn_q" is blk.N.attn_q.weight, with any .bias and .scale."""

    def __init__(self, settings: Settings, tensors: Inventory, hadamard: Hadamard, config: Config) -> None:
        self.settings, self.tensors, self.hadamard = settings, tensors, hadamard
        self.caches: dict[bool, Cache] = {}  # the latest of a local layer, and of a global one
        self.last_writer = config.layers - 1  # the last layer that keeps something for other tokens to see
        self.begin_layer(config)

    def begin_layer(self, config: Config) -> None:
        self.config = config
        self.ops: list[Op] = []
        self._last_rotated: tuple[Source, Source] | None = None

    def in_layer(self, name: str, suffix: str = ".weight") -> str:
        return f"blk.{self.config.layer}.{name}{suffix}"

    def has(self, name: str) -> bool:
        return self.in_layer(name) in self.tensors

    def table(self, name: str, columns: int, least_rows: int = 0) -> Table:
        matrix = self.tensors.take(name, max(self.tensors.rows(name), least_rows), columns)
        return Table(name, matrix.type, matrix.shape, matrix.offset, self.hadamard.of_rows(matrix))

    def norm(self, full_name: str, width: int) -> Norm:
        return Norm(self.tensors.floats(full_name, width), self.config.eps)

    def rms_norm(self, x: Buffer | Source, name: str, suffix: str = ".weight") -> Source:
        source = _source(x)
        return replace(source, norm=self.norm(self.in_layer(name, suffix), source.value.width))

    def layer_norm(self, x: Buffer, name: str, in_layer: bool = True) -> Buffer:
        """In place."""
        name = self.in_layer(name, "") if in_layer else name
        self.ops.append(
            LayerNorm(x, self.norm(f"{name}.weight", x.width), self.tensors.floats(f"{name}.bias", x.width))
        )
        return x

    def glu(self, gate: Buffer, value: Buffer, activation: Activation = Activation.SILU) -> Source:
        return Source(self._like(value, gate), self._like(gate, value), activation)

    def evaluate(self, x: Buffer | Source, factor: float = 1.0) -> Buffer:
        """x * factor, which takes the place of its value."""
        source = _source(x)
        self.ops.append(Evaluate(source, source.value, factor=factor))
        return source.value

    def add(self, total: Buffer, x: Source, factor: float = 1.0, gate: Buffer | None = None) -> Buffer:
        """(total + x * sigmoid(gate)) * factor, which takes the place of `total`."""
        total = self._like(total, x.value)
        self.ops.append(Evaluate(x, total, accumulate=True, factor=factor, row_gate=gate))
        return total

    def matmul(self, x: Buffer | Source, name: str, width: int) -> Buffer:
        return self.split_matmul(x, name, {name: width})[0]

    def split_matmul(self, x: Buffer | Source, name: str, widths: Mapping[str, int]) -> list[Buffer]:
        """One matrix, whose rows give a result for each of `widths` in turn."""
        source = _source(x)
        whole, start, parts = self._projection(name, sum(widths.values()), source), 0, []
        for part, width in widths.items():
            parts.append(Buffer(part, width, source.value.per_output))
            self.project(source, replace(rows_of(whole, start, width), out=parts[-1]))
            start += width
        return parts

    def matmuls(self, x: Source, widths: Mapping[str, int], stacked: str) -> list[Buffer]:
        """A `matmul` for each name. A file may instead hold all their rows in one matrix, `stacked`."""
        if self.has(stacked) and not self.has(next(iter(widths))):
            return self.split_matmul(x, stacked, widths)
        return [self.matmul(x, name, width) for name, width in widths.items()]

    def add_matmul(self, total: Buffer, x: Buffer | Source, name: str) -> Buffer:
        """total + matmul(x), which takes the place of `total`."""
        source = _source(x)
        total = self._like(total, source.value)
        self.project(source, replace(self._projection(name, total.width, source), out=total, accumulate=True))
        return total

    def project(self, source: Source, projection: Projection) -> None:
        source = self.as_read_by(projection.matrix, source)
        last = self.ops[-1] if self.ops else None
        if isinstance(last, Linear) and last.source is source:
            self.ops[-1] = Linear(source, (*last.projections, projection))
        else:
            self.ops.append(Linear(source, (projection,)))

    def projection(self, full_name: str, matrix: Tensor, out: Buffer) -> Projection:
        # An I2_S matrix with a .scale as well leaves that tensor unused, and so is refused.
        scale = matrix.trailing_scale() or self.tensors.optional_floats(f"{full_name}.scale", 1)
        bias = self.tensors.optional_floats(f"{full_name}.bias", matrix.rows)
        return Projection(matrix, out, scale=scale, bias=bias)

    def as_read_by(self, matrix: Tensor, source: Source) -> Source:
        """Rotated, if the matrix is. Those that read one source share the work."""
        if not (rotation := self.hadamard.before(matrix)):
            return source
        if not (self._last_rotated and self._last_rotated[0] is source):
            out = Buffer("rotated", source.value.width, source.value.per_output)
            self.ops.append(Rotate(source, rotation, out))
            self._last_rotated = source, Source(out)
        return self._last_rotated[1]

    def attention(
        self,
        q: Buffer,
        k: Buffer | None,
        v: Buffer | None,
        *,
        head_norms: bool = False,
        norms_values: bool = False,
        scale: float | None = None,
        gated: bool = False,
        growth: tuple[float, int] = (0.0, 1),
    ) -> Buffer:
        """RoPE, then attention. Without k and v, to those of the last layer of its kind that had them."""
        c = self.config
        if not (c.kv_heads and c.heads):
            raise ModelError(f"Its layer {c.layer} has attention, but no heads or no KV heads.")
        if k:
            self.caches[c.local] = Cache(c.layer, c.kv_heads, c.head_size, c.window)
        if not (cache := self.caches.get(c.local)) or cache.heads != c.kv_heads:
            raise ModelError(f"Its layer {c.layer} shares KV, but no earlier layer has any of that shape.")
        q_norm = self.norm(self.in_layer("attn_q_norm"), c.head_size) if head_norms else None
        k_norm = self.norm(self.in_layer("attn_k_norm"), c.head_size) if head_norms and k else None
        out, v_eps = Buffer("attention", c.q_width, q.per_output), c.eps if norms_values and v else None
        self.ops.append(Attention(q, k, v, out, cache, c.rope, q_norm, k_norm, v_eps, scale, gated, *growth))
        return self.wanted(out)

    def convolution(self, x: Buffer | Source, name: str, taps_key: str, silu: bool = False) -> Buffer:
        source, taps = _source(x), self.settings.size(taps_key, least=2, most=_MOST_TAPS)
        out = Buffer("convolved", source.value.width)
        self.ops.append(
            Convolution(source, self.tensors.floats(self.in_layer(name), out.width, taps), out, silu)
        )
        return out

    def delta_net(self, qkv: Buffer, alpha: Buffer, beta: Buffer, gate: Buffer, key_heads: int) -> Buffer:
        heads, size = alpha.width, gate.width // alpha.width
        if size % 32 or size > 256:
            raise ModelError(f"Its delta net's head size is {size}, not a multiple of 32 up to 256.")
        if heads % key_heads:
            raise ModelError(f"Its delta net's {heads} value heads can't share {key_heads} key heads evenly.")
        rates = self.tensors.floats(self.in_layer("ssm_a", ""), heads)
        bias = self.tensors.floats(self.in_layer("ssm_dt", ".bias"), heads)
        norm, out = self.norm(self.in_layer("ssm_norm"), size), Buffer("attention", gate.width)
        grouped = self.hadamard.groups_heads(self.in_layer("ssm_out"))
        self.ops.append(DeltaNet(qkv, alpha, beta, gate, out, rates, bias, norm, key_heads, grouped))
        return self.wanted(out)

    def experts(
        self, x: Source, logits: Buffer, total: Buffer | None = None, activation: Activation = Activation.SILU
    ) -> Buffer:
        """The mix of the experts that `logits` choose. If there is a `total`, it is added to that."""
        count, hidden = logits.width, x.value.width
        used = self.settings.size("expert_used_count", most=min(count, _MOST_EXPERTS_USED))
        width = self.tensors.columns(self.in_layer("ffn_down_exps"))  # which some files have no key for
        if width > LARGEST_WIDTH:
            raise ModelError(f"Its experts are {width} wide; the limit is {LARGEST_WIDTH}.")
        if self.has("ffn_gate_up_exps"):
            both = self._stack("ffn_gate_up_exps", count, 2 * width, hidden)
            gate, up = (replace(both, first=both.first.row_range(at, at + width)) for at in (0, width))
        else:
            gate, up = (self._stack(name, count, width, hidden) for name in ("ffn_gate_exps", "ffn_up_exps"))
        source = self.as_read_by(gate.first, x)
        if up.first.type is not gate.first.type or self.as_read_by(up.first, x) is not source:
            raise ModelError(f"{gate.first.name} and {up.first.name} differ in type or in rotation.")
        down = self._stack("ffn_down_exps", count, hidden, width)
        scales = self.tensors.optional_floats(self.in_layer("ffn_down_exps", ".scale"), count)
        out = total or Buffer("experts", hidden, x.value.per_output)
        self.ops.append(Experts(source, logits, used, gate, up, down, out, activation, scales, bool(total)))
        return out

    def wanted(self, x: Buffer) -> Buffer:
        """Past the last op that keeps something for other tokens, only those with outputs go on."""
        return self._select(x) if self.config.layer == self.last_writer else x

    def _like(self, x: Buffer, other: Buffer) -> Buffer:
        return self._select(x) if other.per_output and not x.per_output else x

    def _select(self, x: Buffer) -> Buffer:
        out = replace(x, per_output=True)
        self.ops.append(Select(x.whole, None, out.whole))
        return out

    def _projection(self, name: str, rows: int, source: Source) -> Projection:
        matrix = self.tensors.take(self.in_layer(name), rows, source.value.width)
        return self.projection(self.in_layer(name, ""), matrix, source.value)

    def _stack(self, name: str, count: int, rows: int, columns: int) -> Stack:
        whole = self.tensors.take(self.in_layer(name), count, rows, columns)
        if whole.type is TensorType.I2_S:
            raise ModelError(f"{whole.name} is I2_S, which is not supported for experts.")
        return Stack(whole.row_range(0, rows), rows * whole.row_bytes)


def _source(x: Buffer | Source) -> Source:
    return Source(x) if isinstance(x, Buffer) else x


def rows_of(whole: Projection, start: int, rows: int) -> Projection:
    bias = whole.bias and replace(whole.bias, shape=(rows,), offset=whole.bias.offset + 4 * start)
    return replace(whole, matrix=whole.matrix.row_range(start, start + rows), bias=bias)
