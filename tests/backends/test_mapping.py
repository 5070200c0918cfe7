from mmap import PAGESIZE
from types import SimpleNamespace

import numpy as np
import psutil

from nexamux.backends.cpu import mapping
from nexamux.backends.cpu.pool import Pool
from nexamux.backends.linux import physical_cores
from nexamux.weights.file import ModelFile
from tests.model_files import write_tensors


def test_scattered_experts_do_not_use_up_the_memory_areas(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_MOST_SEPARATE_EXTENTS", mapping.Mapping._resident_extents + 10)
    path = tmp_path / "experts.gguf"
    write_tensors(path, {"stack": np.ones((400, PAGESIZE // 4), np.float32)})
    file, pool = ModelFile(path), Pool(physical_cores()[:1])
    program = SimpleNamespace(
        tensors_of=lambda unit: [file.tensors["stack"].row_range(4 * unit, 4 * unit + 1)]
    )

    def areas():
        return [area.rss for area in psutil.Process().memory_maps(grouped=False) if area.path == str(path)]

    mapped = mapping.Mapping(program, file, pool)
    for unit in range(100):
        mapped.page_in(unit)
    assert len(areas()) <= 21
    assert sum(areas()) == 100 * 2 * PAGESIZE
    for unit in range(100):
        mapped.evict(unit)
    assert areas() == [0]
    mapped.close()
    pool.close()
