"""Whole models against the float64 pass, and the files that must be refused."""

import numpy as np
import pytest

from nexamux.errors import ModelError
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
def test_float_weights_give_the_reference_logits(device, tmp_path, variant):
    path = write_tiny_model(tmp_path / "m.gguf", type=TensorType.F32, **VARIANTS[variant])
    expected = reference.logits(path, TOKENS)
    # Only the float16 KV is inexact.
    assert np.abs(device_logits(device, path, TOKENS) - expected).max() < 5e-3 * np.abs(expected).max()


@pytest.mark.parametrize("weights", [*(kind.name for kind in TensorType), OLD_Q2])
def test_every_type_runs_a_whole_model(device, tmp_path, weights):
    path = write_tiny_model(tmp_path / "m.gguf", "qwen3", weights)
    expected = reference.logits(path, TOKENS[:40])
    assert reference.mean_kl(expected, device_logits(device, path, TOKENS[:40])) < 1e-3
    assert reference.mean_kl(expected, np.roll(expected, 1, axis=0)) > 0.1  # the bound tells rows apart


def test_yarn_ramps_between_the_pairs_that_bonsai_does(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", "qwen3", head_size=128, rope_base=1e6, yarn=(4.0, 8192))
    rope = next(iter(load_model(ModelFile(path)).program.first_pairs))
    ratio = rope.frequencies / 1e6 ** (-np.arange(64) / 64)
    assert np.allclose(ratio[:18], 1) and np.allclose(ratio[34:], 0.25)
    assert ((ratio[18:34] < 0.99) & (ratio[18:34] > 0.26)).all()
    assert rope.magnitude == pytest.approx(1.138629)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"metadata": {"prism.hadamard.version": 1}}, "Hadamard"),
        ({"metadata": {"general.architecture": "mamba"}}, "mamba"),
        ({"metadata": {"llama.logit_scale": 8.0}}, "logit_scale"),
        ({"metadata": {"llama.block_count": 0}}, "block_count"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "KV heads"),
        ({"metadata": {"llama.feed_forward_length": 1024}}, "ffn_gate"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "longrope"),
        ({"metadata": {"llama.rope.scaling.yarn_beta_fast": 16.0}}, "yarn_beta_fast"),
        ({"metadata": {"llama.rope.freq_base": float("nan")}}, "freq_base"),
        ({"metadata": {"llama.attention.causal": False}}, "causal"),
        ({"tensors": {"blk.0.attn_k.weight": None}}, "blk.0.attn_k.weight is missing"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(4)}}, "attn_sinks"),
        ({"head_size": 72, "type": "F32"}, "head size"),
    ],
)
def test_what_cannot_be_run_correctly_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(ModelError, match=named):
        load_model(ModelFile(write_tiny_model(tmp_path / "m.gguf", **changes)))
