"""What an OpenCL step launches, waits for and reads back, on whole models."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from nexamux.backends.opencl import kernels
from nexamux.backends.opencl.candidates import MOST_CANDIDATES
from nexamux.backends.opencl.device import OpenCLDevice
from nexamux.backends.ops import Buffer, Select
from nexamux.backends.program import Store
from nexamux.errors import DeviceError
from nexamux.sizes import MIB
from tests.backends.calls import CallCounter
from tests.backends.programs import Part, loaded, program_of
from tests.conftest import opencl_devices
from tests.model_files import ARCHITECTURES

pytestmark = pytest.mark.opencl

HIDDEN = np.random.default_rng(0).standard_normal((140, 256))
VOCABULARY = 2 * 4096 + 5  # so that the last segment has fewer logits than are asked for


@pytest.fixture(scope="module")
def device():
    with closing(OpenCLDevice(opencl_devices()[0], 64 * MIB)) as opened:
        yield opened


def test_ranges_of_layers_add_up_to_the_model(device, tiny):
    program, file = tiny(layers=3)
    parts = [Part("a", HIDDEN[:1], generated=True), Part("b", HIDDEN[1:5], outputs=1)]
    with loaded(device, program, file) as model:
        expected = model.step(*parts)
    for first, stop in [(0, 1), (1, 2), (2, 3)]:
        with loaded(device, program.cut(first, stop), file) as model:
            rows = model.step(*parts)
        parts = [replace(parts[0], hidden=rows[:1]), replace(parts[1], hidden=rows[1:])]
    np.testing.assert_array_equal(rows, expected)


@pytest.mark.parametrize(
    ("arch", "context", "sequences", "tokens", "a_layer"),
    [
        *((arch, 3, 1, 1, 5) for arch in ARCHITECTURES),
        ("qwen3", 130, 1, 1, 6),
        ("qwen3", 130, 1, 8, 6),
        ("qwen3", 3, 11, 1, 5),
    ],
)
def test_a_steady_step_binds_nothing_and_waits_once(
    device, tiny, monkeypatch, arch, context, sequences, tokens, a_layer
):
    program, file = tiny(arch=arch, layers=3)
    parts = [Part(name, HIDDEN[:tokens], generated=True, candidates=40) for name in range(sequences)]
    calls = CallCounter(monkeypatch)
    with loaded(device, program, file) as model:
        for part in parts:
            model.step(Part(part.sequence, HIDDEN[:context], outputs=1))
        calls.watch(cl, "enqueue_nd_range_kernel")
        calls.watch(cl, "enqueue_copy", lambda *_, is_blocking=True, **__: is_blocking)
        for owner, name in [(cl.CommandQueue, "finish"), (cl.Event, "wait"), (cl, "wait_for_events")]:
            calls.watch(owner, name)
        for name in dir(cl.Kernel):
            if "set_arg" in name:
                calls.watch(cl.Kernel, name)
        model.step(*parts)
    selects, output_units = 3, len(program.units) - program.layers
    launches = a_layer * program.layers + selects + output_units + 1
    assert calls == {"enqueue_nd_range_kernel": launches, "enqueue_copy": 1}


def launched(monkeypatch):
    """Each launch from now on: its kernel's name, and its work-groups."""
    launches = []

    def note(_, kernel, items, group, *__):
        launches.append((kernel.function_name, np.prod(items) // np.prod(group)))

    CallCounter(monkeypatch).watch(cl, "enqueue_nd_range_kernel", note)
    return launches


def test_a_rotated_delta_net_layer_is_nine_launches_and_uploads_no_signs(device, tiny, monkeypatch):
    program, file = tiny(arch="qwen35", type="Q2_0", rotated=True, hidden=1280)
    hidden, written = np.ones((1, 1280)), []
    with loaded(device, program.cut(0, 1), file) as model:
        model.step(Part("a", hidden, True))
        launches = launched(monkeypatch)
        CallCounter(monkeypatch).watch(
            cl,
            "enqueue_copy",
            lambda _, __, data, **___: isinstance(data, np.ndarray) and written.append(data),
        )
        model.step(Part("a", hidden, True))
    mixing, feeding = (
        ["rotate_rows", "decode", "delta_rule", "finish_heads", "decode"],
        ["rotate_rows", "decode"] * 2,
    )
    assert [name for name, _ in launches] == mixing + feeding
    assert len(written) == 2  # the step's description, and its input


def test_a_window_bounds_the_work_and_the_description_of_a_step(device, tiny, monkeypatch):
    program, file = tiny(arch="mistral", layers=1, heads=8)
    launches, costs = launched(monkeypatch), []
    CallCounter(monkeypatch).watch(
        cl,
        "enqueue_copy",
        lambda _, __, data, **___: isinstance(data, np.ndarray) and launches.append(data.nbytes),
    )
    with loaded(device, program, file) as model:
        for _ in range(2):
            for _ in range(4):
                model.step(Part("a", HIDDEN[:64], outputs=1))
            launches.clear()
            model.step(Part("a", HIDDEN[:1], True))
            costs.append(launches.copy())
    assert costs[0] == costs[1]


@pytest.mark.parametrize("arch", ["qwen35", "lfm2", "gemma4"])
def test_ranges_may_lack_a_store(device, tiny, arch):
    program, file = tiny(
        arch=arch, **{"shared_kv_layers": 0, "layers": 2, "global_layers": (1,)} if arch == "gemma4" else {}
    )
    rows = np.random.default_rng(0).standard_normal((5, program.hidden.width))
    with loaded(device, program, file) as model:
        expected = model.results(rows, chunk=3)
    for first in range(program.layers):
        part = program.cut(first, first + 1)
        with loaded(device, part, file) as model:
            assert sum(model.costs.block_bytes(store) > 0 for store in Store) == 1
            rows = model.results(rows, chunk=3)
    np.testing.assert_array_equal(rows, expected)


@pytest.mark.parametrize("head_size", [256, 512])
def test_the_largest_heads_need_only_32_kib_of_local_memory(device, tiny, monkeypatch, head_size):
    program, file = tiny(layers=1, heads=9, kv_heads=1, head_size=head_size)

    def results():
        with loaded(device, program, file) as model:
            prompt = model.step(Part("a", HIDDEN[:5], outputs=1))
            return np.vstack([prompt, model.step(Part("a", HIDDEN[5:7], True))])

    expected, asked, least = results(), [], (32 << 10) - kernels._DRIVER_LOCAL_BYTES
    monkeypatch.setattr(device.kernels, "local_bytes", least)
    CallCounter(monkeypatch).watch(cl, "LocalMemory", asked.append)
    np.testing.assert_array_equal(results(), expected)
    assert least / 2 < max(asked) <= least


def test_no_size_changes_a_rotation_or_a_state(device, tiny, monkeypatch):
    program, file = tiny(arch="qwen35", type="Q2_0", rotated=True, hidden=1280)
    hidden = np.random.default_rng(0).standard_normal((12, 1280))

    def results():
        with loaded(device, program.cut(0, 1), file) as model:
            return np.vstack([model.step(Part("a", hidden[:10])), model.step(Part("a", hidden[10:], True))])

    expected = results()
    monkeypatch.setattr(device.kernels, "recurrent_size", 16)
    monkeypatch.setattr(device.kernels, "group_size", 16)
    np.testing.assert_array_equal(results(), expected)


def test_no_size_changes_a_result(device, tiny, monkeypatch):
    program, file = tiny(arch="qwen3", layers=1, ffn=4352, heads=12)

    def results():
        with loaded(device, program, file) as model:
            for start in range(0, 120, 40):
                model.step(Part("a", HIDDEN[start : start + 40], outputs=0))
            steps = [(120, 125, False), (125, 134, True), (134, 135, True)]
            return np.concatenate(
                [model.step(Part("a", HIDDEN[a:b], generated)) for a, b, generated in steps]
            )

    expected = results()
    for sizes in (kernels.Sizes(16, 3, 16, 16, 16), kernels.Sizes(256, 528, 256, 128, 128)):
        monkeypatch.setattr(device._shared.kernels, "sizes", sizes)
        np.testing.assert_array_equal(results(), expected)


@pytest.fixture
def echo(device, tiny):
    """A model whose logits are its input."""
    hidden, logits = Buffer("x", VOCABULARY), Buffer("logits", VOCABULARY, per_output=True)
    with loaded(device, program_of([Select(hidden, None, logits)], hidden, logits), tiny()[1]) as model:
        yield model


def awkward_rows(rng):
    rows = rng.standard_normal((8, VOCABULARY), np.float32)
    rows[1] = rng.integers(-2, 3, VOCABULARY)  # ties at the cut
    rows[2] = rng.choice([0.0, -0.0], VOCABULARY)
    rows[3] = -np.abs(rows[3]) - 1
    rows[4] = np.arange(VOCABULARY)
    rows[5, 10:] = -np.inf
    rows[6, 5000] = np.inf
    rows[7, rng.integers(VOCABULARY)] = -np.nan
    return rows


def test_the_largest_logits_come_back_and_little_else(echo, monkeypatch):
    rng, read = np.random.default_rng(1), []
    CallCounter(monkeypatch).watch(
        cl, "enqueue_copy", lambda _, to, *__, **___: isinstance(to, np.ndarray) and read.append(to.nbytes)
    )
    for wanted, count in [(40, 8), (1, 8), (MOST_CANDIDATES, 8), (2, 3), (7, 8)]:
        rows = rng.permutation(awkward_rows(rng))[:count]
        actual = echo.step(Part("a", rows[:1], True, candidates=1), Part("b", rows[1:], candidates=wanted))
        top = np.argsort(-np.where(np.isnan(rows), np.inf, rows), kind="stable")[:, :wanted]
        np.testing.assert_array_equal(np.take_along_axis(actual, top, 1), np.take_along_axis(rows, top, 1))
        kept = actual != -np.inf
        np.testing.assert_array_equal(actual[kept], rows[kept])  # none is left from an earlier step
        assert kept.sum(axis=1).max() <= 3 * wanted
        assert read.pop() == count * 3 * wanted * 8


@pytest.mark.parametrize("wanted", [0, MOST_CANDIDATES + 1])
def test_one_run_that_wants_whole_rows_gets_them(echo, wanted):
    rows = awkward_rows(np.random.default_rng(2))
    actual = echo.step(Part("a", rows[:1], True, candidates=1), Part("b", rows[1:], candidates=wanted))
    np.testing.assert_array_equal(actual, rows)


def test_a_failed_build_is_one_sentence_and_spares_other_models(device, tiny, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(kernels, "source_of", lambda *_: "#error no good\n#error nor this")
        with pytest.raises(DeviceError) as raised:
            device.open(*tiny(type="Q5_0"))
    message = str(raised.value)
    assert message.startswith(f"The driver of {device.name} can't build the kernels for Q5_0 weights: ")
    assert message.endswith("no good.") and "\n" not in message
    with loaded(device, *tiny()) as model:
        assert np.isfinite(model.results(HIDDEN[:2])).all()
