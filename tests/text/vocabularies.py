"""Small trained vocabularies, and slow tokenizers for them that share no code with the real one."""

import random
import unicodedata
from collections import Counter
from itertools import pairwise

from nexamux.weights.file import ModelFile
from nexamux.weights.writer import write_gguf

NORMAL, UNKNOWN, CONTROL, ADDED, UNUSED, BYTE = range(1, 7)
FRAGMENTS = [
    *[" ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\x1c", "'s", "'LL", "'", ".", "!?", "<", "|", ">"],
    *["the", " the", "then", "aaa", "ab", "扡", "1", "20245", "٣", "é", "e\u0301", "日本", "🙂", "мир"],
]
CONTROLS = ["<|begin|>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|user|>"]
ADDED_TOKENS = ["<think>", "<think>>", "</think>"]

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {byte: chr(256 + i) for i, byte in enumerate(_HIDDEN)}


def random_texts(count, fragments=FRAGMENTS, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(fragments, k=rng.randint(1, 12))) for _ in range(count)]


def in_letters(text):
    return "".join(LETTERS[byte] for byte in text.encode())


def _train(texts, rounds):
    """Texts are not cut into words first, so many merges cross the places where a tokenizer must cut."""
    texts, merges = [list(text) for text in texts], []
    for _ in range(rounds):
        [(pair, _)] = Counter(pair for text in texts for pair in pairwise(text)).most_common(1)
        merges.append(pair)
        texts = [
            _merge_slowly(text, lambda *found, pair=pair: 0 if found == pair else None) for text in texts
        ]
    return merges


def _merge_slowly(pieces, rank_of):
    pieces = list(pieces)
    while ranked := [(r, i) for i, pair in enumerate(pairwise(pieces)) if (r := rank_of(*pair)) is not None]:
        _, i = min(ranked)
        pieces[i : i + 2] = [pieces[i] + pieces[i + 1]]
    return pieces


MERGES = _train(map(in_letters, random_texts(150, seed=1)), 200)
UNMERGED_WORD = "nehte"  # a token that no merge makes
BPE_TOKENS = [
    *dict.fromkeys([*map(LETTERS.get, range(256)), *map("".join, MERGES), UNMERGED_WORD]),
    *CONTROLS,
    *ADDED_TOKENS,
]
BPE_IDS = {token: i for i, token in enumerate(BPE_TOKENS)}
_RANKS = {pair: rank for rank, pair in reversed(list(enumerate(MERGES)))}


def bpe_keys(pre="qwen2"):
    kinds = dict.fromkeys(CONTROLS, CONTROL) | dict.fromkeys(ADDED_TOKENS, ADDED)
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": list(BPE_TOKENS),
        "token_type": [kinds.get(token, NORMAL) for token in BPE_TOKENS],
        "merges": [" ".join(pair) for pair in MERGES],
        "bos_token_id": BPE_IDS["<|begin|>"],
        "eos_token_id": BPE_IDS["<|im_end|>"],
    }


def spm_keys(spans_words=False):
    texts = [text.replace(" ", "▁") for text in random_texts(150, seed=2)]
    pieces = [*sorted(set("".join(texts))), *map("".join, _train(texts, 120)), "<s", "s"]
    pieces = [p for p in dict.fromkeys(pieces) if "🙂" not in p and (spans_words or "▁" not in p.lstrip("▁"))]
    rng = random.Random(3)
    return {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces],
        "token_type": [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(pieces),
        "scores": [0.0] * 259 + [-float(rng.randrange(30)) for _ in pieces],  # with many ties
    }


def gemma4_keys():
    """SentencePiece's letters, with merges in an order that no scores could give."""
    keys = spm_keys(spans_words=True)
    pieces = {token for token, kind in zip(keys["tokens"], keys["token_type"], strict=True) if kind == NORMAL}
    merges = sorted(f"{p[:i]} {p[i:]}" for p in pieces for i in range(1, len(p)) if {p[:i], p[i:]} <= pieces)
    random.Random(4).shuffle(merges)
    return keys | {"model": "gemma4", "merges": merges, "bos_token_id": 1, "eos_token_id": 2}


def with_tokens(keys, kinds):
    """`kinds` has the new tokens' spellings as its keys."""
    more = {"tokens": [*kinds], "token_type": [*kinds.values()], "scores": [0.0] * len(kinds)}
    return keys | {key: keys[key] + more[key] for key in more if key in keys}


def write_vocabulary(path, keys, template=None, architecture="llama"):
    """`keys` go under tokenizer.ggml, except those set to None."""
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": architecture, "tokenizer.chat_template": template}
    write_gguf(path, {key: value for key, value in metadata.items() if value is not None}, [])
    return ModelFile(path)


def reference_spm(text, keys):
    ids = {token: i for i, token in enumerate(keys["tokens"]) if keys["token_type"][i] == NORMAL}
    if "merges" in keys:
        ranks = {tuple(merge.split(" ")): rank for rank, merge in enumerate(keys["merges"])}
        pieces = _merge_slowly(text.replace(" ", "▁"), lambda *pair: ranks.get(pair))
    else:
        pieces = _merge_slowly(
            "▁" + text.replace(" ", "▁"), lambda a, b: -keys["scores"][ids[a + b]] if a + b in ids else None
        )
    return [
        i for piece in pieces for i in ([ids[piece]] if piece in ids else [3 + b for b in piece.encode()])
    ]


def reference_bpe(text, pre):
    tokens = []
    for word in map(in_letters, reference_words(text, pre)):
        whole = pre == "llama-bpe" and word in BPE_IDS
        pieces = [word] if whole else _merge_slowly(word, lambda *pair: _RANKS.get(pair))
        tokens += [BPE_IDS[piece] for piece in pieces]
    return tokens


def reference_words(text, pre):
    """By scanning classes of characters: Letter, Number, Mark, Other, Space and Return."""
    words = []
    while text:
        classes = "".join(map(_class_of, text))
        if pre == "smollm" and "N" in classes:
            classes = classes[: max(1, classes.index("N"))]
        length_of = _gpt2_length if pre in ("gpt-2", "olmo", "smollm") else _llama_length
        length = length_of(text, classes, pre)
        words.append(text[:length])
        text = text[length:]
    return words


def _class_of(character):
    if character in "\r\n":
        return "R"
    category = unicodedata.category(character)[0]
    if category == "Z" or character == "\t":
        return "S"
    return category if category in "LNM" else "O"


def _run_end(classes, start, members):
    return len(classes) - len(classes[start:].lstrip(members))


def _contraction_length(text):
    return next((len(c) for c in ("'s", "'t", "'re", "'ve", "'m", "'ll", "'d") if text.startswith(c)), 0)


def _spaces_length(classes):
    end = _run_end(classes, 0, "SR")
    return end if end in (1, len(classes)) else end - 1


def _gpt2_length(text, classes, pre):
    start = int(text[0] == " ")
    runs = [end for members in ("L", "N", "OM") if (end := _run_end(classes, start, members)) > start]
    return _contraction_length(text) or (runs[0] if runs else _spaces_length(classes))


def _llama_length(text, classes, pre):
    letters, others = ("LM", "O") if pre == "qwen35" else ("L", "OM")
    if length := _contraction_length(text.lower()):
        return length
    for start in (int(classes[0] not in "RLN"), 0):
        if (end := _run_end(classes, start, letters)) > start:
            return end
    if classes[0] == "N":
        return 1 if pre.startswith("qwen") else min(3, _run_end(classes, 0, "N"))
    start = int(text[0] == " ")
    if (end := _run_end(classes, start, others)) > start:
        return _run_end(classes, end, "R")
    return classes[: _run_end(classes, 0, "SR")].rfind("R") + 1 or _spaces_length(classes)
