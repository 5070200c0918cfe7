"""Whole models against the float64 pass."""

import numpy as np
import pytest

from nexamux.models import load_model
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import TensorType
from tests import reference
from tests.model_files import OLD_Q2, write_tiny_model
from tests.running import device_logits

TOKENS = np.random.default_rng(0).integers(0, 256, 70)

VARIANTS = {
    "llama": {},
    "llama 3": {"rope_freqs": True, "tied": False},
    "llama, partly rotated and stretched": {"rope_dims": 32, "rope_stretch": 4.0},
    "qwen2": {"arch": "qwen2"},
    "qwen3": {"arch": "qwen3", "head_size": 128},
    "qwen3 with yarn": {"arch": "qwen3", "yarn": (4.0, 64), "rope_base": 1e4},
    "bitnet": {"arch": "bitnet"},
    "bitnet-b1.58": {"arch": "bitnet-b1.58"},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_float_weights_give_the_reference_logits(either, tmp_path, variant):
    path = write_tiny_model(tmp_path / "m.gguf", type=TensorType.F32, **VARIANTS[variant])
    expected = reference.logits(path, TOKENS)
    # Only the float16 KV is inexact.
    assert np.abs(device_logits(either, path, TOKENS) - expected).max() < 5e-3 * np.abs(expected).max()


@pytest.mark.parametrize("weights", [*(kind.name for kind in TensorType), OLD_Q2])
def test_every_type_runs_a_whole_model(device, tmp_path, weights):
    path = write_tiny_model(tmp_path / "m.gguf", "qwen3", weights)
    expected = reference.logits(path, TOKENS[:40])
    assert reference.mean_kl(expected, device_logits(device, path, TOKENS[:40])) < 1e-3
    assert reference.mean_kl(expected, np.roll(expected, 1, axis=0)) > 0.1  # the bound tells rows apart


@pytest.mark.parametrize(
    "features",
    [
        {"type": "I2_S", "embedding_type": TensorType.F16, "heads": 3, "kv_heads": 1, "head_size": 256},
        {"type": "TQ2_0", "embedding_type": TensorType.Q4_K, "heads": 2, "kv_heads": 2, "head_size": 128},
    ],
    ids=["falcon", "trilm"],
)
def test_ternary_llamas_mix_their_types(cpu, tmp_path, features):
    path = write_tiny_model(tmp_path / "m.gguf", tied=False, **features)
    assert reference.mean_kl(reference.logits(path, TOKENS), device_logits(cpu, path, TOKENS)) < 1e-3


def test_yarn_ramps_between_the_pairs_that_bonsai_does(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", "qwen3", head_size=128, rope_base=1e6, yarn=(4.0, 8192))
    rope = next(iter(load_model(ModelFile(path)).program.first_pairs))
    ratio = rope.frequencies / 1e6 ** (-np.arange(64) / 64)
    assert np.allclose(ratio[:18], 1) and np.allclose(ratio[34:], 0.25)
    assert ((ratio[18:34] < 0.99) & (ratio[18:34] > 0.26)).all()
    assert rope.magnitude == pytest.approx(1.138629)
