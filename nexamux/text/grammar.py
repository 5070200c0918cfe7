"""A reply's layout as a grammar, in llguidance's dialect of Lark.

A rule marked `[lazy]` ends at its first match, and beats the free text that could also have gone on.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from nexamux.errors import RequestError
from nexamux.text.conversation import ANY_OBJECT, Schema, Tool
from nexamux.text.formats import ARGUMENTS_CLOSE, GAP, GROUPING, ID, KEY_OPEN, VALUE_CLOSE, holes, quoted
from nexamux.text.layout import Calls, Layout
from nexamux.text.notation_grammar import NotationGrammar
from nexamux.text.tagged import KEY, Parameters

_JSON_OPTIONS = {
    # Enough to indent with, and too little to get lost in.
    "whitespace_pattern": r" |\n[ \t]{0,40}",
    "json_allow_general_unicode_escapes": True,
}
# Or llguidance would spell out all the text that has no alternative, however long, at every mask.
_OPTIONS = '%llguidance {"no_forcing": true}'
_TERMINALS = [
    "TEXT: /(?s:.*)/",
    r"BLANK: /[ \t\r\n]+/",
    r"NEWLINE: /\n/",
    f"GAP: /{GAP}/",
    f"ID: /{ID}/",
    f"KEY: /{KEY}/",
    f'value[lazy]: TEXT "{VALUE_CLOSE}"',
]
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# With one of these beside `properties`, forbidding other properties might forbid them all.
_ADD_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}
_MOST_CHARACTERS = 4 << 20


def write_grammar(layout: Layout, spaced: bool) -> str:
    """`spaced` is whether the model's first token tends to carry SentencePiece's space."""
    return _Grammar(layout, spaced).text()


class _Grammar:
    def __init__(self, layout: Layout, spaced: bool) -> None:
        self._layout = layout
        self._rules: dict[tuple[str, bool], str] = {}
        self._characters = 0
        self._free = layout.schema is None and not (layout.calls and layout.calls.required)
        self._indent = "BLANK? " if self._free else '" "? ' * spaced
        self._notation = self._notation_grammar()

    def text(self) -> str:
        start = self._start()
        rules = [f"{name}{'[lazy]' * lazy}: {body}" for (body, lazy), name in self._rules.items()]
        return "\n".join(
            [
                _OPTIONS,
                f"start: {start}",
                *rules,
                *(self._notation.rules() if self._notation else ()),
                *_TERMINALS,
            ]
        )

    def _rule(self, body: str, lazy: bool = False) -> str:
        if (body, lazy) not in self._rules:
            self._rules[body, lazy] = f"rule_{len(self._rules)}"
            self._characters += len(body)
            if self._characters > _MOST_CHARACTERS:
                raise RequestError("The tools' schemas make too large a grammar.", "tools")
        return self._rules[body, lazy]

    def _notation_grammar(self) -> NotationGrammar | None:
        if not (notation := self._layout.calls and self._layout.calls.format.notation):
            return None
        quote = notation.quote and self._marker(notation.quote)
        string = quote and f"{quote} {self._until('TEXT ', notation.quote)}"
        return NotationGrammar(notation, self._rule, string, quote)

    def _start(self) -> str:
        layout = self._layout
        answers = ["TEXT"] if self._free else []
        if layout.schema is not None:
            answers.append(self._json(layout.schema))
        if layout.calls:
            answers.append(self._calls(layout.calls))
        answer = self._rule(" | ".join(answers))
        direct = answer if self._free else f"{self._indent}{answer}"
        if not layout.thinking:
            return direct
        opening, closing, label = layout.thinking.opening, layout.thinking.closing, layout.thinking.label
        thought = f"{self._until('TEXT ', closing)} {'' if self._free else 'GAP? '}{answer}"
        if layout.starts_thinking:
            return thought
        return (
            f"{direct} | {self._until(self._indent, opening, self._free)} {label and quoted(label)} {thought}"
        )

    def _until(self, before: str, marker: str, lazy: bool = True) -> str:
        body = f"{before}{self._marker(marker)}"
        return self._rule(body, lazy and self._layout.control(marker) is None)

    def _marker(self, marker: str) -> str:
        token = self._layout.control(marker)
        return quoted(marker) if token is None else f"<[{token}]>"

    def _syntax(self, syntax: str, names: Sequence[str] = ()) -> str:
        filled = {"NAME": f"({' | '.join(map(quoted, names))})", "ID": "ID"}
        return " ".join(
            atom
            if atom in GROUPING
            else "GAP? " + " ".join(filled.get(p) or self._marker(p) for p in holes(atom))
            for atom in syntax.split()
        )

    def _calls(self, calls: Calls) -> str:
        form = calls.format
        names = defaultdict(list)  # by the rule for their arguments
        for tool in calls.tools:
            names[self._arguments(calls, tool)].append(tool.name)
        heads = {arguments: self._syntax(form.head, group) for arguments, group in names.items()}

        def any_call(heads: dict[str, str]) -> str:
            choices = " | ".join(f"{head} {arguments}" for arguments, head in heads.items())
            return f"{self._rule(choices)} {self._syntax(form.tail)}"

        call = any_call(heads)
        if form.opener:
            opener = self._until("TEXT " * self._free, form.opener, self._free)
            first = f"{opener} {self._syntax(form.start)} {call}"
        else:
            bare = {arguments: head.removeprefix("GAP? ") for arguments, head in heads.items()}
            if self._free:
                bare = {
                    arguments: self._rule(f"BLANK? {head}", lazy=True) for arguments, head in bare.items()
                }
            first = any_call(bare)
            if self._layout.control(form.lead) is not None:
                first = f"({first} | {'BLANK? ' * self._free}{self._marker(form.lead)} {call})"
        if not calls.parallel:
            return f"{first} {self._syntax(form.end)}"
        return f"{first} ({self._syntax(form.joint)} {call})* {self._syntax(form.end) or 'GAP?'}"

    def _arguments(self, calls: Calls, tool: Tool) -> str:
        if parameters := self._layout.parameters.get(tool.name):
            if tool.strict and parameters.unenforceable:
                message = (
                    f"The schema of the tool {tool.name!r} is not supported: this model writes arguments one "
                    f"by one, which can't be held to {parameters.unenforceable[0][:80]!r}."
                )
                raise RequestError(message, "tools", "unsupported_schema")
            if self._notation:
                return self._notation.arguments(parameters, partial(self._json, lenient=not tool.strict))
            return self._rule(f'{" ".join(self._tags(tool, parameters))} GAP? "{ARGUMENTS_CLOSE}"')
        if not calls.enforces(tool):
            return self._rule(f"GAP? {self._json(ANY_OBJECT)}")
        schema = dict(tool.parameters or _NO_ARGUMENTS) | {"type": "object"}
        listed, required = schema.get("properties"), schema.get("required", [])
        complete = (
            isinstance(listed, dict)
            and isinstance(required, list)
            and all(str(k) in listed for k in required)
        )
        if complete and not schema.keys() & _ADD_PROPERTIES:
            schema.setdefault("additionalProperties", False)
        return self._rule(f"GAP? {self._json(schema, lenient=not tool.strict)}")

    def _tags(self, tool: Tool, parameters: Parameters) -> Iterator[str]:
        if not parameters.enforced:
            yield f'(GAP? "{KEY_OPEN}" KEY ">" value)*'
            return
        for key, schema in parameters.schemas.items():
            if parameters.is_bare(key):
                value = "value"
            elif words := parameters.words(key):
                value = f'NEWLINE? ({" | ".join(map(quoted, words))}) NEWLINE? "{VALUE_CLOSE}"'
            else:
                inner = self._json(parameters.standing_alone(schema), lenient=not tool.strict)
                value = f'NEWLINE? {inner} NEWLINE? "{VALUE_CLOSE}"'
            yield f"(GAP? {quoted(f'{KEY_OPEN}{key}>')} {value})" + "?" * (key not in parameters.required)

    def _json(self, schema: Schema, lenient: bool = False) -> str:
        """`lenient` passes over keywords that can't be enforced."""
        options = _JSON_OPTIONS | {"lenient": lenient}
        return self._rule("%json " + json.dumps({**schema, "x-guidance": options}))
