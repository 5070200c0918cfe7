"""A conversation's messages and tools in the shape that its template takes, with users' text shielded."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count, groupby

from nexamux.text.conversation import Message, Tool, ToolCall
from nexamux.text.dialect import Dialect, Json, call_id
from nexamux.text.formats import PYTHON
from nexamux.text.notation import python_call
from nexamux.text.tokenizer import Tokenizer

_GENERIC_INSTRUCTIONS = """You can use these tools. Each line has one, with a schema of its arguments.

{tools}

To use a tool, write the following and then end your turn:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
Its result comes back inside <tool_response> tags. If no tool is needed, just answer."""
_RESULT_END = "</tool_response>"


def shaped_history(
    tokenizer: Tokenizer, dialect: Dialect, messages: Sequence[Message], tools: Sequence[Tool]
) -> tuple[list[Json], list[Json] | None]:
    """The template's `messages` and `tools`."""
    turns = _turns(tokenizer, messages)
    described = [_described(tokenizer, tool) for tool in tools]
    calling = bool(tools) or any(message.tool_calls for message in messages)
    if calling or (uses_tools(messages, tools) and not dialect.takes_lone_result()):
        native = dialect.calls_with(tokenizer) if calling else None
        if not native or _RESULT_END in dialect.source:
            _keep_results_open(turns)
        if not native:
            turns, described = _in_generic_format(turns, described), []
        elif dialect.nests_results:
            turns = _with_results_nested(turns)
        elif not native.parallel:
            turns = list(_one_call_at_a_time(turns))
        elif not native.written:
            turns = list(map(_with_python_calls, turns))
    if "message.thinking" in dialect.source:  # LFM2.5's name for it
        turns = [t | {"thinking": t["reasoning_content"]} if "reasoning_content" in t else t for t in turns]
    functions = [{"type": "function", "function": tool} for tool in described]
    return _with_system_turns_taken(turns, dialect), functions or None


def with_text_before_calls(
    turns: Sequence[Json], opener: str, render: Callable[[Sequence[Json]], str]
) -> str:
    """Gemma 4's template would put what came before a turn's calls after their results, and end the turn
    there, with no reply opened. `opener` starts each call."""
    texts = [
        "" if number else turn["content"].strip()
        for turn in turns
        for number, _ in enumerate(turn.get("tool_calls", ()))
    ]
    first, *calls = render([t | {"content": ""} if "tool_calls" in t else t for t in turns]).split(opener)
    if len(calls) != len(texts):  # it shows the marker elsewhere too
        return render(turns)
    return first + "".join(text + opener + call for text, call in zip(texts, calls, strict=True))


def without_reopened_turns(prompt: str) -> str:
    """The model's turn goes on after its results, but a template that nests those opens another in it."""
    return prompt.replace("<tool_response|><|turn>model\n", "<tool_response|>")


def uses_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
    return bool(tools) or any(message.tool_calls or message.role == "tool" for message in messages)


def _turns(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Json]:
    """Calls are numbered afresh, since ids only tie results to calls, and some clients send none."""
    turns: list[Json] = []
    ids = map(call_id, count())
    unanswered = _Unanswered((), ())
    for message in messages:
        as_text = tokenizer.as_data if message.role == "tool" else tokenizer.as_text
        turn: Json = {"role": message.role, "content": as_text(message.content)}
        if message.reasoning:
            turn["reasoning_content"] = tokenizer.as_data(message.reasoning)
        if message.tool_calls:
            functions = [
                _data(tokenizer, {"name": c.name, "arguments": c.arguments}) for c in message.tool_calls
            ]
            turn["tool_calls"] = [{"id": next(ids), "type": "function", "function": f} for f in functions]
            unanswered = _Unanswered(message.tool_calls, turn["tool_calls"])
        if message.role == "tool":
            if call := unanswered.take(message):
                turn |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            else:
                turn |= {"tool_call_id": next(ids), "name": as_text(message.tool_name)}
        turns.append(turn)
    # Most templates leave ids out, so only its place tells the model which call a result answers.
    runs = groupby(turns, lambda turn: turn["role"] == "tool")
    return [turn for _, run in runs for turn in sorted(run, key=lambda turn: turn.get("tool_call_id", ""))]


class _Unanswered:
    """One turn's calls. A result finds its own by id and name, else by either, else by order."""

    def __init__(self, calls: Sequence[ToolCall], shaped: Sequence[Json]) -> None:
        self._left = dict(enumerate(shaped))
        self._places = defaultdict[tuple[str, str], deque[int]](deque)
        for place, call in enumerate(calls):
            for clue in _clues(call.id, call.name):
                self._places[clue].append(place)

    def take(self, result: Message) -> Json | None:
        for clue in _clues(result.tool_call_id, result.tool_name):
            places = self._places.get(clue)
            while places:
                if call := self._left.pop(places.popleft(), None):
                    return call
        return None


def _clues(id: str, name: str) -> list[tuple[str, str]]:
    return [(id, name), (id, "")] * bool(id) + [("", name), ("", "")]


def _keep_results_open(turns: Sequence[Json]) -> None:
    """Where the closing tag is no token, shielding can't tell a result's spelling of it from the real one."""
    for turn in turns:
        if turn["role"] == "tool":
            turn["content"] = turn["content"].replace(_RESULT_END, _RESULT_END.replace("/", "\\/"))


def _described(tokenizer: Tokenizer, tool: Tool) -> object:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return _data(tokenizer, {"name": tool.name, "description": tool.description, "parameters": parameters})


def _data(tokenizer: Tokenizer, value: object) -> object:
    match value:
        case str():
            return tokenizer.as_data(value)
        case dict():
            return {tokenizer.as_data(key): _data(tokenizer, inner) for key, inner in value.items()}
        case list():
            return [_data(tokenizer, inner) for inner in value]
    return value


def _one_call_at_a_time(turns: Sequence[Json]) -> Iterator[Json]:
    results = {turn["tool_call_id"]: turn for turn in turns if turn["role"] == "tool"}
    for turn in turns:
        if turn["role"] == "tool":
            if results.pop(turn["tool_call_id"], None):
                yield turn
            continue
        if "tool_calls" not in turn:
            yield turn
        for number, call in enumerate(turn.get("tool_calls", ())):
            yield ({"role": "assistant", "content": ""} if number else turn) | {"tool_calls": [call]}
            if result := results.pop(call["id"], None):
                yield result


def _with_results_nested(turns: Sequence[Json]) -> list[Json]:
    nested: list[Json] = []
    for turn in turns:
        if turn["role"] == "tool" and nested and "tool_calls" in nested[-1]:
            result = {"name": turn["name"], "response": turn["content"]}
            nested[-1].setdefault("tool_responses", []).append(result)
        else:
            nested.append(turn)
    return nested


def _with_python_calls(turn: Json) -> Json:
    if calls := turn.pop("tool_calls", None):
        written = ", ".join(python_call(**call["function"]) for call in calls)
        turn["content"] += PYTHON.opener + PYTHON.start + written + PYTHON.end.replace(" ", "")
    return turn


def _in_generic_format(turns: Sequence[Json], tools: Sequence[object]) -> list[Json]:
    """For a template that knows nothing of tools: all is text, in system, user and assistant turns."""
    plain = []
    for turn in turns:
        if turn["role"] == "tool":
            content = f"<tool_response>\n{turn['content']}\n{_RESULT_END}"
            turn = {"role": "user", "content": content, "recast": True}
        elif calls := turn.pop("tool_calls", None):
            written = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls]
            turn["content"] = "\n".join(filter(None, [turn["content"], *written]))
        plain.append(turn)
    if tools:
        instructions = _GENERIC_INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
        if plain and plain[0]["role"] == "system":
            instructions = f"{plain.pop(0)['content']}\n\n{instructions}"
        plain.insert(0, {"role": "system", "content": instructions})
    return plain


def _with_system_turns_taken(turns: Sequence[Json], dialect: Dialect) -> list[Json]:
    """A system turn that the template would refuse, drop or move stays in its place, as the user's words."""
    taken = []
    opening = True  # nothing but system turns so far
    for place, turn in enumerate(turns):
        opening &= turn["role"] == "system"
        if turn["role"] == "system" and not (
            dialect.takes_later_system() if place else dialect.takes_system()
        ):
            turn = turn | {"role": "system" if opening and dialect.takes_system() else "user", "recast": True}
        taken.append(turn)
    # Many templates insist that user and assistant take turns.
    runs = [list(run) for _, run in groupby(taken, lambda turn: turn["role"])]
    return [turn for run in runs for turn in ([_joined(run)] if any("recast" in t for t in run) else run)]


def _joined(turns: Sequence[Json]) -> Json:
    return {"role": turns[0]["role"], "content": "\n\n".join(turn["content"] for turn in turns)}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
