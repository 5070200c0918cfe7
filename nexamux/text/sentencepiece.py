"""SentencePiece's BPE with byte fallback: the tokenizer models that GGUF calls llama and gemma4."""

import re
from collections.abc import Iterator

import numpy as np

from nexamux.text.merging import Rank, listed_ranks, merge
from nexamux.text.settings import SCORES, TokenizerSettings
from nexamux.text.vocabulary import Kind, Vocabulary
from nexamux.weights.file import ModelFile

_SPACE = "\u2581"


class SentencePieces:
    def __init__(self, file: ModelFile, vocabulary: Vocabulary, settings: TokenizerSettings) -> None:
        self._rank, self.nbytes = listed_ranks(file) if settings.lists_merges else _by_score(file, vocabulary)
        self._find = vocabulary.normal.get
        self._prefix = _SPACE if settings.adds_space else ""
        byte_tokens = vocabulary.of_kind(Kind.BYTE)
        self._byte_tokens = [byte_tokens.get(f"<0x{byte:02X}>") for byte in range(256)]
        self._unknown = list(vocabulary.of_kind(Kind.UNKNOWN).values())[:1]
        self._word = _word_pattern(vocabulary)

    def words(self, text: str, spaced: bool) -> Iterator[str]:
        """SentencePiece merges across a whole text, but cuts that no token spans change nothing."""
        text = self._prefix * spaced + text.replace(" ", _SPACE)
        return (match[0] for match in self._word.finditer(text))

    def encode_word(self, word: str) -> list[int]:
        tokens = []
        for piece in merge(word, self._rank):
            token = self._find(piece)
            tokens += self._spell_in_bytes(piece) if token is None else [token]
        return tokens

    def to_bytes(self, spelling: str) -> bytes:
        return spelling.replace(_SPACE, " ").encode()

    def _spell_in_bytes(self, character: str) -> list[int]:
        data = character.encode()
        tokens = [token for byte in data if (token := self._byte_tokens[byte]) is not None]
        return tokens if len(tokens) == len(data) else self._unknown


def _by_score(file: ModelFile, vocabulary: Vocabulary) -> tuple[Rank, int]:
    _, places = np.unique(-file.numbers(SCORES).astype(np.float64), return_inverse=True)
    ranks, find = places.astype(np.int32).data, vocabulary.normal.get

    def rank(left: str, right: str) -> int | None:
        token = find(left + right)
        return None if token is None else ranks[token]

    return rank, ranks.nbytes


def _word_pattern(vocabulary: Vocabulary) -> re.Pattern[str]:
    """A word ends before a space and after newlines, except where some token would run on."""
    before_spaces, newline = set(), "\n"
    for spelling in map(vocabulary.spelling, range(len(vocabulary.kinds))):
        if _SPACE in spelling.lstrip(_SPACE):
            before_spaces |= {part[-1] for part in spelling.split(_SPACE)[:-1] if part}
        if "\n" in spelling and spelling.strip("\n"):
            newline = ""
    letters = f"[^{_SPACE}{newline}]*"
    onward = f"(?:(?<=[{re.escape(''.join(before_spaces))}]){_SPACE}+{letters})*+" if before_spaces else ""
    return re.compile(rf"(?!\Z){_SPACE}*{letters}{onward}\n*")
