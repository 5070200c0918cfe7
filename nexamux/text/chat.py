"""A conversation as the token ids that the model was trained to continue."""

from collections.abc import Sequence
from dataclasses import dataclass

from nexamux.errors import ModelError, RequestError
from nexamux.text.conversation import Conversation, Message, Tool
from nexamux.text.dialect import Dialect, Json, dialect_of, in_parts, template_variables
from nexamux.text.formats import HERMES, THINKING, Thinking
from nexamux.text.history import shaped_history, uses_tools, with_text_before_calls, without_reopened_turns
from nexamux.text.layout import Calls, Layout
from nexamux.text.sandbox import render_template
from nexamux.text.settings import is_bitnet_2b4t
from nexamux.text.tokenizer import Tokenizer
from nexamux.weights.file import ModelFile

_BITNET_TEMPLATE = (
    "{{ bos_token }}"
    "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content | trim }}<|eot_id|>{% endfor %}"
    "Assistant: "
)
_CHATML_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)


@dataclass(frozen=True, slots=True)
class Chat:
    tokens: list[int]  # up to where the reply starts
    layout: Layout  # of the reply
    begun: str  # the content that the reply carries on from


def encode_chat(file: ModelFile, tokenizer: Tokenizer, conversation: Conversation) -> Chat:
    messages, last = conversation.messages, Message("assistant")
    if conversation.continues:
        *messages, last = messages
    tools = conversation.offered_tools
    dialect = chat_dialect(file, tokenizer, bool(tools))
    if dialect is None:
        message = "This model has no chat template; send it a prompt at /v1/completions."
        raise RequestError(message, conversation.fields.messages)
    prompt = _rendered(tokenizer, dialect, conversation, messages)
    # A model may have been taught to think after its template was written.
    marks = dialect.thinking or next((m for m in THINKING if m.closing in tokenizer.markers.tokens), None)
    inside = False
    if marks:
        prompt, inside = _with_thinking(tokenizer, dialect, prompt, last, marks, conversation.thinking)
    prompt += tokenizer.as_text(last.content)
    may_think = inside or (marks and not last.content and not prompt.rstrip().endswith(marks.closing))
    begun = "" if inside else last.content.rpartition(marks.closing)[2] if marks else last.content
    continues = bool(last.content or last.reasoning)
    # A schema's begun answer can't turn into a call.
    calls = (
        _calls(tokenizer, dialect, conversation, tools)
        if tools and not (begun and conversation.answer_schema is not None)
        else None
    )
    schema, budget = conversation.answer_schema, conversation.thinking_budget
    layout = Layout(tokenizer, marks if may_think else None, inside, calls, schema, continues, budget)
    return Chat(tokenizer.encode_rendered(prompt), layout, begun)


def chat_dialect(file: ModelFile, tokenizer: Tokenizer, for_tools: bool = False) -> Dialect | None:
    """None if the model can't chat."""
    if is_bitnet_2b4t(file):
        return dialect_of(_BITNET_TEMPLATE)
    source = file.get("tokenizer.chat_template.tool_use", str, "") if for_tools else ""
    if source and dialect_of(source).calls():  # it can't do without tools, so not in the generic format
        return dialect_of(source)
    if source := file.get("tokenizer.chat_template", str, ""):
        return dialect_of(source)
    if {"<|im_start|>", "<|im_end|>"} <= tokenizer.controls.tokens.keys():
        return dialect_of(_CHATML_TEMPLATE)
    return None


def _rendered(
    tokenizer: Tokenizer, dialect: Dialect, conversation: Conversation, messages: Sequence[Message]
) -> str:
    turns, tools = shaped_history(tokenizer, dialect, messages, conversation.offered_tools)
    bos, eos = (_spelling(tokenizer, token) for token in (tokenizer.settings.bos, tokenizer.settings.eos))
    variables = template_variables(turns, tools, bos, eos)
    switch = {} if conversation.thinking is None else {"enable_thinking": conversation.thinking}
    for name, value in {**conversation.template_options, **switch}.items():
        if name in variables:
            raise RequestError(f"The template variable {name!r} can't be set.", "chat_template_kwargs")
        variables[name] = tokenizer.as_text(value) if isinstance(value, str) else value

    def render(turns: Sequence[Json]) -> str:
        prompt = render_template(dialect.source, variables | {"messages": turns})
        return without_reopened_turns(prompt) if dialect.nests_results else prompt

    try:
        speaks_and_calls = any(turn["content"] and "tool_calls" in turn for turn in turns)
        if (
            speaks_and_calls
            and (native := dialect.calls())
            and native.format.opener
            and dialect.puts_text_after_results()
        ):
            return with_text_before_calls(turns, native.format.opener, render)
        prompt = render(turns)
        if turns and turns[-1]["content"].strip() not in prompt and dialect.wants_parts():
            return render(list(map(in_parts, turns)))
        return prompt
    except RequestError as error:
        error.field = conversation.fields.messages
        raise
    except ModelError as error:
        if not uses_tools(messages, conversation.offered_tools):
            raise
        message = f"This model can't be given these tools, calls and results. {error}"
        raise RequestError(message, "tools", "unsupported_value") from None


def _with_thinking(
    tokenizer: Tokenizer, dialect: Dialect, prompt: str, last: Message, marks: Thinking, wanted: bool | None
) -> tuple[str, bool]:
    """The prompt with as much thinking as is settled already, and whether it ends inside the thinking."""
    opening, closing = marks.opening + marks.label, marks.closing
    if prompt.rstrip().endswith(closing):
        return prompt, False
    inside = prompt.rstrip().endswith(opening)
    # Where the template has no switch, an empty thought does the same.
    skipped = wanted is False and dialect.thinking and "enable_thinking" not in dialect.source
    if last.content.startswith(opening):  # the message spells its thinking out
        return prompt.rstrip().removesuffix(opening) if inside else prompt, closing not in last.content
    if not inside and (last.reasoning or skipped):
        prompt, inside = f"{prompt}{opening}\n", True
    prompt += tokenizer.as_data(last.reasoning)
    if inside and (last.content or wanted is False):
        return f"{prompt}\n{closing}{marks.gap}", False
    return prompt, inside


def _spelling(tokenizer: Tokenizer, token: int | None) -> str:
    return "" if token is None else tokenizer.token_bytes(token).decode(errors="replace")


def _calls(
    tokenizer: Tokenizer, dialect: Dialect, conversation: Conversation, tools: Sequence[Tool]
) -> Calls:
    native, forced = dialect.calls_with(tokenizer), conversation.forced_tool
    form = native.format if native else HERMES
    if form.notation and (odd := [tool.name for tool in tools if form.head[-1] in tool.name]):
        message = (
            f"This model can't call the tool {odd[0]!r}: in its calls, a name ends at {form.head[-1]!r}."
        )
        raise RequestError(message, "tools")
    return Calls(
        form,
        [tool for tool in tools if forced in (None, tool.name)],
        required=conversation.must_call,
        parallel=conversation.parallel_calls and forced is None and (not native or native.parallel),
    )
