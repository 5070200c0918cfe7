"""Evaluate and Rotate on every back end, against float64."""

import numpy as np
import pytest

from nexamux.backends.ops import Activation, Buffer, Evaluate, Norm, Rotate, Rotation, Select, Source
from tests.backends.numerics import EPS, GATES, assert_close, floats, rms, rotated
from tests.backends.programs import Part, loaded, program_of


@pytest.fixture
def norm_of(write, rng):
    """A width → the file, a norm in it, and that norm's weights."""

    def made(width):
        weight = floats(rng.uniform(0.5, 1.5, width))
        file = write(norm=weight)
        return file, Norm(file.tensors["norm"], EPS), weight

    return made


def results(device, ops, hidden, out, file, x):
    """Which neither the batch nor the kind of token may change."""
    with loaded(device, program_of(ops, hidden, out), file) as model:
        actual = model.step(Part("a", x[:1], True), Part("b", x[1:]))
        np.testing.assert_array_equal(model.results(x, generated=True, chunk=1), actual)
    return actual


@pytest.mark.parametrize("width", [1, 37, 2500])
@pytest.mark.parametrize("activation", GATES, ids=lambda activation: activation and activation.name)
def test_evaluate_gates_and_norms_views(device, norm_of, rng, width, activation):
    (file, norm, weight), x = norm_of(width), floats(2 * rng.standard_normal((5, 2 * width + 3)))
    x[0, -1], x[1, -1] = -200, 200  # beyond the range of a float32 exponential
    hidden, out = Buffer("x", x.shape[1]), Buffer("out", width)
    gate = hidden.columns(width + 3, width) if activation else None
    source = Source(hidden.columns(1, width), gate, activation or Activation.SILU, norm)
    gated = x[:, 1 : 1 + width] * GATES[activation](x[:, width + 3 :])
    assert_close(results(device, [Evaluate(source, out)], hidden, out, file, x), gated / rms(gated) * weight)


@pytest.mark.parametrize("width", [5, 3000])
def test_evaluate_works_in_place_and_spares_other_columns(device, norm_of, rng, width):
    (file, norm, weight), x = norm_of(width), floats(rng.standard_normal((4, 2 * width + 7)))
    hidden = Buffer("x", x.shape[1])
    first, second = hidden.columns(3, width), hidden.columns(width + 5, width)
    ops = [
        Evaluate(Source(first, norm=norm), first, factor=-2),
        Evaluate(Source(first), second, accumulate=True, factor=0.75),
        Evaluate(Source(second, norm=norm), second, accumulate=True),
    ]
    expected = x.copy()
    a, b = expected[:, 3:][:, :width], expected[:, width + 5 :][:, :width]
    a *= -2 / rms(a) * weight
    b[:] = (b + a) * 0.75
    b += b / rms(b) * weight
    assert_close(results(device, ops, hidden, hidden, file, x), expected)


def test_evaluate_caps_the_wanted_rows(device, norm_of, rng):
    x = floats(rng.standard_normal((6, 5001)) * np.logspace(-6, 3, 5001))
    hidden, logits = Buffer("x", 5001), Buffer("logits", 5001, per_output=True)
    cap = Evaluate(Source(logits), logits, factor=0.5, cap=30)
    with loaded(
        device, program_of([Select(hidden, None, logits)], hidden, logits, [cap]), norm_of(1)[0]
    ) as model:
        assert_close(model.step(Part("a", x, outputs=2)), 30 * np.tanh(x[4:] / 60))
        x[5, :3] = np.nan, np.inf, -np.inf
        np.testing.assert_allclose(model.step(Part("b", x, outputs=1))[0, :3], [np.nan, 30, -30], 1e-6)


def test_evaluate_weighs_each_row_by_its_gate(device, norm_of, rng):
    x = floats(3 * rng.standard_normal((5, 81)))
    x[:2, 0] = -200, 200
    hidden, gate, out = Buffer("x", 81), Buffer("gate", 1), Buffer("out", 40)
    ops = [
        Evaluate(Source(hidden.columns(0, 1)), gate),
        Evaluate(Source(hidden.columns(1, 40)), out),
        Evaluate(Source(hidden.columns(41, 40)), out, accumulate=True, factor=2, row_gate=gate),
    ]
    expected = 2 * (x[:, 1:41] + x[:, 41:] / (1 + np.exp(-x[:, :1])))
    assert_close(results(device, ops, hidden, out, norm_of(1)[0], x), expected)


@pytest.mark.parametrize(("block", "blocks"), [(16, 1), (32, 37), (128, 3), (512, 3), (1024, 5), (4096, 2)])
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "gated-normed"])
def test_rotate(device, norm_of, rng, block, blocks, plain):
    width = block * blocks
    (file, norm, weight), x = norm_of(width), floats(rng.standard_normal((4, 2 * width + 1)))
    hidden, middle, out = Buffer("x", x.shape[1]), Buffer("middle", width), Buffer("out", width)
    value, gate = hidden.columns(1, width), hidden.columns(1 + width, width)
    first, second = (Rotation(size, rng.choice(np.float32([-1, 1]), width)) for size in (block, 16))
    ops = [
        Rotate(Source(value) if plain else Source(value, gate, norm=norm), first, middle),
        Rotate(Source(middle), second, out),
    ]
    source = x[:, 1 : 1 + width]
    if not plain:
        source = source * GATES[Activation.SILU](x[:, 1 + width :])
        source = source / rms(source) * weight
    assert_close(results(device, ops, hidden, out, file, x), rotated(rotated(source, first), second))


def test_models_that_take_turns_keep_their_own_signs(device, norm_of, rng):
    x, hidden, out = floats(rng.standard_normal((1, 64))), Buffer("x", 64), Buffer("out", 64)
    rotations = [Rotation(32, rng.choice(np.float32([-1, 1]), 64)) for _ in range(2)]
    programs, file = (
        [program_of([Rotate(Source(hidden), r, out)], hidden, out) for r in rotations],
        norm_of(1)[0],
    )
    with loaded(device, programs[0], file) as first, loaded(device, programs[1], file) as second:
        for model, rotation in zip([first, second] * 2, rotations * 2, strict=True):
            assert_close(model.results(x), rotated(x, rotation))


def test_a_rotation_spreads_nan_through_its_own_block_only(device, norm_of):
    x, hidden, out = np.ones((3, 96)), Buffer("x", 96), Buffer("out", 96)
    x[1, 40] = np.nan
    op = Rotate(Source(hidden), Rotation(32, np.ones(96, np.float32)), out)
    spoiled = np.isnan(results(device, [op], hidden, out, norm_of(1)[0], x))
    assert spoiled[1, 32:64].all() and spoiled.sum() == 32
