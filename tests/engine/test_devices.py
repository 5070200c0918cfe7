"""The engine on PoCL beside the CPU: choosing devices, failures, taken memory and giving it back."""

import shutil
from collections import Counter
from dataclasses import replace

import pyopencl as cl
import pytest

from nexamux.backends import select
from nexamux.backends.choice import Choice, parse_devices, parse_split
from nexamux.backends.opencl.device import OpenCLDevice
from nexamux.backends.opencl.discovery import find_devices
from nexamux.backends.opencl.driver import Driver
from nexamux.backends.opencl.runner import OpenCLRunner
from nexamux.backends.select import open_devices
from nexamux.engine.engine import Engine
from nexamux.engine.options import ModelOptions
from nexamux.engine.request import Failed, Request, Sampling
from nexamux.engine.roster import Roster
from nexamux.errors import DeviceError, NexaMuxError, RequestError
from nexamux.sizes import MIB, Share
from tests.daemon import wait_until
from tests.memory.world import speed
from tests.model_files import write_tiny_model
from tests.running import Reply

pytestmark = pytest.mark.opencl

PROMPT = list(b"Layers go where they run soonest.")
SEEDED = {"sampling": Sampling(seed=1), "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copy(write_tiny_model(folder / "a.gguf", layers=12, kv_heads=1), folder / "b.gguf")
    return folder


@pytest.fixture(scope="module")
def cpu_text(folder):
    with Engine(open_devices("cpu", 64 * MIB, 1), [folder]) as engine:
        return ask(engine)


@pytest.fixture
def gpu(monkeypatch):
    """Has PoCL pass for a GPU of some kind, with a speed that is not measured."""

    def pose(kind="discrete", read=1e11):
        monkeypatch.setattr(select, "_find", lambda: [replace(find_devices()[0], kind=kind)])
        speeds = {"opencl": speed(read, 1e6), "cpu": speed(1e10, 1e10)}
        monkeypatch.setattr(select, "speed_of", lambda device: speeds[device.backend])

    pose()
    return pose


def ask(engine, name="a"):
    return Reply(engine, name, PROMPT, max_tokens=4, **SEEDED).tokens()


def model_status(engine, name="a"):
    return next(model for model in engine.status().models if model.name == name)


def backends(engine, name="a"):
    return [engine.status().devices[each.device].backend for each in model_status(engine, name).placements]


def refuse(*_, **__):
    raise cl.RuntimeError("clEnqueueNDRangeKernel failed: OUT_OF_RESOURCES")


@pytest.mark.parametrize(
    "words",
    [
        ["opencl:1=3.5GiB,cpu=50%"],
        ["opencl:1=3.5GiB", "cpu=50%"],
        ["OpenCL:1", "=", "3.5", "GiB,", "CPU", "=", "50%", ","],
        [" opencl: 1=3.5g ; cpu:0=50%\n"],
    ],
)
def test_devices_are_read_however_they_are_written(words):
    assert parse_devices(words) == [Choice("opencl", 1, 3584 * MIB), Choice("cpu", 0, Share(0.5))]


def test_shares_are_read_however_they_are_written():
    assert [parse_split(words, 2) for words in (["3,1"], ["3", "1"], ["3:1"], ["3%, 1.0%"])] == [[3, 1]] * 4


@pytest.mark.parametrize(
    ("backend", "devices", "split", "complaint"),
    [
        ("auto", "gpu0", "", r"'gpu0' is not a device.* has opencl:0 \(.+ free\), cpu\."),
        ("auto", "opencl:7", "", r"no device opencl:7\. This machine has opencl:0 \(.+\), cpu\."),
        ("auto", "opencl,opencl:0", "", "opencl:0 twice"),
        ("auto", "cpu=700", "", "needs a unit"),
        ("auto", "cpu=1,5GiB", "", "needs a unit"),
        ("cpu", "opencl,cpu", "", "`backend` is cpu"),
        ("auto", "opencl,cpu", "1", "has 1 for 2"),
        ("auto", "", "1,1", "has 2 for 0"),
        ("auto", "opencl,cpu", "1,0", "above zero"),
        ("auto", "opencl,cpu", "1,nan", "above zero"),
    ],
)
def test_a_wrong_choice_says_what_is_wrong(backend, devices, split, complaint):
    with pytest.raises(NexaMuxError, match=complaint):
        open_devices(backend, None, None, [devices], [split])


def test_the_cpu_behind_a_gpu_never_gets_more_than_its_share_of_ram(gpu, monkeypatch):
    monkeypatch.setattr("nexamux.backends.linux.available_memory", lambda: 100 * MIB)
    for budget, cpu_budget in ((8 * MIB, 8 * MIB), (64 * MIB, 40 * MIB)):
        with Engine(open_devices("auto", budget, 1), []) as engine:
            assert [device.budget_bytes for device in engine.status().devices] == [budget, cpu_budget]


def test_an_integrated_gpu_is_used_only_if_it_is_the_faster_and_then_alone(gpu, folder):
    gpu("integrated", read=1e9)
    with Engine(open_devices("auto", 2 * MIB, 1), []) as engine:
        assert [device.backend for device in engine.status().devices] == ["cpu"]
    gpu("integrated", read=1e11)
    with Engine(open_devices("auto", MIB, 1), [folder]) as engine:
        engine.preload(engine.catalog.find("a"))
        assert backends(engine) == ["opencl"]
        assert "only if the GPU fails" in engine.status().devices[1].notice


def test_auto_leaves_to_the_cpu_what_the_gpu_cannot_hold_and_a_pin_spans_both(gpu, folder):
    budget = (folder / "a.gguf").stat().st_size * 9 // 8
    with Engine(open_devices("auto", budget, 1), [folder]) as engine:
        engine.catalog.refresh()
        assert backends(engine) == []
        ask(engine)
        assert backends(engine) == ["opencl", "cpu"]
        assert not engine.status().evictions
        engine.configure({engine.catalog.find("a"): ModelOptions(pin=True)})
        with pytest.raises(RequestError, match="The pins don't fit on "):
            engine.configure({engine.catalog.find("b"): ModelOptions(pin=True)})
        ask(engine, "b")
        assert set(model_status(engine).unit_tiers) == {"device"}


def test_a_lost_device_fails_the_running_reply_and_the_cpu_takes_over(gpu, folder, cpu_text, monkeypatch):
    with Engine(open_devices("auto", 16 * MIB, 1), [folder]) as engine:
        engine.configure({engine.catalog.find("b"): ModelOptions(pin=True)})
        events = []

        def lose_it(event):
            monkeypatch.setattr(cl, "enqueue_nd_range_kernel", refuse)
            monkeypatch.setattr(cl, "enqueue_copy", refuse)
            events.append(event)

        engine.submit(engine.catalog.find("a"), Request(PROMPT, **SEEDED), lose_it)
        wait_until(lambda: events and isinstance(events[-1], Failed))
        lost = engine.status().devices[0]
        assert str(events[-1].error) == lost.notice
        assert "OUT_OF_RESOURCES" in lost.notice and "requests run on CPU" in lost.notice
        assert (lost.budget_bytes, lost.used_bytes) == (0, 0)
        assert ask(engine) == cpu_text
        wait_until(lambda: all(model_status(engine, "b").resident_units))
        assert backends(engine) == backends(engine, "b") == ["cpu"]
        assert model_status(engine, "b").pinned


def test_a_failed_build_at_start_leaves_the_cpu_and_status_says_why(gpu, folder, cpu_text, monkeypatch):
    monkeypatch.setattr(cl.Program, "build", refuse)
    with Engine(open_devices("auto", 16 * MIB, 1), [folder]) as engine:
        assert ask(engine) == cpu_text
        cpu, failed = engine.status().devices
    assert (cpu.backend, cpu.budget_bytes, failed.budget_bytes) == ("cpu", 16 * MIB, 0)
    assert "OUT_OF_RESOURCES" in failed.notice
    with pytest.raises(DeviceError):
        open_devices("opencl", 16 * MIB, 1)


def test_a_device_with_no_successor_fails_the_request_and_is_tried_again(folder, monkeypatch):
    with Engine(open_devices("opencl", 16 * MIB, 1), [folder]) as engine:
        with monkeypatch.context() as patch, pytest.raises(DeviceError, match="OUT_OF_RESOURCES"):
            patch.setattr(cl, "enqueue_nd_range_kernel", refuse)
            ask(engine)
        assert len(ask(engine)) == 4


def test_it_runs_in_what_another_program_leaves_and_takes_the_rest_back(folder, monkeypatch):
    monkeypatch.setattr("nexamux.engine.placer._REGROW_SECONDS", 0)
    budget = (folder / "a.gguf").stat().st_size * 2
    with Engine(open_devices("opencl", budget, 1), [folder]) as engine:
        expected, make = ask(engine, "b"), Driver.buffer
        engine.unload(engine.catalog.find("b"))
        left = [budget * 2 // 5]

        def buffer(driver, nbytes, *more):
            if nbytes > left[0]:
                return None
            left[0] -= nbytes
            return make(driver, nbytes, *more)

        monkeypatch.setattr(Driver, "buffer", buffer)
        assert ask(engine) == expected
        [device] = engine.status().devices
        assert device.used_bytes <= device.budget_bytes < budget * 2 // 3
        assert "Other programs" in device.notice
        engine.unload(engine.catalog.find("a"))
        left[0] = 0
        with pytest.raises(DeviceError, match=r"no room for 33 tokens of a now\. Other programs"):
            ask(engine)
        left[0] = budget
        assert ask(engine) == expected
        [device] = engine.status().devices
        assert (device.budget_bytes, device.notice) == (budget, None)


def test_a_gpu_that_has_run_nothing_holds_nothing(folder):
    selection = open_devices("opencl", 16 * MIB, 1)
    with Engine(selection, [folder]):
        wait_until(lambda: not selection.devices[0]._shared)


def test_an_idle_gpu_is_given_back_but_for_pins(folder, monkeypatch):
    monkeypatch.setattr("nexamux.engine.residency.GIVE_BACK_SECONDS", 0)
    trims = []
    monkeypatch.setattr(OpenCLDevice, "trim", lambda self, trim=OpenCLDevice.trim: trims.append(trim(self)))
    with Engine(open_devices("opencl", 16 * MIB, 1), [folder]) as engine:
        engine.configure({engine.catalog.find("b"): ModelOptions(pin=True)})
        ask(engine)
        wait_until(lambda: len(trims) > 1)  # the first is at the start
        assert [model.resident_bytes > 0 for model in engine.status().models] == [False, True]
        assert engine.status().evictions[-1].reason == "the GPU is idle"
        assert model_status(engine).spilled_bytes > 0


def test_a_ttl_of_never_keeps_a_model_on_an_idle_gpu(folder, monkeypatch):
    monkeypatch.setattr("nexamux.engine.residency.GIVE_BACK_SECONDS", 0)
    with Engine(open_devices("opencl", 16 * MIB, 1), [folder]) as engine:
        Roster(engine).change("b", {"ttl": "never"})
        ask(engine, "b")
        ask(engine)
        wait_until(lambda: not model_status(engine).resident_bytes)
        kept = model_status(engine, "b")
        assert (kept.resident_bytes, kept.ttl, kept.expires_in) == (kept.weight_bytes, None, None)


def test_displaced_weights_wait_in_the_host_budget_until_they_are_unloaded(folder):
    budget = (folder / "a.gguf").stat().st_size * 3 // 2
    with Engine(open_devices("opencl", budget, 1), [folder], host_budget=budget) as engine:
        expected = ask(engine)
        ask(engine, "b")
        wait_until(lambda: "file" not in model_status(engine).unit_tiers)
        [device] = engine.status().devices
        assert 0 < device.staged_bytes <= budget - device.spilled_bytes
        assert ask(engine) == expected
        for model in engine.catalog.models:
            engine.unload(model)
        assert engine.status().devices[0].staged_bytes == 0


@pytest.mark.parametrize("shares", [[1, 1], []])
def test_two_gpus_work_at_the_same_time_and_the_text_is_the_same(folder, monkeypatch, shares):
    """A model split between them, and then a model on each."""
    asked = [(name, [at + 1, *PROMPT]) for at, name in enumerate("aa" if shares else "ab")]

    def texts(devices):
        with Engine(devices, [folder], speculate=False) as engine:
            engine.catalog.refresh()
            replies = [Reply(engine, name, prompt, max_tokens=12, **SEEDED) for name, prompt in asked]
            return [reply.tokens() for reply in replies]

    expected, running, most = texts(open_devices("opencl", 16 * MIB, 1)), set(), Counter()
    begin, finish = OpenCLRunner.begin, OpenCLRunner.finish

    def noting_begin(runner, step):
        assert id(runner._shared) not in running
        running.add(id(runner._shared))
        most[len(running)] += 1
        begin(runner, step)

    monkeypatch.setattr(OpenCLRunner, "begin", noting_begin)
    monkeypatch.setattr(
        OpenCLRunner, "finish", lambda runner: running.remove(id(runner._shared)) or finish(runner)
    )
    budget = (folder / "a.gguf").stat().st_size * 3 // 2
    cards = [open_devices("opencl", budget, 1).devices[0] for _ in range(2)]
    assert texts(select.Selection(cards, [speed(1e11, 1e6)] * 2, shares)) == expected
    assert most[2] > 5
