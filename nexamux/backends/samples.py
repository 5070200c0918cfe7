"""Small programs that use every kind of op between them, for checking one device against another.

None has a residual, so that no op's result can hide behind its input.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nexamux.backends.opencl.features import Feature, features_of, matrices_of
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
    Rope,
    Rotate,
    Rotation,
    Select,
    Source,
    Stack,
)
from nexamux.backends.program import Program, Unit
from nexamux.backends.trials import Stock
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import Tensor

Tensors = Mapping[str, Tensor]

_WIDTH, _HEAD = 256, 64
_WIDE = 5 * _WIDTH  # enough for a few float rows to be a narrow matrix
_TWO_CHUNKS = 17 * _WIDTH  # of any type
_FEW_ROWS = 16
_EXPERTS = 4
_EPS = 1e-6
_TWO_TILES = 140  # tokens, enough for attention to split the context
_AFTER_MATRICES = 0.05  # a value that rounds to another int8 moves a row far less
_WITHOUT_MATRICES = 0.005


class Sample(NamedTuple):
    name: str
    program: Callable[[Tensors], Program]
    shapes: Mapping[str, tuple[int, ...]]  # of its tensors
    negative_floats: tuple[str, ...] = ()  # as `random_weights` takes them
    prompt_tokens: int = 19
    most_error: float = _AFTER_MATRICES  # of a row's size
    stock: Stock | None = None


def samples_for(program: Program, file: ModelFile) -> Iterator[Sample]:
    """One for each set of kernels that is built for it, beyond those of COMMON_SAMPLES."""
    yield from (_OF_FEATURE[feature] for feature in features_of(program))
    if program.kv_type != "f16":
        yield _WINDOW._replace(
            name=f"{program.kv_type} KV",
            program=lambda t: replace(_window(t), kv_type=program.kv_type),
            most_error=_AFTER_MATRICES,
        )
    for sample, matrices in zip((_WEIGHTS, _MIXTURE), matrices_of(program), strict=True):
        for kind, matrix in matrices.items():
            yield sample._replace(name=f"{kind.name} {sample.name}", stock=Stock.of(file, matrix))


def _weights(t: Tensors) -> Program:
    hidden, out = Buffer("hidden", _TWO_CHUNKS), Buffer("out", t["matrix"].rows)
    source = Source(hidden, norm=Norm(t["norm"], _EPS))
    return _program(hidden, Linear(source, (Projection(t["matrix"], out, scale=t["scale"]),)), result=out)


def _layer(t: Tensors) -> Program:
    out = {name: Buffer(name, tensor.rows) for name, tensor in t.items()}
    hidden, mixed = Buffer("hidden", _WIDTH), Buffer("mixed", _WIDTH)
    final, logits = (Buffer(name, _WIDTH, per_output=True) for name in ("final", "logits"))

    def linear(source: Source, *names: str) -> Linear:
        return Linear(source, tuple(Projection(t[name], out[name]) for name in names))

    layer = (
        linear(Source(hidden, norm=Norm(t["first norm"], _EPS)), "q", "k", "v"),
        Attention(out["q"], out["k"], out["v"], mixed, Cache(0, 1, _HEAD), _rope()),
        linear(Source(mixed), "attended"),
        linear(Source(out["attended"], norm=Norm(t["second norm"], _EPS)), "gate", "up"),
        linear(Source(out["up"], out["gate"]), "down"),
        Select(out["down"], Norm(t["last norm"], _EPS), final),
    )
    head = Linear(Source(final), (Projection(t["output"], logits),))
    return Program((Unit("layer", layer), Unit("output", (head,))), 1, hidden, logits)


def _window(t: Tensors) -> Program:
    q, k, out = Buffer("q", 4 * _HEAD), Buffer("k", _HEAD), Buffer("out", 2 * _HEAD)
    hidden, copies = _split(q, k)
    cache, norm = Cache(0, 1, _HEAD, window=50), Norm(t["head norm"], _EPS)
    return _program(
        hidden,
        *copies,
        LayerNorm(k, norm, norm.weight),
        Attention(q, k, k, out, cache, _rope(), norm, norm, _EPS, 0.1, True, growth=0.2, growth_period=9),
        Evaluate(
            Source(out, hidden.columns(0, out.width), Activation.GELU_TANH, Norm(t["norm"], _EPS)), out, cap=2
        ),
        result=out,
    )


def _rotations(t: Tensors) -> Program:
    hidden, turned = Buffer("hidden", _WIDE), Buffer("turned", _WIDE)
    source, out = Source(hidden, norm=Norm(t["norm"], _EPS)), Buffer("out", 2 * _FEW_ROWS)
    packed, narrow = Buffer("packed", _FEW_ROWS), Buffer("narrow", _FEW_ROWS)
    return _program(
        hidden,
        Rotate(source, _rotation(_WIDTH, _WIDE), turned),
        Linear(Source(turned), (Projection(t["packed"], packed),)),
        Linear(source, (Projection(t["narrow"], narrow),)),
        Evaluate(Source(packed), out.columns(0, _FEW_ROWS)),
        Evaluate(Source(narrow), out.columns(_FEW_ROWS, _FEW_ROWS), factor=2 * _WIDE**-0.5),
        result=out,
    )


def _recurrence(t: Tensors) -> Program:
    alpha, beta, gate = Buffer("alpha", 4), Buffer("beta", 4), Buffer("gate", _WIDTH)
    raw, qkv = Buffer("raw", 2 * _WIDTH), Buffer("qkv", 2 * _WIDTH)
    hidden, copies = _split(raw, gate, alpha, beta)
    out, turned = Buffer("out", _WIDTH), Buffer("turned", _WIDTH)
    return _program(
        hidden,
        *copies,
        Convolution(Source(raw), t["filter"], qkv, silu=True),
        DeltaNet(qkv, alpha, beta, gate, out, t["rates"], t["bias"], Norm(t["norm"], _EPS), 2, grouped=True),
        Rotate(Source(out), _rotation(_WIDTH // 2, _WIDTH), turned),
        result=turned,
    )


def _experts(t: Tensors) -> Program:
    value, logits, out = Buffer("value", _WIDTH), Buffer("choices", _EXPERTS), Buffer("out", _WIDTH)
    hidden, copies = _split(value, logits)
    firsts = (t[name].row_range(0, _WIDTH) for name in ("gate", "up", "down"))
    gate, up, down = (Stack(first, first.nbytes) for first in firsts)
    op = Experts(
        Source(value, norm=Norm(t["norm"], _EPS)), logits, 2, gate, up, down, out, scales=t["scales"]
    )
    return _program(hidden, *copies, op, result=out)


def _program(hidden: Buffer, *ops: Op, result: Buffer) -> Program:
    logits = replace(result, per_output=True)
    return Program((Unit("layer", (*ops, Select(result, None, logits))),), 1, hidden, logits)


def _split(*buffers: Buffer) -> tuple[Buffer, list[Op]]:
    """A hidden state, and the ops that fill these buffers from it."""
    hidden, first, copies = Buffer("hidden", sum(buffer.width for buffer in buffers)), 0, list[Op]()
    for buffer in buffers:
        copies.append(Evaluate(Source(hidden.columns(first, buffer.width)), buffer))
        first += buffer.width
    return hidden, copies


def _rope() -> Rope:
    return Rope(1e4 ** -np.linspace(0, 1, _HEAD // 2), interleaved=False)


def _rotation(block: int, width: int) -> Rotation:
    return Rotation(block, np.random.default_rng(0).choice(np.array([-1, 1], np.float32), width))


_LAYER = Sample(
    "a layer",
    _layer,
    {
        **dict.fromkeys(["q", "attended", "gate", "up", "down", "output"], (_WIDTH, _WIDTH)),
        **dict.fromkeys(["k", "v"], (_HEAD, _WIDTH)),
        **dict.fromkeys(["first norm", "second norm", "last norm"], (_WIDTH,)),
    },
    prompt_tokens=_TWO_TILES,
)
_WINDOW = Sample(
    "a window", _window, {"head norm": (_HEAD,), "norm": (2 * _HEAD,)}, (), _TWO_TILES, _WITHOUT_MATRICES
)
COMMON_SAMPLES = (_LAYER, _WINDOW)

_WEIGHTS = Sample(
    "weights", _weights, {"norm": (_TWO_CHUNKS,), "scale": (1,), "matrix": (3 * _FEW_ROWS, _TWO_CHUNKS)}
)
_MIXTURE = Sample(
    "experts",
    _experts,
    {"norm": (_WIDTH,), "scales": (_EXPERTS,)}
    | dict.fromkeys(["gate", "up", "down"], (_EXPERTS * _WIDTH, _WIDTH)),
)
_OF_FEATURE = {
    Feature.ROTATIONS: Sample(
        "a rotation",
        _rotations,
        {"norm": (_WIDE,), "packed": (_FEW_ROWS, _WIDE), "narrow": (_FEW_ROWS, _WIDE)},
        negative_floats=("narrow",),
    ),
    Feature.RECURRENCE: Sample(
        "a delta net",
        _recurrence,
        {"filter": (2 * _WIDTH, 4), "rates": (4,), "bias": (4,), "norm": (_HEAD,)},
        negative_floats=("filter", "rates"),
        most_error=_WITHOUT_MATRICES,
    ),
}
