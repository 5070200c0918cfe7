"""A checkpoint's tokenizer.json and chat template as GGUF metadata.

GGUF records only a name for the way text is split, so a tokenizer that matches none exactly is refused.
"""

import logging
import re
from pathlib import Path
from typing import Any

import msgspec
from gguf import SpecialVocab, TokenType

from nexamux.errors import ModelError
from nexamux.weights.bert import word_piece_metadata
from nexamux.weights.header import quoted
from nexamux.weights.json_file import read_json
from nexamux.weights.shape import Shape
from nexamux.weights.writer import Metadata

logging.getLogger("gguf.vocab").setLevel(logging.ERROR)  # it warns of how pairs of texts are joined

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# llama.cpp's parser of replies sees these only as added tokens.
_GEMMA_MARKERS = re.compile(r'<\|?(channel|tool_call|tool_response|")\|?>')
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_TEMPLATE_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LARGE, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


class _Step(msgspec.Struct):
    """A normalizer or pre-tokenizer, reduced to the fields that affect the tokens."""

    type: str
    normalizers: list["_Step"] = []
    pretokenizers: list["_Step"] = []
    pattern: dict[str, str] = {}
    behavior: str = "Isolated"
    invert: bool = False
    add_prefix_space: bool = False
    use_regex: bool = True
    individual_digits: bool = False
    prepend: str = ""
    content: str = ""
    replacement: str = ""
    prepend_scheme: str = ""
    split: bool = True


class _Added(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Bpe(msgspec.Struct):
    vocab: dict[str, int]
    merges: list[str | tuple[str, str]]
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class _Tokenizer(msgspec.Struct):
    model: _Bpe
    added_tokens: list[_Added] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None


class _Generation(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    suppress_tokens: list[int] | None = None


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Chat(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None


def _split_words(pattern: str) -> list[_Step]:
    return [_Step("Split", pattern={"Regex": pattern}), _Step("ByteLevel", use_regex=False)]


def _llama_style(digits: str, marks: str = "") -> list[_Step]:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    word = rf"{_CONTRACTION}|{_LEAD}{letters}+"
    return _split_words(rf"{word}|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_BLANKS}")


def _by_case(digits: str, ending: str = "") -> list[_Step]:
    words = f"{_LEAD}{_LARGE}*{_SMALL}+{ending}|{_LEAD}{_LARGE}+{_SMALL}*{ending}"
    return _split_words(rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}")


def _metaspace(prepend_scheme: str) -> list[_Step]:
    return [_Step("Metaspace", replacement=_SPACE, prepend_scheme=prepend_scheme, split=False)]


_DIGITS, _PUNCTUATION = _Step("Digits", individual_digits=True), _Step("Punctuation", behavior="Contiguous")
_ASCII_DIGITS = _Step("Split", pattern={"Regex": "[0-9]"})
# (steps, ignore_merges, tokenizer.ggml.pre)
_BYTE_LEVEL = [
    ([_Step("ByteLevel")], False, "gpt-2"),
    ([_Step("NFC"), _Step("ByteLevel")], False, "olmo"),
    ([_DIGITS, _Step("ByteLevel")], False, "smollm"),
    (_llama_style(r"\p{N}{1,3}"), True, "llama-bpe"),
    (_llama_style(r"\p{N}{1,3}"), False, "dbrx"),
    ([_Step("NFC"), *_llama_style(r"\p{N}")], False, "qwen2"),
    (_llama_style(r"\p{N}"), False, "qwen2"),
    ([_Step("NFC"), *_llama_style(r"\p{N}", r"\p{M}")], False, "qwen35"),
    (_by_case(r"\p{N}"), True, "tekken"),
    (_by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?"), False, "gpt-4o"),
    ([_PUNCTUATION, _Step("ByteLevel"), _DIGITS], False, "falcon3"),
    ([_PUNCTUATION, _Step("ByteLevel"), _ASCII_DIGITS], False, "falcon3"),
    ([_PUNCTUATION, *_by_case(r"\p{N}"), _ASCII_DIGITS], False, "falcon_e"),
    ([_PUNCTUATION, *_by_case(r"\p{N}"), _DIGITS], False, "falcon_e"),
]
_MARK_SPACES = _Step("Replace", pattern={"String": " "}, content=_SPACE)
# (steps, tokenizer.ggml.add_space_prefix)
_SENTENCEPIECE = [
    ([_Step("Prepend", prepend=_SPACE), _MARK_SPACES], True),
    (_metaspace("first"), True),
    (_metaspace("always"), True),
    ([_MARK_SPACES], False),
    ([_MARK_SPACES, _Step("Split", pattern={"String": " "}, behavior="MergedWithPrevious")], False),
    (_metaspace("never"), False),
]


def vocabulary_metadata(folder: Path, shape: Shape) -> Metadata:
    if shape.arch == "bert":
        return word_piece_metadata(folder, shape.vocab)
    return tokenizer_metadata(folder, shape.vocab, shape.arch)


def tokenizer_metadata(folder: Path, vocab_size: int, arch: str = "") -> Metadata:
    """Ids that the tokenizer leaves unused, up to the embedding's `vocab_size`, get filler tokens."""
    spec = read_json(folder / "tokenizer.json", _Tokenizer)
    tokens, kinds = _tokens(spec, vocab_size, arch)
    steps = _flatten(spec.normalizer) + _flatten(spec.pre_tokenizer)
    templates = _chat_templates(folder)
    try:
        special = SpecialVocab(folder, load_merges=True, n_vocab=vocab_size)
    except (ValueError, TypeError, AttributeError, LookupError) as error:  # it trusts the files' structure
        raise ModelError(f"The tokenizer's settings can't be read: {quoted(str(error))}.") from error

    own: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    if spec.model.byte_fallback:
        prefix = _match([prefix for known, prefix in _SENTENCEPIECE if known == steps])
        own |= {"model": "llama", "scores": _scores(tokens, special.merges), "add_space_prefix": prefix}
        if arch == "gemma4":
            own |= {"model": "gemma4", "merges": special.merges}
    else:
        this = (steps, spec.model.ignore_merges)
        pre = _match([pre for known, whole_words, pre in _BYTE_LEVEL if (known, whole_words) == this])
        if (arch, pre) == ("lfm2", "dbrx"):
            pre = "lfm2"
        elif pre == "llama-bpe" and tokens[3:5] == ["[INST]", "[/INST]"]:
            pre = "tekken"  # Mistral Small 3.1's file has Llama's pattern by mistake
        own |= {"model": "gpt2", "pre": pre, "merges": special.merges}
    if not special.merges:
        raise ModelError("tokenizer.json has no merges.")

    own["add_bos_token"] = special.add_special_token.get("bos", False)
    own["add_eos_token"] = special.add_special_token.get("eos", False)
    for role, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        if role in special.special_token_ids:
            own[f"{key}_token_id"] = special.special_token_ids[role]
    generation = _generation(folder)
    if suppressed := [token for token in generation.suppress_tokens or () if 0 <= token < vocab_size]:
        own["suppress_tokens"] = suppressed
    stops = [generation.eos_token_id] if isinstance(generation.eos_token_id, int) else generation.eos_token_id
    other_stops = [t for t in stops or () if t != own.get("eos_token_id") and 0 <= t < vocab_size]
    free_keys = [key for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key not in own]
    own |= zip(free_keys, other_stops, strict=False)

    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    if arch == "phi3" and spec.model.byte_fallback and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= {*tokens}:
        metadata["general.name"] = "Phi3"  # by which llama.cpp knows to strip white space after its tokens
    return metadata | {key: templates[name] for name, key in _TEMPLATE_KEYS.items() if templates.get(name)}


def _tokens(spec: _Tokenizer, vocab_size: int, arch: str) -> tuple[list[str], list[TokenType]]:
    def kind(token: str) -> TokenType:
        is_byte = spec.model.byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", token)
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    known = {index: (token, kind(token)) for token, index in spec.model.vocab.items()}
    for added in spec.added_tokens:
        if added.id >= vocab_size and added.special:  # Gemma's token for an image, in a model with none
            continue
        if arch == "gemma4" and _GEMMA_MARKERS.fullmatch(added.content):
            known[added.id] = added.content, TokenType.USER_DEFINED
        elif added.special:
            known[added.id] = added.content, TokenType.CONTROL
        elif arch != "gemma4" or added.content.strip(f"{_SPACE}\n\t"):  # whose merges need its white space
            text = added.content.replace(_SPACE, " ") if spec.model.byte_fallback else added.content
            known[added.id] = text, TokenType.USER_DEFINED
    if spec.model.byte_fallback and spec.model.unk_token in spec.model.vocab:
        known[spec.model.vocab[spec.model.unk_token]] = spec.model.unk_token, TokenType.UNKNOWN
    if outside := [index for index in known if not 0 <= index < vocab_size]:
        raise ModelError(f"tokenizer.json has the id {outside[0]}, but the model has {vocab_size} tokens.")
    entries = [known.get(index, (f"[pad{index}]", TokenType.UNUSED)) for index in range(vocab_size)]
    return [token for token, _ in entries], [kind for _, kind in entries]


def _flatten(step: _Step | None) -> list[_Step]:
    if step is None:
        return []
    if (step.type, step.behavior, step.invert) == ("Split", "Removed", True):  # no known pattern leaves gaps
        return [_Step("Split", pattern=step.pattern)]
    if step.type != "Sequence":
        return [step]
    return [leaf for inner in step.normalizers + step.pretokenizers for leaf in _flatten(inner)]


def _match(matches: list[Any]) -> Any:
    if not matches:
        raise ModelError(
            "tokenizer.json splits text in a way that is not supported; "
            "those of GPT-2, SmolLM, Llama, Qwen, Mistral, Gemma, Phi, LFM2 and Falcon are."
        )
    return matches[0]


def _scores(tokens: list[str], merges: list[str]) -> list[float]:
    """SentencePiece merges by score: a token scores higher the earlier its first merge comes."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault(merge.replace(" ", ""), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _generation(folder: Path) -> _Generation:
    path = folder / "generation_config.json"
    return read_json(path, _Generation) if path.exists() else _Generation()


def _chat_templates(folder: Path) -> dict[str, str]:
    """By name. As in `transformers`, a template's own file wins over tokenizer_config.json."""
    templates: dict[str, str] = {}
    for path in filter(Path.exists, [folder / "chat_template.json", folder / "tokenizer_config.json"]):
        found = read_json(path, _Chat).chat_template or []
        templates |= {"default": found} if isinstance(found, str) else {t.name: t.template for t in found}
    for name, file in _TEMPLATE_FILES.items():
        if (path := folder / file).exists():
            try:
                templates[name] = path.read_text("utf-8-sig")
            except UnicodeDecodeError:
                raise ModelError(f"{file} is not UTF-8.") from None
    return templates
