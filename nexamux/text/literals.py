"""Finds tokens that are matched by their spelling, before any merging."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import groupby

from nexamux.text.sharing import sharing_the_gil

_BYTES_PER_ENTRY = 150


class Literals:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.tokens = {spelling: token for spelling, token in tokens.items() if spelling}
        self._sorted = sorted(self.tokens)
        self._lengths = {  # by the first character, longest first
            initial: sorted(set(map(len, spellings)), reverse=True)
            for initial, spellings in groupby(self._sorted, lambda spelling: spelling[0])
        }
        # One pattern of all the spellings would try thousands of them at each place, holding the GIL.
        initials = re.escape("".join(self._lengths))
        self._initial = re.compile(f"[{initials}]" if initials else "(?!)")
        self.nbytes = sum(_BYTES_PER_ENTRY + len(spelling) for spelling in self.tokens)

    def split(self, text: str) -> Iterator[str | int]:
        """The tokens, leftmost and then longest first, and the non-empty texts between them."""
        done = 0
        for initial in sharing_the_gil(self._initial.finditer(text)):
            start = initial.start()
            if start >= done and (spelling := self._spelling_at(text, start)):
                if start > done:
                    yield text[done:start]
                yield self.tokens[spelling]
                done = start + len(spelling)
        if done < len(text):
            yield text[done:]

    def possible_starts(self, text: str) -> Iterator[int]:
        """Where a token is spelled, or could be if the text were trimmed and more were to follow."""
        trimmed_length = len(text.rstrip())
        for initial in sharing_the_gil(self._initial.finditer(text)):
            start = initial.start()
            near_end = 0 < trimmed_length - start < self._lengths[initial[0]][0]
            if self._spelling_at(text, start) or (near_end and self._begins_one(text[start:trimmed_length])):
                yield start

    def _spelling_at(self, text: str, start: int) -> str | None:
        lengths = self._lengths[text[start]]
        if self._begins_one(text[start : start + lengths[-1]]):
            for length in lengths:
                if (spelling := text[start : start + length]) in self.tokens:
                    return spelling
        return None

    def _begins_one(self, prefix: str) -> bool:
        place = bisect_left(self._sorted, prefix)
        return place < len(self._sorted) and self._sorted[place].startswith(prefix)
