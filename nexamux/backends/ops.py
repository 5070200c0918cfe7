"""What a back end computes. Ops come already fused, so that a Llama layer is five of them."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nexamux.weights.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Buffer:
    """Float32 scratch, a row for each token of the step. Equal buffers are the same memory."""

    name: str
    width: int
    per_output: bool = False  # a row only for each token whose logits are wanted
    whole_width: int = 0  # of the buffer whose columns these are, if this is a view
    first_column: int = 0

    def columns(self, first: int, width: int) -> Self:
        """A view. Only a Source, a Select's value, and an Evaluate's `out` may be one."""
        return replace(
            self, width=width, whole_width=self.whole.width, first_column=self.first_column + first
        )

    @property
    def whole(self) -> Self:
        return (
            replace(self, width=self.whole_width, whole_width=0, first_column=0) if self.whole_width else self
        )


@dataclass(frozen=True, slots=True)
class Norm:
    """x / sqrt(mean(x²) + eps) * weight, where the weight is F32."""

    weight: Tensor
    eps: float


class Activation(Enum):
    SILU = 0
    RELU_SQUARED = 1
    NORMAL_CDF = 2  # a value that is its own gate gets GELU
    GELU_TANH = 3
    IDENTITY = 4


@dataclass(frozen=True, slots=True)
class Source:
    """norm(activation(gate) * value), computed by the op that reads it."""

    value: Buffer
    gate: Buffer | None = None
    activation: Activation = Activation.SILU
    norm: Norm | None = None

    def tensors(self) -> list[Tensor]:
        return _norm_weights(self.norm)

    def buffers(self) -> list[Buffer]:
        return [self.value, self.gate] if self.gate else [self.value]


@dataclass(frozen=True, slots=True)
class Projection:
    """out[first_column:][:matrix.rows] = matrix @ source * scale + bias, or += with `accumulate`."""

    matrix: Tensor
    out: Buffer
    first_column: int = 0
    scale: Tensor | None = None  # one F32
    bias: Tensor | None = None  # an F32 a row
    accumulate: bool = False


@dataclass(frozen=True, slots=True)
class Linear:
    """Matrices that read one source, quantized as `activations.py` lays down. None writes to it."""

    source: Source
    projections: tuple[Projection, ...]

    def tensors(self) -> list[Tensor]:
        weights = [tensor for p in self.projections for tensor in (p.matrix, p.scale, p.bias) if tensor]
        return self.source.tensors() + weights

    def buffers(self) -> list[Buffer]:
        return [*self.source.buffers(), *(p.out for p in self.projections)]


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns the first 2 * len(frequencies) values of a head, in pairs. There may be none."""

    frequencies: NDArray[np.float64]
    interleaved: bool  # pairs are (2i, 2i + 1), else (i, i + len(frequencies))
    magnitude: float = 1.0


@dataclass(frozen=True, slots=True)
class Cache:
    """The keys and values of one layer. Later layers may attend to them too."""

    layer: int
    heads: int
    head_size: int  # a multiple of 16, at most 512
    window: int = 0  # if not 0, a token sees only this many positions, its own included


@dataclass(frozen=True, slots=True)
class Attention:
    """Norm and rotate each head of q and k, store k and v as the program's `kv_type`, then attend.

    Consecutive query heads share a KV head. q and k may be overwritten, but k may also be v.
    If it stores nothing, q and out may be `per_output`, and are then summed as generated tokens are.
    """

    q: Buffer
    k: Buffer | None  # with neither k nor v, an earlier op has stored this step's
    v: Buffer | None
    out: Buffer
    cache: Cache
    rope: Rope
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_eps: float | None = None  # each head of v is normed with this, and no weight
    scale: float | None = None  # of the scores, in place of 1/sqrt(head size)
    gated: bool = False  # q is [query, gate] for each head, whose output is multiplied by sigmoid(gate)
    # A query's scores are also multiplied by 1 + growth * log(1 + position // growth_period).
    growth: float = 0.0
    growth_period: int = 1

    @property
    def heads(self) -> int:
        return self.out.width // self.cache.head_size

    @property
    def score_scale(self) -> float:
        return self.scale or self.cache.head_size**-0.5

    def tensors(self) -> list[Tensor]:
        return _norm_weights(self.q_norm, self.k_norm)

    def buffers(self) -> list[Buffer]:
        return [buffer for buffer in (self.q, self.k, self.v, self.out) if buffer]


@dataclass(frozen=True, slots=True)
class Convolution:
    """Each column of the source, convolved over its sequence's last tokens. Its state is those inputs."""

    source: Source  # with no norm
    weights: Tensor  # F32 (columns, taps), the oldest token's first; 2 to 8 taps
    out: Buffer
    silu: bool = False  # of the result

    @property
    def state_bytes(self) -> int:
        return 4 * (self.weights.columns - 1) * self.out.width

    def tensors(self) -> list[Tensor]:
        return [self.weights]

    def buffers(self) -> list[Buffer]:
        return [*self.source.buffers(), self.out]


@dataclass(frozen=True, slots=True)
class DeltaNet:
    """The gated delta rule. Its state is a float32 matrix S for each value head h. For each token in turn:

        q, k = x / sqrt(sum(x²) + norm.eps) of key head h % key_heads
        S *= exp(rates[h] * softplus(alpha[h] + alpha_bias[h]))
        S += sigmoid(beta[h]) * outer(v - S @ k, k)
        out = norm(S @ q / sqrt(head_size)) * silu(gate)

    `qkv` may be overwritten.
    """

    qkv: Buffer  # the query heads, the key heads, then the value heads
    alpha: Buffer
    beta: Buffer
    gate: Buffer
    out: Buffer
    rates: Tensor  # F32
    alpha_bias: Tensor  # F32
    norm: Norm  # of one head
    key_heads: int
    grouped: bool = False  # head k + key_heads * r of the output goes to r + k * heads / key_heads

    @property
    def heads(self) -> int:
        return self.alpha.width

    @property
    def head_size(self) -> int:
        """A multiple of 32, at most 256."""
        return self.out.width // self.heads

    @property
    def state_bytes(self) -> int:
        return 4 * self.heads * self.head_size**2

    def tensors(self) -> list[Tensor]:
        return [self.rates, self.alpha_bias, self.norm.weight]

    def buffers(self) -> list[Buffer]:
        return [self.qkv, self.alpha, self.beta, self.gate, self.out]


@dataclass(frozen=True, slots=True)
class Stack:
    """A matrix for each expert, evenly spaced in the file. None is I2_S."""

    first: Tensor
    stride_bytes: int

    def of(self, expert: int) -> Tensor:
        return replace(self.first, offset=self.first.offset + expert * self.stride_bytes)


@dataclass(frozen=True, slots=True)
class Experts:
    """Each row takes the `used` experts with the largest logits, lowest first among equals.

    out = sum(softmax(their logits) * scale * down @ (activation(gate @ source) * (up @ source))), summed in
    the order of the logits whatever the order in which the experts ran. A layer has at most one such op.
    """

    source: Source
    logits: Buffer  # at most 512 wide
    used: int  # at most 16
    gate: Stack
    up: Stack  # of the gate's type
    down: Stack
    out: Buffer  # may be the source's value
    activation: Activation = Activation.SILU
    scales: Tensor | None = None  # an F32 an expert
    accumulate: bool = False

    @property
    def count(self) -> int:
        return self.logits.width

    def matrices(self, expert: int) -> list[Tensor]:
        return [stack.of(expert) for stack in (self.gate, self.up, self.down)]

    def tensors(self) -> list[Tensor]:
        """Without the matrices, which are paged an expert at a time."""
        return self.source.tensors() + ([self.scales] if self.scales else [])

    def buffers(self) -> list[Buffer]:
        return [*self.source.buffers(), self.logits, self.out]


@dataclass(frozen=True, slots=True)
class Select:
    """out[i] = norm(value[step.output_rows[i]]): from here on, only wanted rows are computed.

    A `per_output` value has no other rows, and is only normed.
    """

    value: Buffer
    norm: Norm | None
    out: Buffer

    def tensors(self) -> list[Tensor]:
        return _norm_weights(self.norm)

    def buffers(self) -> list[Buffer]:
        return [self.value, self.out]


@dataclass(frozen=True, slots=True)
class Evaluate:
    """out = source * factor, or (out + source) * factor with `accumulate`. It may work in place."""

    source: Source
    out: Buffer
    accumulate: bool = False
    factor: float = 1.0
    cap: float = 0.0  # if not 0, the result x becomes cap * tanh(x / cap)
    row_gate: Buffer | None = None  # one column wide: the source is first multiplied by its sigmoid

    def tensors(self) -> list[Tensor]:
        return self.source.tensors()

    def buffers(self) -> list[Buffer]:
        return [*self.source.buffers(), self.out, *([self.row_gate] if self.row_gate else [])]


@dataclass(frozen=True, eq=False)
class Rotation:
    """H(signs * x), where H acts on each `block` columns: H[a][b] = (-1)^popcount(a & b) / sqrt(block)."""

    block: int  # a power of two from 16 to 4,096
    signs: NDArray[np.float32]  # 1 or -1 for each column


@dataclass(frozen=True, slots=True)
class Rotate:
    """out = rotation(source). `out` is a buffer of its own."""

    source: Source
    rotation: Rotation
    out: Buffer

    def tensors(self) -> list[Tensor]:
        return self.source.tensors()

    def buffers(self) -> list[Buffer]:
        return [*self.source.buffers(), self.out]


@dataclass(frozen=True, slots=True)
class LayerNorm:
    """value = norm(value - mean(value)) + bias, in place, for every token. The bias is F32."""

    value: Buffer
    norm: Norm
    bias: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.norm.weight, self.bias]

    def buffers(self) -> list[Buffer]:
        return [self.value]


Op = Linear | Attention | Convolution | DeltaNet | Experts | Select | Evaluate | Rotate | LayerNorm


def _norm_weights(*norms: Norm | None) -> list[Tensor]:
    return [norm.weight for norm in norms if norm]
