"""What a conversation must satisfy, whatever protocol it came in. `docs/tools.md` lists the limits."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import msgspec

from nexamux.errors import RequestError
from nexamux.text.conversation import Conversation, Schema
from nexamux.text.formats import NAME

TOOLS = 512
SCHEMA_BYTES = 256 << 10  # each
SCHEMA_NESTING = 64
OPTIONAL_PROPERTIES = 512  # of one object. A mask takes time quadratic in them


def check_conversation(conversation: Conversation) -> None:
    tools, messages, fields = conversation.offered_tools, conversation.messages, conversation.fields
    if len(tools) > TOOLS:
        raise RequestError(f"There are {len(tools)} tools; the most is {TOOLS}.", "tools")
    names = set()
    for tool in tools:
        if not re.fullmatch(NAME, tool.name):
            rule = "1 to 128 characters, with no space, quote, backslash or bracket"
            raise RequestError(f"The tool name {tool.name[:200]!r} is invalid: it must be {rule}.", "tools")
        if tool.name in names:
            raise RequestError(f"Two tools are named {tool.name!r}.", "tools")
        names.add(tool.name)
        check_schema(tool.parameters, "tools", f"The schema of the tool {tool.name!r}")
    if conversation.must_call and not tools:
        raise RequestError("`tool_choice` demands a call, but there are no `tools`.", "tool_choice")
    if (forced := conversation.forced_tool) is not None and forced not in names:
        raise RequestError(f"`tool_choice` names {forced[:200]!r}, which is not in `tools`.", "tool_choice")
    if conversation.continues and (
        len(messages) < 2 or messages[-1].role != "assistant" or messages[-1].tool_calls
    ):
        message = "Only an assistant's message that follows another and has no tool calls can be continued."
        raise RequestError(message, fields.messages)
    check_schema(conversation.schema, fields.schema)


def check_schema(schema: Schema | None, field: str, subject: str = "") -> None:
    subject = subject or f"The schema in `{field}`"
    if (size := len(msgspec.json.encode(schema))) > SCHEMA_BYTES:
        raise RequestError(
            f"{subject} has {size} bytes; the most is {SCHEMA_BYTES}.", field, "unsupported_schema"
        )
    if any(islice(_levels(schema), SCHEMA_NESTING, None)):
        message = f"{subject} is nested more than {SCHEMA_NESTING} deep."
        raise RequestError(message, field, "unsupported_schema")


def check_enforceable(schema: Schema | None, field: str, subject: str) -> None:
    """Refuses now what llguidance would give up on in mid-reply."""
    for part in chain.from_iterable(_levels(schema)):
        if isinstance(part, dict) and isinstance(listed := part.get("properties"), dict):
            required = part["required"] if isinstance(part.get("required"), list) else ()
            if (count := len(listed.keys() - map(str, required))) > OPTIONAL_PROPERTIES:
                message = (
                    f"{subject} has an object with {count} optional properties; "
                    f"the most that can be enforced is {OPTIONAL_PROPERTIES}."
                )
                raise RequestError(message, field, "unsupported_schema")


def _levels(schema: Schema | None) -> Iterator[list[Any]]:
    """Its objects and lists, a depth at a time."""
    level: list[Any] = [schema]
    while level:
        yield level
        containers = (value.values() if isinstance(value, dict) else value for value in level)
        level = [
            inner for values in containers if values for inner in values if isinstance(inner, dict | list)
        ]
