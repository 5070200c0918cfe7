"""A file's tokens and their kinds, with no Python object for an ordinary token."""

import re
import sys
from enum import IntEnum
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from nexamux.errors import ModelError
from nexamux.text.index import StringIndex
from nexamux.text.settings import TOKEN_TYPES, TOKENS, TokenizerSettings
from nexamux.weights.file import ModelFile


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    ADDED = 4  # matched whole wherever it is spelled, and shown as text
    UNUSED = 5
    BYTE = 6


BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Files often declare only one of the tokens that their model ends a reply with.
_ENDINGS = {
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "</s>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
}
_TURN_START = "<start_of_turn>"
# Converters call some of these added tokens, so that their programs' parsers get to see them.
_CONTROL_SPELLING = re.compile(r"<\|.+>|<.+\|>")


class Vocabulary:
    def __init__(self, file: ModelFile, settings: TokenizerSettings) -> None:
        tokens = file.strings(TOKENS)
        self._text = "".join(tokens)
        self._starts = np.cumsum([0, *map(len, tokens)], dtype=np.int32).data

        kinds = _read_kinds(file, len(tokens))
        known = {text: token for token, text in enumerate(tokens) if text in _ENDINGS or text == _TURN_START}
        if "</s>" in known and (kinds[known["</s>"]] == Kind.NORMAL or "<eos>" in known):
            del known["</s>"]  # in Qwen's and Gemma's vocabularies it is HTML
        self.stop_tokens = settings.stop_tokens | {known[text] for text in known.keys() & _ENDINGS}
        # Some converters type these as ordinary, which would break the chat template.
        for token in (settings.bos, known.get(_TURN_START), *self.stop_tokens):
            if token is not None and tokens[token].startswith("<") and tokens[token].endswith(">"):
                kinds[token] = Kind.CONTROL
        for token in np.flatnonzero(kinds == Kind.ADDED).tolist():
            if _CONTROL_SPELLING.fullmatch(tokens[token]):
                kinds[token] = Kind.CONTROL
        if settings.lists_merges and Kind.BYTE not in kinds:  # Ollama's converter calls them ordinary
            kinds[[token for token, text in enumerate(tokens) if BYTE_TOKEN.fullmatch(text)]] = Kind.BYTE
        self.kinds = kinds.tobytes()

        normal = kinds == Kind.NORMAL
        self.normal = StringIndex(compress(tokens, normal.tolist()), np.flatnonzero(normal))
        self.nbytes = sys.getsizeof(self._text) + self._starts.nbytes + len(self.kinds) + self.normal.nbytes

    def spelling(self, token: int) -> str:
        """As the file has it."""
        return self._text[self._starts[token] : self._starts[token + 1]]

    def of_kind(self, kind: Kind) -> dict[str, int]:
        tokens = np.flatnonzero(np.frombuffer(self.kinds, np.uint8) == kind).tolist()
        return {self.spelling(token): token for token in tokens}


def _read_kinds(file: ModelFile, size: int) -> NDArray[np.uint8]:
    if TOKEN_TYPES not in file.metadata:
        return np.full(size, Kind.NORMAL, np.uint8)
    kinds = file.numbers(TOKEN_TYPES)
    known = np.isin(kinds, list(Kind))
    if not known.all():
        token = known.argmin()
        raise ModelError(f"Token {token} has the unknown type {kinds[token]}.")
    return kinds.astype(np.uint8)
