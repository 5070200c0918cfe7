"""Small random models against `transformers`, and its tokenizers against our conversion of them."""

import json
from contextlib import closing

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from llama_cpp import Llama
from transformers.convert_slow_tokenizer import TikTokenConverter

from benchmarks.make_model import SOURCE
from nexamux.weights.checkpoint_tokenizer import tokenizer_metadata
from nexamux.weights.convert import convert
from nexamux.weights.file import ModelFile
from nexamux.weights.pull import download_checkpoint
from nexamux.weights.synthetic import vocabulary
from nexamux.weights.tensor import TensorType
from tests import reference
from tests.model_files import dequantize, smol, write_tiny_model
from tests.running import model_logits
from tests.weights.checkpoints import write_checkpoint, write_tokenizer

TOKENS = np.random.default_rng(0).integers(0, 384, 100).tolist()
# The shape of `write_tiny_model`.
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 384,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 256,
    "eos_token_id": 258,
}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def assert_same_logits(model, path):
    with torch.no_grad():
        theirs = model.eval()(torch.tensor([TOKENS])).logits[0].numpy()
    assert theirs.std() > 0.5  # flat logits would agree with anything
    assert np.abs(reference.logits(path, TOKENS) - theirs).max() < 1e-3
    assert reference.mean_kl(theirs, model_logits(path, TOKENS)) < 0.001


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA_3}),
        ("llama", {"rope_parameters": ROPE | {"rope_type": "linear", "factor": 4.0}}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 128, "rope_parameters": YARN | {"rope_theta": 1e6}}),
    ],
    ids=["llama", "llama3", "linear", "qwen2", "qwen3-yarn"],
)
def test_converted_checkpoints(tmp_path, model_type, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weights in model.named_parameters():
        spread = 0.3 if weights.ndim == 1 else weights.shape[1] ** -0.5
        torch.nn.init.normal_(weights, float("norm" in name), spread)
    model.save_pretrained(tmp_path, max_shard_size="2MB")
    write_tokenizer(tmp_path)
    convert(tmp_path, tmp_path / "model.gguf", TensorType.F32)
    assert_same_logits(model, tmp_path / "model.gguf")


def test_bitnet_b158(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf", "bitnet-b1.58", TensorType.I2_S)
    config = transformers.BitNetConfig(**SIZES, tie_word_embeddings=True, rope_parameters=ROPE)
    assert_same_logits(with_weights_of(path, config, gguf.MODEL_ARCH.BITNET), path)


def test_mistrals_window(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf", "mistral", "F32", tied=False)
    config = transformers.MistralConfig(**SIZES, rope_parameters=ROPE, sliding_window=40)
    assert_same_logits(with_weights_of(path, config, gguf.MODEL_ARCH.LLAMA), path)


def test_mistral_3s_scores_grow_with_the_position(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf", "mistral3", "F32", tied=False)
    rope = YARN | {"factor": 16.0, "original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.5}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    config = transformers.Ministral3Config(**SIZES, head_dim=64, rope_parameters=rope)
    assert_same_logits(with_weights_of(path, config, gguf.MODEL_ARCH.LLAMA), path)


def test_phi_3s_window_and_longrope(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf", "phi3", "F32")
    rope = ROPE | {"rope_type": "longrope", "partial_rotary_factor": 0.75}
    rope |= {"long_factor": np.linspace(1, 8, 24).tolist(), "short_factor": np.linspace(1, 2, 24).tolist()}
    config = transformers.Phi3Config(
        **SIZES,
        pad_token_id=None,
        rope_parameters=rope,
        original_max_position_embeddings=64,
        sliding_window=40,
    )
    assert_same_logits(with_weights_of(path, config, gguf.MODEL_ARCH.PHI3), path)


def with_weights_of(path, config, arch):
    file, model = ModelFile(path), transformers.AutoModelForCausalLM.from_config(config)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for name, weights in model.named_parameters():
        # The gguf package knows the sub-norms only by the names of earlier checkpoints.
        known_as = name.replace("attn_sub_norm", "inner_attn_ln").replace("ffn_sub_norm", "ffn_layernorm")
        tensor = file.tensors[names.get_name(known_as, try_suffixes=(".weight",))]
        data = file.read(tensor.offset, file.size - tensor.offset)
        values = dequantize(tensor.type, data, tensor.rows, tensor.columns)
        if arch is gguf.MODEL_ARCH.LLAMA and name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, 32, 2, tensor.columns).swapaxes(1, 2)  # from interleaved pairs
        weights.data.copy_(torch.from_numpy(values).reshape(weights.shape))
    return model


def test_llama_cpp_reads_the_converted_tokenizer_as_transformers_reads_the_original():
    text = "<|im_start|>user\nIt's 12345  km to Zürich,\n\n\t日本 🙂<|im_end|>"
    original = transformers.AutoTokenizer.from_pretrained(download_checkpoint(SOURCE))
    with closing(Llama(str(smol()), vocab_only=True, verbose=False)) as converted:
        assert converted.tokenize(text.encode(), special=True) == original.encode(text)
        assert converted.metadata["tokenizer.chat_template"] == original.chat_template


def test_the_tokenizers_that_transformers_writes_are_recognized(tmp_path):
    made = vocabulary(300)
    vocab = {token: index for index, token in enumerate(made["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split()) for merge in made["tokenizer.ggml.merges"]]
    tiktoken = TikTokenConverter()
    tiktoken.extract_vocab_merges_from_model = lambda _: (vocab, merges)
    originals = {
        "gpt-2": transformers.GPT2Tokenizer(vocab, merges),
        "qwen2": transformers.Qwen2Tokenizer(vocab, merges),
        "llama-bpe": transformers.PreTrainedTokenizerFast(tokenizer_object=tiktoken.converted()),
        "sentencepiece": transformers.LlamaTokenizer(vocab, merges),
    }
    for name, tokenizer in originals.items():
        tokenizer.save_pretrained(tmp_path / name)
        assert tokenizer_metadata(tmp_path / name, 384).get("tokenizer.ggml.pre", "sentencepiece") == name


def test_llama_cpp_reads_converted_sentencepiece_as_transformers_reads_the_original(tmp_path):
    text = "the other brother rather gathers heather there, and then another mother bothers them"
    trained = tokenizers.SentencePieceBPETokenizer()
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained.train_from_iterator([text], vocab_size=300, min_frequency=1, special_tokens=specials)
    bpe = json.loads(trained.to_str())["model"]
    original = transformers.LlamaTokenizer(bpe["vocab"], [tuple(pair) for pair in bpe["merges"]])
    folder = write_checkpoint(tmp_path / "checkpoint")
    original.save_pretrained(folder)
    convert(folder, tmp_path / "model.gguf", TensorType.F32)
    sample = "neither the feather nor  the\nweather é bothers another"
    with closing(Llama(str(tmp_path / "model.gguf"), vocab_only=True, verbose=False)) as converted:
        assert converted.tokenize(sample.encode()) == original.encode(sample)
