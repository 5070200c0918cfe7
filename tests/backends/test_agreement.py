"""The check of a GPU against the CPU. PoCL stands in for the GPU."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from nexamux.backends import agreement, select
from nexamux.backends.opencl import kernels
from nexamux.backends.opencl.candidates import Candidates
from nexamux.backends.opencl.discovery import find_devices
from nexamux.backends.samples import COMMON_SAMPLES, samples_for
from nexamux.errors import DeviceError, DeviceFullError
from nexamux.sizes import MIB
from tests.backends.builds import UNOPTIMIZED
from tests.backends.programs import loaded

pytestmark = pytest.mark.opencl


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    card = replace(find_devices()[0], kind="discrete")
    monkeypatch.setattr(select, "_find", lambda: [card])
    monkeypatch.setattr(kernels, "is_gpu", lambda _: True)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)


def test_a_sound_gpu_is_checked_once_and_keeps_no_memory_for_it(monkeypatch, buffers, tiny):
    program, file = tiny(type="Q8_0")
    for _ in range(2):
        with closing(select.open_device("opencl", 8 * MIB, None)) as device:
            own_bytes = buffers.alive
            device.open(replace(program, kv_type="q8_0"), file).close()
            assert buffers.alive == own_bytes < buffers.peak <= own_bytes + agreement.TRIAL_BUDGET
        monkeypatch.delattr(agreement, "_logits", raising=False)


def test_other_work_group_sizes_are_checked_afresh(open_device, monkeypatch):
    device, checked = open_device(8 * MIB), []
    monkeypatch.setattr(agreement, "_difference", lambda _, sample: checked.append(sample) or 0.0)
    for size in (64, 64, 128):
        device.kernels.sizes = replace(device.kernels.sizes, decode=size)
        agreement.check_agreement(device)
    assert checked == [*COMMON_SAMPLES] * 2


def test_the_rarer_kernels_of_a_sound_gpu_pass(tiny, tmp_path):
    with closing(select.open_device("opencl", 8 * MIB, None)) as device:
        device.open(*tiny(arch="qwen35moe", type="Q8_0", rotated=True)).close()
    assert len(list(tmp_path.glob("nexamux/agreement/*"))) >= len(COMMON_SAMPLES) + 4


@pytest.mark.parametrize("fill", [0, 255], ids=["zeros", "nan"])
def test_weights_that_show_nothing_neither_pass_nor_fail_a_gpu(open_device, tiny, tmp_path, fill):
    (sample,) = samples_for(*tiny(type="Q8_0"))
    stock = sample.stock._replace(blocks=np.full_like(sample.stock.blocks, fill))
    agreement._check(open_device(8 * MIB), [sample._replace(stock=stock)])
    assert not list(tmp_path.glob("nexamux/agreement/*"))


def test_a_check_fits_in_what_a_full_arena_leaves(open_device, monkeypatch):
    device = open_device(8 * MIB)
    monkeypatch.setattr("nexamux.backends.opencl.driver.free_memory", lambda _: 64 * MIB)
    agreement.check_agreement(device)


def test_a_full_card_runs_nothing_unchecked(open_device, buffers):
    device = open_device(8 * MIB)
    buffers.limit = buffers.alive
    with pytest.raises(DeviceFullError) as raised:
        agreement.check_agreement(device)
    assert raised.value.usable_bytes == device.budget_bytes


def test_a_cache_that_cannot_be_looked_into_does_not_stop_the_gpu(monkeypatch, tmp_path):
    """Root may look anywhere, so a name that is too long stands in for another user's home."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / (name * 99))
    monkeypatch.setattr(agreement, "_difference", lambda *_: 0.0)
    select.open_device("opencl", 8 * MIB, None).close()


def miscompile(monkeypatch, name, right, wrong):
    """The programs that have a file or a definition of that name."""

    def build(self, recipe, size, sound=kernels.Kernels._build):
        with monkeypatch.context() as patched:
            if name in (*recipe.files, *dict(recipe.definitions)):
                source = kernels.source_of(recipe, size)
                assert right in source
                patched.setattr(kernels, "source_of", lambda *_: source.replace(right, wrong))
                patched.setenv("PYOPENCL_BUILD_OPTIONS", UNOPTIMIZED)
            return sound(self, recipe, size)

    monkeypatch.setattr(kernels.Kernels, "_build", build)


def test_a_gpu_with_a_fault_that_every_model_would_meet_is_never_used(monkeypatch):
    def without_the_largest(*arguments, read=Candidates.read):
        rows = read(*arguments)
        return np.where(rows == rows.max(), np.float32(-np.inf), rows)

    monkeypatch.setattr(Candidates, "read", without_the_largest)
    selection = select.open_devices("auto", 4 << 20, None)
    with closing(selection.devices[0]) as device:
        assert device.backend == "cpu" and "wrong results" in selection.failed[0][1]
    with pytest.raises(DeviceError, match="wrong results"):
        select.open_device("opencl", 4 << 20, None)


def test_no_model_is_opened_on_a_kernel_that_was_miscompiled(monkeypatch, tiny):
    miscompile(monkeypatch, "delta", "log1p(", "log2(1.0f + ")
    miscompile(monkeypatch, "TYPE_Q4_0", "(8 << FIFTH_BITS)", "7")
    miscompile(monkeypatch, "routing", "kernel __attribute__", "no C __attribute__")
    with closing(select.open_device("opencl", 4 << 20, None)) as device:
        for options, fault in [
            ({"type": "Q4_0"}, "wrong results: on a test of Q4_0 weights"),
            ({"arch": "lfm2"}, "wrong results: on a test of a delta net"),
            ({"arch": "mixtral"}, "can't build the kernels that choose experts"),
        ]:
            with pytest.raises(DeviceError, match=fault):
                device.open(*tiny(**options))
        with loaded(device, *tiny()) as model:
            assert np.isfinite(model.results(np.ones((2, 256)))).all()
