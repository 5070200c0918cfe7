"""How each family of BPE vocabularies cuts text into words. No merge crosses the edge of a word."""

from collections.abc import Iterator
from dataclasses import dataclass

import regex

_CONTRACTION = "'(?:s|t|re|ve|m|ll|d)"
# The last space of a run is left to start the next word.
_SPACES = r"\s+(?!\S)|\s+"


@dataclass(frozen=True, slots=True)
class SplitRule:
    patterns: tuple[str, ...]  # each cuts up the matches of the one before, and leaves nothing unmatched
    prefers_whole_words: bool = False  # a word that is itself a token skips the merges
    adds_bos: bool = False  # where the file doesn't say

    def words(self, text: str) -> Iterator[str]:
        words = iter([text])
        for pattern in self.patterns:
            words = _matches(regex.compile(pattern), words)
        return words


def _matches(pattern: regex.Pattern[str], texts: Iterator[str]) -> Iterator[str]:
    # Giving up the GIL for each word would cost far more than the match does.
    return (match[0] for text in texts for match in pattern.finditer(text, concurrent=False))


def _llama_style(letters: str, number: str) -> str:
    return "|".join(
        [
            f"(?i:{_CONTRACTION})",
            rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
            number,
            rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
            r"\s*[\r\n]+",
            _SPACES,
        ]
    )


_GPT2 = "|".join([_CONTRACTION, r" ?\p{L}+", r" ?\p{N}+", r" ?[^\s\p{L}\p{N}]+", _SPACES])
_LLAMA3 = SplitRule((_llama_style(r"\p{L}", r"\p{N}{1,3}"),), prefers_whole_words=True, adds_bos=True)

# By the value of tokenizer.ggml.pre.
SPLIT_RULES = {
    "gpt-2": SplitRule((_GPT2,)),
    "olmo": SplitRule((_GPT2,)),
    "smollm": SplitRule((r"\p{N}|\P{N}+", _GPT2)),
    "llama-bpe": _LLAMA3,
    "falcon3": _LLAMA3,
    "qwen2": SplitRule((_llama_style(r"\p{L}", r"\p{N}"),)),
    "qwen35": SplitRule((_llama_style(r"\p{L}\p{M}", r"\p{N}"),)),
}
