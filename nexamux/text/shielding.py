"""Keeps a user's spelling of a control token as text on its way through a chat template.

The spelling's first character is swapped for lone surrogates, one for each of its UTF-8 bytes. Valid text
has none, so they can be swapped back once the template's own control tokens have been cut out.
"""

import re
from collections.abc import Iterable

_SURROGATE = re.compile("[\ud800-\udfff]")
_SHIELD = re.compile("[\udc00-\udcff]+")


def without_surrogates(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def shield(text: str, places: Iterable[int]) -> str:
    """Hides the characters at `places`, which ascend."""
    parts, done = [], 0
    for place in places:
        parts += [text[done:place], *(chr(0xDC00 + byte) for byte in text[place].encode())]
        done = place + 1
    return "".join([*parts, text[done:]])


def unshield(text: str) -> str:
    return without_surrogates(_SHIELD.sub(_hidden_text, text))


def _hidden_text(match: re.Match[str]) -> str:
    return bytes(ord(surrogate) - 0xDC00 for surrogate in match[0]).decode(errors="replace")
