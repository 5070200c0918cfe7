"""The grammar of arguments in a notation. What that has no plain way to enforce is written as JSON."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from nexamux.text.conversation import Schema
from nexamux.text.formats import Notation, quoted
from nexamux.text.notation import BARE_KEY
from nexamux.text.tagged import ANNOTATIONS, Parameters, type_names

_INTEGER = "-?(0|[1-9][0-9]*)"
_JSON_STRING = r'/"([^"\\]|\\(?s:.))*"/'
_SINGLE_QUOTED = r"/'([^'\\]|\\(?s:.))*'/"
_COMMA = 'GAP? "," GAP?'
_DEEPEST, _LONGEST_COUNT = 12, 1000


class NotationGrammar:
    def __init__(self, notation: Notation, rule: Callable[[str], str], raw_string: str, quote: str) -> None:
        """`rule` names a rule's body. The last two are the grammar of the notation's own string and quote."""
        self._notation = notation
        self._rule = rule
        self._quote = quote
        self._string = rule(raw_string or f"{_JSON_STRING} | {_SINGLE_QUOTED}")
        self._plain = {
            "string": self._string,
            "integer": f"/{_INTEGER}/",
            "number": rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?/",
            "boolean": '("true" | "false" | "True" | "False")',
            "null": '("null" | "None")',
            "array": self._array("any_value", 0, None),
            "object": rule(f'"{{" {self._any_members(top=False)} "}}"'),
        }

    def rules(self) -> list[str]:
        """The one that refers to itself, and so needs its name beforehand."""
        return [f"any_value: {' | '.join(self._plain.values())} | {_JSON_STRING}"]

    def arguments(self, parameters: Parameters, as_json: Callable[[Schema], str]) -> str:
        if not parameters.enforced:
            return self._rule(f"{self._any_members(top=True)} {quoted(self._notation.close)}")
        known: dict[int, str] = {}  # so that a schema with many references to it is gone through once

        def value(schema: object, depth: int) -> str:
            branches = list(parameters.branches(schema, exact=True)) if depth < _DEEPEST else []
            for branch in branches:
                if id(branch) not in known:
                    kept.append(branch)
                    known[id(branch)] = ""  # meanwhile, for a schema that holds itself
                    known[id(branch)] = self._natively(branch, lambda inner: value(inner, depth + 1))
            choices = [known[id(branch)] for branch in branches]
            if choices and all(choices):
                return self._rule(" | ".join(choices))
            return as_json(parameters.standing_alone(schema))

        kept: list[object] = []  # or an id could be used again
        values = {key: value(schema, 0) for key, schema in parameters.schemas.items()}
        members = self._members(values, set(parameters.required), top=True)
        return self._rule(f"{members} {quoted(self._notation.close)}")

    def _natively(self, schema: Mapping[str, Any], value: Callable[[object], str]) -> str:
        """Empty if it can't be done."""
        keywords, types = schema.keys() - ANNOTATIONS - {"type"}, type_names(schema, [*self._plain])
        if not keywords:
            return " | ".join(map(self._plain.__getitem__, types)) if {*types} <= self._plain.keys() else ""
        if keywords in ({"enum"}, {"const"}) and "string" in types:
            words = schema.get("enum", [schema.get("const")])
            plain = isinstance(words, list) and all(
                isinstance(word, str) and "<" not in word for word in words
            )
            return " | ".join(map(self._word, words)) if plain else ""
        if types == ["array"] and keywords <= {"items", "minItems", "maxItems"}:
            least, most = schema.get("minItems", 0), schema.get("maxItems", _LONGEST_COUNT)
            if type(least) is type(most) is int and 0 <= least <= most and 0 < most <= _LONGEST_COUNT:
                return self._array(value(schema.get("items", {})), least, schema.get("maxItems"))
        if types == ["object"] and keywords <= {"properties", "required", "additionalProperties"}:
            listed, required = schema.get("properties", {}), schema.get("required", [])
            sound = isinstance(listed, dict) and isinstance(required, list)
            if sound and listed and all(isinstance(key, str) and key in listed for key in required):
                values = {key: value(inner) for key, inner in listed.items()}
                return f'"{{" {self._members(values, set(required), top=False)} "}}"'
        return ""

    def _word(self, word: str) -> str:
        if self._quote:
            return f"{self._quote} {quoted(word) if word else ''} {self._quote}"
        return " | ".join(map(quoted, [quoted(word), *[f"'{word}'"] * (not re.search(r"['\\]", word))]))

    def _array(self, item: str, least: int, most: int | None) -> str:
        count = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"{self._rule(f'{_COMMA} {item}')}{count}"
        return self._rule(f'"[" GAP? ({item} {more} GAP?){"" if least else "?"} "]"')

    def _any_members(self, top: bool) -> str:
        bare = [f"/{BARE_KEY}/"] if top or self._quote else []
        key = " | ".join([*bare, *([] if top and not self._quote else [self._string, _JSON_STRING])])
        member = self._rule(f"({key}) {self._assign(top)} GAP? any_value")
        return f"GAP? ({member} ({_COMMA} {member})* GAP?)?"

    def _members(self, values: Mapping[str, str], required: Collection[str], top: bool) -> str:
        keys = sorted(values, key=str.lower) if self._notation.sorts_keys else list(values)

        def span(keys: list[str]) -> tuple[str, str, bool]:
            """Rules for at least one of these, and for any after a comma; and whether all may be left out.
            By halves, since a long chain of rules would overflow llguidance's stack."""
            if len(keys) == 1:
                [key] = keys
                member = self._rule(f"{self._key(key, top)} {self._assign(top)} GAP? {values[key]}")
                return member, f"({_COMMA} {member}){'?' * (key not in required)}", key not in required
            first, later, optional = span(keys[: len(keys) // 2])
            next_first, next_later, next_optional = span(keys[len(keys) // 2 :])
            some = self._rule(f"{first} {next_later}" + f" | {next_first}" * optional)
            return some, self._rule(f"{later} {next_later}"), optional and next_optional

        if not keys:
            return "GAP?"
        some, _, optional = span(keys)
        return f"GAP? ({some} GAP?){'?' * optional}"

    def _key(self, key: str, top: bool) -> str:
        if (top or self._quote) and re.fullmatch(BARE_KEY, key) and key == key.rstrip():
            return quoted(key)
        return quoted(quoted(key)) if "<" in key else f"({self._word(key)})"

    def _assign(self, top: bool) -> str:
        return quoted(self._notation.assign if top else ":")
