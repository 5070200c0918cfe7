import fcntl
import os
import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from nexamux.cluster import digests
from nexamux.cluster.cache import CHUNK_BYTES, Cache, NoRoomError, chunks_of, stretches
from nexamux.errors import ModelError
from nexamux.models import load_model
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import TensorType
from tests.model_files import write_tiny_model

A, B, C = (letter * 64 for letter in "abc")
DATA = np.random.default_rng(0).bytes(8 * CHUNK_BYTES)


def chunks(first, stop):
    return np.isin(np.arange(8), range(first, stop))


def fill(cache, digest, first, stop):
    """Returns the entry, open, and how many chunks it lacked."""
    entry = cache.open(digest, chunks(first, stop))
    missing = entry.missing()
    for start, end in stretches(missing):
        entry.write(start, DATA[start:end])
    assert (
        entry.read(first * CHUNK_BYTES, (stop - first) * CHUNK_BYTES)
        == DATA[first * CHUNK_BYTES : stop * CHUNK_BYTES]
    )
    assert cache.used_bytes() <= cache.budget_bytes
    return entry, missing.sum()


def fetched(cache, digest, first, stop):
    entry, count = fill(cache, digest, first, stop)
    entry.close()
    return count


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "weights", 6 * CHUNK_BYTES + 16384)  # a file system's own blocks count too


def test_a_range_needs_its_own_layers_and_little_else(tmp_path):
    file = ModelFile(write_tiny_model(tmp_path / "m.gguf", "qwen3moe", TensorType.Q8_0, layers=4))
    wanted = chunks_of(load_model(file).program.cut(1, 2), file.end)
    own = [tensor for name, tensor in file.tensors.items() if name.startswith("blk.1.")]
    assert all(
        wanted[t.offset // CHUNK_BYTES : (t.offset + t.nbytes - 1) // CHUNK_BYTES + 1].all() for t in own
    )
    assert wanted.sum() * CHUNK_BYTES < sum(tensor.nbytes for tensor in own) + 3 * CHUNK_BYTES


def test_each_chunk_is_fetched_once_across_ranges_and_restarts(cache):
    assert [fetched(cache, A, 0, 3), fetched(cache, A, 2, 5)] == [3, 2]
    assert fetched(Cache(cache.folder, cache.budget_bytes), A, 0, 5) == 0


def test_a_fetch_that_was_cut_short_goes_on_from_where_it_was(cache):
    with closing(cache.open(A, chunks(0, 6))) as entry:
        entry.write(0, DATA[: 2 * CHUNK_BYTES])
    assert fetched(cache, A, 0, 6) == 4


@pytest.mark.parametrize(
    ("damage", "lost"), [("overwrite", 1), ("truncate", 3), ("no index", 4), ("no data", 4)]
)
def test_damage_is_noticed_and_fetched_again(cache, damage, lost):
    entry, _ = fill(cache, A, 0, 4)
    assert not entry.changed()
    if damage == "overwrite":
        with entry.path.open("r+b") as file:
            file.write(b"junk")
        os.utime(entry.path, ns=(1, 1))  # the clock may not have ticked
    elif damage == "truncate":
        os.truncate(entry.path, CHUNK_BYTES + 5)
    else:
        entry.path.with_suffix(".index" if damage == "no index" else ".weights").unlink()
    with (cache.folder / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as while another model is being fetched
        assert entry.changed() == (damage in ("overwrite", "truncate"))  # what is open outlives its name
    entry.close()
    assert fetched(cache, A, 0, 4) == lost


def test_another_fetch_into_an_entry_is_no_change(cache):
    entry, _ = fill(cache, A, 0, 2)
    fetched(Cache(cache.folder, cache.budget_bytes), A, 2, 4)
    assert not entry.changed()


def test_the_least_recently_used_goes_and_no_other_file(cache):
    fetched(cache, A, 0, 2), fetched(cache, B, 0, 2)
    (note := cache.folder / "mine.weights").write_bytes(DATA)
    os.utime(cache.folder / f"{A}.index", (1, 1)), os.utime(cache.folder / f"{B}.index", (2, 2))
    assert [fetched(cache, A, 0, 2), fetched(cache, C, 0, 4)] == [0, 4]
    assert [fetched(cache, A, 0, 2), fetched(cache, B, 0, 2)] == [0, 2]
    assert note.read_bytes() == DATA


def test_what_is_in_use_stays_and_nothing_goes_in_vain(cache):
    held, _ = fill(cache, A, 0, 4)
    fetched(cache, B, 0, 1)
    with pytest.raises(NoRoomError, match="cache_budget"):
        cache.open(C, chunks(0, 3))
    assert not held.changed() and fetched(cache, B, 0, 1) == 0 and not list(cache.folder.glob("c*"))


def test_a_models_other_layers_make_way(cache):
    assert [fetched(cache, A, 0, 4), fetched(cache, A, 4, 8)] == [4, 4]


def test_a_full_disk_is_not_filled(cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 << 20))
    with pytest.raises(NoRoomError, match="the disk of"):
        cache.open(A, chunks(0, 1))


def test_a_file_is_hashed_again_only_once_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    hashed, hash_piece = [], digests._hash_piece
    monkeypatch.setattr(digests, "_hash_piece", lambda *where: hashed.append(where) or hash_piece(*where))
    path = write_tiny_model(tmp_path / "m.gguf")
    stale, times = ModelFile(path), path.stat()
    digest = digests.digest_of(stale)
    assert digests.digest_of(ModelFile(path)) == digest and len(hashed) == 1
    assert digests.digest_of(ModelFile(shutil.copy(path, tmp_path / "copy.gguf"))) == digest
    with path.open("r+b") as file:
        file.seek(times.st_size // 2)
        file.write(b"edit")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` leaves it
    assert digests.digest_of(ModelFile(path)) != digest
    with pytest.raises(ModelError, match="changed"):
        digests.digest_of(stale)
