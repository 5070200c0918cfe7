"""A fault in the engine's own code fails requests. It never leaves one waiting."""

from math import inf

import pytest

from nexamux.backends.select import open_device
from nexamux.engine.engine import Engine
from nexamux.errors import DeviceError
from nexamux.sizes import MIB
from tests.daemon import wait_until
from tests.model_files import write_tiny_model
from tests.running import Reply


@pytest.fixture
def engine(tmp_path):
    with Engine(open_device("cpu", 64 * MIB, 1), [write_tiny_model(tmp_path / "m.gguf")]) as engine:
        yield engine


def tokens(engine):
    return Reply(engine, "m", [5, 6, 7], max_tokens=3, ignore_eos=True).tokens()


def fault(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize("place", ["scheduler.Scheduler._plan_for", "router.Router.arrive"])
def test_the_engine_starts_afresh(engine, monkeypatch, place):
    with monkeypatch.context() as patch:
        patch.setattr(f"nexamux.engine.{place}", fault)
        with pytest.raises(DeviceError, match="The engine failed"):
            tokens(engine)
    assert len(tokens(engine)) == 3


def test_one_that_cannot_even_clean_up_refuses_work(engine, monkeypatch):
    monkeypatch.setattr("nexamux.engine.placer.Placer.leave", fault)
    tokens(engine)
    wait_until(lambda: engine.stuck_seconds == inf)
    for work in (tokens, lambda engine: engine.preload(engine.catalog.find("m"))):
        with pytest.raises(DeviceError, match="The engine failed"):
            work(engine)
