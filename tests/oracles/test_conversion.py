"""A small random model of each family from `transformers`, converted, on our CPU back end and llama.cpp."""

import json

import numpy as np
import pytest
import torch
import transformers

from nexamux.cli.convert import convert
from tests import reference
from tests.oracles.test_llama_cpp import llama_cpp_logits
from tests.oracles.test_transformers import SIZES as TINY_SIZES
from tests.running import model_logits
from tests.weights.checkpoints import write_tokenizer

TOKENS = np.random.default_rng(0).integers(0, 256, 100).tolist()
SIZES = TINY_SIZES | {"num_hidden_layers": 4, "pad_token_id": 299}
LOCAL, FULL = "sliding_attention", "full_attention"
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "long_factor": np.linspace(1, 8, 24).tolist(),
    "short_factor": np.linspace(1, 2, 24).tolist(),
}
GEMMA3 = {
    "head_dim": 32,
    "sliding_window": 24,
    "layer_types": [LOCAL, FULL] * 2,
    "query_pre_attn_scalar": 48,
    "rope_parameters": {
        FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        LOCAL: {"rope_type": "default", "rope_theta": 5e3},
    },
}
GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 24,
    "layer_types": [LOCAL, FULL] * 2,
    "final_logit_softcapping": 8.0,
}
KEYS_AS_VALUES = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
PER_LAYER = GEMMA4 | {
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 384,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
QWEN35 = {
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [3, 3, 2]},
}
MINISTRAL3 = {
    "model_type": "ministral3",
    "head_dim": 32,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "original_max_position_embeddings": 32}
    | {"factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 256}
# The model's type, its settings, and those of the multimodal model around it.
CASES = {
    "mistral": ("mistral", {"sliding_window": 24}, None),
    "mistral-small": (
        "mistral3",
        {"model_type": "mistral", "sliding_window": None},
        {"vision_config": VISION},
    ),
    "ministral3": ("mistral3", MINISTRAL3, {"vision_config": VISION, "tie_word_embeddings": False}),
    "phi3": ("phi3", {"sliding_window": 24}, None),
    "phi3-longrope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}, None),
    "lfm2": ("lfm2", {"full_attn_idxs": [1, 3], "intermediate_size": 700}, None),
    "gemma3": ("gemma3_text", GEMMA3, None),
    "gemma3-vision": ("gemma3", GEMMA3, {"vision_config": VISION}),
    "gemma4": ("gemma4_text", KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0}, None),
    "gemma4-vision": ("gemma4", PER_LAYER, {"vision_config": VISION | {"num_key_value_heads": 1}}),
    "gemma4-unified": ("gemma4_unified", KEYS_AS_VALUES, {}),
    "qwen35": ("qwen3_5_text", QWEN35, None),
    "qwen35-vision": ("qwen3_5", QWEN35, {"vision_config": QWEN_VISION, "tie_word_embeddings": True}),
}


def random_model(model_type, settings, around=None):
    torch.manual_seed(0)
    if around is None:
        config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(model_type, text_config=SIZES | settings, **around)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weights in model.state_dict().items():
        if weights.ndim > 1:
            torch.nn.init.normal_(weights, 0, weights[0].numel() ** -0.5)
        elif weights.is_floating_point():
            weights += 0.2 * torch.randn_like(weights)
            if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
                weights *= 0.2  # nothing else scales its scores
    return model.eval()


def converted(folder, capsys, kind="F32"):
    convert(folder, type=kind, models=folder / "out")
    return folder / "out" / capsys.readouterr().out.strip()


def logits_of(model):
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    assert logits.std() > 0.5  # flat logits would agree with anything
    return logits


@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_gives_the_same_logits(tmp_path, capsys, case):
    model = random_model(*CASES[case])
    model.save_pretrained(tmp_path, max_shard_size="2MB")
    write_tokenizer(tmp_path)
    theirs, path = logits_of(model), converted(tmp_path, capsys)
    assert reference.mean_kl(theirs, model_logits(path, TOKENS)) < 1e-4
    # llama.cpp has no window for these two.
    seen = CASES[case][1]["sliding_window"] if case in ("mistral", "phi3") else len(TOKENS)
    assert reference.mean_kl(theirs[:seen], llama_cpp_logits(path, TOKENS)[:seen]) < 1e-4
    rounded = converted(tmp_path, capsys, None)  # to Q8_0
    ours, llamas = (run(rounded, TOKENS)[:seen] for run in (model_logits, llama_cpp_logits))
    assert reference.mean_kl(theirs[:seen], ours) < 2 * reference.mean_kl(theirs[:seen], llamas) < 0.1


def test_the_settings_of_earlier_checkpoints_give_the_same_file(tmp_path, capsys):
    """The published ones were written before `transformers` 5 moved these."""
    earlier = {
        "gemma3": {"rope_theta": 1e6, "rope_local_base_freq": 5e3, "sliding_window_pattern": 2}
        | {
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_parameters": None,
            "layer_types": None,
        },
        "gemma4": {"global_head_dim": 64, "num_global_key_value_heads": 1, "per_layer_config": None},
        "phi3-longrope": {"rope_parameters": None, "partial_rotary_factor": 0.75}
        | {
            "rope_scaling": {"type": "su", **{key: LONG_ROPE[key] for key in ("long_factor", "short_factor")}}
        },
        "lfm2": {
            "block_ff_dim": 700,
            "intermediate_size": None,
            "layer_types": None,
            "rope_parameters": None,
        },
    }
    for case, changes in earlier.items():
        random_model(*CASES[case]).save_pretrained(folder := tmp_path / case)
        write_tokenizer(folder)
        (path := converted(folder, capsys)).rename(folder / "later")
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
        assert converted(folder, capsys) == path
        assert path.read_bytes() == (folder / "later").read_bytes(), case


def test_a_llama_in_bitnets_packed_form_as_falcons_are(tmp_path, capsys):
    from safetensors.torch import save_file
    from transformers.integrations.bitnet import pack_weights

    model = random_model("llama", {})
    model.save_pretrained(tmp_path)
    packed = dict(model.state_dict())
    for name, weights in model.named_parameters():
        if "proj" in name:
            scale, signs = (1 / weights.abs().mean()).detach().bfloat16(), torch.randint(-1, 2, weights.shape)
            weights.data.copy_(signs / scale.float())
            packed |= {name: pack_weights(signs.to(torch.int8)), f"{name}_scale": scale.reshape(1)}
    save_file(packed, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "bitnet"}})
    )
    write_tokenizer(tmp_path)
    path = converted(tmp_path, capsys, None)
    assert path.name.endswith("I2_S.gguf")
    assert np.abs(reference.logits(path, TOKENS) - logits_of(model)).max() < 1e-3
