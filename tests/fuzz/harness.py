"""Fuzzes all that a model file passes through, from its header to a step on the CPU.

    python -m tests.fuzz.harness bytes|models FOLDER [libFuzzer's options, such as -max_total_time=60]

`bytes` mutates whole files. Few of those stay consistent, so `models` draws consistent files of odd sizes
and with odd settings. A file may be refused with a NexaMuxError; anything else is a finding, kept in FOLDER.
"""

import os
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

if "SANITIZED_NATIVE" in os.environ:
    import tests.native.sanitizing  # noqa: F401

with atheris.instrument_imports(include=["nexamux.weights", "nexamux.models", "nexamux.text"]):
    from nexamux.backends.select import open_device
    from nexamux.engine.request import Sampling
    from nexamux.engine.sampler import Sampler
    from nexamux.errors import NexaMuxError
    from nexamux.models import load_model
    from nexamux.text.stream import TextStream
    from nexamux.text.tokenizer import load_tokenizer
    from nexamux.weights.file import ModelFile
    from nexamux.weights.synthetic import vocabulary
    from nexamux.weights.tensor import TensorType
    from tests.model_files import ARCHITECTURES, FAMILIES, write_tiny_model
    from tests.running import device_logits

SMALLEST = {"layers": 1, "hidden": 2, "ffn": 2, "heads": 1, "kv_heads": 1, "head_size": 16, "vocab": 262}
TEXT = "<|im_start|>ab  a\n\0 é 12 🙂<0x41>▁"
SENTENCEPIECE = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": np.linspace(0, -9, 262).tolist()}
ODD_VALUES = [
    *(None, 0, 1, 2, 3, 16, 17, 261, 1 << 20, (1 << 32) - 1, -1, False, True),
    *(0.0, 1.0, 1.0000001, -1.0, 1e-45, 3e38, float("inf"), float("nan")),
    *("x", "yarn", "linear", "none", "llama", "gpt2", "qwen2", [1], [0.5], ["a"], ["a b"], [" "]),
    *([item] * 262 for item in ("", "a", "<a>", "<0x41>", 0, 1, 3, 4, 6, -1, float("nan"))),
]
SETTINGS = """
    block_count context_length embedding_length feed_forward_length attention.head_count
    attention.head_count_kv attention.key_length attention.sliding_window attention.layer_norm_rms_epsilon
    rope.dimension_count rope.freq_base rope.scale_linear rope.scaling.type rope.scaling.factor
    rope.scaling.attn_factor rope.scaling.original_context_length
""".split()  # noqa: SIM905
KEYS = [*vocabulary(262), *SENTENCEPIECE, "tokenizer.ggml.add_space_prefix", "split.count", "general.type"]

reached = Counter()


def serve(path, device):
    reached["tried"] += 1
    with suppress(NexaMuxError):
        file = ModelFile(path)
        reached["parsed"] += 1
        network = load_model(file)
        tokenizer = load_tokenizer(file)
        if tokenizer.size != network.embedding.rows:  # the engine refuses these
            return
        tokens = tokenizer.encode(TEXT)
        assert all(0 <= token < tokenizer.size for token in tokens)
        tokenizer.decode(range(tokenizer.size))
        logits = device_logits(device, path, [*tokens[:7], 0, tokenizer.size - 1], generated_from=1)
        reached["ran"] += 1
        for sampling in (Sampling(temperature=0), Sampling(top_p=0.5, seed=0), Sampling(top_k=3, seed=0)):
            TextStream(tokenizer, []).push(Sampler(sampling).choose(logits[-1], tokens))


def draw_family_sizes(draw, family, layers, block):
    """Of the parts that only some families have."""
    pick, count, key_heads = draw.PickValueInList, draw.ConsumeIntInRange, draw.ConsumeIntInRange(1, 3)
    sizes = {
        "window": pick([1, 2, 5, 33]),
        "experts": count(1, 17),
        "experts_used": count(1, 3),
        "taps": count(2, 8),
        "key_heads": key_heads,
        "value_heads": key_heads * count(1, 2),
        "state_size": 32 * count(1, 8),
        "global_head_size": max(block, 32) * count(1, 512 // max(block, 32)),
        "shared_kv_layers": count(0, layers - 1),
        **{name: block * count(1, 3) for name in ("expert_ffn", "shared_ffn", "per_layer_width")},
    }
    return {name: size for name, size in sizes.items() if getattr(family, name, 0)}


def draw_model(path, data):
    draw = atheris.FuzzedDataProvider(data)
    pick, count = draw.PickValueInList, draw.ConsumeIntInRange
    arch, kind = pick([*ARCHITECTURES, *FAMILIES]), pick(list(TensorType))
    block = kind.block_weights
    head_size, kv_heads = 16 * count(1, 16), count(1, 3)
    heads = kv_heads * count(1, 5)
    if heads * head_size % block:
        head_size = max(block, 64)
    sizes = {"hidden": block * count(1, max(2, 70 // block)), "ffn": block * count(1, max(3, 70 // block))}
    sizes |= {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "layers": count(1, 2)}
    options = {name: draw.ConsumeBool() for name in ("tied", "rope_freqs")}
    options |= {"yarn": pick([None, (4.0, 8)]), "rope_dims": 2 * count(1, head_size // 2)}
    settings = [f"{arch}.{name}" for name in SETTINGS]
    if family := FAMILIES.get(arch):
        sizes["layers"] = count(2, 4)
        sizes |= draw_family_sizes(draw, family, sizes["layers"], block)
        options = {"rope_dims": options["rope_dims"], "rotated": block >= 128 and options["tied"]}
        settings = list(family.metadata())
    metadata = dict(pick([{}, SENTENCEPIECE]))
    for _ in range(count(0, 3)):
        metadata[pick([*KEYS, *settings])] = pick(ODD_VALUES)
    write_tiny_model(path, arch, kind, metadata=metadata, **SMALLEST | sizes | options)


def write_seeds(corpus):
    for arch in ARCHITECTURES:
        extras = {"rope_freqs": True, "metadata": SENTENCEPIECE} if arch == "llama" else {"yarn": (4.0, 8)}
        write_tiny_model(corpus / arch, arch, "F16", **SMALLEST | extras)
    write_tiny_model(corpus / "q2", type="Q2_0", **SMALLEST | {"hidden": 64, "ffn": 64, "head_size": 64})


def main(mode, folder, *options):
    corpus, path = Path(folder, mode), Path(folder, f"{mode}.gguf")
    corpus.mkdir(parents=True, exist_ok=True)
    if mode == "bytes":
        write_seeds(corpus)
    device = open_device("cpu", 256 << 20, 1)

    def one_input(data):
        path.unlink(missing_ok=True)
        path.write_bytes(data) if mode == "bytes" else draw_model(path, data)
        before = reached["ran"]
        serve(path, device)
        if reached["ran"] > before and reached["ran"].bit_count() == 1:  # libFuzzer exits without returning
            print(dict(reached), flush=True)

    limits = ["-timeout=20", "-rss_limit_mb=1500", f"-artifact_prefix={folder}/", "-len_control=0"]
    limits += ["-max_len=48"] * (mode == "models")
    atheris.Setup([sys.argv[0], *limits, *options, str(corpus)], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
