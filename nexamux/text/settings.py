"""What a file's header says about its tokenizer, corrected where published files are known to be wrong."""

import re
from dataclasses import dataclass

from nexamux.errors import ModelError
from nexamux.text.words import SPLIT_RULES, SplitRule
from nexamux.weights.file import ModelFile
from nexamux.weights.header import quoted

TOKENS = "tokenizer.ggml.tokens"
TOKEN_TYPES = "tokenizer.ggml.token_type"
MERGES = "tokenizer.ggml.merges"
SCORES = "tokenizer.ggml.scores"
SUPPRESSED = "tokenizer.ggml.suppress_tokens"

_MODELS = ("gpt2", "llama", "gemma4", "bert")
_PRES_WITH_BOS = ("llama-bpe", "falcon3", "lfm2", "tekken")  # where the file doesn't say


@dataclass(frozen=True, slots=True)
class WordPieceSettings:
    unknown: int
    lowercase: bool | None  # None where the file doesn't say
    strips_accents: bool | None


@dataclass(frozen=True, slots=True)
class TokenizerSettings:
    size: int
    split_rules: tuple[SplitRule, ...]  # only for byte-level BPE
    bos: int | None
    eos: int | None
    stop_tokens: frozenset[int]
    adds_bos: bool
    adds_space: bool
    closing: tuple[int, ...] = ()  # ends a text that is to be embedded
    word_pieces: WordPieceSettings | None = None
    lists_merges: bool = False  # SentencePiece that goes by those, and not by scores
    trims_after_tokens: bool = False  # special tokens swallow the white space that follows them


def is_bitnet_2b4t(file: ModelFile) -> bool:
    """Microsoft's file names no `pre`, and its chat template is not the one the model was trained on."""
    return file.get("general.architecture", str, "") in ("bitnet-b1.58", "bitnet-25")


def read_settings(file: ModelFile) -> TokenizerSettings:
    """The header parser has already checked the arrays' lengths and the special ids against the size."""
    model = file.get("tokenizer.ggml.model", str)
    if model not in _MODELS:
        raise ModelError(
            f"The tokenizer model {quoted(model)} is not supported; these are: {', '.join(_MODELS)}."
        )
    size = file.array_length(TOKENS)
    if size == 0:
        raise ModelError("The vocabulary is empty.")
    if model == "bert":
        return _word_piece_settings(file, size)
    pre = _pre(file) if model == "gpt2" else ""
    scored = model == "llama"
    file.array_length(SCORES if scored else MERGES)  # raises if it is missing

    # SentencePiece's own defaults, which old files leave out.
    default_bos, default_eos = (1, 2) if scored and size > 2 else (None, None)
    bos = _special_id(file, "bos", default_bos)
    eos = _special_id(file, "eos", default_eos)
    stop_tokens = (eos, _special_id(file, "eot"), _special_id(file, "eom"))
    usually_adds_bos = bos is not None and (not pre or pre in _PRES_WITH_BOS)
    adds_bos = file.get("tokenizer.ggml.add_bos_token", bool, usually_adds_bos)
    adds_bos |= model == "gemma4" and bos is not None  # early files say no, and the model fails without it
    if adds_bos and bos is None:
        raise ModelError("tokenizer.ggml.add_bos_token is set, but tokenizer.ggml.bos_token_id is missing.")
    adds_eos = file.get("tokenizer.ggml.add_eos_token", bool, False)
    return TokenizerSettings(
        size=size,
        split_rules=SPLIT_RULES.get(pre, ()),
        bos=bos,
        eos=eos,
        stop_tokens=frozenset(token for token in stop_tokens if token is not None),
        adds_bos=adds_bos,
        adds_space=not pre and file.get("tokenizer.ggml.add_space_prefix", bool, scored),
        closing=(eos,) if adds_eos and eos is not None else (),
        lists_merges=model == "gemma4",
        trims_after_tokens=scored and _is_phi3(file),
    )


def _is_phi3(file: ModelFile) -> bool:
    """No key records its `rstrip`. The name finds those that were converted as Llamas."""
    names = (file.metadata.get(f"general.{key}") for key in ("architecture", "name"))
    return any(isinstance(name, str) and re.search(r"(?i)\bphi[- ]?3", name) for name in names)


def _word_piece_settings(file: ModelFile, size: int) -> TokenizerSettings:
    """A text always lies between [CLS] and [SEP]. Converters have named them in several ways, or left
    them at BERT's own ids."""

    def special(usual: int, *roles: str) -> int:
        token = next((found for role in roles if (found := _special_id(file, role)) is not None), usual)
        if not 0 <= token < size:
            raise ModelError(f"Its {roles[0]} token is {token}, outside the vocabulary of {size} tokens.")
        return token

    first, last = special(101, "cls", "bos"), special(102, "seperator", "eos")  # as GGUF spells it
    pieces = WordPieceSettings(
        special(100, "unknown"),
        file.get("tokenizer.ggml.normalizer.lowercase", bool, None),
        file.get("tokenizer.ggml.normalizer.strip_accents", bool, None),
    )
    return TokenizerSettings(size, (), first, last, frozenset(), True, True, (last,), pieces)


def _special_id(file: ModelFile, role: str, default: int | None = None) -> int | None:
    token = file.get(f"tokenizer.ggml.{role}_token_id", int, None)
    return default if token is None else token


def _pre(file: ModelFile) -> str:
    key = "tokenizer.ggml.pre"
    name = file.get(key, str, "default") if is_bitnet_2b4t(file) else file.get(key, str)
    if name == "default" and is_bitnet_2b4t(file):
        name = "llama-bpe"
    if name not in SPLIT_RULES:
        raise ModelError(
            f"The pre-tokenizer {quoted(name)} is not supported; these are: {', '.join(sorted(SPLIT_RULES))}."
        )
    return name
