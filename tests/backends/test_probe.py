"""The measurement of a device's speed."""

from contextlib import closing

import msgspec
import pytest

from nexamux.backends import probe
from nexamux.backends.probe import Speed, speed_of
from nexamux.backends.select import open_device
from nexamux.errors import DeviceError
from nexamux.sizes import MIB


def test_a_device_is_measured_once_within_its_budget(backend, buffers, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with closing(open_device(backend, 2 * MIB, None)) as device:
        speed = speed_of(device)
        *local, hop_seconds, link_seconds_per_byte = msgspec.structs.astuple(speed)
        assert min(local) > 0 == hop_seconds == link_seconds_per_byte
        assert buffers.alive == 0 and buffers.peak <= 2 * MIB
        other = Speed(1, 2, 3, 4)
        monkeypatch.setattr(probe, "_measure", lambda *_: other)
        assert speed_of(device) == speed
        [kept] = (tmp_path / "nexamux" / "speeds").iterdir()
        kept.write_bytes(kept.read_bytes()[:20])
        assert speed_of(device) == other


def test_a_budget_too_small_to_measure_in_is_an_error():
    with closing(open_device("cpu", 100_000, None)) as device, pytest.raises(DeviceError, match="too small"):
        speed_of(device)


def test_slow_launches_can_outweigh_bandwidth():
    cpu = Speed(30e9, 10e-6, 1, 1)
    assert Speed(45e9, 100e-6, 1, 1).beats(cpu)
    assert not Speed(33e9, 200e-6, 1, 1).beats(cpu)
