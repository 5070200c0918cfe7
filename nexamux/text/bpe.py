"""Byte-level BPE: the tokenizer model that GGUF calls gpt2."""

from collections.abc import Iterator, Sequence

from nexamux.text.merging import listed_ranks, merge
from nexamux.text.vocabulary import Kind, Vocabulary
from nexamux.text.words import SplitRule, best_fit
from nexamux.weights.file import ModelFile

# A vocabulary spells a visible Latin-1 byte as itself, and the others, in order, from U+0100 up.
_INVISIBLE = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
_LETTERS = [chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256)]
_BYTES = {letter: bytes([byte]) for byte, letter in enumerate(_LETTERS)}
_SAMPLED_TOKENS, _LONGEST_SAMPLED = 8192, 64


class BytePairs:
    def __init__(self, file: ModelFile, vocabulary: Vocabulary, rules: Sequence[SplitRule]) -> None:
        self._rank, self.nbytes = listed_ranks(file)
        self._find = vocabulary.normal.get
        self._rule = best_fit(rules, self._sample(vocabulary)) if len(rules) > 1 else rules[0]
        # SmolLM2 has no token for some rare bytes, and its own tokenizer drops them.
        self._letters = [None if self._find(letter) is None else letter for letter in _LETTERS]

    def words(self, text: str, spaced: bool) -> Iterator[str]:
        return self._rule.words(text)

    def encode_word(self, word: str) -> list[int]:
        letters = word.encode().decode("latin-1").translate(self._letters)
        if self._rule.prefers_whole_words and (token := self._find(letters)) is not None:
            return [token]
        tokens = []
        for piece in merge(letters, self._rank):
            token = self._find(piece)
            if token is not None:
                tokens.append(token)
            else:  # the merge's result is a control token, or no token
                tokens += [token for token in map(self._find, piece) if token is not None]
        return tokens

    def to_bytes(self, spelling: str) -> bytes:
        return b"".join([_BYTES.get(letter) or letter.encode() for letter in spelling])

    def _sample(self, vocabulary: Vocabulary) -> list[str]:
        """Ordinary tokens from all over the vocabulary, of those that are whole characters."""
        kinds = vocabulary.kinds
        tokens = (
            t for t in range(0, len(kinds), len(kinds) // _SAMPLED_TOKENS + 1) if kinds[t] == Kind.NORMAL
        )
        texts = (self.to_bytes(vocabulary.spelling(token)).decode(errors="replace") for token in tokens)
        return [text for text in texts if 0 < len(text) <= _LONGEST_SAMPLED and "\ufffd" not in text]
