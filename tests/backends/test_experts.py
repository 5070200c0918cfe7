"""The Experts op on every back end, against float64.

Rows are drawn until none of their values, the gated ones included, lies near a rounding boundary of int8.
"""

import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from benchmarks.families import SHAPES
from nexamux.backends.activations import cpu_decodes_prompts, group_columns
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.ops import Activation
from nexamux.sizes import MIB
from nexamux.weights.tensor import TensorType
from tests.backends.calls import CallCounter
from tests.backends.mixtures import Mixture, Routed
from tests.backends.numerics import EPS, GATES, assert_close, both_kernels, floats, rms
from tests.backends.programs import Part
from tests.backends.test_kernels import int8_steps, odd_width
from tests.model_files import program_without_file

TOLERANCE = 3e-6  # two products, one after the other
STACKED_TYPES = [kind for kind in TensorType if kind is not TensorType.I2_S]


def expected_row(mixture, x, logits, cpu_decode):
    """None if a back end might round it either way."""
    op, near_ties = mixture.op, []

    def product(matrix, kind, values):
        if group_columns(kind) is not None:
            steps = int8_steps(kind, values[None], cpu_decode)[0]
            near_ties.append((np.abs(values / steps % 1 - 0.5) < 3e-4).any())
            values = np.rint(values / steps) * steps
        return matrix @ values

    source = x * mixture.norm / rms(x) if op.source.norm else x
    chosen = np.argsort(-logits, kind="stable")[: op.used]
    weights = np.exp(logits[chosen] - logits.max())
    weights = weights / weights.sum() * (mixture.scales[chosen] if op.scales else 1)
    out = x * op.accumulate
    for expert, weight in zip(chosen, weights, strict=True):
        gate, up = (
            product(mixture.values[name][expert], op.gate.first.type, source) for name in ("gate", "up")
        )
        gated = GATES[op.activation](gate) * up
        out = out + weight * product(mixture.values["down"][expert], op.down.first.type, gated)
    return None if any(near_ties) else out


def clear_rows(mixture, logits, rng, cpu_decode):
    """Inputs with these logits, and their results."""
    inputs, results = [], []
    for row in floats(logits):
        while (
            result := expected_row(
                mixture, x := floats(rng.standard_normal(mixture.width)), row + mixture.bias, cpu_decode
            )
        ) is None:
            pass
        inputs.append(np.concatenate([x, row]))
        results.append(result)
    return np.array(inputs), np.array(results)


def check(device, mixture, logits, rng, generated):
    decodes = generated or mixture.op.source.value.per_output or cpu_decodes_prompts(mixture.op)
    hidden, expected = clear_rows(mixture, logits, rng, decodes and device.backend == "cpu")
    with closing(Routed(device, mixture)) as model:
        assert_close(model.results(hidden, generated), expected, TOLERANCE)
        assert_close(model.results(hidden[:1], generated), expected[:1], TOLERANCE)


def random_inputs(mixture, rng, tokens):
    """The first experts are much the most popular."""
    hidden = rng.standard_normal((tokens, mixture.width + mixture.op.count))
    hidden[:, mixture.width :] -= np.linspace(0, 4, mixture.op.count)
    return hidden


@both_kernels
def test_every_type(device, write, rng, generated):
    """OpenCL's experts add nothing to a type's own code, and PoCL takes seconds to build each. So there it is
    every type only with EVERY_TYPE=1 in the environment."""
    every = device.backend == "cpu" or os.environ.get("EVERY_TYPE")
    for kind in STACKED_TYPES if every else [TensorType.Q8_0]:
        mixture = Mixture(write, rng, kind, odd_width(kind, 150), odd_width(kind, 90), count=3, used=2)
        check(device, mixture, rng.standard_normal((6, 3)), rng, generated)


@both_kernels
def test_a_down_matrix_of_another_type_with_scales_a_norm_and_a_residual(device, write, rng, generated):
    options = {"scaled": True, "eps": EPS, "accumulate": True, "down_kind": TensorType.BF16}
    mixture = Mixture(write, rng, TensorType.Q4_K, width=256, ffn=75, count=6, used=3, **options)
    check(device, mixture, rng.standard_normal((6, 6)), rng, generated)


def test_the_prompts_of_many_experts_in_a_type_that_decodes_in_other_groups(device, write, rng):
    mixture = Mixture(
        write, rng, TensorType.Q4_K, width=256, ffn=75, count=16, used=2, down_kind=TensorType.BF16
    )
    check(device, mixture, rng.standard_normal((6, 16)), rng, generated=False)


@both_kernels
@pytest.mark.parametrize(("width", "ffn"), [(2080, 32), (32, 2080)])
def test_rows_wider_than_a_chunk(device, write, rng, generated, width, ffn):
    mixture = Mixture(write, rng, width=width, ffn=ffn, count=3, used=2, eps=EPS)
    check(device, mixture, rng.standard_normal((3, 3)), rng, generated)


@both_kernels
@pytest.mark.parametrize("activation", [Activation.GELU_TANH, Activation.RELU_SQUARED])
def test_other_activations(device, write, rng, generated, activation):
    check(device, Mixture(write, rng, activation=activation), rng.standard_normal((3, 8)), rng, generated)


@both_kernels
@pytest.mark.parametrize(("count", "used"), [(1, 1), (4, 4), (33, 1), (512, 16)])
def test_the_fewest_and_the_most_experts(device, write, rng, generated, count, used):
    logits = rng.standard_normal((3, count))
    logits[:, -1] += 3
    check(device, Mixture(write, rng, width=32, count=count, used=used), logits, rng, generated)


@both_kernels
def test_ties_go_to_the_lowest_and_extreme_logits_do_not_overflow(device, write, rng, generated):
    logits = [
        [0] * 8,
        [1, 2, 1, 2, 1, 0, 1, 1],
        [0, 0, 0, 5, 5, 5, 5, 5],
        [1e4, -1e4] * 4,
        [-1e30] * 7 + [9e3],
    ]
    check(device, Mixture(write, rng), logits, rng, generated)


@both_kernels
def test_an_expert_of_minus_infinity_is_chosen_last_and_adds_nothing(device, write, rng, generated):
    mixture = Mixture(write, rng, count=4, bias=[-np.inf, 0, -np.inf, 0])
    check(device, mixture, rng.standard_normal((2, 4)), rng, generated)
    with closing(Routed(device, mixture, group=1)) as model:
        model.results(random_inputs(mixture, rng, 2), generated)
        assert model.routed == [2, 2, 0, 2]


@both_kernels
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_a_nan_logit_ranks_highest_and_is_not_lost(device, write, rng, generated, nan):
    mixture = Mixture(write, rng, count=5, used=2, bias=[0, 100, 0, nan, 0])
    with closing(Routed(device, mixture, group=1)) as model:
        assert np.isnan(model.results(random_inputs(mixture, rng, 3), generated)).all()
        assert model.routed == [0, 3, 0, 3, 0]


@both_kernels
def test_a_row_of_nan_spoils_no_other(device, write, rng, generated):
    mixture = Mixture(write, rng)
    hidden = random_inputs(mixture, rng, 4)
    with closing(Routed(device, mixture)) as model:
        clean = model.results(hidden, generated)
        hidden[1] = np.nan
        spoiled = model.results(hidden, generated)
    assert np.isnan(spoiled[1]).all()
    np.testing.assert_array_equal(spoiled[[0, 2, 3]], clean[[0, 2, 3]])


@both_kernels
def test_only_wanted_rows_are_routed_after_a_select(device, write, rng, generated):
    mixture = Mixture(write, rng, per_output=True, accumulate=True)
    check(device, mixture, rng.standard_normal((4, 8)), rng, generated)
    hidden = random_inputs(mixture, rng, 5)
    with closing(Routed(device, mixture, group=2)) as model:
        every = model.results(hidden, generated)
        some = model.step(Part("a", hidden[:2], generated, outputs=1), Part("b", hidden[2:], outputs=2))
        np.testing.assert_array_equal(some, every[[1, 3, 4]])
        assert sum(model.routed) == 3 * mixture.op.used
        assert not len(model.step(Part("c", hidden, outputs=0)))
        assert model.routed == [0] * 8


def test_a_result_depends_on_no_chunk_batch_or_grouping(device, write, rng):
    mixture = Mixture(write, rng, ffn=96, count=12, eps=EPS, accumulate=True)
    hidden = random_inputs(mixture, rng, 100)
    parts = Part("a", hidden[:11], generated=True, outputs=0), Part("b", hidden[11:], outputs=0)
    with closing(Routed(device, mixture)) as model:
        expected = np.concatenate([model.results(hidden[:11], True, 1), model.results(hidden[11:], False, 5)])
        np.testing.assert_array_equal(model.step(*parts), expected)
    chosen = np.argsort(-floats(hidden[:, mixture.width :]))[:, :3]
    for group in (1, 2, 5, 12):
        with closing(Routed(device, mixture, group)) as model:
            np.testing.assert_array_equal(model.step(*parts), expected)
            assert model.routed == np.bincount(chosen.ravel(), minlength=12).tolist()
            np.testing.assert_array_equal(model.results(hidden[:2], True, 1), expected[:2])
    assert np.bincount(chosen[11:].ravel()).max() > 64  # more than a panel of tokens


@pytest.mark.opencl
def test_resident_experts_survive_another_models_turn_and_the_moving_of_pages(open_device, write, rng):
    device = open_device(16 * MIB)  # each model ends part way through one of its buffers
    first, second = Mixture(write, rng, ffn=512, count=37), Mixture(write, rng, ffn=512, count=8)
    hidden = random_inputs(second, rng, 30)
    other = Routed(device, first)
    with closing(Routed(device, second)) as model:
        with closing(other):
            expected = model.results(hidden)
            other.results(random_inputs(first, rng, 1))
            np.testing.assert_array_equal(model.results(hidden), expected)
        device.trim()
        np.testing.assert_array_equal(model.results(hidden), expected)


@pytest.mark.opencl
@pytest.mark.parametrize("count", [4, 64])
def test_opencl_runs_resident_experts_in_a_few_launches_and_with_no_wait(
    open_device, write, rng, monkeypatch, count
):
    mixture, calls = Mixture(write, rng, count=count), CallCounter(monkeypatch)
    hidden = random_inputs(mixture, rng, 9)
    with closing(Routed(open_device(64 * MIB), mixture)) as model:
        model.results(hidden)
        calls.watch(cl, "enqueue_nd_range_kernel", lambda _, kernel, *__: "experts" in kernel.function_name)
        calls.watch(cl, "enqueue_copy")
        for tokens, generated, launches in [(1, True, 4), (9, True, 4), (9, False, 6)]:
            calls.clear()
            model.results(hidden[:tokens], generated)
            assert calls == {"enqueue_nd_range_kernel": launches, "enqueue_copy": 3}  # two in, and one out


@pytest.mark.parametrize("kind", [TensorType.TQ2_0, TensorType.Q4_K], ids=lambda kind: kind.name)
def test_opencl_charges_an_expert_its_pages_and_little_more(kind):
    program = program_without_file(replace(SHAPES["qwen3-moe-3gb"], layers=48), kind)
    unit = program.expert_units(47)[127]
    size, charges = sum(matrix.nbytes for matrix in program.tensors_of(unit)), []
    for budget in (256 * MIB, 1000 * MIB, 2 << 30, 7 << 30, 80 << 30):
        plan = Plan(program, budget)
        charges.append(plan.costs.expert_bytes[47])
        assert plan.runnable and size <= plan.page_count(unit) * plan.budget.page_bytes <= charges[-1]
    assert charges == sorted(charges) and charges[-1] < 1.03 * size
