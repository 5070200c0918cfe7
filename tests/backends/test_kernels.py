"""Linear, LayerNorm and Select on every back end, against float64.

A float32 error of one part in 10^7 can carry a value across a rounding boundary of int8 or float16,
which moves a result far more than the kernel's own error. So inputs are nudged clear of those
boundaries, and the reference rounds to the very same values.
"""

import itertools
from contextlib import contextmanager

import numpy as np
import pytest

from benchmarks.noise import random_matrix_bytes
from nexamux.backends.activations import SPAN, group_columns
from nexamux.backends.ops import (
    Activation,
    Buffer,
    Evaluate,
    LayerNorm,
    Linear,
    Norm,
    Projection,
    Rotate,
    Rotation,
    Select,
    Source,
)
from nexamux.weights.tensor import TensorType
from tests.backends.numerics import (
    EPS,
    GATES,
    TOLERANCE,
    assert_close,
    both_kernels,
    floats,
    picker,
    rms,
    rotated,
)
from tests.backends.programs import Part, loaded, program_of
from tests.model_files import dequantize

every_type = pytest.mark.parametrize("kind", TensorType, ids=lambda kind: kind.name)
# One type for each way of grouping activations that later code shares.
SOME_TYPES = [TensorType.F16, TensorType.Q8_0, TensorType.TQ2_0, TensorType.Q2_0]
some_types = pytest.mark.parametrize("kind", SOME_TYPES, ids=lambda kind: kind.name)


def random_matrix(kind, rows, columns, rng):
    """What to write, and its values."""
    data = random_matrix_bytes(kind, rows, columns, rng)
    return (kind, (rows, columns), data), dequantize(kind, data, rows, columns)


def projection(matrix, out, **options):
    return Projection(matrix, out, **{"scale": matrix.trailing_scale(), **options})


def int8_steps(kind, x, cpu_decode):
    """The scale of each value's group."""
    padded = np.pad(np.abs(x), ((0, 0), (0, -x.shape[1] % SPAN))).reshape(len(x), -1, SPAN)
    groups, steps = group_columns(kind, cpu_decode), np.empty_like(padded)
    steps[..., groups] = padded[..., groups].max(axis=-1, keepdims=True) / 127
    return np.where(steps > 0, steps, 1).reshape(len(x), -1)[:, : x.shape[1]]


def quantized(device, generated, kind, x):
    if group_columns(kind) is None:
        return x
    steps = int8_steps(kind, x, generated and device.backend == "cpu")
    return np.rint(x / steps) * steps


def clear_of_ties(kinds, value, factors=1.0):
    """Nudge `value` until no type would round `value * factors` near a tie."""
    value = floats(value)
    while True:
        near = np.zeros(value.shape, bool)
        for kind, cpu_decode in itertools.product(kinds, (False, True)):
            if group_columns(kind) is not None:
                steps = int8_steps(kind, value * factors, cpu_decode)
                near |= np.abs(value * factors / steps % 1 - 0.5) < 1e-3
        if not near.any():
            return value
        value = floats(np.where(near, value * 0.99, value))


def activations(kinds, tokens, columns, rng, factors=1.0):
    """With outliers, so that neighbouring groups have quite different scales."""
    return clear_of_ties(kinds, rng.standard_t(4, (tokens, columns)), factors)


def matrix_model(device, write, stored):
    _, (rows, columns), _ = stored
    file, x, out = write(matrix=stored), Buffer("x", columns), Buffer("out", rows)
    op = Linear(Source(x), (projection(file.tensors["matrix"], out),))
    return loaded(device, program_of([op], x, out), file)


@contextmanager
def one_matrix(device, write, kind, rows, columns, rng):
    stored, weights = random_matrix(kind, rows, columns, rng)
    with matrix_model(device, write, stored) as model:
        yield model, weights


def odd_width(kind, about):
    """Whole blocks, and an odd number of them."""
    return (about // kind.block_weights | 1) * kind.block_weights


# ---- Linear ----


@every_type
@both_kernels
def test_matrix_product(device, write, rng, kind, generated):
    for rows, about_columns, tokens in [(1, 0, 9), (37, 300, 1), (7, 900, 2), (131, 1400, 13), (18, 6400, 5)]:
        columns = odd_width(kind, about_columns)
        x = activations([kind], tokens, columns, rng)
        with one_matrix(device, write, kind, rows, columns, rng) as (model, weights):
            assert_close(model.results(x, generated), quantized(device, generated, kind, x) @ weights.T)


@every_type
@both_kernels
def test_a_product_does_not_depend_on_its_batch(device, write, rng, kind, generated):
    columns = odd_width(kind, 1100)
    x = rng.standard_normal((21, columns))
    with one_matrix(device, write, kind, 45, columns, rng) as (model, _):
        alone = model.results(x, generated, chunk=1)
        for chunk in (2, 5, None):
            np.testing.assert_array_equal(model.results(x, generated, chunk), alone)


@every_type
def test_a_wide_product_does_not_depend_on_its_bands(device, write, rng, kind):
    """The CPU cuts these rows in two or more bands, at other columns for each number of tokens."""
    columns = odd_width(kind, 6400)
    x = rng.standard_normal((4, columns))
    with one_matrix(device, write, kind, 3, columns, rng) as (model, _):
        alone = model.results(x, True, chunk=1)
        for chunk in (2, 3, 4):
            np.testing.assert_array_equal(model.results(x, True, chunk), alone)


@some_types
def test_a_step_may_hold_both_generated_and_prompt_tokens(device, write, rng, kind):
    x = rng.standard_normal((8, 768))
    with one_matrix(device, write, kind, 45, 768, rng) as (model, _):
        mixed = model.step(
            Part("a", x[:1], True), Part("b", x[1:3], True), Part("c", x[3:7]), Part("d", x[7:])
        )
        np.testing.assert_array_equal(mixed[:3], model.results(x[:3], generated=True))
        np.testing.assert_array_equal(mixed[3:], model.results(x[3:]))


@every_type
@both_kernels
def test_zeros_and_extreme_magnitudes(device, write, rng, kind, generated):
    x = activations([kind], 4, 512, rng) * np.array([[0], [1], [2.0**-60], [2.0**60]])
    x[1, :SPAN] = 0
    with one_matrix(device, write, kind, 33, 512, rng) as (model, weights):
        for actual, expected in zip(
            model.results(x, generated), quantized(device, generated, kind, x) @ weights.T, strict=True
        ):
            assert_close(actual, expected)


# The bytes of a block that hold its codes, where those are not all but the first two.
CODE_BYTES = {
    **dict.fromkeys(["Q4_1", "Q5_1"], np.s_[4:]),
    **dict.fromkeys(["Q4_K", "Q5_K"], np.s_[16:]),
    **dict.fromkeys(["TQ1_0", "PTQ1_0", "TQ2_0"], np.s_[:-2]),
    "I2_S": np.s_[:],
    "IQ4_XS": np.s_[8:],
    "Q2_K": np.s_[16:80],
    "Q3_K": np.s_[:96],
    "Q6_K": np.s_[:192],
}


@pytest.mark.parametrize("kind", [k for k in TensorType if k.block_weights > 1], ids=lambda kind: kind.name)
def test_the_largest_products_overflow_no_16_bit_sum(device, write, rng, kind):
    """All of a row's codes are at one extreme, and all of a token's inputs become 127 or -127."""
    fills, columns = np.array([0, 0x7F, 0x80, 0xFF], np.uint8), 512
    data = np.frombuffer(bytearray(random_matrix_bytes(kind, len(fills), columns, rng)), np.uint8)
    blocks = data[: kind.bytes_for(len(fills) * columns)].reshape(len(fills), -1, kind.block_bytes)
    blocks[..., CODE_BYTES.get(kind.name, np.s_[2:])] = fills[:, None, None]
    weights = dequantize(kind, data, len(fills), columns)
    x = np.repeat([[3.0], [-3.0]], columns, axis=1)
    with matrix_model(device, write, (kind, weights.shape, data.tobytes())) as model:
        for generated, chunk in [(True, 1), (True, 2), (False, 2)]:
            error = np.abs(model.results(x, generated, chunk) - x @ weights.T)
            assert error.max() <= TOLERANCE * (np.abs(x) @ np.abs(weights).T).max()


@every_type
@both_kernels
def test_nan_spoils_its_own_token_only(device, write, rng, kind, generated):
    x = rng.standard_normal((5, 512))
    with one_matrix(device, write, kind, 19, 512, rng) as (model, _):
        clean = model.results(x, generated)
        x[0, 0] = x[2, 301] = x[3, 511] = np.nan
        spoiled = model.results(x, generated)
    assert np.isnan(spoiled[[0, 2, 3]]).all()
    np.testing.assert_array_equal(spoiled[[1, 4]], clean[[1, 4]])


@both_kernels
def test_ties_round_to_even(device, write, generated):
    identity = np.zeros((32, 34), np.uint8)
    identity[:, :2], identity[:, 2:] = np.float16([1]).view(np.uint8), np.eye(32)
    file = write(matrix=(TensorType.Q8_0, (32, 32), identity.tobytes()))
    x, out = Buffer("x", 32), Buffer("out", 32)
    program = program_of([Linear(Source(x), (Projection(file.tensors["matrix"], out),))], x, out)
    values = np.array([[127, *np.arange(-15.5, 15)]])
    with loaded(device, program, file) as model:
        np.testing.assert_array_equal(model.results(values, generated), np.rint(values))


@both_kernels
@pytest.mark.parametrize("normed", [False, True], ids=["plain", "normed"])
@pytest.mark.parametrize(
    ("activation", "kind"), list(zip(GATES, itertools.cycle(SOME_TYPES))), ids=lambda each: each and each.name
)
def test_gates_and_norms(device, write, rng, kind, generated, normed, activation):
    width, tokens = odd_width(kind, 600), 6
    gate = floats(2 * rng.standard_normal((tokens, width)))
    gate[0, :2] = -200, 200  # beyond the range of a float32 exponential
    weight = floats(rng.uniform(0.5, 1.5, width) if normed else np.ones(width))
    value = activations([kind], tokens, width, rng, GATES[activation](gate) * weight)
    source = value * GATES[activation](gate)
    if normed:
        source = source / rms(source) * weight

    stored, weights = random_matrix(kind, 35, width, rng)
    columns = np.arange(2 * width)
    file = write(
        matrix=stored,
        norm=weight,
        value=picker(columns[:width], 2 * width),
        gate=picker(columns[width:], 2 * width),
    )
    t, x, out = file.tensors, Buffer("x", 2 * width), Buffer("out", 35)
    values, gates = Buffer("value", width), Buffer("gate", width)
    norm = Norm(t["norm"], EPS) if normed else None
    ops = [
        Linear(Source(x), (Projection(t["value"], values), Projection(t["gate"], gates))),
        Linear(
            Source(values, gates, activation, norm) if activation else Source(values, norm=norm),
            (projection(t["matrix"], out),),
        ),
    ]
    with loaded(device, program_of(ops, x, out), file) as model:
        actual = model.results(np.hstack([value, gate]), generated)
    for row, expected in zip(actual, quantized(device, generated, kind, source) @ weights.T, strict=True):
        assert_close(row, expected)


@both_kernels
@pytest.mark.parametrize("activation", Activation)
def test_a_nan_gate_is_not_lost(device, write, rng, generated, activation):
    bias = np.zeros(64)
    bias[40] = np.nan
    file = write(gate=np.eye(64), bias=bias, matrix=random_matrix(TensorType.Q8_0, 5, 64, rng)[0])
    t, x, gate, out = file.tensors, Buffer("x", 64), Buffer("gate", 64), Buffer("out", 5)
    ops = [
        Linear(Source(x), (Projection(t["gate"], gate, bias=t["bias"]),)),
        Linear(Source(x, gate, activation), (Projection(t["matrix"], out),)),
    ]
    with loaded(device, program_of(ops, x, out), file) as model:
        assert np.isnan(model.results(rng.standard_normal((2, 64)), generated)).all()


@some_types
@both_kernels
def test_scale_bias_accumulation_and_first_column(device, write, rng, kind, generated):
    x = activations([kind], 11, 256, rng)
    (base, base_weights), (added, weights) = (random_matrix(kind, rows, 256, rng) for rows in (70, 41))
    bias = floats(rng.standard_normal(41))
    file = write(base=base, added=added, scale=np.array([-1.75]), bias=bias)
    t, hidden, out = file.tensors, Buffer("x", 256), Buffer("out", 70)
    ops = [
        Linear(Source(hidden), (Projection(t["base"], out),)),
        Linear(Source(hidden), (Projection(t["added"], out, 3, t["scale"], t["bias"], accumulate=True),)),
        Linear(Source(hidden), (Projection(t["added"].row_range(9, 14), out, 61),)),
    ]
    product = quantized(device, generated, kind, x) @ weights.T
    expected = quantized(device, generated, kind, x) @ base_weights.T
    expected[:, 3:44] += -1.75 * product + bias
    expected[:, 61:66] = product[:, 9:14]
    with loaded(device, program_of(ops, hidden, out), file) as model:
        assert_close(model.results(x, generated), expected)


@some_types
@both_kernels
def test_a_wide_normed_row_is_added_to_the_output(device, write, rng, kind, generated):
    width = odd_width(kind, 4500)
    weight = floats(rng.uniform(0.5, 1.5, width))
    x = activations([kind], 10, width, rng, weight)
    stored, weights = random_matrix(kind, 19, width, rng)
    file = write(norm=weight, matrix=stored, base=picker(np.arange(21), width))
    t, hidden, out = file.tensors, Buffer("x", width), Buffer("out", 21)
    ops = [
        Linear(Source(hidden), (Projection(t["base"], out),)),
        Linear(
            Source(hidden, norm=Norm(t["norm"], EPS)), (Projection(t["matrix"], out, 2, accumulate=True),)
        ),
    ]
    expected = x[:, :21].copy()
    expected[:, 2:] += quantized(device, generated, kind, x / rms(x) * weight) @ weights.T
    with loaded(device, program_of(ops, hidden, out), file) as model:
        assert_close(model.results(x, generated), expected)


@both_kernels
def test_a_gate_leaves_its_value_for_a_later_reader(device, write, rng, generated):
    x = floats(rng.standard_normal((3, 40)))
    file = write(value=picker(np.arange(20), 40), gate=picker(np.arange(20, 40), 40), copy=np.eye(20))
    t, hidden, out = file.tensors, Buffer("x", 40), Buffer("out", 40)
    value, gate = Buffer("value", 20), Buffer("gate", 20)
    ops = [
        Linear(Source(hidden), (Projection(t["gate"], gate), Projection(t["value"], value))),
        Linear(Source(value, gate), (Projection(t["copy"], out),)),
        Linear(Source(value), (Projection(t["copy"], out, 20),)),
    ]
    expected = np.hstack([GATES[Activation.SILU](x[:, 20:]) * x[:, :20], x[:, :20]])
    with loaded(device, program_of(ops, hidden, out), file) as model:
        assert_close(model.results(x, generated), expected)


@both_kernels
@pytest.mark.parametrize("names", ["Q4_K Q6_K Q4_K", "TQ2_0 Q2_0 I2_S F16 TQ1_0 Q1_0", "Q8_0 " * 5])
def test_matrices_that_share_a_source(device, write, rng, generated, names):
    kinds = [TensorType[name] for name in names.split()]
    weight = floats(rng.uniform(0.5, 1.5, 512))
    x = activations(kinds, 10, 512, rng, weight)
    matrices = [random_matrix(kind, 5 + 11 * i, 512, rng) for i, kind in enumerate(kinds)]
    file = write(norm=weight, **{f"m{i}": stored for i, (stored, _) in enumerate(matrices)})
    starts = np.cumsum([0] + [len(weights) for _, weights in matrices]).tolist()
    hidden, out = Buffer("x", 512), Buffer("out", starts[-1])
    projections = (projection(file.tensors[f"m{i}"], out, first_column=starts[i]) for i in range(len(kinds)))
    op = Linear(Source(hidden, norm=Norm(file.tensors["norm"], EPS)), tuple(projections))
    expected = [
        quantized(device, generated, kind, x / rms(x) * weight) @ weights.T
        for (kind, _, _), weights in matrices
    ]
    with loaded(device, program_of([op], hidden, out), file) as model:
        assert_close(model.results(x, generated), np.hstack(expected))


@both_kernels
def test_a_value_that_is_its_own_gate_gets_gelu(device, write, generated):
    x = floats(np.linspace(-7, 7, 5 * 48).reshape(5, 48))
    file, hidden, out = write(copy=np.eye(48)), Buffer("x", 48), Buffer("out", 48)
    op = Linear(Source(hidden, hidden, Activation.NORMAL_CDF), (Projection(file.tensors["copy"], out),))
    with loaded(device, program_of([op], hidden, out), file) as model:
        assert_close(model.results(x, generated), x * GATES[Activation.NORMAL_CDF](x))


@some_types
@both_kernels
@pytest.mark.parametrize("first", [0, 3, 16], ids="from-{}".format)
def test_a_source_may_be_views(device, write, rng, kind, generated, first):
    gate, weight = floats(rng.standard_normal((5, 256))), floats(rng.uniform(0.5, 1.5, 256))
    value = activations([kind], 5, 256, rng, gate * weight)
    margin = np.full((5, first), np.nan)
    stored, weights = random_matrix(kind, 21, 256, rng)
    file, x, out = write(matrix=stored, norm=weight), Buffer("x", 512 + 3 * first), Buffer("out", 21)
    views = x.columns(first, 256), x.columns(256 + 2 * first, 256)
    source = Source(*views, Activation.IDENTITY, Norm(file.tensors["norm"], EPS))
    program = program_of([Linear(source, (Projection(file.tensors["matrix"], out),))], x, out)
    with loaded(device, program, file) as model:
        actual = model.results(np.hstack([margin, value, margin, gate, margin]), generated)
    normed = value * gate / rms(value * gate) * weight
    assert_close(actual, quantized(device, generated, kind, normed) @ weights.T)


@both_kernels
def test_a_gate_leaves_its_value_for_a_later_view(device, write, rng, generated):
    x = floats(rng.standard_normal((3, 32)))
    file = write(value=np.eye(32)[:16], gate=np.eye(32)[16:], copy=np.eye(16), half=np.eye(8))
    t, hidden, out = file.tensors, Buffer("x", 32), Buffer("out", 24)
    value, gate = Buffer("value", 16), Buffer("gate", 16)
    ops = [
        Linear(Source(hidden), (Projection(t["gate"], gate), Projection(t["value"], value))),
        Linear(Source(value, gate, Activation.GELU_TANH), (Projection(t["copy"], out),)),
        Linear(Source(value.columns(8, 8)), (Projection(t["half"], out, 16),)),
    ]
    expected = np.hstack([GATES[Activation.GELU_TANH](x[:, 16:]) * x[:, :16], x[:, 8:16]])
    with loaded(device, program_of(ops, hidden, out), file) as model:
        assert_close(model.results(x, generated), expected)


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("rotates", [False, True], ids=["alone", "after a rotation"])
def test_narrow_matrices(device, write, rng, name, rotates):
    """A router's shape, or that of a delta net's gates, which OpenCL takes a row at a time."""
    x, weight = floats(rng.standard_normal((12, 1312))), floats(rng.uniform(0.5, 1.5, 1312))
    (a, first), (b, second) = (random_matrix(TensorType[name], rows, 1312, rng) for rows in (19, 1))
    file = write(a=a, b=b, norm=weight, pick=picker(np.arange(1300, 1305), 1312))
    t, hidden, turned, out = file.tensors, Buffer("x", 1312), Buffer("turned", 1312), Buffer("out", 25)
    source, outs = Source(hidden, norm=Norm(t["norm"], EPS)), [Buffer("a", 19), Buffer("b", 1)]
    rotation = Rotation(32, rng.choice(np.float32([-1, 1]), 1312))
    ops = [
        Rotate(source, rotation, turned) if rotates else Evaluate(source, turned),
        Linear(Source(turned), (Projection(t["pick"], out, 20),)),
        Linear(source, tuple(Projection(t[buffer.name], buffer) for buffer in outs)),
        Evaluate(Source(outs[0]), out.columns(0, 19)),
        Evaluate(Source(outs[1]), out.columns(19, 1)),
    ]
    normed = x / rms(x) * weight
    picked = (rotated(normed, rotation) if rotates else normed)[:, 1300:1305]
    with loaded(device, program_of(ops, hidden, out), file) as model:
        actual = model.step(Part("a", x[:9], True), Part("b", x[9:]))
        assert_close(actual, np.hstack([normed @ first.T, normed @ second.T, picked]))
        np.testing.assert_array_equal(model.results(x[:9], generated=True, chunk=1), actual[:9])
        np.testing.assert_array_equal(model.results(x[9:]), actual[9:])


# ---- LayerNorm ----


@pytest.mark.parametrize("width", [1, 37, 384, 1000])
def test_layer_norm(device, write, rng, width):
    x = floats(rng.standard_normal((7, width)) + 2)
    weight, bias = floats(rng.uniform(0.5, 1.5, (2, width)))
    file, hidden = write(norm=weight, bias=bias), Buffer("x", width)
    op = LayerNorm(hidden, Norm(file.tensors["norm"], EPS), file.tensors["bias"])
    centred = x - x.mean(axis=1, keepdims=True)
    with loaded(device, program_of([op], hidden, hidden), file) as model:
        assert_close(model.results(x), centred / rms(centred) * weight + bias)


# ---- Select ----


@pytest.mark.parametrize("width", [1, 37, 1000])
def test_select_norms_the_wanted_rows(device, write, rng, width):
    x, weight = floats(rng.standard_normal((16, width))), floats(rng.uniform(0.5, 1.5, width))
    file, hidden, final = write(norm=weight), Buffer("x", width), Buffer("final", width, per_output=True)
    program = program_of([Select(hidden, Norm(file.tensors["norm"], EPS), final)], hidden, final)
    with loaded(device, program, file) as model:
        actual = model.step(Part("a", x[:1], True), Part("b", x[1:6], outputs=0), Part("c", x[6:], outputs=3))
        assert_close(actual, (x / rms(x) * weight)[[0, 13, 14, 15]])
        assert model.step(Part("d", x, outputs=0)).shape == (0, width)


def test_select_takes_a_view(device, write, rng):
    x, weight = floats(rng.standard_normal((6, 50))), floats(rng.uniform(0.5, 1.5, 37))
    file, hidden, final = write(norm=weight), Buffer("x", 50), Buffer("final", 37, per_output=True)
    op = Select(hidden.columns(5, 37), Norm(file.tensors["norm"], EPS), final)
    with loaded(device, program_of([op], hidden, final), file) as model:
        assert_close(model.step(Part("a", x, outputs=2)), x[4:, 5:42] / rms(x[4:, 5:42]) * weight)


@some_types
def test_outputs_are_alike_for_generated_and_prompt_tokens(device, write, rng, kind):
    weight = floats(rng.uniform(0.5, 1.5, 512))
    x = activations([kind], 7, 512, rng, weight)
    stored, weights = random_matrix(kind, 101, 512, rng)
    file, hidden = write(norm=weight, matrix=stored), Buffer("x", 512)
    final, logits = Buffer("final", 512, per_output=True), Buffer("logits", 101, per_output=True)
    ranges = [
        Linear(Source(final), (Projection(file.tensors["matrix"].row_range(start, stop), logits, start),))
        for start, stop in [(0, 64), (64, 101)]
    ]
    program = program_of([Select(hidden, Norm(file.tensors["norm"], EPS), final)], hidden, logits, ranges)
    with loaded(device, program, file) as model:
        actual = model.results(x)
        assert_close(actual, quantized(device, True, kind, x / rms(x) * weight) @ weights.T)
        np.testing.assert_array_equal(model.results(x, generated=True), actual)
        np.testing.assert_array_equal(model.step(Part("a", x, outputs=2)), actual[-2:])


@some_types
def test_a_full_prefill_step(device, write, rng, kind):
    stored, weights = random_matrix(kind, 77, 256, rng)
    file = write(matrix=stored, norm=np.ones(77))
    hidden, out, final = Buffer("x", 256), Buffer("out", 77), Buffer("final", 77, per_output=True)
    ops = [
        Linear(Source(hidden), (Projection(file.tensors["matrix"], out),)),
        Select(out, Norm(file.tensors["norm"], EPS), final),
    ]
    with loaded(device, program_of(ops, hidden, final), file) as model:
        x = activations([kind], model.costs.step_tokens, 256, rng)
        parts = np.array_split(np.arange(len(x)), min(7, model.costs.step_outputs))
        actual = model.step(*(Part(i, x[rows], outputs=1) for i, rows in enumerate(parts)))
    product = (quantized(device, False, kind, x) @ weights.T)[[rows[-1] for rows in parts]]
    assert_close(actual, product / rms(product))
