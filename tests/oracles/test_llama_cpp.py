"""Whole models against llama.cpp, and the real ones against the float64 pass too."""

from contextlib import closing

import llama_cpp
import numpy as np
import pytest
from llama_cpp import Llama

from nexamux.backends.select import open_device
from nexamux.weights.file import ModelFile
from tests import reference
from tests.model_files import FAMILIES, lift, smol, write_tiny_model
from tests.models.passes import TOKENS, gap, stepped_logits
from tests.reference import mean_kl
from tests.running import model_logits

TEXT = (
    "<|im_start|>user\nWhy does the Moon show phases, and how long does a full cycle take?<|im_end|>\n"
    "<|im_start|>assistant\nThe Sun always lights one half of the Moon. As the Moon travels around the "
    "Earth, we see more or less of that bright half, so it seems to grow from a thin crescent to a full disc "
    "and then shrink again. One full cycle takes about 29.5 days, which is where the length of a month comes "
    "from. Sailors and farmers have used it as a calendar for thousands of years.<|im_end|>\n"
)


def llama_cpp_logits(path, tokens):
    with closing(Llama(str(path), n_ctx=512, logits_all=True, verbose=False)) as model:
        model.eval(tokens)
        return np.array(model.scores[: len(tokens)])


def quantized(source, path, mix):
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    settings.pure = mix == "Q2_K"  # whose mix gives ffn_down Q3_K
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), settings) == 0
    return path


@pytest.fixture(scope="module")
def cpu():
    with closing(open_device("cpu", 1 << 30, 1)) as device:
        yield device


@pytest.fixture(scope="module")
def tokens():
    with closing(Llama(str(smol()), vocab_only=True, verbose=False)) as model:
        return model.tokenize(TEXT.encode(), special=True)


# llama.cpp rounds TQ2_0's activations in blocks of 256, which alone puts it about 0.02 from exact.
@pytest.mark.parametrize(
    ("make", "type", "tolerance"),
    [
        (smol, "F16", 0.01),
        (smol, "Q8_0", 0.01),
        (smol, "Q4_0", 0.01),
        (lift, "TQ2_0", 0.05),
        (lift, "Q2_0", 0.05),
    ],
)
def test_real_models(make, type, tolerance, tokens):
    path = make(type)
    exact, theirs, ours = (run(path, tokens) for run in (reference.logits, llama_cpp_logits, model_logits))
    print(f"exact to llama.cpp {mean_kl(exact, theirs):.4f}, exact to ours {mean_kl(exact, ours):.4f}")
    assert mean_kl(exact, theirs) < tolerance
    assert mean_kl(theirs, ours) < tolerance
    assert mean_kl(exact, ours) < 0.01


# Only ffn_down, whose input has the worst outliers, fits blocks of 256. The rest get smaller blocks.
@pytest.mark.parametrize("mix", ["Q2_K", "Q3_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS", "Q4_1", "Q5_1"])
def test_files_that_llama_cpp_quantized(mix, tokens, tmp_path):
    path = quantized(smol("F16"), tmp_path / "mixed.gguf", mix)
    exact = reference.logits(path, tokens)
    theirs = mean_kl(exact, llama_cpp_logits(path, tokens))
    ours = [mean_kl(exact, model_logits(path, tokens, generated_from=start)) for start in (len(tokens), 1)]
    print(f"exact to llama.cpp {theirs:.4f}, to our prefill {ours[0]:.4f}, to our decode {ours[1]:.4f}")
    assert theirs < 0.05 and max(ours) < max(theirs, 0.01)


# For scale: ignoring the RoPE scaling or the `.scale` tensors here costs a KL divergence of about 0.3 to 1.
@pytest.mark.parametrize(
    "features",
    [
        {"arch": "llama", "type": "TQ1_0", "rope_freqs": True, "tied": False},
        {"arch": "llama", "type": "Q1_0", "rope_stretch": 4},
        {"arch": "qwen2", "type": "Q4_K"},
        {"arch": "qwen3", "type": "Q2_0", "head_size": 128, "yarn": (4, 128)},
        {"arch": "bitnet", "type": "TQ2_0"},
    ],
    ids=lambda features: "-".join(map(str, features.values())),
)
@pytest.mark.parametrize("run", [reference.logits, model_logits])
def test_small_random_models(tmp_path, features, run):
    path = write_tiny_model(tmp_path / "model.gguf", **features)
    tokens = np.random.default_rng(0).integers(0, 384, 100).tolist()
    assert mean_kl(llama_cpp_logits(path, tokens), run(path, tokens)) < 0.002


# It ignores these two families' windows, which `transformers` checks.
WITHOUT_WINDOWS = {"mistral": {"window": 0}, "phi3": {"window": 0}}
VARIANTS = {
    **{family: {"arch": family, **WITHOUT_WINDOWS.get(family, {})} for family in FAMILIES},
    "phi3 with short factors": {
        "arch": "phi3",
        "window": 0,
        "context": 1024,
        "original_context": 512,
        "metadata": {"phi3.context_length": 512},
    },
    "qwen35 with a draft layer": {"arch": "qwen35", "layers": 5, "draft_layers": 1},
    "gemma3 of 62 layers": {
        "arch": "gemma3",
        "layers": 62,
        "hidden": 96,
        "ffn": 64,
        "heads": 2,
        "head_size": 32,
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_families(cpu, tmp_path, variant):
    path = write_tiny_model(tmp_path / "model.gguf", type="F32", **VARIANTS[variant])
    theirs, routed = llama_cpp_logits(path, TOKENS), FAMILIES[VARIANTS[variant]["arch"]].experts
    gaps = [gap(theirs, ours, routed) for ours in (reference.logits(path, TOKENS), stepped_logits(cpu, path))]
    print(f"llama.cpp to exact {gaps[0]:.1e}, to ours {gaps[1]:.1e}")
    assert max(gaps) < 3e-3


@pytest.mark.parametrize(
    "features",
    [
        {"arch": "qwen35"},
        {"arch": "qwen35", "tied": False},
        {"arch": "qwen35", "metadata": {"prism.hadamard.gdn_v_grouped": False}},
        {"arch": "qwen35moe"},
        {"arch": "qwen3"},
    ],
    ids=["version 2", "version 1", "heads as they are", "experts", "qwen3"],
)
def test_hadamard_rotation(cpu, tmp_path, features):
    path = write_tiny_model(tmp_path / "model.gguf", type="F32", rotated=True, **features)
    assert gap(llama_cpp_logits(path, TOKENS), stepped_logits(cpu, path)) < 1e-3


# Its quantizer rewrites the header, picks a type for each tensor, and another where rows aren't whole blocks.
@pytest.mark.parametrize("mix", ["Q4_K_M", "Q8_0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_families_that_llama_cpp_quantized(cpu, tmp_path, family, mix):
    changes = {"ffn": 352} | ({"expert_ffn": 96} if FAMILIES[family].expert_ffn else {})
    source = write_tiny_model(tmp_path / "source.gguf", family, "F16", **changes)
    path = quantized(source, tmp_path / "model.gguf", mix)
    assert mix == "Q8_0" or len({tensor.type for tensor in ModelFile(path).tensors.values()}) >= 4
    # Rounding to int8 changes some close choices of experts.
    tolerance = 0.01 if FAMILIES[family].experts else 0.003
    assert mean_kl(reference.logits(path, TOKENS), stepped_logits(cpu, path)) < tolerance


def test_a_ternary_llama_as_llama_cpp_quantizes_it(cpu, tmp_path):
    """As TriLM's files were made."""
    source = write_tiny_model(tmp_path / "source.gguf", type="F16", tied=False, kv_heads=4)
    file = ModelFile(path := quantized(source, tmp_path / "model.gguf", "TQ2_0"))
    types = [file.tensors[f"{name}.weight"].type.name for name in ("token_embd", "blk.0.attn_q", "output")]
    assert types == ["Q4_K", "TQ2_0", "Q6_K"]
    assert mean_kl(llama_cpp_logits(path, TOKENS), stepped_logits(cpu, path)) < 0.002
