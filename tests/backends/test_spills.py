"""Blocks that leave the device and come back, on every back end."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from nexamux.backends.opencl.budget import Budget
from nexamux.backends.select import open_device
from nexamux.models import load_model
from nexamux.sizes import MIB
from nexamux.weights.file import ModelFile
from tests.backends.programs import Part, loaded
from tests.model_files import write_tiny_model


@pytest.mark.parametrize(
    ("budget_bytes", "kv_type"),
    [(3 * MIB, "f16"), (300 * MIB, "q8_0")],
    ids=["block-over-slot", "block-under-slot"],
)
def test_spilled_kv_outlives_its_runner(backend, tmp_path, budget_bytes, kv_type):
    file = ModelFile(write_tiny_model(tmp_path / "tiny.gguf", layers=3, type="Q8_0", head_size=80))
    program = replace(load_model(file).program, kv_type=kv_type)
    hidden, other = np.random.default_rng(0).standard_normal((2, 75, 256))
    with closing(open_device(backend, budget_bytes, None)) as device:
        with loaded(device, program, file) as model:
            expected = model.results(hidden)
            for row in hidden[:70]:
                model.step(Part("a", row[None], outputs=0))
            spilled = model.spill("a")
            assert all(memoryview(block).nbytes <= model.costs.kv_block_bytes for block in spilled.blocks[0])
        with loaded(device, program, file) as model:
            model.results(other)  # overwrites the memory that was freed
            model.step(Part("b", other[:1]))  # and keeps some, so that the blocks return elsewhere
            model.restore("a", spilled)
            actual = [model.step(Part("a", row[None])) for row in hidden[70:]]
    np.testing.assert_array_equal(np.concatenate(actual), expected[70:])


def test_a_state_of_many_upload_buffers_is_spilled_beside_its_kv(backend, tiny):
    program, file = tiny(arch="qwen35", type="Q2_0", state_size=128)
    hidden = np.random.default_rng(0).standard_normal((6, 256))
    with closing(open_device(backend, 6 * MIB, None)) as device, loaded(device, program, file) as model:
        assert model.costs.state_bytes > 20 * Budget.divide(device.budget_bytes).slot_bytes
        expected = model.results(hidden)
        model.step(Part("a", hidden[:3], outputs=0))
        spilled = model.spill("a")
        model.step(Part("b", np.full((1, 256), np.nan)))
        model.restore("a", spilled)
        actual = [model.step(Part("a", row[None])) for row in hidden[3:]]
    np.testing.assert_array_equal(np.concatenate(actual), expected[3:])
