"""Whole models with q8_0 KV."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from nexamux.backends.cpu.embedding import Embedding
from nexamux.backends.select import open_device
from nexamux.models import load_model
from nexamux.sizes import MIB
from nexamux.weights.file import ModelFile
from tests import reference
from tests.backends.programs import loaded
from tests.model_files import write_tiny_model

TOKENS = np.random.default_rng(0).integers(0, 256, 45).tolist()


def test_q8_0_halves_kv_and_stays_near_the_reference(backend, tmp_path):
    file = ModelFile(write_tiny_model(tmp_path / "tiny.gguf", "qwen3", "Q8_0", layers=4, kv_heads=4))
    network = load_model(file)
    hidden = Embedding(file, network.embedding).rows(TOKENS)
    with closing(open_device(backend, 16 * MIB, None)) as device:
        halves = device.costs(network.program, device.budget_bytes)
        with loaded(device, replace(network.program, kv_type="q8_0"), file) as model:
            logits = model.results(hidden)
    assert model.costs.kv_block_bytes / halves.kv_block_bytes == pytest.approx(34 / 64, abs=0.02)
    assert reference.mean_kl(reference.logits(file.path, TOKENS), logits) < 0.002
