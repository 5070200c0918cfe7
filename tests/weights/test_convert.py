import re
import tracemalloc

import numpy as np
import pytest
from gguf import TokenType

from nexamux.errors import ModelError
from nexamux.weights.checkpoint_tokenizer import tokenizer_metadata
from nexamux.weights.convert import convert
from nexamux.weights.file import ModelFile
from nexamux.weights.header import stored_bytes
from nexamux.weights.synthetic import CHATML
from nexamux.weights.tensor import TensorType
from tests.model_files import dequantize
from tests.weights.checkpoints import (
    WIDE,
    ternary_weights,
    weights,
    write_checkpoint,
    write_json,
    write_tokenizer,
)


def converted(folder, kind=TensorType.F32):
    convert(folder, folder / "out.gguf", kind)
    return ModelFile(folder / "out.gguf")


def values(file, name):
    tensor = file.tensors[name]
    return dequantize(
        tensor.type,
        file.read(tensor.offset, stored_bytes(tensor.type, tensor.shape)),
        tensor.rows,
        tensor.columns,
    )


@pytest.mark.parametrize("shards", [1, 3])
def test_weights_arrive_intact_with_rope_pairs_side_by_side(tmp_path, shards):
    file = converted(write_checkpoint(tmp_path / "c", shards=shards), TensorType.BF16)
    source = weights()
    assert np.array_equal(
        values(file, "blk.0.ffn_down.weight"), source["model.layers.0.mlp.down_proj.weight"]
    )
    order = [16 * head + pair + half for head in range(2) for pair in range(8) for half in (0, 8)]
    keys = source["model.layers.0.self_attn.k_proj.weight"]
    assert np.array_equal(values(file, "blk.0.attn_k.weight"), keys[order])
    assert file.tensors["blk.0.attn_norm.weight"].type is TensorType.F32


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("nexamux.weights.checkpoint._PIECE_WEIGHTS", 1 << 14)


def assert_same_weights(file, expected):
    for name in expected.tensors:
        assert np.array_equal(values(file, name), values(expected, name)), name


@pytest.mark.parametrize(
    ("group", "dtype", "asked", "kind"),
    [
        (None, np.float16, None, "TQ2_0"),
        (128, np.float16, None, "PQ2_0"),
        (64, np.float16, None, "Q2_0"),
        (None, np.float32, None, "I2_S"),
        (256, np.float16, TensorType.TQ1_0, "TQ1_0"),
    ],
)
def test_ternary_floats_are_packed_without_loss(tmp_path, small_pieces, group, dtype, asked, kind):
    folder = write_checkpoint(tmp_path / "c", source := ternary_weights(group, dtype), **WIDE)
    file = converted(folder, asked)
    assert {t.type.name for name, t in file.tensors.items() if "blk" in name and t.rows > 1} == {kind}
    assert np.array_equal(values(file, "blk.0.ffn_up.weight"), source["model.layers.0.mlp.up_proj.weight"])
    assert_same_weights(file, converted(folder))


def test_a_ternary_type_is_never_forced(tmp_path):
    with pytest.raises(ModelError, match=r"TQ2_0 can't hold blk\.0\.attn_q"):
        converted(write_checkpoint(tmp_path / "c", ternary_weights(64), **WIDE), TensorType.TQ2_0)
    assert converted(write_checkpoint(tmp_path / "d"), None).tensors["token_embd.weight"].type.name == "Q8_0"


@pytest.mark.parametrize(("layer", "factor"), [("bitlinear", 1 / 3), ("autobitlinear", 3)])
def test_bitnets_packed_weights_arrive_exactly(tmp_path, small_pieces, layer, factor):
    plain = ternary_weights(None, np.float32)
    packed = dict(plain)
    for name in [name for name in plain if "proj" in name]:
        signs = np.sign(plain[name])
        plain[name] = signs * np.float32(factor)
        packed[name] = sum((part + 1) * 4**i for i, part in enumerate(np.split(signs, 4))).astype(np.uint8)
        packed[f"{name}_scale"] = np.float32([3])
    method = {"quant_method": "bitnet", "linear_class": layer}
    file = converted(write_checkpoint(tmp_path / "c", packed, quantization_config=method, **WIDE), None)
    assert file.tensors["blk.0.attn_k.weight"].type.name == ("I2_S" if layer == "bitlinear" else "TQ2_0")
    assert_same_weights(file, converted(write_checkpoint(tmp_path / "d", plain, **WIDE)))


def test_no_matrix_is_held_whole_even_packed(tmp_path, small_pieces):
    wide = np.ones((1 << 15, 64), np.float16)
    mlp = {"gate": wide, "up": wide, "down": wide.T.copy()}
    tensors = {f"model.layers.0.mlp.{name}_proj.weight": matrix for name, matrix in mlp.items()}
    folder = write_checkpoint(tmp_path / "c", tensors, intermediate_size=len(wide))
    tracemalloc.start()
    convert(folder, tmp_path / "out.gguf", TensorType.Q8_0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < wide.size * 3 // 4  # Q8_0 takes over a byte a weight


@pytest.mark.parametrize("is_a_copy", [False, True])
def test_a_stored_head_is_dropped_only_if_it_repeats_the_embedding(tmp_path, is_a_copy):
    embedding = weights()["model.embed_tokens.weight"]
    folder = write_checkpoint(tmp_path / "c", {"lm_head.weight": embedding if is_a_copy else -embedding})
    assert ("output.weight" not in converted(folder).tensors) == is_a_copy


def test_llama_3_scaling_slows_only_the_slow_pairs(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    folder = write_checkpoint(tmp_path / "c", rope_scaling=rope | {"original_max_position_embeddings": 128})
    # The pairs turn 20.4, 6.4, 2.04 and then under 1 times in 128 positions.
    divisors = values(converted(folder), "rope_freqs.weight")[0]
    assert divisors == pytest.approx([1, 1, 2.339, 8, 8, 8, 8, 8], rel=1e-3)


def test_yarn_is_recorded_and_extends_the_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4, "rope_theta": 5e6}
    file = converted(write_checkpoint(tmp_path / "c", rope_parameters=rope))
    keys = ("rope.scaling.type", "rope.scaling.original_context_length", "context_length", "rope.freq_base")
    assert [file.metadata[f"llama.{key}"] for key in keys] == ["yarn", 128, 512, 5e6]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"architectures": ["GemmaForCausalLM"]}, "'GemmaForCausalLM' can't be converted"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"quantization_config": {"quant_method": "gptq"}}, "GPTQ"),
        ({"quantization_config": {"quant_method": "bitnet", "quantization_mode": "online"}}, "for training"),
        ({"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 8}, "'Qwen3MoeForCausalLM' is a mixture"),
        ({"text_config": {"enable_moe_block": True}}, "pull a GGUF"),
        ({"architectures": ["Gemma3ForCausalLM"], "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"architectures": ["Gemma4ForCausalLM"]}, "vocab_size_per_layer"),
        ({"architectures": ["Qwen3_5ForCausalLM"], "linear_num_key_heads": 3}, "no multiple"),
        ({"architectures": ["Lfm2ForCausalLM"], "layer_types": ["conv"] * 2}, "2 layer_types for 1 layers"),
        (
            {"architectures": ["Phi3ForCausalLM"], "rope_scaling": {"type": "su", "long_factor": [1]}},
            "lacks short_factor",
        ),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"head_dim": 24}, "head size is 24"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"rope_scaling": {"type": "yarn"}}, "lacks factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 16}}, "beta_fast"),
        ({"intermediate_size": 128}, "calls for (128, 64)"),
        ({"tie_word_embeddings": False}, "no tensor for output.weight"),
        ({"tensors": {"model.norm.weight": None}}, "no tensor for output_norm.weight"),
        ({"tensors": {"model.norm.weight": np.ones(64, np.int8)}}, "is I8"),
        ({"tensors": {"model.layers.0.mlp.up_proj.bias": np.ones(96, np.float32)}}, "up_proj.bias' is not"),
    ],
)
def test_what_cannot_be_converted_faithfully_is_refused(tmp_path, changes, reason):
    with pytest.raises(ModelError, match=re.escape(reason)):
        converted(write_checkpoint(tmp_path / "c", **changes))


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model.safetensors.index.json", "model-1.safetensors"]
)
def test_a_truncated_file_is_named(tmp_path, name):
    folder = write_checkpoint(tmp_path / "c", shards=2)
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(ModelError, match=name):
        converted(folder)


def test_shards_outside_the_folder_are_refused(tmp_path):
    folder = write_checkpoint(tmp_path / "c", shards=2)
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"x": "../other.safetensors"}})
    with pytest.raises(ModelError, match="outside its folder"):
        converted(folder)


def tokenizer_keys(folder, vocab_size=320, arch=""):
    metadata = tokenizer_metadata(folder, vocab_size, arch)
    return {key.rpartition(".")[2]: value for key, value in metadata.items()}


def test_tokens_template_and_stops_are_carried_over(tmp_path):
    first = [{"SpecialToken": {"id": "<|endoftext|>"}}, {"Sequence": {"id": "A"}}]
    write_tokenizer(tmp_path, post_processor={"type": "TemplateProcessing", "single": first})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [258, 256]})
    keys = tokenizer_keys(tmp_path)
    assert (keys["pre"], keys["chat_template"], keys["merges"][0]) == ("gpt-2", CHATML, "Ġ a")
    assert (keys["add_bos_token"], keys["eos_token_id"], keys["eot_token_id"]) == (True, 258, 256)
    kinds = [keys["token_type"][index] for index in (0, 256, 257, 319)]
    assert kinds == [TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED]
    with pytest.raises(ModelError, match="the model has 299 tokens"):
        tokenizer_keys(tmp_path, 299)


@pytest.mark.parametrize(
    "fields",
    [
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}},
        {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": r"\w+"}}},
        {"normalizer": {"type": "Lowercase"}},
        {"model": {"ignore_merges": True}},
    ],
)
def test_an_unfamiliar_tokenizer_is_not_guessed_at(tmp_path, fields):
    write_tokenizer(tmp_path, **fields)
    with pytest.raises(ModelError, match="splits text in a way"):
        tokenizer_keys(tmp_path)


@pytest.mark.parametrize(("arch", "spaces"), [("gemma3", "  "), ("gemma4", "▁▁")])
def test_gemmas_tokens_are_typed_as_in_llama_cpps_files(tmp_path, arch, spaces):
    vocab = {token: index for index, token in enumerate(["<0x0A>", "▁", "▁▁", "<|channel>"])}
    added = [(2, "▁▁", False), (3, "<|channel>", True), (4, "<image_soft_token>", True)]
    write_tokenizer(
        tmp_path,
        {"vocab": vocab, "merges": ["▁ ▁"], "byte_fallback": True},
        normalizer={"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        pre_tokenizer={"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"},
        added_tokens=[dict(zip(("id", "content", "special"), token, strict=True)) for token in added],
    )
    write_json(tmp_path / "generation_config.json", {"suppress_tokens": [1, 4]})
    keys = tokenizer_keys(tmp_path, 4, arch)
    assert (keys["tokens"][2], keys["add_space_prefix"], keys["suppress_tokens"]) == (spaces, False, [1])
    assert (keys["model"], keys["token_type"][2:]) == (
        ("llama", [4, 3]) if arch == "gemma3" else (arch, [1, 4])
    )


def test_sentencepiece_scores_follow_the_merge_order(tmp_path):
    vocab = {token: index for index, token in enumerate(["<unk>", "<0x0A>", "▁", "a", "▁a", "aa"])}
    model = {"vocab": vocab, "merges": ["a a", "▁ a"], "byte_fallback": True, "unk_token": "<unk>"}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    write_tokenizer(tmp_path, model, pre_tokenizer=spaces, added_tokens=[])
    keys = tokenizer_keys(tmp_path, 6)
    assert (keys["model"], keys["add_space_prefix"]) == ("llama", True)
    assert keys["token_type"][:3] == [TokenType.UNKNOWN, TokenType.BYTE, TokenType.NORMAL]
    assert keys["scores"][vocab["aa"]] > keys["scores"][vocab["▁a"]]
