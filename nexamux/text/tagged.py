"""Arguments written as `<parameter=KEY>` tags, whose values are bare text unless a schema says not."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from nexamux.text.conversation import Tool
from nexamux.text.formats import ARGUMENTS_CLOSE, KEY_OPEN, PYTHON_SPELLINGS, VALUE_CLOSE, quoted
from nexamux.text.stops import split_at

KEY = r"[^<>\n]{1,256}"

_NEXT = re.compile(rf"\s*(?:{KEY_OPEN}({KEY})>|{ARGUMENTS_CLOSE})")
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_BEYOND_PROPERTIES = {
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "minProperties", "maxProperties"),
    *("patternProperties", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
}
_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int, float),
    "number": (int, float),
    "array": (list,),
    "object": (dict,),
}
_ALL_BUT_TEXT = frozenset(kind for kinds in _TYPES.values() for kind in kinds)
_MOST_BRANCHES = 64


class Parameters:
    """How each of a tool's arguments is written."""

    def __init__(self, tool: Tool, enforced: bool) -> None:
        self.root = tool.parameters or {}
        properties, required = self.root.get("properties"), self.root.get("required")
        self.required = (
            [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
        )
        self.schemas: dict[str, Any] = dict(properties) if isinstance(properties, dict) else {}
        self.schemas |= {
            key: self.root.get("additionalProperties", {}) for key in self.required if key not in self.schemas
        }
        odd_keys = [key for key in self.schemas if not re.fullmatch(KEY, key)]
        self.unenforceable = [*sorted(self.root.keys() & _BEYOND_PROPERTIES), *odd_keys]
        takes_any = bool(self.root) and "properties" not in self.root and not self.required
        self.enforced = enforced and not self.unenforceable and (tool.strict or not takes_any)

    def is_bare(self, key: str) -> bool:
        """Whether any text is a valid value."""
        return any(
            branch.keys() <= ANNOTATIONS | {"type"} and "string" in type_names(branch, ["string"])
            for branch in self.branches(self.schemas.get(key), exact=True)
        )

    def words(self, key: str) -> list[str] | None:
        """The values, if the schema is no more than a list of one-line strings."""
        branches = list(self.branches(self.schemas.get(key), exact=True))
        if len(branches) != 1 or not branches[0].keys() <= ANNOTATIONS | {"type", "enum"}:
            return None
        words = branches[0].get("enum")
        plain = isinstance(words, list) and all(isinstance(w, str) and re.fullmatch(KEY, w) for w in words)
        return words if plain and words and "string" in type_names(branches[0], ["string"]) else None

    def types(self, key: str) -> frozenset[type]:
        """What a value is taken for if it is valid JSON. Otherwise it is text."""
        if self.enforced and self.words(key):
            return frozenset()
        if self.enforced and not self.is_bare(key):
            return _ALL_BUT_TEXT | {str}  # the grammar can only check a string's rules inside quotes
        kinds: set[type] = set()
        for branch in self.branches(self.schemas.get(key, {}), exact=False):
            listed = [branch["const"]] if "const" in branch else branch.get("enum")
            if isinstance(listed, list):
                kinds.update(map(type, listed))
            else:
                kinds.update(kind for name in type_names(branch, [*_TYPES]) for kind in _TYPES.get(name, ()))
        return frozenset(kinds - {str})

    def standing_alone(self, schema: object) -> dict[str, Any]:
        """One property's schema, with the whole beside it if it refers to any of that."""
        if '"$ref"' not in json.dumps(schema):
            return {"allOf": [schema]}
        moved = json.dumps({"allOf": [schema], "$defs": {"whole": self.root}})
        return dict(json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/whole')))

    def branches(self, schema: object, exact: bool) -> Iterator[dict[str, Any]]:
        """The schemas of which a value matches one. Unless `exact`, keywords beside a choice are left out."""
        waiting = [schema]
        for _ in range(_MOST_BRANCHES):  # references may form a loop
            if not waiting:
                return
            branch = waiting.pop()
            if not isinstance(branch, dict):
                yield {} if branch is True or not exact else {"not": {}}
                continue
            choices = ("$ref", "anyOf") if exact else ("$ref", "anyOf", "oneOf", "allOf")
            choice = next((key for key in choices if key in branch), None)
            if choice is None or (branch.keys() - ANNOTATIONS != {choice} if exact else "type" in branch):
                yield branch
            elif choice == "$ref":
                waiting.append(self._referred(branch[choice]))
            elif isinstance(branch[choice], list):
                waiting += branch[choice]

    def _referred(self, reference: object) -> object:
        found: object = self.root
        for step in str(reference).removeprefix("#/").split("/"):
            found = found.get(step) if isinstance(found, dict) else None
        return found


def type_names(schema: Mapping[str, Any], default: list[str]) -> list[str]:
    names = schema.get("type", default)
    return [str(name) for name in names] if isinstance(names, list) else [str(names)]


class TagReader:
    """Rewrites the tags as a JSON object. Text is passed on as it comes; other values wait for their end."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._separator = "{"
        self._types: frozenset[type] | None = None  # of the value being read
        self._fresh = False  # none of the value has come
        self._value = ""  # what has not been passed on
        self.done = False

    def read(self, text: str) -> tuple[str, str]:
        """The JSON that `text` adds, and the text that is still unread."""
        written = ""
        while not self.done:
            if self._types is not None:
                more, ended, text = split_at(text, VALUE_CLOSE)
                written += self._more_of_value(more, ended)
                if not ended:
                    break
            elif not (tag := _NEXT.match(text)):
                break
            else:
                text = text[tag.end() :]
                written += self._begin_value(tag[1]) if tag[1] else self._end()
        return written, text

    def _begin_value(self, key: str) -> str:
        separator, self._separator = self._separator, ", "
        self._types, self._fresh = self._parameters.types(key), True
        return f"{separator}{quoted(key)}: " + ("" if self._types else '"')

    def _more_of_value(self, more: str, ended: bool) -> str:
        """One newline on each side of a value belongs to its tags."""
        if self._fresh and more:
            more, self._fresh = more.removeprefix("\n"), False
        self._value += more
        types = self._types
        if types and not ended:
            return ""
        value = self._value.removesuffix("\n")
        self._value = "" if ended else self._value[len(value) :]
        if ended:
            self._types = None
        return _typed(value, types) if types else quoted(value)[1:-1] + '"' * ended

    def _end(self) -> str:
        self.done = True
        return "{}" if self._separator == "{" else "}"


def _typed(value: str, types: frozenset[type]) -> str:
    spelt = PYTHON_SPELLINGS.get(value.strip(), value.strip())
    try:
        return spelt if type(msgspec.json.decode(spelt)) in types else quoted(value)
    except (msgspec.DecodeError, RecursionError):
        return quoted(value)
