"""Convolution and DeltaNet on every back end, against float64, and the state that they keep."""

from dataclasses import dataclass

import numpy as np
import pytest

from nexamux.backends.ops import (
    Activation,
    Buffer,
    Convolution,
    DeltaNet,
    Evaluate,
    Norm,
    Rotate,
    Rotation,
    Source,
)
from tests.backends.numerics import EPS, GATES, assert_close, both_kernels, floats, rms, rotated
from tests.backends.programs import Part, loaded, program_of

TOLERANCE = 3e-6  # a state gathers the roundings of many tokens
silu = GATES[Activation.SILU]


def convolved(x, weights):
    taps = weights.shape[1]
    padded = np.pad(x, ((taps - 1, 0), (0, 0)))
    return sum(padded[tap : tap + len(x)] * weights[:, tap] for tap in range(taps))


class ConvolutionCase:
    """Two in a row, so that each has to find its own part of the state. The first has a gate."""

    def __init__(self, write, rng, width, taps):
        self.first, self.second = (floats(rng.standard_normal((width, n))) for n in (taps, 3))
        self.file, self.width = write(first=self.first, second=self.second), 2 * width + 1
        hidden, middle, out = Buffer("x", self.width), Buffer("middle", width), Buffer("out", width)
        source = Source(hidden.columns(1, width), hidden.columns(1 + width, width), Activation.IDENTITY)
        ops = [
            Convolution(source, self.file.tensors["first"], middle),
            Convolution(Source(middle), self.file.tensors["second"], out, silu=True),
        ]
        self.program = program_of(ops, hidden, out)

    def expected(self, x):
        value, gate = np.hsplit(x[:, 1:], 2)
        return silu(convolved(convolved(value * gate, self.first), self.second))


@dataclass(frozen=True)
class Shape:
    size: int
    key_heads: int
    heads: int
    grouped: bool = False
    taps: int = 0  # of a Convolution before it
    block: int = 0  # of a Rotate after it

    def __str__(self):
        return (
            f"{self.key_heads}-{self.heads}x{self.size}{'-grouped' * self.grouped}-{self.taps}-{self.block}"
        )


class DeltaCase:
    """The input is each token's qkv, alpha, beta and gate."""

    def __init__(self, write, rng, shape):
        self.shape, heads, size = shape, shape.heads, shape.size
        widths = {
            "raw": (2 * shape.key_heads + heads) * size,
            "alpha": heads,
            "beta": heads,
            "gate": heads * size,
        }
        *self.starts, self.width = np.cumsum([0, *widths.values()]).tolist()
        self.rates, self.bias = floats([-rng.uniform(0.02, 0.6, heads), rng.standard_normal(heads)])
        self.weight = floats(rng.uniform(0.5, 1.5, size))
        self.filter = floats(rng.standard_normal((widths["raw"], shape.taps or 2)))
        self.rotation = Rotation(shape.block, rng.choice(np.float32([-1, 1]), heads * size))
        self.file = write(rates=self.rates, bias=self.bias, norm=self.weight, filter=self.filter)

        t, hidden = self.file.tensors, Buffer("x", self.width)
        qkv, *others = buffers = [Buffer(name, width) for name, width in widths.items()]
        ops = [
            Evaluate(Source(hidden.columns(at, b.width)), b)
            for at, b in zip(self.starts, buffers, strict=True)
        ]
        if shape.taps:
            ops.append(Convolution(Source(qkv), t["filter"], qkv := Buffer("qkv", qkv.width), silu=True))
        out, norm = Buffer("out", heads * size), Norm(t["norm"], EPS)
        ops.append(DeltaNet(qkv, *others, out, t["rates"], t["bias"], norm, shape.key_heads, shape.grouped))
        if shape.block:
            ops.append(Rotate(Source(out), self.rotation, out := Buffer("rotated", out.width)))
        self.program = program_of(ops, hidden, out)

    def expected(self, x):
        shape, tokens = self.shape, len(x)
        qkv, alpha, beta, gate = np.hsplit(x, self.starts[1:])
        qkv = (silu(convolved(qkv, self.filter)) if shape.taps else qkv).reshape(tokens, -1, shape.size)
        q, k, v = np.split(qkv, [shape.key_heads, 2 * shape.key_heads], axis=1)
        q, k = (
            (side / np.sqrt((side**2).sum(-1, keepdims=True) + EPS))[
                :, np.arange(shape.heads) % shape.key_heads
            ]
            for side in (q, k)
        )
        decays, strengths = np.exp(self.rates * np.logaddexp(0, alpha + self.bias)), 1 / (1 + np.exp(-beta))
        state, out = np.zeros((shape.heads, shape.size, shape.size)), np.empty_like(v)
        for t in range(tokens):
            state *= decays[t, :, None, None]
            state += strengths[t, :, None, None] * (v[t, ..., None] - state @ k[t, ..., None]) * k[t, :, None]
            out[t] = (state @ q[t, ..., None])[..., 0] / np.sqrt(shape.size)
        out = out / rms(out) * self.weight * silu(gate.reshape(out.shape))
        if shape.grouped:
            out = out.reshape(tokens, -1, shape.key_heads, shape.size).swapaxes(1, 2)
        out = out.reshape(tokens, -1)
        return rotated(out, self.rotation) if shape.block else out


@pytest.fixture(
    params=[None, Shape(32, 1, 2), Shape(64, 2, 4, True, 4, 128)], ids=["conv", "delta", "bonsai"]
)
def case(request, write, rng):
    return DeltaCase(write, rng, request.param) if request.param else ConvolutionCase(write, rng, 70, 8)


def inputs(case, tokens, rng):
    return floats(rng.standard_normal((tokens, case.width)))


@both_kernels
@pytest.mark.parametrize(("width", "taps"), [(1, 2), (37, 3), (1024, 4), (300, 8)])
def test_convolution(device, write, rng, generated, width, taps):
    case = ConvolutionCase(write, rng, width, taps)
    x = inputs(case, 75, rng)
    with loaded(device, case.program, case.file) as model:
        assert_close(model.results(x, generated), case.expected(x))


@both_kernels
@pytest.mark.parametrize(
    "shape",
    [
        Shape(32, 1, 1),
        Shape(32, 2, 6, grouped=True, taps=2, block=16),
        Shape(64, 3, 18, taps=8),
        Shape(96, 2, 4, grouped=True, block=128),
        Shape(128, 2, 4, grouped=True, taps=4, block=512),
        Shape(256, 1, 2, taps=3),
    ],
    ids=str,
)
def test_delta_net(device, write, rng, generated, shape):
    case = DeltaCase(write, rng, shape)
    x = inputs(case, 35, rng)
    with loaded(device, case.program, case.file) as model:
        assert_close(model.results(x, generated, chunk=21), case.expected(x), TOLERANCE)


def test_delta_net_takes_extreme_gates_and_zeros(device, write, rng):
    case = DeltaCase(write, rng, Shape(32, 1, 2))
    x = inputs(case, 12, rng)
    _, alpha, beta, _ = case.starts
    x[2:10, alpha] = x[3:11, beta + 1] = -200, 200, 25, -25, 90, -90, 12, -12
    x[6, :alpha] = 0
    with loaded(device, case.program, case.file) as model:
        assert_close(model.results(x), case.expected(x), TOLERANCE)


@both_kernels
def test_a_state_does_not_depend_on_chunks(device, case, rng, generated):
    x = inputs(case, 45, rng)
    with loaded(device, case.program, case.file) as model:
        alone = model.results(x, generated, chunk=1)
        for chunk in (2, 7, 19, None):
            np.testing.assert_array_equal(model.results(x, generated, chunk), alone)


def test_sequences_in_one_step_do_not_meet_even_through_nan(device, case, rng):
    paces = [(1, True), (3, True), (1, True), (11, False), (1, False)]
    rows = [inputs(case, 4 * pace, rng) for pace, _ in paces]
    rows[2][1:] = np.nan
    with loaded(device, case.program, case.file) as model:
        steps = [
            model.step(*(Part(i, rows[i][n * pace :][:pace], kind) for i, (pace, kind) in enumerate(paces)))
            for n in range(4)
        ]
        together = np.split(np.stack(steps), np.cumsum([pace for pace, _ in paces])[:-1], axis=1)
        assert np.isnan(together[2][1:]).all() and np.isfinite(together[2][0]).all()
        for x, (_, generated), actual in zip(rows, paces, together, strict=True):
            np.testing.assert_array_equal(actual.reshape(len(x), -1), model.results(x, generated))


@both_kernels
def test_a_new_sequence_ignores_what_its_block_held(device, case, rng, generated):
    x = inputs(case, 9, rng)
    with loaded(device, case.program, case.file) as model:
        expected = model.results(x, generated)
        model.step(Part("a", np.full_like(x, np.nan)))
        model.rewind("a")
        actual = [model.step(Part("a", rows, generated)) for rows in (x[:1], x[1:])]
    np.testing.assert_array_equal(np.concatenate(actual), expected)


@both_kernels
def test_runs_may_start_from_one_state_and_leave_it_as_it_was(device, case, rng, generated):
    """A short run has to carry over what it doesn't replace."""
    start, *endings = (inputs(case, 12, rng) for _ in range(4))
    with loaded(device, case.program, case.file) as model:
        expected = [model.results(np.vstack([start, ending]), generated)[12:] for ending in endings]
        model.step(Part("a", start, generated))
        forks = model.step(*(Part(n, endings[n][:n], generated, forked_from="a") for n in (1, 2)))
        np.testing.assert_array_equal(forks, np.vstack([expected[1][:1], expected[2][:2]]))
        for sequence, n in [("a", 0), (1, 1), (2, 2)]:
            np.testing.assert_array_equal(
                model.step(Part(sequence, endings[n][n:], generated)), expected[n][n:]
            )


def test_a_state_outlives_a_spill_and_its_runner(device, case, rng):
    x = inputs(case, 20, rng)
    with loaded(device, case.program, case.file) as model:
        expected = model.results(x)
        model.step(Part("a", x[:11]))
        spilled = model.spill("a")
    with loaded(device, case.program, case.file, streamed=True) as model:
        model.step(Part("b", np.full_like(x, np.nan)))
        model.restore("a", spilled)
        np.testing.assert_array_equal(model.step(Part("a", x[11:])), expected[11:])
