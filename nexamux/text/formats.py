"""How families of models write their thinking and their tool calls.

A call's syntax is stated once, and becomes both the grammar that enforces it and the pattern that reads it.
It is atoms with spaces between them, where a little white space may come. `(`, `|`, `)` and `)?` group atoms.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Thinking:
    opening: str
    closing: str
    label: str = ""  # text that follows the opening, and is part of it
    gap: str = "\n\n"  # before the answer


THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>", "<channel|>", "thought", gap=""),
)

BLANKS = " \t\r\n"
GAP = r"[ \t\r\n]{1,8}"  # bounded, or a model could write white space for ever
# A tool's. No format has a way to escape these.
NAME = r'[^\s\x00-\x1f\x7f"\\<>\[\]\ud800-\udfff]{1,128}'
ID = "[0-9A-Za-z]{1,32}"
GROUPING = ("(", "|", ")", ")?")

# Arguments written as tags.
KEY_OPEN, VALUE_CLOSE, ARGUMENTS_CLOSE = "<parameter=", "</parameter>", "</function>"
# Templates write earlier calls' values as Python does, and models follow them.
PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True, slots=True)
class Notation:
    """Of arguments that are nearly JSON. A call's head ends with their opening bracket."""

    assign: str  # after an argument's name
    close: str
    quote: str = ""  # on both sides of a string with no escapes. Without it, strings and objects are Python's
    sorts_keys: bool = False  # the model is shown them in that order, and keeps to it


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are: opener, start, head ARGUMENTS tail, any number of (joint head ARGUMENTS tail), end."""

    name: str
    opener: str  # the marker that ends the text; with none, a call can only be the whole answer
    head: str  # has NAME in one atom
    tail: str = ""
    joint: str = ""
    start: str = ""
    end: str = ""
    tagged: bool = False  # arguments are tags, not a JSON object
    lead: str = ""  # a control token that may come first, and means nothing
    notation: Notation | None = None

    @property
    def atoms(self) -> list[str]:
        quote = self.notation.quote if self.notation else ""
        return " ".join([self.opener, self.start, self.head, quote, self.tail, self.joint, self.end]).split()


_JSON_HEAD = '{ "name" : "NAME" , "arguments" :'

HERMES = CallFormat("Hermes", "<tool_call>", _JSON_HEAD, "} </tool_call>", "<tool_call>")
PYTHON = CallFormat(
    "Python",
    "<|tool_call_start|>",
    "NAME(",
    joint=",",
    start="[",
    end="] <|tool_call_end|>",
    notation=Notation("=", ")"),
)
CALL_FORMATS = (
    HERMES,
    CallFormat("Qwen XML", "<tool_call>", "<function=NAME>", "</tool_call>", "<tool_call>", tagged=True),
    CallFormat(
        "Llama 3",
        "",
        '{ ( "type" : "function" , )? "name" : "NAME" , ( "parameters" | "arguments" ) :',
        "}",
        ";",
        lead="<|python_tag|>",
    ),
    CallFormat("Mistral list", "[TOOL_CALLS]", _JSON_HEAD, '( , "id" : "ID" )? }', ",", start="[", end="]"),
    CallFormat("Mistral", "[TOOL_CALLS]", "NAME ( [CALL_ID] ID )? [ARGS]", joint="[TOOL_CALLS]"),
    CallFormat(
        "Gemma 4",
        "<|tool_call>",
        "call:NAME{",
        "<tool_call|>",
        "<|tool_call>",
        notation=Notation(":", "}", '<|"|>', sorts_keys=True),
    ),
    PYTHON,
)

_HOLE = re.compile(r"(?<!\w)(NAME|ID)(?!\w)")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def holes(atom: str) -> list[str]:
    """The atom, cut so that NAME and ID stand alone."""
    return [part for part in _HOLE.split(atom) if part]


def pattern(syntax: str, written: Callable[[str], str] = str) -> str:
    """A regular expression, with a group for each name. `written` gives a marker as it is read."""
    filled = {"NAME": f"({NAME}?)", "ID": ID}
    return "".join(
        atom.replace("(", "(?:")
        if atom in GROUPING
        else f"(?:{GAP})?" + "".join(filled.get(part) or re.escape(written(part)) for part in holes(atom))
        for atom in syntax.split()
    )
