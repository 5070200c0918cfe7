"""The check of a GPU against the CPU. PoCL stands in for the GPU."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from nexamux.backends import agreement, select
from nexamux.backends.opencl import kernels
from nexamux.backends.opencl.discovery import find_devices
from nexamux.errors import DeviceError
from tests.backends.builds import UNOPTIMIZED
from tests.backends.programs import loaded

pytestmark = pytest.mark.opencl


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    card = replace(find_devices()[0], kind="discrete")
    monkeypatch.setattr(select, "_find", lambda: [card])
    monkeypatch.setattr(kernels, "is_gpu", lambda _: True)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)


def test_a_sound_gpu_is_checked_once(monkeypatch, buffers):
    with closing(select.open_device("opencl", agreement.SMALLEST_BUDGET, None)):
        assert 0 < buffers.peak <= agreement.SMALLEST_BUDGET and buffers.alive == 0
    monkeypatch.delattr(agreement, "_logits")
    select.open_device("opencl", agreement.SMALLEST_BUDGET, None).close()


def test_a_cache_that_cannot_be_looked_into_does_not_stop_the_gpu(monkeypatch, tmp_path):
    """Root may look anywhere, so a name that is too long stands in for another user's home."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / (name * 99))
    monkeypatch.setattr(agreement, "_logits", lambda *_: np.ones((1, 1)))
    select.open_device("opencl", agreement.SMALLEST_BUDGET, None).close()


def miscompile(monkeypatch, file, right, wrong):
    def source_of(recipe, size, sound=kernels.source_of):
        if file not in recipe.files:
            return sound(recipe, size)
        assert right in sound(recipe, size)
        monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", UNOPTIMIZED)
        return sound(recipe, size).replace(right, wrong)

    monkeypatch.setattr(kernels, "source_of", source_of)


def test_a_gpu_that_miscompiles_is_never_used(monkeypatch):
    miscompile(monkeypatch, "attend_generated", "exp(", "exp2(")
    selection = select.open_devices("auto", 4 << 20, None)
    with closing(selection.devices[0]) as device:
        assert device.backend == "cpu" and "wrong results" in selection.failed[0][1]
    with pytest.raises(DeviceError, match="wrong results"):
        select.open_device("opencl", 4 << 20, None)


def test_faults_in_the_rarer_kernels_cost_only_the_models_that_need_them(monkeypatch, tiny, tmp_path):
    miscompile(monkeypatch, "rotate", "product *= factor;", "product *= 0.8f * factor;")
    miscompile(monkeypatch, "delta", "log1p(", "log2(1.0f + ")
    miscompile(monkeypatch, "routing", "kernel __attribute__", "no C __attribute__")
    with closing(select.open_device("opencl", 4 << 20, None)) as device:
        for options, fault in [
            ({"rotated": True}, "wrong results.* has rotations"),
            ({"arch": "lfm2"}, "wrong results.* has recurrent layers"),
            ({"arch": "mixtral"}, "can't build.* has experts"),
        ]:
            with pytest.raises(DeviceError, match=fault) as raised:
                device.open(*tiny(**options))
            assert str(raised.value) in device.notice
        with loaded(device, *tiny()) as model:
            assert np.isfinite(model.results(np.ones((2, 256)))).all()
    assert not list(tmp_path.glob("nexamux/agreement/*"))
