"""How each family of BPE vocabularies cuts text into words. No merge crosses the edge of a word."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex

from nexamux.errors import ModelError

_CONTRACTION = "'(?:s|t|re|ve|m|ll|d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LINES = r"\s*[\r\n]+"
# The last space of a run is left to start the next word.
_SPACES = r"\s+(?!\S)|\s+"
_MOST_CUT = 0.005  # a rule does cut a few of its own tokens, such as parts of a run of white space


@dataclass(frozen=True, slots=True)
class SplitRule:
    patterns: tuple[str, ...]  # each cuts up the matches of the one before, and leaves nothing unmatched
    prefers_whole_words: bool = False  # a word that is itself a token skips the merges

    def words(self, text: str) -> Iterator[str]:
        words = iter([text])
        for pattern in self.patterns:
            words = _matches(regex.compile(pattern), words)
        return words


def _matches(pattern: regex.Pattern[str], texts: Iterator[str]) -> Iterator[str]:
    # Giving up the GIL for each word would cost far more than the match does.
    return (match[0] for text in texts for match in pattern.finditer(text, concurrent=False))


def _llama_style(letters: str, number: str) -> str:
    word = rf"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+"
    return "|".join([word, number, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _LINES, _SPACES])


def _by_case(ending: str, number: str) -> str:
    """A capital that follows a small letter starts a word."""
    large, small = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [f"{_LEAD}{large}*{small}+{ending}", f"{_LEAD}{large}+{small}*{ending}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _LINES, _SPACES])


_GPT2 = "|".join([_CONTRACTION, r" ?\p{L}+", r" ?\p{N}+", r" ?[^\s\p{L}\p{N}]+", _SPACES])
_TEKKEN = _by_case("", r"\p{N}")
_LLAMA3 = SplitRule((_llama_style(r"\p{L}", r"\p{N}{1,3}"),), prefers_whole_words=True)
_PUNCTUATION = r"[\p{P}$+<=>^`|~]+|[^\p{P}$+<=>^`|~]+"
_FALCON = SplitRule((_PUNCTUATION, _GPT2, "[0-9]|[^0-9]+"))

# By the value of tokenizer.ggml.pre. Programs disagree on what Falcon's names mean, so there the
# vocabulary decides among their readings.
SPLIT_RULES = {
    "gpt-2": (SplitRule((_GPT2,)),),
    "olmo": (SplitRule((_GPT2,)),),
    "smollm": (SplitRule((r"\p{N}|\P{N}+", _GPT2)),),
    "llama-bpe": (_LLAMA3,),
    "lfm2": (SplitRule(_LLAMA3.patterns),),
    "dbrx": (SplitRule(_LLAMA3.patterns),),
    "falcon3": (_FALCON, _LLAMA3),
    "falcon_e": (SplitRule((_PUNCTUATION, _TEKKEN)), _FALCON, _LLAMA3),
    "qwen2": (SplitRule((_llama_style(r"\p{L}", r"\p{N}"),)),),
    "qwen35": (SplitRule((_llama_style(r"\p{L}\p{M}", r"\p{N}"),)),),
    "tekken": (SplitRule((_TEKKEN,), prefers_whole_words=True),),
    "gpt-4o": (SplitRule((_by_case(f"(?i:{_CONTRACTION})?", r"\p{N}{1,3}"),)),),
}


def best_fit(rules: Sequence[SplitRule], tokens: Sequence[str]) -> SplitRule:
    """The one that cuts the fewest tokens. The rule that a vocabulary was trained by cuts almost none.

    Rules come strictest first, and the first wins a tie: a looser one would have left tokens that it cuts.
    """
    cuts = {rule: sum(next(rule.words(token)) != token for token in tokens) for rule in rules}
    best = min(rules, key=cuts.__getitem__)
    if cuts[best] > _MOST_CUT * len(tokens):
        raise ModelError(
            "Its tokenizer.ggml.pre is Falcon's, but its vocabulary fits no known way of splitting text for "
            f"Falcon: the nearest cuts {cuts[best]} of {len(tokens)} sampled tokens."
        )
    return best
