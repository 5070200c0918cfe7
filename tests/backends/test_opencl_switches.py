"""Paging on OpenCL neither waits for compute nor sets anything up again."""

from contextlib import closing
from threading import Thread

import numpy as np
import pyopencl as cl
import pytest

from nexamux.backends.device import Run, Step
from nexamux.backends.opencl.budget import ARENA_BUFFERS, UPLOAD_SLOTS, Budget
from nexamux.backends.opencl.device import OpenCLDevice
from nexamux.backends.opencl.discovery import find_devices
from nexamux.models import load_model
from nexamux.sizes import MIB, divide_up
from nexamux.weights.file import ModelFile
from tests.backends.calls import CallCounter
from tests.backends.programs import Part, loaded
from tests.model_files import write_tiny_model

pytestmark = pytest.mark.opencl

BUDGET = 16 * MIB
HIDDEN = np.random.default_rng(0).standard_normal((3, 256), np.float32)


@pytest.fixture
def device():
    with closing(OpenCLDevice(find_devices()[0], BUDGET)) as opened:
        yield opened


@pytest.fixture
def tiny(tmp_path):
    file = ModelFile(write_tiny_model(tmp_path / "tiny.gguf", "qwen3"))
    return load_model(file).program, file


def test_the_next_layer_travels_while_compute_is_stuck(device, tiny, monkeypatch):
    with loaded(device, *tiny) as model:
        expected = model.results(HIDDEN)
    program, file = tiny
    runner, costs = device.open(program, file), device.costs(program, BUDGET)
    assert 1 < costs.unit_bytes[1] / Budget.divide(BUDGET).slot_bytes < UPLOAD_SLOTS
    runner.page_in(0)
    runner.begin(Step([Run(0, 3, [runner.new_kv_block()], False, 3)], HIDDEN))
    queue, arena = device._shared.queue, device._shared.arena
    queue.finish()
    buffers, uploads, enqueue_copy = len(arena.buffers), [], cl.enqueue_copy

    def recorded(on, *arguments, **options):
        event = enqueue_copy(on, *arguments, **options)
        if on != queue:
            uploads.append(event)
        return event

    def page():
        runner.run(0, 1)
        runner.evict(0)
        while len(arena.buffers) == buffers:
            runner.new_kv_block()
        runner.page_in(1)
        runner.run(1, 2)
        cl.wait_for_events(uploads)

    monkeypatch.setattr(cl, "enqueue_copy", recorded)
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    pager = Thread(target=page)
    pager.start()
    pager.join(30)  # only a wait for compute lasts this long
    waited = pager.is_alive()
    gate.set_status(cl.command_execution_status.COMPLETE)
    pager.join()
    assert not waited
    assert len(uploads) == UPLOAD_SLOTS
    for unit in range(2, len(program.units)):
        runner.page_in(unit)
        runner.run(unit, unit + 1)
    np.testing.assert_array_equal(runner.finish(), expected)


def test_a_switch_sets_nothing_up_and_waits_only_for_staging(device, tiny, monkeypatch):
    program, file = tiny
    with loaded(device, program, file, streamed=True) as first, loaded(device, program, file, True) as second:
        for model in (first, second):
            model.step(Part("a", HIDDEN))
        calls = CallCounter(monkeypatch)
        calls.watch(cl.Kernel, "set_arg", lambda kernel, *_: kernel.function_name != "place")
        calls.watch(cl.Kernel, "set_arg", lambda _, index, __: index <= ARENA_BUFFERS)
        calls.watch(cl, "enqueue_copy", lambda *_, is_blocking=True, **__: is_blocking)
        calls.watch(cl.CommandQueue, "finish")
        calls.watch(cl.Event, "wait")
        for name in ("Kernel", "Program", "Buffer"):
            calls.watch(cl, name)
        first.step(Part("a", HIDDEN))
    slots = sum(divide_up(nbytes, Budget.divide(BUDGET).slot_bytes) for nbytes in first.costs.unit_bytes)
    assert calls == {"wait": slots, "enqueue_copy": 1}
