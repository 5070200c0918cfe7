"""Attention on every back end, against float64. Inputs are kept clear of the stored types' rounding ties."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pytest

from nexamux.backends.ops import Attention, Buffer, Cache, Evaluate, Norm, Rope, Select, Source
from nexamux.backends.program import KV_GROUP_VALUES, KVType, Store
from tests.backends.numerics import EPS, assert_close, both_kernels, floats, rms
from tests.backends.programs import STALE, Part, loaded, program_of

GROWTH_PERIOD = 20


@dataclass(frozen=True)
class Heads:
    size: int
    kv_heads: int
    sharing: int  # query heads for each KV head
    rotated: int
    interleaved: bool = False
    normed: bool = False
    magnitude: float = 1.0
    window: int = 0
    gated: bool = False
    scale: float | None = None
    v_normed: bool = False
    growth: float = 0.0

    def __str__(self):
        rope = "interleaved" if self.interleaved else "neox"
        flags = [name for name in ("normed", "gated", "scale", "v_normed", "growth") if getattr(self, name)]
        shape = f"{self.kv_heads}x{self.sharing}x{self.size}"
        return "-".join(
            [shape, f"{rope}{self.rotated}", *flags, *[f"window{self.window}"] * (self.window > 0)]
        )


@pytest.fixture(params=get_args(KVType))
def attention_case(request, write, rng):
    return lambda heads: AttentionCase(heads, request.param, write, rng)


def kv_steps(x):
    """The q8_0 scale of each value's group."""
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], KV_GROUP_VALUES), axis=-1)
    scales = (largest / 127).astype(np.float16).astype(np.float64)
    return scales.repeat(KV_GROUP_VALUES, axis=-1)[..., : x.shape[-1]]


class AttentionCase:
    """The input is each token's queries, with their gates if any, then its keys, then its values."""

    def __init__(self, heads, kv_type, write, rng):
        self.heads, self.kv_type, self.rng = heads, kv_type, rng
        self.q_weight, self.k_weight = floats(rng.uniform(0.5, 1.5, (2, heads.size)))
        frequencies = 1e4 ** (-np.arange(0, heads.rotated, 2) / max(heads.rotated, 1))
        self.rope = Rope(frequencies, heads.interleaved, heads.magnitude)
        self.file = write(q_norm=self.q_weight, k_norm=self.k_weight)

        width, t = heads.kv_heads * heads.size, self.file.tensors
        q, k, v = (
            Buffer("q", width * heads.sharing * (1 + heads.gated)),
            Buffer("k", width),
            Buffer("v", width),
        )
        self.starts = [q.width, q.width + width]
        hidden, out = Buffer("x", q.width + 2 * width), Buffer("out", width * heads.sharing)
        split = [
            Evaluate(Source(hidden.columns(start, buffer.width)), buffer)
            for start, buffer in zip([0, *self.starts], (q, k, v), strict=True)
        ]
        q_norm, k_norm = (Norm(t[name], EPS) if heads.normed else None for name in ("q_norm", "k_norm"))
        cache = Cache(1, heads.kv_heads, heads.size, heads.window)
        options = q_norm, k_norm, EPS if heads.v_normed else None, heads.scale, heads.gated
        op = Attention(q, k, v, out, cache, self.rope, *options, heads.growth, GROWTH_PERIOD)

        # Other ops, with other heads and another RoPE, fill both stores with what must not be seen.
        def other(layer, window):
            cache, rope = Cache(layer, width // 16, 16, window), Rope(np.ones(3), False)
            return [*split, Attention(v, k, k, Buffer("other", width), cache, rope)]

        ops = [*other(0, heads.window and heads.window + 40), *split, op, *other(2, 0)]
        self.program = replace(program_of(ops, hidden, out, layers=2), kv_type=kv_type)
        self.aliased_program = replace(program_of([*split, replace(op, v=k)], hidden, out), kv_type=kv_type)
        # The same op again, which finds its keys and values stored, and others in the buffers.
        reader = replace(op, k=None, v=None, k_norm=None, v_eps=None)
        ops = [*ops, Evaluate(Source(out), out, factor=0), *split, Evaluate(Source(v), k), reader]
        self.sharing_program = replace(program_of(ops, hidden, out), kv_type=kv_type)
        few_q, few_out = (replace(buffer, per_output=True) for buffer in (q, out))
        ops = [*ops[:-1], Select(q, None, few_q), replace(reader, q=few_q, out=few_out)]
        self.selecting_program = replace(program_of(ops, hidden, few_out), kv_type=kv_type)

    def stored(self, x):
        if self.kv_type == "f16":
            return x.astype(np.float16).astype(np.float64)
        steps = kv_steps(x)
        return np.rint(x / np.where(steps > 0, steps, 1)).clip(-127, 127) * steps

    def inputs(self, tokens):
        """Keys and normed values are moved to where they all but equal what is stored."""
        queries = self.rng.standard_normal((tokens, self.starts[0]))
        keys, values = self.rng.standard_normal((2, tokens, self.heads.kv_heads, self.heads.size))
        for _ in range(3):
            exact_keys, exact_values = self._keys_and_values(keys, values)
            shift = self._rotate(self.stored(exact_keys) - exact_keys, backwards=True)
            keys = keys + (shift * rms(keys) / self.k_weight if self.heads.normed else shift)
            values = values + (self.stored(exact_values) - exact_values) * rms(values) * self.heads.v_normed
        while (near := np.abs(values / kv_steps(values) % 1 - 0.5) < 1e-3).any() and not self.heads.v_normed:
            values[near] *= 0.99
        return floats(np.hstack([queries, keys.reshape(tokens, -1), values.reshape(tokens, -1)]))

    def expected(self, x, causal=True):
        heads, tokens = self.heads, len(x)
        queries, keys, values = (part.reshape(tokens, -1, heads.size) for part in np.hsplit(x, self.starts))
        gates = 1 / (1 + np.exp(-queries[:, 1::2])) if heads.gated else 1
        queries = self._rotate(self._norm(queries[:, :: 1 + heads.gated], self.q_weight))
        keys, values = (
            self.stored(side).repeat(heads.sharing, axis=1).swapaxes(0, 1)
            for side in self._keys_and_values(keys, values)
        )
        scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * (heads.scale or 1 / np.sqrt(heads.size))
        scores *= 1 + heads.growth * np.log1p(np.arange(tokens)[:, None] // GROWTH_PERIOD)
        seen = np.tri(tokens) - np.tri(tokens, k=-(heads.window or tokens)) if causal else 1
        shares = np.exp(scores) * seen
        return ((shares @ values / shares.sum(axis=-1, keepdims=True)).swapaxes(0, 1) * gates).reshape(
            tokens, -1
        )

    def _keys_and_values(self, keys, values):
        return self._rotate(self._norm(keys, self.k_weight)), values / (
            rms(values) if self.heads.v_normed else 1
        )

    def _norm(self, x, weight):
        return x / rms(x) * weight if self.heads.normed else x

    def _rotate(self, x, backwards=False):
        pairs = np.arange(self.heads.rotated // 2)
        first, second = (2 * pairs, 2 * pairs + 1) if self.heads.interleaved else (pairs, pairs + len(pairs))
        turns = self.heads.magnitude * np.exp(1j * np.arange(len(x))[:, None, None] * self.rope.frequencies)
        turned = (x[..., first] + 1j * x[..., second]) * (1 / turns if backwards else turns)
        result = x.copy()
        result[..., first], result[..., second] = turned.real, turned.imag
        return result


SMOL_HEADS = Heads(64, 2, 3, 64, interleaved=True)
WINDOWED_HEADS = Heads(32, 2, 3, 32, normed=True, window=37, gated=True, v_normed=True, growth=0.1)
both_stores = pytest.mark.parametrize(
    ("attention_case", "heads"),
    [("f16", SMOL_HEADS), ("q8_0", WINDOWED_HEADS)],
    ids=["whole", "window"],
    indirect=["attention_case"],
)
halves_only = pytest.mark.parametrize("attention_case", ["f16"], indirect=True)


@both_kernels
@pytest.mark.parametrize(
    ("heads", "tokens"),
    [
        (Heads(16, 1, 1, 16), 1),
        (Heads(16, 3, 7, 8, interleaved=True, normed=True), 33),
        (Heads(32, 1, 2, 32, normed=True), 701),
        (Heads(48, 2, 5, 12), 65),
        (SMOL_HEADS, 131),
        (Heads(80, 1, 6, 20, interleaved=True), 32),
        (Heads(128, 2, 4, 128, normed=True, magnitude=1.138629), 97),
        (Heads(256, 1, 2, 64, normed=True), 259),
    ],
    ids=str,
)
def test_attention(device, attention_case, generated, heads, tokens):
    case = attention_case(heads)
    x = case.inputs(tokens)
    with loaded(device, case.program, case.file) as model:
        assert_close(model.results(x, generated), case.expected(x))


@both_kernels
@pytest.mark.parametrize(
    ("attention_case", "heads", "tokens"),
    [
        ("f16", Heads(256, 2, 3, 64, normed=True, gated=True), 40),
        ("q8_0", Heads(512, 1, 5, 128, normed=True, scale=0.04, v_normed=True), 135),
        ("f16", Heads(400, 1, 1, 16, gated=True, window=50), 131),
        ("f16", Heads(32, 2, 2, 32, growth=0.3), 70),
        ("f16", Heads(16, 1, 3, 16, window=1), 135),
        ("q8_0", Heads(16, 2, 1, 16, window=5, v_normed=True), 270),
        ("q8_0", Heads(48, 1, 2, 16, window=32), 200),
        ("f16", Heads(64, 1, 3, 64, window=129), 420),
        ("f16", Heads(16, 1, 2, 16, window=300), 701),
    ],
    ids=str,
    indirect=["attention_case"],
)
def test_windows_gates_scales_and_large_heads(device, attention_case, generated, heads, tokens):
    case = attention_case(heads)
    x = case.inputs(tokens)
    with loaded(device, case.program, case.file) as model:
        assert_close(model.results(x, generated), case.expected(x))


@pytest.mark.parametrize("heads", [Heads(32, 3, 1, 0), Heads(16, 1, 3, 8, normed=True)], ids=str)
def test_an_encoder_sees_its_whole_run_and_no_other(device, attention_case, heads):
    case = attention_case(heads)
    inputs = [case.inputs(tokens) for tokens in (1, 33, 560, 2)]
    with loaded(device, replace(case.program, encoder_context=600), case.file) as model:
        actual = model.step(*(Part(i, x, outputs=0) for i, x in enumerate(inputs)))
    assert_close(actual, np.concatenate([case.expected(x, causal=False) for x in inputs]))


@both_kernels
@both_stores
def test_attention_does_not_depend_on_chunks(device, attention_case, generated, heads):
    case = attention_case(heads)
    x = case.inputs(170 if heads.window else 140)
    with loaded(device, case.program, case.file) as model:
        alone = model.results(x, generated, chunk=1)
        for chunk in (3, 7, None):
            np.testing.assert_array_equal(model.results(x, generated, chunk), alone)
        if not generated:
            for start in range(0, 135, model.costs.step_tokens):
                model.step(Part("long", x[:135][start : start + model.costs.step_tokens], outputs=0))
            np.testing.assert_array_equal(model.step(Part("long", x[135:140])), alone[135:140])


@both_stores
def test_sequences_in_one_step_do_not_meet(device, attention_case, heads):
    case = attention_case(heads)
    paces = [(1, True), (2, True), (4, False), (1, False)]
    inputs = [case.inputs(35 * pace) for pace, _ in paces]
    with loaded(device, case.program, case.file) as model:
        steps = [
            model.step(
                *(
                    Part(i, inputs[i][n * pace :][:pace], generated)
                    for i, (pace, generated) in enumerate(paces)
                )
            )
            for n in range(35)
        ]
        together = np.split(np.stack(steps), np.cumsum([pace for pace, _ in paces])[:-1], axis=1)
        for x, (_, generated), rows in zip(inputs, paces, together, strict=True):
            np.testing.assert_array_equal(rows.reshape(len(x), -1), model.results(x, generated))


@both_kernels
def test_attention_survives_scores_too_large_to_exponentiate(device, attention_case, rng, generated):
    case = attention_case(Heads(16, 1, 1, 2))
    x = floats(rng.standard_normal((140, 48)) * 100)
    with loaded(device, case.program, case.file) as model:
        actual = model.results(x, generated)
    assert (np.abs(actual) <= 1.001 * np.maximum.accumulate(np.abs(case.stored(x[:, 32:])))).all()
    assert (np.abs(actual).max(axis=1) > 1).all()


@both_kernels
def test_nan_reaches_later_tokens_but_not_the_next_user_of_its_blocks(device, attention_case, generated):
    case = attention_case(SMOL_HEADS)
    x = case.inputs(64)
    with loaded(device, case.program, case.file) as model:
        clean = model.results(x, generated)
        spoiled = x.copy()
        spoiled[5] = np.nan
        actual = model.results(spoiled, generated)
        np.testing.assert_array_equal(actual[:5], clean[:5])
        assert np.isnan(actual[5:]).all()

        model.results(np.full_like(x, np.nan), generated)
        np.testing.assert_array_equal(model.results(x[:37], generated, chunk=3), clean[:37])


@both_kernels
def test_a_value_too_large_to_store_spoils_only_the_tokens_that_see_it(device, attention_case, generated):
    case = attention_case(Heads(48, 1, 2, 12))
    x = case.inputs(9)
    with loaded(device, case.program, case.file) as model:
        clean = model.results(x, generated)
        x[5, -1] = 1e7
        actual = model.results(x, generated)
    np.testing.assert_array_equal(actual[:5], clean[:5])
    assert not np.isfinite(actual[5:]).all(axis=1).any()


@pytest.mark.parametrize(
    "largest", [0, 1e-9, 127 * 1.4 * 2**-24, 6e4], ids=["zero", "lost", "denormal", "huge"]
)
def test_a_lone_token_gets_its_value_back_as_stored(device, attention_case, largest):
    case = attention_case(Heads(48, 1, 1, 12))
    value = floats([[*np.linspace(-largest, largest, 32), *np.linspace(-0.3, 1, 16)]])
    with loaded(device, case.program, case.file) as model:
        np.testing.assert_array_equal(
            model.results(np.hstack([np.zeros((1, 96)), value])), case.stored(value)
        )


@both_kernels
@both_stores
def test_a_later_op_may_attend_to_what_an_earlier_one_stored(device, attention_case, generated, heads):
    case = attention_case(heads)
    x = case.inputs(135)
    with loaded(device, case.sharing_program, case.file) as model:
        assert_close(model.results(x, generated), case.expected(x))


@both_stores
def test_a_later_op_may_attend_for_the_wanted_rows_alone(device, attention_case, heads):
    case = attention_case(heads)
    a, b = case.inputs(170), case.inputs(9)
    with loaded(device, case.selecting_program, case.file) as model:
        every = [model.results(x, generated=True) for x in (a, b)]
        model.step(Part("a", a[:100], outputs=0))
        first = model.step(
            Part("b", b[:2], True, 1), Part("c", b, outputs=0), Part("a", a[100:130], outputs=4)
        )
        second = model.step(Part("a", a[130:], outputs=1), Part("b", b[2:], outputs=2))
    assert_close(every[0], case.expected(a))
    np.testing.assert_array_equal(first, np.vstack([every[1][1], every[0][126:130]]))
    np.testing.assert_array_equal(second, np.vstack([every[0][-1], every[1][-2:]]))


@both_kernels
@halves_only
def test_keys_may_be_the_values_too(device, attention_case, generated):
    case = attention_case(WINDOWED_HEADS)
    queries, keys, _ = np.hsplit(case.inputs(40), case.starts)
    with loaded(device, case.program, case.file) as model:
        expected = model.results(np.hstack([queries, keys, keys]), generated)
    with loaded(device, case.aliased_program, case.file) as model:
        np.testing.assert_array_equal(model.results(np.hstack([queries, keys, -keys]), generated), expected)


@both_kernels
@halves_only
def test_nan_is_forgotten_once_it_leaves_the_window(device, attention_case, generated):
    case = attention_case(WINDOWED_HEADS)
    x = case.inputs(180)
    with loaded(device, case.program, case.file) as model:
        clean = model.results(x, generated)
        x[[5, 120]] = np.nan
        actual = model.results(x, generated)
    spoiled = np.r_[5:42, 120:157]
    assert np.isnan(actual[spoiled]).all()
    np.testing.assert_array_equal(np.delete(actual, spoiled, 0), np.delete(clean, spoiled, 0))


def test_a_window_outlives_a_spill_and_the_reuse_of_the_blocks_behind_it(device, attention_case):
    case = attention_case(WINDOWED_HEADS)
    x = case.inputs(200)
    with loaded(device, case.program, case.file) as model:
        expected = model.results(x)
        for rows in np.split(x[:180], 3):
            model.step(Part("a", rows, outputs=0))
        spilled = model.spill("a")
        assert spilled.blocks[Store.WINDOW][0] is STALE
        model.step(Part("b", np.full_like(x, np.nan), outputs=0))
        model.restore("a", spilled)
        np.testing.assert_array_equal(model.step(Part("a", x[180:])), expected[180:])
