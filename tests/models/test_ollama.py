"""A model in Ollama's own form is its twin in the usual one. The forms follow Ollama's converter."""

import numpy as np
import pytest

from nexamux.errors import ModelError
from nexamux.models import load_model
from nexamux.text.chat import encode_chat
from nexamux.text.conversation import Conversation, Message
from nexamux.text.tokenizer import load_tokenizer
from nexamux.weights.file import ModelFile
from nexamux.weights.header import STRING, Array, Header
from nexamux.weights.ollama import in_usual_form
from tests.model_files import FAMILIES, write_tiny_model
from tests.models.passes import TOKENS, stepped_logits

NARROW = {"hidden": 32, "ffn": 32, "heads": 2, "kv_heads": 1, "head_size": 16, "softcap": 0}
VISION = {"v.blk.0.attn_q.weight": np.ones((4, 32)), "mm.mm_soft_emb_norm.weight": np.ones(32)}
NO_TEMPLATE = {"tokenizer.chat_template": None}
YARN = {"beta_fast": 8.0, "beta_slow": 2.0}


def twins(folder, family, shape, usual, changes, renames, extra):
    """The usual file with the settings `usual`, and Ollama's."""
    arch = FAMILIES[family].arch

    def write(name, settings, tensors):
        keys = {key if key.startswith("tokenizer") else f"{arch}.{key}": settings[key] for key in settings}
        return write_tiny_model(folder / name, family, "F16", metadata=keys, tensors=tensors, **shape)

    file, tensors = ModelFile(write("usual.gguf", usual, {})), dict(extra)
    for name, tensor in file.tensors.items():
        new = next((name.replace(old, renames[old]) for old in renames if name.endswith(old)), name)
        tensors |= {name: None} | {new: (tensor.type, tensor.shape, file.read(tensor.offset, tensor.nbytes))}
    return file.path, write("ollama.gguf", changes, tensors)


FORMS = {
    "gemma3:4b": (
        "gemma3",
        NARROW | {"layers": 34, "eps": 1e-6},
        {},
        dict.fromkeys(("attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.freq_base_swa"))
        | dict.fromkeys(("rope.scaling.type", "rope.scaling.factor"))
        | {"mm.tokens_per_image": 256, "vision.block_count": 27},
        {},
        VISION,
    ),
    "gemma3:1b": (
        "gemma3",
        NARROW | {"layers": 26, "rope_stretch": None},
        {"rope.freq_base": 5e5, "rope.freq_base_swa": 2e3},
        {"rope.freq_base": None, "rope.global.freq_base": 5e5, "final_logit_softcapping": 30.0}
        | {"rope.freq_base_swa": None, "rope.local.freq_base": 2e3},
        {},
        {},
    ),
    "gemma4": (
        "gemma4-moe",
        {},
        {},
        {"audio.block_count": 12, "vision.block_count": 16},
        {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
        VISION | {"a.conv1d.0.weight": np.ones((4, 32))},
    ),
    "qwen3.5": (
        "qwen35moe",
        {},
        {},
        {"attention.head_count_kv": [0, 2, 0], "feed_forward_length": 0, "ssm.v_head_reordered": True}
        | {"mrope_sections": [3, 3, 2], "rope.mrope_section": [3, 3, 2], "rope.mrope_interleaved": True}
        | {"image_token_id": 300, "vision_start_token_id": 301, "vision.block_count": 27},
        {"ssm_dt.bias": "ssm_dt"},
        VISION | {"mtp.fc.weight": np.ones((4, 32))},
    ),
    "qwen3": ("qwen3moe", {}, {}, {"expert_feed_forward_length": None, "norm_top_k_prob": True}, {}, {}),
    "ministral-3": (
        "mistral3",
        {},
        {f"rope.scaling.yarn_{name}": value for name, value in (YARN | {"log_multiplier": 1.0}).items()},
        {
            f"rope.scaling.{name}": value
            for name, value in (YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}).items()
        }
        | {f"rope.scaling.yarn_{name}": None for name in (*YARN, "log_multiplier")}
        | {"attention.temperature_scale": None, "rope.scaling_beta": 0.5}
        | {"image_token_index": 10, "spatial_merge_size": 2, "mm.projector_hidden_act": "gelu"},
        {},
        VISION,
    ),
    "mistral-small3.2": (
        "mistral3",
        {"yarn": None, "growth": 0},
        {"rope.scaling.type": None, "rope.scaling.factor": None},
        {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.original_context_length": 0},
        {},
        VISION,
    ),
    "lfm2": (
        "lfm2",
        {},
        {},
        {"feed_forward_length": 768},
        {"token_embd_norm.weight": "output_norm.weight"},
        {},
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_it_gives_its_twins_logits(cpu, tmp_path, name):
    family, shape, usual, *form = FORMS[name]
    first, second = (
        stepped_logits(cpu, path, TOKENS[:48], 48) for path in twins(tmp_path, family, shape, usual, *form)
    )
    assert np.array_equal(first, second)


def spelled_in_bytes(*markers):
    """A SentencePiece vocabulary of 384 tokens."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "<bos>", "<eos>", *markers, "▁"]
    tokens += [f"<unused{number}>" for number in range(384 - len(tokens))]
    kinds = [6] * 256 + [3] * (2 + len(markers)) + [1] * (126 - len(markers))
    own = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": [0.0] * 384}
    own |= {"bos_token_id": 256, "eos_token_id": 257, "add_bos_token": True}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | NO_TEMPLATE


def prompt(path, **options):
    turns = [
        Message("system", "Be brief."),
        Message("user", "a b"),
        Message("assistant", "c"),
        Message("user", "d"),
    ]
    tokenizer = load_tokenizer(file := ModelFile(path))
    return tokenizer.decode(encode_chat(file, tokenizer, Conversation(turns, **options)).tokens)


def test_gemma_3_loses_its_image_token_and_gains_its_turns(tmp_path):
    keys = spelled_in_bytes("<start_of_turn>", "<end_of_turn>") | {"tokenizer.ggml.merges": None}
    for name, last in (("tokens", "<image_soft_token>"), ("token_type", 4), ("scores", -1000.0)):
        keys[f"tokenizer.ggml.{name}"].append(last)
    path = write_tiny_model(tmp_path / "m.gguf", "gemma3", layers=1, metadata=keys, tensors=VISION)
    assert load_tokenizer(file := ModelFile(path)).size == load_model(file).embedding.rows == 384
    assert prompt(path) == (
        "<bos><start_of_turn>user\nBe brief.\n\na b<end_of_turn>\n<start_of_turn>model\nc<end_of_turn>\n"
        "<start_of_turn>user\nd<end_of_turn>\n<start_of_turn>model\n"
    )


def test_a_special_token_that_has_no_row_is_refused(tmp_path):
    keys = {"tokenizer.ggml.eos_token_id": 383}
    tensors = VISION | {"token_embd.weight": np.ones((383, 256))}
    with pytest.raises(ModelError, match="outside the vocabulary of 383"):
        ModelFile(write_tiny_model(tmp_path / "m.gguf", "gemma3", layers=1, metadata=keys, tensors=tensors))


def test_gemma_4_goes_by_its_merges_and_gains_its_turns(tmp_path):
    keys = spelled_in_bytes("<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>")
    path = write_tiny_model(tmp_path / "m.gguf", "gemma4-moe", metadata=keys)
    assert load_tokenizer(ModelFile(path)).settings.lists_merges
    turns = "Be brief.<turn|>\n<|turn>user\na b<turn|>\n<|turn>model\nc<turn|>\n"
    turns += "<|turn>user\nd<turn|>\n<|turn>model\n"
    assert prompt(path) == f"<bos><|turn>system\n{turns}<|channel>thought\n<channel|>"
    assert prompt(path, thinking=True).startswith(f"<bos><|turn>system\n<|think|>\n{turns}")


def test_qwen_3_5_gains_its_turns_and_its_switch_for_thinking(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", "qwen35", layers=1, metadata=NO_TEMPLATE, tensors=VISION)
    end = "<|im_start|>user\nd<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert prompt(path).endswith(end) and prompt(path, thinking=False).endswith(f"{end}\n</think>\n\n")


def test_mistral_3_gains_its_pre_tokenizer_and_its_turns(tmp_path):
    keys = NO_TEMPLATE | {"tokenizer.ggml.pre": "default"}
    path = write_tiny_model(tmp_path / "m.gguf", "mistral3", metadata=keys, tensors=VISION)
    assert ModelFile(path).get("tokenizer.ggml.pre", str) == "tekken"
    assert prompt(path).endswith(
        "[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]a b[/INST]c<|im_end|>[INST]d[/INST]"
    )


@pytest.mark.parametrize(("bos", "pre"), [(128_000, "llama-bpe"), (1, None)])
def test_llama_3_is_known_by_its_vocabulary(bos, pre):
    keys = {"tokenizer.ggml.tokens": Array(STRING, 128_256, 0, 0), "tokenizer.ggml.bos_token_id": bos}
    header = in_usual_form(Header({"general.architecture": "llama", **keys}, {}), None)
    assert header.metadata.get("tokenizer.ggml.pre") == pre
