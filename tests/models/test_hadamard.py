"""A rotated model must equal its unrotated twin."""

import pytest

from nexamux.backends.ops import Linear, Rotate
from nexamux.errors import ModelError
from nexamux.models import load_model
from nexamux.weights.file import ModelFile
from tests import reference
from tests.model_files import FAMILIES, write_tiny_model
from tests.models.passes import TOKENS, gap, stepped_logits
from tests.models.twins import unrotated_weights


def keys(**settings):
    return {f"prism.hadamard.{name}": value for name, value in settings.items()}


SOME = ["blk.0.attn_q.weight", "blk.0.attn_v.weight", "blk.1.ffn_up.weight", "blk.1.ffn_down.weight"]
VARIANTS = {
    "version 2, heads grouped": ("qwen35", {}, {}),
    "version 1, heads as they are": ("qwen35", {"tied": False}, keys(gdn_v_grouped=False, block_size=256)),
    "no signs": ("qwen3", {}, keys(sign_mode="identity", sign_widths=None, sign_values=None, block_size=32)),
    "some matrices": (
        "llama",
        {},
        keys(version=1, tied_output=None, weight_names=SOME, inverse_weight_names=None),
    ),
    "stacked matrices": ("phi3", {}, {}),
    "experts": ("qwen3moe", {}, {}),
    "columns of a wide row": ("gemma4", {}, {}),
}


def rotated_and_twin(folder, family, kind, shape, metadata):
    rotated = write_tiny_model(
        folder / "rotated.gguf", family, kind, rotated=True, metadata=metadata, **shape
    )
    return rotated, write_tiny_model(
        folder / "twin.gguf", family, kind, tensors=unrotated_weights(rotated), **shape
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_float_weights_give_the_twins_logits(cpu, tmp_path, variant):
    family, shape, metadata = VARIANTS[variant]
    rotated, twin = rotated_and_twin(tmp_path, family, "F32", shape, metadata)
    found, routed = stepped_logits(cpu, rotated, TOKENS[:30]), family in FAMILIES and FAMILIES[family].experts
    assert gap(reference.logits(twin, TOKENS[:30]), found, routed) < 2e-3


def test_bonsai_2_gives_the_twins_logits(either, tmp_path):
    rotated, twin = rotated_and_twin(tmp_path, "qwen35", "Q2_0", {}, {})
    expected = reference.logits(twin, TOKENS)
    assert reference.mean_kl(expected, stepped_logits(either, rotated, chunk=45)) < 1e-3
    ignored = write_tiny_model(tmp_path / "ignored.gguf", "qwen35", "Q2_0")
    assert reference.mean_kl(expected[:10], reference.logits(ignored, TOKENS[:10])) > 0.5


def test_matrices_that_read_one_source_share_its_rotation(tmp_path):
    program = load_model(ModelFile(write_tiny_model(tmp_path / "m.gguf", "qwen35", rotated=True))).program
    rotate, qkv_and_gate, alpha_and_beta, *_ = ops = program.units[0].ops
    assert qkv_and_gate.source.value == rotate.out and alpha_and_beta.source == rotate.source
    assert [sum(isinstance(op, kind) for op in ops) for kind in (Rotate, Linear)] == [4, 5]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (keys(version=3), "version is 3"),
        (keys(version=None), "version' is missing"),
        (keys(version=1), "tied_output"),
        (keys(tied_output=False), "tied_output"),
        (keys(version=1, tied_output=False), "rotated embedding is the output"),
        (keys(inverse_weight_names=None), "rotated embedding is the output"),
        (keys(transform="paley"), "paley"),
        (keys(axis="output"), "axis"),
        (keys(sign_mode="seeded"), "seeded"),
        (keys(seed=1), "hadamard.seed"),
        ({"other.hadamard_q4_0": 32}, "other.hadamard_q4_0"),
        (keys(block_size=96), "block_size is 96"),
        (keys(block_size=8192), "block_size is 8192"),
        (keys(block_size=512), "256 columns aren't whole"),
        (keys(sign_values=[0] * 256), "only 1 and -1"),
        (keys(sign_values=[1] * 255), "doesn't fit"),
        (keys(sign_values=[1] * 257), "longer"),
        (keys(sign_widths=[128, 128]), "repeat"),
        (keys(sign_widths=[256.0]), "sign_widths"),
        (keys(sign_widths=[128], sign_values=[1] * 128), "lacks 256"),
        (keys(weight_names=["blk.9.attn_q.weight"]), "not in the file"),
        (keys(weight_names=["blk.0.attn_q.weight"] * 2), "twice"),
        (keys(weight_names=["x"] * 1000), "more entries"),
        (keys(weight_names=["token_embd.weight"]), "and not token_embd"),
        (keys(weight_names=["blk.0.attn_norm.weight"]), "attn_norm.weight' is Hadamard-rotated"),
        (keys(weight_names=["blk.0.ffn_down_exps.weight"]), "ffn_down_exps.weight' is Hadamard-rotated"),
        (keys(weight_names=["blk.0.ffn_up_exps.weight"]), "differ in type or in rotation"),
        (keys(inverse_weight_names=["blk.0.attn_q.weight"]), "may list only"),
    ],
)
def test_a_rotation_that_cannot_be_applied_is_refused(tmp_path, settings, named):
    sizes = {"layers": 1, "experts": 3, "tied": True}
    path = write_tiny_model(tmp_path / "m.gguf", "qwen3moe", rotated=True, metadata=settings, **sizes)
    with pytest.raises(ModelError, match=named):
        load_model(ModelFile(path))
