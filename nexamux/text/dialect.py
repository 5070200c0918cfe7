"""What a chat template can express, found by giving it small conversations and reading what it writes."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from nexamux.errors import ModelError, RequestError
from nexamux.text.formats import (
    ARGUMENTS_CLOSE,
    CALL_FORMATS,
    KEY_OPEN,
    PYTHON,
    THINKING,
    VALUE_CLOSE,
    CallFormat,
    Thinking,
    pattern,
)
from nexamux.text.sandbox import render_template
from nexamux.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Json = dict[str, Any]

_NAME, _KEY, _VALUE = "probe_tool", "probe_key", "probe_value"
_PARAMETERS = {
    "type": "object",
    "properties": {_KEY: {"type": "string", "description": "A key."}},
    "required": [_KEY],
}
_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}}
]
_SYSTEM, _USER, _ASSISTANT, _RESULT = (
    {"role": role, "content": f"probe_{role}_text"} for role in ("system", "user", "assistant", "tool")
)
_IGNORED = re.compile(
    "|".join([r"\s", *(f"{re.escape(t.opening + t.label)}|{re.escape(t.closing)}" for t in THINKING)])
)


@dataclass(frozen=True, slots=True)
class NativeCalls:
    format: CallFormat
    parallel: bool  # one turn can hold several
    written: bool = True  # by the template, which otherwise expects them in a turn's text


class Dialect:
    """Each finding costs a render or three, so it is made when first wanted."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.thinking: Thinking | None = next((marks for marks in THINKING if marks.closing in source), None)
        # Gemma 4's first templates know results only as part of the turn that called for them.
        self.nests_results = "tool_responses" in source and "tool_call_id" not in source
        # `cached_property` has one lock for all instances, so a template that hangs would hold up the rest.
        self.takes_system = cache(self._takes_system)
        self.takes_later_system = cache(self._takes_later_system)
        self.takes_lone_result = cache(lambda: self._shows([_USER, _ASSISTANT, _RESULT], _RESULT))
        self.wants_parts = cache(self._wants_parts)
        self.calls = cache(self._calls)
        self.puts_text_after_results = cache(self._puts_text_after_results)
        self._passes_over_calls = cache(self._shows_all_but_calls)

    def calls_with(self, tokenizer: Tokenizer) -> NativeCalls | None:
        """LFM2's templates show tools and results, but only its vocabulary tells how it calls."""
        if PYTHON.opener in tokenizer.markers.tokens and self._passes_over_calls():
            return NativeCalls(PYTHON, parallel=True, written=False)
        return self.calls()

    def _wants_parts(self) -> bool:
        """Some that were written for images too pass over content that is a plain string."""
        return not self._shows([_USER], _USER) and self._shows([in_parts(_USER)], _USER)

    def _takes_system(self) -> bool:
        return self._shows([_SYSTEM, _USER], _SYSTEM) or not self._shows([_USER], _USER)

    def _takes_later_system(self) -> bool:
        later = self._render([_USER, _ASSISTANT, _SYSTEM, _USER]).partition(_ASSISTANT["content"])[2]
        return _SYSTEM["content"] in later

    def _calls(self) -> NativeCalls | None:
        """A format counts only if the template writes a call just so, and just where a reply starts."""
        prompt = self._render([_USER], _TOOLS)
        if _KEY not in prompt:
            return None
        one, two = (self._reply_with_calls(prompt, count) for count in (1, 2))
        for candidate in CALL_FORMATS:
            if _writes(candidate, 1, one):
                return NativeCalls(candidate, _writes(candidate, 2, two))
        log.warning("A chat template's format for tool calls is not a known one, so the generic one is used.")
        return None

    def _shows_all_but_calls(self) -> bool:
        text = self._with_calls(1)
        return _KEY in text and _RESULT["content"] in text and _VALUE not in text

    def _puts_text_after_results(self) -> bool:
        return self.nests_results or (
            _ASSISTANT["content"]
            in self._with_calls(1, _ASSISTANT["content"]).partition(_RESULT["content"])[2]
        )

    def _with_calls(self, count: int, content: str = "") -> str:
        ids = [call_id(number) for number in range(count)]
        function = {"name": _NAME, "arguments": {_KEY: _VALUE}}
        calls = [{"id": id, "type": "function", "function": function} for id in ids]
        results = [_RESULT | {"tool_call_id": id, "name": _NAME} for id in ids]
        return self._render(
            [_USER, {"role": "assistant", "content": content, "tool_calls": calls}, *results], _TOOLS
        )

    def _reply_with_calls(self, prompt: str, count: int) -> str:
        text = self._with_calls(count)
        text, prompt = _IGNORED.sub("", text), _IGNORED.sub("", prompt)
        return text[len(prompt) :] if text.startswith(prompt) and _RESULT["content"] in text else ""

    def _shows(self, messages: Sequence[Json], message: Mapping[str, str]) -> bool:
        return message["content"] in self._render(messages)

    def _render(self, messages: Sequence[Json], tools: Sequence[Json] | None = None) -> str:
        """Empty if the template can't."""
        try:
            return render_template(self.source, template_variables(messages, tools, "<s>", "</s>"))
        except (ModelError, RequestError):
            return ""


dialect_of = lru_cache(32)(Dialect)


def template_variables(messages: Sequence[Json], tools: Sequence[Json] | None, bos: str, eos: str) -> Json:
    return {
        "messages": messages,
        "tools": tools,
        "documents": None,
        "add_generation_prompt": True,
        "bos_token": bos,
        "eos_token": eos,
    }


def in_parts(turn: Json) -> Json:
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


def call_id(number: int) -> str:
    """Mistral's templates insist on nine letters and digits."""
    return f"call{number:05}"


def _writes(form: CallFormat, count: int, reply: str) -> bool:
    if notation := form.notation:
        quote = re.escape(notation.quote) or "['\"]"
        arguments = f"{_KEY}{notation.assign}{quote}{_VALUE}{quote}{re.escape(notation.close)}"
    elif form.tagged:
        arguments = pattern(f"{KEY_OPEN}{_KEY}> {_VALUE} {VALUE_CLOSE} {ARGUMENTS_CLOSE}")
    else:
        arguments = pattern(f'{{ "{_KEY}" : "{_VALUE}" }}')
    call = pattern(form.head.replace("NAME", _NAME)) + arguments + pattern(form.tail)
    calls = pattern(form.joint).join([call] * count)
    return bool(re.match(pattern(f"{form.opener} {form.start}") + calls + pattern(form.end), reply))
