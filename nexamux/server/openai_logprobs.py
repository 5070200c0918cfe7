"""Scores in the two layouts that OpenAI uses: one for chat and an older one for completions."""

import codecs
from collections.abc import Sequence

from nexamux.engine.request import Score, Token
from nexamux.text.tokenizer import Tokenizer

# JSON has no minus infinity.
_LOWEST = -9999.0


def _spell(data: bytes) -> str:
    """Part of a character is spelt as its bytes, so that two such tokens stay distinct."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(tokenizer: Tokenizer, tokens: Sequence[Token]) -> dict[str, object]:
    def entry(token: int, logprob: float) -> dict[str, object]:
        data = tokenizer.token_bytes(token)
        return {"token": _spell(data), "logprob": max(logprob, _LOWEST), "bytes": list(data)}

    content = [
        entry(token.id, token.score.logprob) | {"top_logprobs": [entry(*top) for top in token.score.top]}
        for token in tokens
        if token.score
    ]
    return {"content": content}


class CompletionLogprobs:
    """For one choice, whose `text_offset` runs on from chunk to chunk."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def align(self, prompt: Sequence[int], echo: str) -> None:
        """A prompt's tokens may open with a BOS or a space that its echo lacks."""
        spelt = b"".join(map(self._tokenizer.token_bytes, prompt)).decode(errors="replace")
        self._offset = len(echo) - len(spelt)

    def describe(self, scored: Sequence[tuple[int, Score | None]]) -> dict[str, object]:
        pieces = [self._tokenizer.token_bytes(token) for token, _ in scored]
        return {
            "tokens": [_spell(piece) for piece in pieces],
            "token_logprobs": [score and max(score.logprob, _LOWEST) for _, score in scored],
            "top_logprobs": [score and self._top(token, score) for token, score in scored],
            "text_offset": [self._advance(piece) for piece in pieces],
        }

    def _top(self, token: int, score: Score) -> dict[str, float]:
        """The likeliest tokens and the one that came. Of two that are spelt alike, the likelier is kept."""
        top: dict[str, float] = {}
        for candidate, logprob in (*score.top, (token, score.logprob)):
            top.setdefault(_spell(self._tokenizer.token_bytes(candidate)), max(logprob, _LOWEST))
        return top

    def _advance(self, piece: bytes) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(piece))
        return max(start, 0)
