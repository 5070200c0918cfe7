"""Tells a reply's thinking, content and calls apart as its text comes.

Once calls have begun, the grammar has held them to their format, so none is malformed.
"""

import re
from collections.abc import Callable
from secrets import token_hex

from nexamux.text.conversation import CallArguments, CallStart, Content, Part, Reasoning
from nexamux.text.formats import BLANKS, Thinking
from nexamux.text.layout import Layout
from nexamux.text.notation import NotationReader
from nexamux.text.stops import split_at, unfinished_start
from nexamux.text.tagged import TagReader

_STRUCTURE = re.compile(r'[{}"\\]')


class Parser:
    """Each state reads what it can of `_text`, and returns whether it has handed over to another."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        marks = layout.thinking or Thinking("", "")
        self._opening, self._closing = layout.written(marks.opening), layout.written(marks.closing)
        self._labelled = marks.label and self._opening + marks.label
        self._unlabelled = ""  # held back until it is known to be no label
        self._opener = layout.written(layout.calls.format.opener) if layout.calls else ""
        self._stray = {ord(stand_in): None for stand_in in layout.stand_ins.values()}
        self._state: Callable[[], bool] = self._before_thinking if layout.thinking else self._before_answer
        self._text = ""
        self._last = False
        self._parts: list[Part] = []
        self._blank = ""  # held back, since white space next to a marker belongs to the marker
        self._after_marker = False
        self._arguments: _ObjectReader | TagReader | NotationReader = _ObjectReader()
        self.thinking = self.calling = False
        self.calls = 0
        if layout.starts_thinking:
            self._begin_thinking()
            self._after_marker = not layout.continues

    def feed(self, text: str, last: bool = False) -> list[Part]:
        self._text += self._without_labels(text, last) if self._labelled else text
        self._last = last
        self._parts = []
        while self._state():
            pass
        if last and self._blank and not (self.thinking or self.calling):
            self._parts.append(Content(self._blank))
        return self._parts

    def _without_labels(self, text: str, last: bool) -> str:
        """Anywhere, since Gemma 4 sometimes ends its answer with an empty thought."""
        text = self._unlabelled + text
        safe = len(text) if last else unfinished_start(text, self._labelled)
        self._unlabelled = text[safe:]
        return text[:safe].replace(self._labelled, self._opening)

    def _before_thinking(self) -> bool:
        self._hold_blanks()
        if self._text.startswith(self._opening):
            self._text = self._text.removeprefix(self._opening)
            self._begin_thinking()
        elif self._opening.startswith(self._text) and not self._last:
            return False
        else:
            self._state = self._before_answer
        return True

    def _begin_thinking(self) -> None:
        self._state, self.thinking = self._in_thinking, True
        self._blank, self._after_marker = "", True

    def _in_thinking(self) -> bool:
        text, found, self._text = split_at(self._text, self._closing, self._last)
        self._show(Reasoning, text)
        if found:
            self._state, self.thinking = self._before_answer, False
            self._blank, self._after_marker = "", True
        return found

    def _before_answer(self) -> bool:
        """Where calls can only be the whole answer, its start decides."""
        if self._layout.calls and not self._layout.calls_follow_text:
            self._hold_blanks()
            if self._opener:
                begun, possible = self._text.startswith(self._opener), self._opener.startswith(self._text)
            else:
                head = self._layout.first_head.match(self._text, partial=True)
                possible = bool(head and head.partial)
                begun = bool(head and not possible and head[1] in self._layout.names)
            if begun:
                self._text = self._text.removeprefix(self._opener)
                self._state, self.calling = self._in_head, True
                return True
            if possible and not self._last:
                return False
        self._state = self._in_content
        return True

    def _in_content(self) -> bool:
        text, found, rest = self._text, False, ""
        if self._layout.calls_follow_text:
            text, found, rest = split_at(text, self._opener, self._last)
        self._text = rest
        self._show(Content, text)
        if found:
            self._state, self.calling = self._in_head, True
        return found

    def _in_head(self) -> bool:
        layout = self._layout
        if not (head := (layout.next_head if self.calls else layout.first_head).match(self._text)):
            return False
        self._text = self._text[head.end() :]
        self._parts.append(CallStart(self.calls, f"call_{token_hex(12)}", head[1]))
        self.calls += 1
        self._state, self._arguments = self._in_arguments, self._reader(head[1])
        return True

    def _reader(self, name: str) -> "_ObjectReader | TagReader | NotationReader":
        layout = self._layout
        if layout.calls and (notation := layout.calls.format.notation):
            return NotationReader(layout.written(notation.quote))
        return TagReader(layout.parameters[name]) if name in layout.parameters else _ObjectReader()

    def _in_arguments(self) -> bool:
        written, self._text = self._arguments.read(self._text)
        if written:
            self._parts.append(CallArguments(self.calls - 1, written))
        if self._arguments.done:
            self._state = self._in_head
        return self._arguments.done

    def _hold_blanks(self) -> None:
        text = self._text.lstrip(BLANKS)
        if not self._after_marker:
            self._blank += self._text[: len(self._text) - len(text)]
        self._text = text

    def _show(self, kind: type[Content | Reasoning], text: str) -> None:
        if self._stray:
            text = text.translate(self._stray)
        if self._after_marker:
            text = text.lstrip(BLANKS)
        shown = text.rstrip(BLANKS) if self.thinking or self._layout.calls_follow_text else text
        if shown:
            self._parts.append(kind(self._blank + shown))
            self._blank, self._after_marker = "", False
        self._blank += text[len(shown) :]


class _ObjectReader:
    """Finds the end of a JSON object."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False  # the next character is
        self.done = False

    def read(self, text: str) -> tuple[str, str]:
        """The part of the object that `text` holds, and what follows the object."""
        if not self._depth:
            text = text.lstrip(BLANKS)
        escaped = 0 if self._escaped else -1
        for mark in _STRUCTURE.finditer(text):
            if mark.start() == escaped:
                continue
            if mark[0] == "\\":
                escaped = mark.end()
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    self.done = True
                    return text[: mark.end()], text[mark.end() :]
        self._escaped = escaped == len(text)
        return text, ""
