import os
from contextlib import closing

import pytest

from nexamux.backends import linux
from nexamux.backends.select import open_device
from nexamux.engine.model import Model
from nexamux.memory.memory import Memory
from nexamux.memory.readahead import ReadAhead
from tests.daemon import wait_until
from tests.model_files import write_tiny_model


def test_later_units_are_read_while_the_first_is_in_use(tmp_path, monkeypatch):
    read, read_into_cache = [], linux.read_into_cache
    monkeypatch.setattr(
        linux, "read_into_cache", lambda *where: (read_into_cache(*where), read.append(where[1]))
    )
    with closing(open_device("cpu", 1 << 26, 1)) as device:
        [model] = Model(write_tiny_model(tmp_path / "m.gguf", layers=6), Memory([device])).parts
    assert list(ReadAhead().through(model, [1, 5])) == [1, 5]
    assert not read  # it has just been written, so it is cached

    def drop():
        os.fsync(model.file.parts[0].fd)
        os.posix_fadvise(model.file.parts[0].fd, 0, 0, os.POSIX_FADV_DONTNEED)

    drop()
    if linux.is_cached(model.file.parts[0].fd, model.probe(5)):
        pytest.skip("This file system keeps everything in memory.")
    wait_until(lambda: linux.is_cached(model.file.parts[0].fd, model.probe(5)))  # asking starts a read
    drop()
    assert next(ReadAhead().through(model, [5, 0])) == 5
    wait_until(lambda: model.file.tensors["blk.5.ffn_down.weight"].offset in read)
    assert linux.is_cached(model.file.parts[0].fd, model.file.tensors["blk.5.ffn_down.weight"].offset)


def test_a_layers_missing_experts_are_asked_for_together_and_without_their_neighbours(tmp_path, monkeypatch):
    with closing(open_device("cpu", 1 << 26, 1)) as device:
        path = write_tiny_model(tmp_path / "m.gguf", "qwen3moe", "F16", experts=4, expert_ffn=288)
        [model] = Model(path, Memory([device])).parts
    asked, experts = [], model.expert_units[1][::2]
    monkeypatch.setattr(linux, "is_cached", lambda *_: False)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, at, count, __: asked.extend(range(at, at + count, 32)))
    ReadAhead().through(model, experts, scattered=True)
    matrices = [matrix for expert in experts for matrix in model.program.tensors_of(expert)]
    assert asked == [at for m in matrices for at in range(m.offset, m.offset + m.nbytes, 32)]
