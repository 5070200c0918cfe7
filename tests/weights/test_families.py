"""The conventions of each family's conversion. `tests/oracles/test_conversion.py` compares their logits."""

from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

from nexamux.errors import ModelError
from nexamux.models import load_model
from nexamux.weights.checkpoint_tokenizer import tokenizer_metadata
from nexamux.weights.configs import read_blueprint
from nexamux.weights.tensor import TensorType
from tests.weights.checkpoints import CONFIG, write_json, write_tokenizer
from tests.weights.test_convert import converted, values

MLP = {"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96)}
NORMS = {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
QUERIES = {"self_attn.q_proj": (64, 64), "self_attn.q_norm": (16,), "self_attn.o_proj": (64, 64)}
KEYS = {"self_attn.k_proj": (32, 64), "self_attn.k_norm": (16,), "self_attn.v_proj": (32, 64)}
LLAMA = {name: dims for name, dims in (NORMS | QUERIES | KEYS | MLP).items() if "_norm" not in name}
GEMMA = (
    NORMS | QUERIES | KEYS | MLP | {"pre_feedforward_layernorm": (64,), "post_feedforward_layernorm": (64,)}
)
LFM2 = {"conv.in_proj": (192, 64), "conv.conv": (64, 1, 3), "conv.out_proj": (64, 64)}
LFM2 |= {"feed_forward.w1": (96, 64), "feed_forward.w3": (96, 64), "feed_forward.w2": (64, 96)}
LFM2 |= {"operator_norm": (64,), "ffn_norm": (64,)}
LFM2_SETTINGS = {"block_ff_dim": 100, "block_multiple_of": 32, "full_attn_idxs": []}


def checkpoint(folder, architecture, layers, first=None, prefix="model.", **config):
    """Returns its weights, by their names after `prefix`. Any other prefix makes it multimodal."""
    shapes = {"embed_tokens": (320, 64)} | (first or {"norm": (64,)})
    shapes |= {f"layers.{n}.{name}": layer[name] for n, layer in enumerate(layers) for name in layer}
    rng, bare = np.random.default_rng(0), ("A_log", "dt_bias", "layer_scalar")
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    stored = {prefix + name + ".weight" * (not name.endswith(bare)): weights[name] for name in weights}
    config = CONFIG | {"num_hidden_layers": len(layers), "head_dim": 16} | config
    if prefix != "model.":
        config, stored["model.vision_tower.patch.weight"] = {"text_config": config}, np.ones(3, np.int8)
    write_json(folder / "config.json", config | {"architectures": [architecture]})
    write_tokenizer(folder)
    save_file(stored, folder / "model.safetensors")
    return weights


def served(folder, kind=TensorType.F32):
    load_model(file := converted(folder, kind))
    return file


def test_gemma_3_has_one_added_to_its_norms_and_loses_its_vision(tmp_path):
    settings = {"query_pre_attn_scalar": 64, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    source = checkpoint(
        tmp_path, "Gemma3ForConditionalGeneration", [GEMMA], None, "language_model.model.", **settings
    )
    file = served(tmp_path)
    assert np.array_equal(values(file, "output_norm.weight")[0], source["norm"] + 1)
    assert np.array_equal(
        values(file, "blk.0.ffn_norm.weight")[0], source["layers.0.pre_feedforward_layernorm"] + 1
    )
    assert np.array_equal(
        values(file, "blk.0.attn_q_norm.weight")[0], (source["layers.0.self_attn.q_norm"] + 1) / 2
    )
    assert (file.metadata["gemma3.rope.scaling.factor"], file.metadata["gemma3.rope.freq_base"]) == (8, 1e6)


def test_gemma_4_keeps_its_norms_and_drops_the_kv_that_it_never_uses(tmp_path):
    layer = GEMMA | {"layer_scalar": (1,), "post_per_layer_input_norm": (64,)}
    layer |= {"per_layer_input_gate": (32, 64), "per_layer_projection": (64, 32)}
    first = {"norm": (64,), "per_layer_projection_norm": (32,)}
    first |= {"embed_tokens_per_layer": (320, 64), "per_layer_model_projection": (64, 64)}
    settings = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320, "global_head_dim": 16}
    settings |= {"num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2}
    source = checkpoint(
        tmp_path, "Gemma4ForConditionalGeneration", [layer] * 2, first, "model.language_model.", **settings
    )
    file = served(tmp_path)
    assert np.array_equal(values(file, "per_layer_token_embd.weight"), source["embed_tokens_per_layer"])
    assert np.array_equal(values(file, "output_norm.weight")[0], source["norm"])
    assert values(file, "rope_freqs.weight")[0] == pytest.approx([1, 1, *[1e30] * 6])
    assert "blk.0.attn_k.weight" in file.tensors and "blk.1.attn_k.weight" not in file.tensors


def test_qwen_35s_key_heads_take_turns_among_its_value_heads(tmp_path, monkeypatch):
    monkeypatch.setattr("nexamux.weights.checkpoint._PIECE_WEIGHTS", 64 * 7)
    net = {"in_proj_qkv": (256, 64), "in_proj_z": (128, 64), "in_proj_a": (4, 64), "in_proj_b": (4, 64)}
    net |= {"conv1d": (256, 1, 4), "A_log": (4,), "dt_bias": (4,), "norm": (32,), "out_proj": (64, 128)}
    layer = NORMS | MLP | {f"linear_attn.{name}": net[name] for name in net}
    heads = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 32, "value_head_dim": 32}
    source = checkpoint(tmp_path, "Qwen3_5ForCausalLM", [layer], **{f"linear_{k}": heads[k] for k in heads})
    file, net = served(tmp_path), {name: source[f"layers.0.linear_attn.{name}"] for name in net}
    order = [0, 2, 1, 3]
    rows = [32 * head + row for head in order for row in range(32)]
    channels = [*range(128), *(128 + row for row in rows)]
    expected = {
        "attn_qkv.weight": net["in_proj_qkv"][channels],
        "ssm_conv1d.weight": net["conv1d"][channels, 0],
        "attn_gate.weight": net["in_proj_z"][rows],
        "ssm_out.weight": net["out_proj"][:, rows],
        "ssm_alpha.weight": net["in_proj_a"][order],
        "ssm_beta.weight": net["in_proj_b"][order],
        "ssm_a": -np.exp(net["A_log"][order]),
        "ssm_dt.bias": net["dt_bias"][order],
        "ssm_norm.weight": net["norm"],
        "post_attention_norm.weight": source["layers.0.post_attention_layernorm"] + 1,
    }
    for name, wanted in expected.items():
        assert np.array_equal(values(file, f"blk.0.{name}").squeeze(), wanted), name


def test_lfm2s_taps_stay_floats_and_its_width_is_worked_out(tmp_path):
    source = checkpoint(tmp_path, "Lfm2ForCausalLM", [LFM2], {"embedding_norm": (64,)}, **LFM2_SETTINGS)
    file = served(tmp_path, TensorType.Q8_0)
    assert np.array_equal(values(file, "blk.0.shortconv.conv.weight"), source["layers.0.conv.conv"][:, 0])


def test_phi_3s_longrope_becomes_two_tensors_and_a_magnitude(tmp_path):
    layer = NORMS | {"self_attn.qkv_proj": (128, 64), "self_attn.o_proj": (64, 64)}
    layer |= {"mlp.gate_up_proj": (192, 64), "mlp.down_proj": (64, 96)}
    rope = {"type": "longrope", "long_factor": [2, 3, 4, 5], "short_factor": [1, 1, 1, 2]}
    settings = {"rope_scaling": rope, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 16}
    checkpoint(tmp_path, "Phi3ForCausalLM", [layer], **settings)
    file = served(tmp_path)
    assert values(file, "rope_factors_long.weight").tolist() == [rope["long_factor"]]
    assert file.metadata["phi3.rope.scaling.attn_factor"] == pytest.approx(1.75**0.5)


@pytest.mark.parametrize("window", [32, None])
def test_mistral_keeps_its_window_and_its_whole_context(tmp_path, window):
    checkpoint(
        tmp_path,
        "MistralForCausalLM",
        [LLAMA],
        sliding_window=window,
        rope_theta=None,
        max_position_embeddings=8192,
    )
    metadata = served(tmp_path).metadata
    assert (metadata.get("llama.attention.sliding_window"), metadata["llama.context_length"]) == (
        window,
        8192,
    )


def test_mistral_3_is_converted_as_the_text_model_inside_it(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.25}
    wrapped = partial(
        checkpoint, tmp_path, "Mistral3ForConditionalGeneration", [LLAMA], None, "language_model.model."
    )
    wrapped(model_type="ministral3", rope_parameters=rope)
    assert served(tmp_path).metadata["mistral3.attention.temperature_scale"] == 0.25
    wrapped(model_type="mistral")
    assert read_blueprint(tmp_path).shape.arch == "llama"
    wrapped(model_type="mistral9")
    with pytest.raises(ModelError, match="'mistral9' can't be converted"):
        read_blueprint(tmp_path)


def test_mistrals_vocabulary_gets_its_own_pattern_where_the_file_has_llamas(tmp_path):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    steps = [{"type": "Split", "pattern": {"Regex": pattern}}, {"type": "ByteLevel", "use_regex": False}]
    marks = [{"id": 3, "content": "[INST]"}, {"id": 4, "content": "[/INST]"}]
    for added, pre in (([], "llama-bpe"), (marks, "tekken")):
        splitting = {"type": "Sequence", "pretokenizers": steps}
        write_tokenizer(tmp_path, {"ignore_merges": True}, pre_tokenizer=splitting, added_tokens=added)
        assert tokenizer_metadata(tmp_path, 320)["tokenizer.ggml.pre"] == pre


def test_mistral_with_a_window_in_only_some_layers_is_refused(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    checkpoint(tmp_path, "MistralForCausalLM", [LLAMA] * 2, sliding_window=32, layer_types=kinds)
    with pytest.raises(ModelError, match="only some layers"):
        read_blueprint(tmp_path)


def test_a_text_model_may_keep_the_names_of_the_multimodal_one_that_it_came_from(tmp_path):
    source, shard = checkpoint(tmp_path, "LlamaForCausalLM", [LLAMA]), tmp_path / "model.safetensors"
    save_file({f"model.language_model.{name}.weight": source[name] for name in source}, shard)
    assert np.array_equal(values(served(tmp_path), "token_embd.weight"), source["embed_tokens"])


def test_a_templates_own_file_wins_and_the_one_for_tools_is_kept(tmp_path):
    write_tokenizer(tmp_path)
    named = [{"name": name, "template": f"listed {name}"} for name in ("default", "rag", "tool_use")]
    write_json(tmp_path / "tokenizer_config.json", {"chat_template": named})
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffé\r\nb".encode())
    assert {key: text for key, text in tokenizer_metadata(tmp_path, 320).items() if "template" in key} == {
        "tokenizer.chat_template": "é\nb",
        "tokenizer.chat_template.tool_use": "listed tool_use",
    }
