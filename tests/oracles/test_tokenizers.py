"""Each family's kind of tokenizer, trained small by `tokenizers` and converted, against it and llama.cpp."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import transformers
from llama_cpp import Llama
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as cut
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from nexamux.text.stream import TextStream
from nexamux.text.tokenizer import load_tokenizer
from nexamux.text.words import SPLIT_RULES
from nexamux.weights.checkpoint_tokenizer import tokenizer_metadata
from nexamux.weights.file import ModelFile
from nexamux.weights.writer import write_gguf
from tests.text.vocabularies import FRAGMENTS, random_texts

MIXED = [
    *(fragment for fragment in FRAGMENTS if fragment != "e\u0301"),  # GGUF can't ask for NFC
    *[" " * 9, "\n\n", "\n    ", "\t\t", "getName", "HTTPServer", "/", " (", "3.14", "½", "> </"],
    *["नमस्ते", "สวัสดี", "مرحبا", "한국어", "👩‍👩‍👧"],
]
CORPUS = [*random_texts(3000, MIXED, seed=1), *Path("docs/text.md").read_text().splitlines()]
LLAMA3 = QWEN35.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "").replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TEKKEN, GPT_4O = (SPLIT_RULES[pre][0].patterns[0] for pre in ("tekken", "gpt-4o"))
GPT_4O = GPT_4O.replace("'(?:s|t|re|ve|m|ll|d)", "'s|'t|'re|'ve|'m|'ll|'d")
BYTES, GPT2 = (cut.ByteLevel(add_prefix_space=False, use_regex=words) for words in (False, True))
PUNCTUATION = cut.Punctuation("contiguous")


def split(pattern):
    return cut.Split(Regex(pattern), "isolated")


BYTE_LEVEL = {
    "olmo": [GPT2],
    "lfm2": [split(LLAMA3), BYTES],
    "dbrx": [cut.Split(Regex(LLAMA3), "removed", invert=True), BYTES],
    "qwen35": [split(QWEN35), BYTES],
    "tekken": [split(TEKKEN), BYTES],
    "gpt-4o": [split(GPT_4O), BYTES],
    "falcon3": [PUNCTUATION, GPT2, cut.Digits(individual_digits=True)],
    "falcon_e": [PUNCTUATION, split(TEKKEN), BYTES, split("[0-9]")],
}


def byte_level(pre):
    tokenizer = Tokenizer(models.BPE(ignore_merges=pre == "tekken"))
    tokenizer.pre_tokenizer = cut.Sequence(BYTE_LEVEL[pre])
    if pre in ("olmo", "qwen35"):
        tokenizer.normalizer = normalizers.NFC()
    alphabet = cut.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def pieces(*specials):
    """A vocabulary and merges. Newlines keep to themselves, and other scripts come as bytes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = split("> ?▁</|\n+|▁*[^▁\n]+")
    first = [*specials, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=1200, special_tokens=first, limit_alphabet=90, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def converted(original, folder, arch, **changes):
    original.save(str(folder / "tokenizer.json"))
    metadata = tokenizer_metadata(folder, original.get_vocab_size(), arch)
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    write_gguf(folder / "v.gguf", {"general.architecture": "llama", **metadata}, [])
    return ModelFile(folder / "v.gguf")


def assert_same(original, file, texts, in_llama_cpp=True):
    ours, expected = load_tokenizer(file), [original.encode(t, add_special_tokens=False).ids for t in texts]
    assert list(map(ours.encode_part, texts)) == expected
    for text, tokens in zip(texts, expected, strict=True):
        stream = TextStream(ours, (), continues_text=False)
        parts = [part for token in tokens for part in stream.push(token)] + stream.finish()
        assert "".join(part.text for part in parts) == text or not all(map(ours.is_text, tokens))
    if in_llama_cpp:
        with closing(Llama(str(file.path), vocab_only=True, verbose=False)) as llama:
            assert [llama.tokenize(text.encode(), add_bos=False, special=True) for text in texts] == expected


@pytest.mark.parametrize("pre", BYTE_LEVEL)
def test_byte_level_families(tmp_path, pre):
    file = converted(original := byte_level(pre), tmp_path, pre)
    assert file.metadata["tokenizer.ggml.pre"] == pre
    texts = random_texts(1000, MIXED)
    assert_same(original, file, texts, in_llama_cpp=pre in ("olmo", "lfm2", "dbrx", "qwen35"))
    if pre in ("tekken", "gpt-4o"):  # llama.cpp knows only ASCII's capitals
        assert_same(original, file, random_texts(1000, [text for text in MIXED if text.isascii()]))


@pytest.mark.parametrize(
    ("name", "trained_as"), [("falcon3", "lfm2"), ("falcon_e", "falcon3"), ("falcon_e", "lfm2")]
)
def test_falcons_names_are_right_whichever_reading_made_the_vocabulary(tmp_path, name, trained_as):
    original = byte_level(trained_as)
    original.model.ignore_merges = trained_as == "lfm2"  # which makes it Llama 3's
    assert_same(original, converted(original, tmp_path, "", pre=name), random_texts(1000, MIXED), False)


@pytest.mark.parametrize("arch", ["gemma3", "gemma4"])
def test_gemma(tmp_path, arch):
    vocab, merges = pieces("<pad>", "<eos>", "<bos>", "<unk>", "<mask>")
    original = transformers.GemmaTokenizer(vocab, merges).backend_tokenizer
    if arch == "gemma3":
        original.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", "\t\t", "<b>")])
    assert_same(original, converted(original, tmp_path, arch), random_texts(1000, [*MIXED, "<b>", "<eos>"]))


def test_phi_3(tmp_path):
    original = Tokenizer(models.BPE(*pieces("<unk>", "<s>", "</s>"), unk_token="<unk>", byte_fallback=True))
    original.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    stripping = {"<s>": False, "<|endoftext|>": False, "</s>": True, "<|user|>": True, "<|end|>": True}
    original.add_special_tokens([AddedToken(text, rstrip=strips) for text, strips in stripping.items()])
    file, texts = converted(original, tmp_path, "phi3"), random_texts(1000, [*MIXED, *stripping, *stripping])
    assert_same(original, file, texts, in_llama_cpp=False)
    assert_same(original, file, [text for text in texts if "\u00a0" not in text])  # which llama.cpp keeps
