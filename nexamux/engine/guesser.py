"""Guesses the next tokens from an earlier place where the context ended the same way."""

import sys
from collections.abc import Sequence

# A guess costs part of a step and is right more often after a longer match. Each entry is
# (tokens matched, tokens guessed); with the known token, the longer two fill whole decode passes.
_GUESSES = ((12, 7), (6, 3), (4, 1))


def _letter(token: int) -> str:
    return chr(token % sys.maxunicode)


class Guesser:
    """Keeps the tokens as a string, a character each, so that the search is `str.rfind`."""

    def __init__(self) -> None:
        self._text = ""

    def guess(self, tokens: Sequence[int]) -> list[int]:
        """`tokens` may only have grown since the last call."""
        text = self._text = self._text + "".join(map(_letter, tokens[len(self._text) :]))
        for matched, count in _GUESSES:
            if (found := text.rfind(text[-matched:], 0, -1)) >= 0:
                following = tokens[found + matched : found + matched + count]
                # A match that reaches the end of the context is a loop, which would go round again.
                return [following[i % len(following)] for i in range(count)]
        return []
