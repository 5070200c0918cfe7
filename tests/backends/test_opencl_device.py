"""The OpenCL back end's memory, launches and failures, on whole models."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pyopencl as cl
import pytest

from nexamux.backends.opencl import kernels
from nexamux.backends.opencl.discovery import find_devices
from nexamux.backends.opencl.driver import touched_buffer
from nexamux.errors import DeviceError, ModelError
from nexamux.memory.fit import smallest_budget
from nexamux.sizes import MIB
from nexamux.weights.tensor import TensorType
from tests import reference
from tests.backends.builds import UNOPTIMIZED
from tests.backends.programs import Part, loaded
from tests.model_files import ARCHITECTURES, write_tiny_model
from tests.running import device_logits

pytestmark = pytest.mark.opencl

TOKENS = np.random.default_rng(0).integers(0, 256, 45)
HIDDEN = np.random.default_rng(0).standard_normal((5, 256))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_whole_model_agrees_with_the_reference(open_device, tmp_path, arch):
    path = write_tiny_model(tmp_path / "tiny.gguf", arch, embedding_type=TensorType.Q8_0)
    logits = device_logits(open_device(16 * MIB), path, TOKENS)
    assert reference.mean_kl(reference.logits(path, TOKENS), logits) < 0.002


def test_logits_are_the_same_at_any_budget_and_page_size(open_device, tiny):
    program, file = tiny(arch="qwen3", layers=12, head_size=48, type=TensorType.Q2_0, heads=8)
    roomy = open_device(600 * MIB)
    smallest = smallest_budget(roomy, program, len(TOKENS))
    assert smallest < file.size / 2
    # In the smallest, every token is a step that streams the whole model.
    for budget_bytes, count in [(smallest, 4), (smallest + 300_000, 8), (10 * MIB, len(TOKENS))]:
        actual = device_logits(open_device(budget_bytes), file.path, TOKENS[:count])
        np.testing.assert_array_equal(actual, device_logits(roomy, file.path, TOKENS[:count]))


def test_all_that_the_costs_allow_succeeds_within_the_budget(buffers, open_device, tiny):
    device, rng = open_device(3 * MIB), np.random.default_rng(1)
    assert buffers.alive <= device.budget_bytes / 8  # the arena is made as it is needed
    models = [
        tiny("a", layers=9),
        tiny("b", type=TensorType.Q8_0, layers=3, head_size=80),
        tiny("c", type=TensorType.F16, hidden=48, ffn=75, layers=5, head_size=16),
    ]
    costs = [device.costs(program, device.budget_bytes) for program, _ in models]
    runners = [device.open(*model) for model in models]
    free_bytes, held = device.budget_bytes - max(c.scratch_bytes for c in costs), {}
    for serial in range(400):
        m = rng.integers(len(models))
        unit = int(rng.integers(len(costs[m].unit_bytes))) if rng.random() < 0.6 else None
        key = (m, "kv", serial) if unit is None else (m, "unit", unit)
        if key in held:
            continue
        size = costs[m].kv_block_bytes if unit is None else costs[m].unit_bytes[unit]
        while size > free_bytes:
            freed, release, handle = held.pop(list(held)[rng.integers(len(held))])
            release(handle)
            free_bytes += freed
        free_bytes -= size
        if unit is None:
            held[key] = size, runners[m].free_kv_block, runners[m].new_kv_block()
        else:
            runners[m].page_in(unit)
            held[key] = size, runners[m].evict, unit
    assert 0.95 * device.budget_bytes < buffers.peak <= device.budget_bytes
    device.close()
    assert buffers.alive == 0


def test_models_take_turns_in_the_same_scratch_and_pages(open_device, tiny):
    device, models = open_device(10 * MIB), [tiny("a"), tiny("b", type=TensorType.Q8_0, layers=3, seed=1)]
    alone = []
    for model in models:
        with loaded(device, *model) as running:
            alone.append(running.results(HIDDEN))
    with loaded(device, *models[0]) as first, loaded(device, *models[1], streamed=True) as second:
        for row in range(len(HIDDEN)):
            for running, expected in zip((first, second), alone, strict=True):
                np.testing.assert_array_equal(running.step(Part("a", HIDDEN[[row]])), expected[[row]])


def test_a_file_cut_short_is_an_error_that_loses_no_pages(open_device, tiny):
    device, (program, file), intact = open_device(2 * MIB), tiny("cut"), tiny("intact")
    with loaded(device, *intact) as model:
        expected = model.results(HIDDEN)
    runner = device.open(program, file)
    os.truncate(file.path, max(tensor.offset for tensor in program.units[0].tensors()) + 100)
    for _ in range(30):  # enough to use up the arena several times
        with pytest.raises(ModelError, match="changed"):
            runner.page_in(0)
    with loaded(device, *intact) as model:
        np.testing.assert_array_equal(model.results(HIDDEN), expected)


def test_a_failed_spill_or_restore_loses_no_pages(open_device, tiny, monkeypatch):
    device, (program, file) = open_device(2 * MIB), tiny()
    runner, costs = device.open(program, file), device.costs(program, 2 * MIB)
    runner.page_in(0)
    spilled, block = runner.spill_kv_block(runner.new_kv_block()), runner.new_kv_block()

    def lost(*_, **__):
        raise cl.RuntimeError("device lost")

    monkeypatch.setattr(cl, "enqueue_copy", lost)
    with pytest.raises(DeviceError, match="failed to spill KV"):
        runner.spill_kv_block(block)
    for _ in range(2 * MIB // costs.kv_block_bytes):
        with pytest.raises(DeviceError, match="failed to restore KV"):
            runner.restore_kv_block(spilled)
    runner.free_kv_block(block)
    runner.evict(0)
    for _ in range((2 * MIB - costs.scratch_bytes) // costs.kv_block_bytes):
        runner.new_kv_block()


def test_a_step_too_large_for_scratch_is_refused(open_device, tiny):
    with loaded(open_device(2 * MIB), *tiny()) as model:
        tokens = model.costs.step_tokens + 1
        model.costs = replace(model.costs, step_tokens=tokens)
        with pytest.raises(DeviceError, match="larger than"):
            model.step(Part("a", np.zeros((tokens, 256)), outputs=1))


@pytest.mark.parametrize("budget_bytes", [1, 40_000])
def test_a_tiny_budget_still_tells_what_would_do(open_device, tiny, budget_bytes):
    device, (program, file) = open_device(budget_bytes), tiny()
    assert budget_bytes < smallest_budget(device, program, 1) < MIB
    with pytest.raises(DeviceError, match="too small"):
        device.open(program, file)


def test_a_budget_beyond_the_device_is_refused(open_device):
    found = find_devices()[0]
    with pytest.raises(DeviceError, match="is more than"):
        open_device(found.handle.global_mem_size + 1)


def test_no_fill_reaches_the_size_that_hangs_nvidias_driver(monkeypatch):
    driver, sizes = Mock(), []
    driver.enqueue_fill_buffer = lambda *given: sizes.append(given[-1]) or Mock()
    monkeypatch.setattr("nexamux.backends.opencl.driver.cl", driver)
    touched_buffer(Mock(), 10 << 30)
    assert 0 < max(sizes) < 2**31


def test_a_failed_build_says_so_and_frees_its_memory(buffers, open_device, monkeypatch):
    monkeypatch.setattr(kernels, "source_of", lambda *_: "#error no good")
    with pytest.raises(DeviceError, match=r"(?s)can't build the kernels.*no good"):
        open_device(MIB)
    assert buffers.alive == 0


@pytest.mark.parametrize(("sign", "chosen"), [("char", "KHRONOS"), ("uchar", "PLAIN")])
def test_a_fast_dot_product_is_used_only_if_it_builds_and_is_right(monkeypatch, sign, chosen):
    """A float dot product stands in for the extension: right on signed bytes, wrong on unsigned ones."""
    source_of, stand_in = (
        kernels.source_of,
        f"(int)dot(convert_float4(as_{sign}4(a)), convert_float4(as_char4(b)))",
    )

    def with_stand_in(*arguments):
        return source_of(*arguments).replace("dot_4x8packed_ss_int(a, b)", stand_in)

    monkeypatch.setattr(kernels, "source_of", with_stand_in)
    monkeypatch.setattr(kernels, "fast_dot_paths", lambda _: ["UNKNOWN", "KHRONOS"])
    queue = cl.CommandQueue(cl.Context([find_devices()[0].handle]))
    assert kernels.Kernels(queue, touched_buffer(queue, MIB)).dot_path == chosen


def test_a_device_with_small_work_groups(tmp_path):
    path, saved = write_tiny_model(tmp_path / "tiny.gguf", "qwen3"), tmp_path / "logits.npy"
    script = (
        "import sys, pathlib, numpy, tests.running as running;"
        f"logits = running.model_logits(pathlib.Path(sys.argv[1]), {TOKENS[:12].tolist()}, 'opencl');"
        "numpy.save(sys.argv[2], logits)"
    )
    environment = {**os.environ, "POCL_MAX_WORK_GROUP_SIZE": "24", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["PYOPENCL_BUILD_OPTIONS"] = UNOPTIMIZED  # as `quick_builds` has it for this size
    subprocess.run([sys.executable, "-c", script, path, saved], env=environment, check=True)
    assert reference.mean_kl(reference.logits(path, TOKENS[:12]), np.load(saved)) < 0.002
