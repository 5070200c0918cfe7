"""What one reply may hold, in this order: thinking, content, calls. Its grammar and parser both read this."""

from collections.abc import Sequence
from dataclasses import dataclass

import regex

from nexamux.text.conversation import Schema, Tool
from nexamux.text.formats import CallFormat, Thinking, pattern
from nexamux.text.tagged import Parameters
from nexamux.text.tokenizer import Tokenizer

_FIRST_STAND_IN = 0xD800  # a lone surrogate, which no decoded text holds


@dataclass(frozen=True, slots=True)
class Calls:
    format: CallFormat
    tools: Sequence[Tool]
    required: bool
    parallel: bool

    def enforces(self, tool: Tool) -> bool:
        """Not always, since a grammar fixes the order of arguments, and so can make a model omit one."""
        return tool.strict or self.required

    @property
    def enforced(self) -> list[Tool]:
        return list(filter(self.enforces, self.tools))


class Layout:
    def __init__(
        self,
        tokenizer: Tokenizer,
        thinking: Thinking | None = None,
        starts_thinking: bool = False,  # the prompt has opened it
        calls: Calls | None = None,
        schema: Schema | None = None,
        continues: bool = False,  # in mid-sentence, so white space at the start counts
        thinking_budget: int | None = None,
    ) -> None:
        self.thinking = thinking
        self.starts_thinking = starts_thinking
        self.calls = calls
        self.schema = schema
        self.continues = continues
        self.thinking_budget = thinking_budget if thinking else None
        self.thinking_end = tokenizer.encode_part(f"\n{thinking.closing}", spaced=False) if thinking else []
        atoms = dict.fromkeys(
            [
                *((thinking.opening, thinking.closing) if thinking else ()),
                *(calls.format.atoms if calls else ()),
            ]
        )
        # A marker that is a control token counts only as that token, so the parser is given a stand-in.
        self._controls = tokenizer.controls.tokens
        tokens = [self._controls[atom] for atom in atoms if atom in self._controls]
        self.stand_ins = {token: chr(_FIRST_STAND_IN + place) for place, token in enumerate(tokens)}
        if calls:
            form = calls.format
            self.names = {tool.name for tool in calls.tools}
            self.first_head = regex.compile(pattern(f"{form.start} {form.head}", self.written))
            self.next_head = regex.compile(pattern(f"{form.tail} {form.joint} {form.head}", self.written))
            listed = calls.tools if form.tagged or form.notation else ()
            self.parameters = {tool.name: Parameters(tool, calls.enforces(tool)) for tool in listed}

    @property
    def constrained(self) -> bool:
        return self.calls is not None or self.schema is not None

    @property
    def calls_follow_text(self) -> bool:
        """Otherwise calls can only be the whole answer."""
        return bool(self.calls and self.calls.format.opener) and self.schema is None

    def control(self, marker: str) -> int | None:
        return self._controls.get(marker)

    def written(self, marker: str) -> str:
        """As the parser meets it."""
        return self.stand_ins.get(self._controls.get(marker, -1), marker)
