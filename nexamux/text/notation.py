"""Arguments in a notation that is nearly JSON: Gemma 4's, or Python's. JSON's own values count in both."""

import re
from collections.abc import Mapping

from nexamux.text.formats import PYTHON_SPELLINGS, quoted
from nexamux.text.stops import split_at

BARE_KEY = r"""[^\s\x00-\x1f:=,{}\[\]()<>"'][^\x00-\x1f:=,{}\[\]()<>"']*"""

_PUNCTUATION = {",": ", ", ":": ": ", "=": ": ", "{": "{", "[": "[", "}": "}", "]": "]", ")": "}"}
_KEY = re.compile(f"{BARE_KEY}(?=[:=])")
_WORD = re.compile(r"[\w.+-]+(?=[\s,\]})])")
_HEX = "[0-9a-fA-F]"
_HIGH, _LOW = rf"u[dD][89abAB]{_HEX}{{2}}", rf"u[dD][c-fC-F]{_HEX}{{2}}"
_UNFINISHED_ESCAPE = re.compile(rf"\\(?:[xuU]{_HEX}{{0,7}}|{_HIGH}\\(?:u{_HEX}{{0,3}})?)?")
_JSON_ESCAPE = re.compile(rf"""\\(?:["\\/bfnrt]|{_HIGH}\\{_LOW}|u(?![dD][89a-fA-F]){_HEX}{{4}})""")
_NUMBERED_ESCAPE = re.compile(rf"\\(?:x({_HEX}{{2}})|U(?!0000[dD][89a-fA-F])(00(?:0{_HEX}|10){_HEX}{{4}}))")


def python_call(name: str, arguments: Mapping[str, object]) -> str:
    return f"{name}({', '.join(f'{key}={_python(value)}' for key, value in arguments.items())})"


def _python(value: object) -> str:
    match value:
        case dict():
            return "{" + ", ".join(f"{_python(key)}: {_python(inner)}" for key, inner in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(_python, value)) + "]"
        case str():
            return quoted(value)
    return repr(value)


class NotationReader:
    """Rewrites the arguments as a JSON object. Strings are passed on as they come."""

    def __init__(self, quote: str) -> None:
        """`quote` is the notation's, as the parser meets it."""
        self._raw_quote = quote
        self._quotes = ('"', quote or "'")
        self._closing = ""  # of the string being read
        self._open: list[str] = []
        self._wants_key = True
        self.done = False

    def read(self, text: str) -> tuple[str, str]:
        """The JSON that `text` adds, and the text that is still unread."""
        written, text = [], text if self._open else "{" + text
        while not self.done:
            text = text if self._closing else text.lstrip()
            more, length = self._in_string(text) if self._closing else self._between_strings(text)
            if not length:
                break
            written.append(more)
            text = text[length:]
        return "".join(written), text

    def _between_strings(self, text: str) -> tuple[str, int]:
        for quote in self._quotes:
            if text.startswith(quote):
                self._closing = quote
                return '"', len(quote)
        if mark := _PUNCTUATION.get(text[:1]):
            if mark in "{[":
                self._open.append(mark)
            elif mark in "}]":
                self._open.pop()
            self.done = not self._open
            self._wants_key = mark in ("{", ", ") and self._open[-1] == "{"
            return mark, 1
        if not (word := (_KEY if self._wants_key else _WORD).match(text)):
            return "", 0
        return quoted(word[0].rstrip()) if self._wants_key else PYTHON_SPELLINGS.get(
            word[0], word[0]
        ), word.end()

    def _in_string(self, text: str) -> tuple[str, int]:
        closing = self._closing
        if text.startswith(closing):
            self._closing = ""
            return '"', len(closing)
        if closing == self._raw_quote:
            plain = split_at(text, closing)[0]
        elif text.startswith("\\"):
            return _escape(text)
        else:
            plain = text.partition(closing)[0].partition("\\")[0]
        return quoted(plain)[1:-1], len(plain)


def _escape(text: str) -> tuple[str, int]:
    """In JSON, and its length in `text`. As in Python, an unknown one keeps its backslash."""
    if _UNFINISHED_ESCAPE.fullmatch(text):
        return "", 0
    if escape := _JSON_ESCAPE.match(text):
        return escape[0], escape.end()
    if escape := _NUMBERED_ESCAPE.match(text):
        return quoted(chr(int(escape[1] or escape[2], 16)))[1:-1], escape.end()
    return ("'" if text[1] == "'" else quoted(text[:2])[1:-1]), 2
