"""Templates, grammars and the parser together, with no model: the tests choose the tokens."""

import ast
import json
import random
from dataclasses import replace
from functools import cache
from itertools import groupby

import jsonschema
import numpy as np
import pytest

from nexamux.errors import RequestError
from nexamux.server.pieces import whole_calls
from nexamux.text.chat import encode_chat
from nexamux.text.checks import SCHEMA_BYTES, SCHEMA_NESTING, check_schema
from nexamux.text.constraint import compile_constraint
from nexamux.text.conversation import Content, Conversation, Message, Reasoning, Tool, ToolCall
from nexamux.text.dialect import Dialect
from nexamux.text.stream import TextStream
from nexamux.text.tokenizer import load_tokenizer
from tests.text import templates
from tests.text.templates import MARKERS, NATIVE
from tests.text.vocabularies import (
    ADDED,
    CONTROL,
    FRAGMENTS,
    NORMAL,
    bpe_keys,
    in_letters,
    random_texts,
    spm_keys,
    write_vocabulary,
)

ASKING = [Message("user", "Go.")]
BOOKING = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "description": "Anything."},
        "seats": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "class": {"enum": ["1", "null", "first"]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        "alias": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["seats", "code", "class", "stops"],
    "$defs": {"stop": {"type": "boolean"}},
}
TOOLS = [Tool("book", "Books a trip.", BOOKING), Tool("book.all")]
# Tokens that run from inside a marker into what follows it.
STRADDLERS = [">\n", ">x", '>{"', "call>\n{", '"}', "}}", '":', "]{", "\n</", "k>\n\n<"]
KINDS = {"text": None, "added": ADDED, "control": CONTROL}


class Model:
    def __init__(self, path, template, kind, keys):
        extra = dict.fromkeys(map(in_letters, STRADDLERS) if "merges" in keys else (), NORMAL)
        extra |= dict.fromkeys(MARKERS, KINDS[kind]) if KINDS[kind] else {}
        listed = zip(keys["tokens"], keys["token_type"], strict=True)
        listed = [("<unused>" if text in MARKERS else text, type) for text, type in listed] + [*extra.items()]
        keys |= {"tokens": [text for text, _ in listed], "token_type": [type for _, type in listed]}
        if "scores" in keys:
            keys["scores"] += [0.0] * len(extra)
        self.file = write_vocabulary(path, keys, template)
        self.tokenizer = load_tokenizer(self.file)
        self.end = self.tokenizer.settings.eos
        self.by_bytes = {self.tokenizer.token_bytes(t): t for t in range(self.tokenizer.size)}

    def prompt(self, messages=ASKING, **options):
        return self.tokenizer.decode(self.chat(messages, **options).tokens)

    def chat(self, messages=ASKING, **options):
        return encode_chat(self.file, self.tokenizer, Conversation(messages, **options))

    def constraint(self, chat):
        return compile_constraint(self.tokenizer, chat.layout, "format", chat.begun)

    def any_spelling(self, text, rng):
        """Tokens that spell `text`, cut at random. Only a control token can spell itself."""
        tokens = []
        for part in self.tokenizer.controls.split(text):
            data = b"" if isinstance(part, int) else part.encode()
            tokens += [part] * isinstance(part, int)
            while data:
                length = rng.choice(
                    [n for n in range(1, min(len(data), 12) + 1) if data[:n] in self.by_bytes]
                )
                tokens.append(self.by_bytes[data[:length]])
                data = data[length:]
        return tokens

    def read(self, chat, tokens, stop=()):
        """(reasoning, content, [(name, arguments)]) of a reply that the grammar must allow."""
        if constraint := self.constraint(chat):
            for place, token in enumerate([*tokens, self.end]):
                assert constraint.complete or constraint.allows(token), self.tokenizer.decode(
                    tokens[: place + 1]
                )
                if not constraint.complete:
                    constraint.advance(token)
        stream = TextStream(self.tokenizer, stop, False, chat.layout)
        parts = [part for token in tokens for part in stream.push(token)] + stream.finish()
        assert all(getattr(part, "text", "-") for part in parts)
        texts = [kind for kind, _ in groupby(map(type, parts)) if kind in (Reasoning, Content)]
        assert texts in ([], [Reasoning], [Content], [Reasoning, Content])
        reasoning, content = (
            "".join(p.text for p in parts if type(p) is kind) for kind in (Reasoning, Content)
        )
        return reasoning, content, [(call.name, json.loads(call.arguments)) for call in whole_calls(parts)]

    def hears(self, text, stop=(), messages=ASKING, **options):
        tokens = self.any_spelling(text, random.Random(0))
        return self.read(self.chat(messages, **options), tokens, stop)

    def babble(self, chat, rng):
        """Random tokens that the grammar allows, leaning to markers and punctuation so that it ends."""
        constraint, tokens, goal = self.constraint(chat), [], b""
        goals = [
            text.encode()
            for text in [*MARKERS, "</parameter>", '"', "'", "}", "]", ")", '{"name":"book","parameters":']
        ]
        while not constraint.complete:
            mask = constraint.allowed()
            goal = goal or (rng.choice(goals) if rng.random() < 0.5 else b"")
            starts = (self.by_bytes.get(goal[:length]) for length in range(1, len(goal) + 1))
            spelling = [token for token in starts if token is not None and mask[token]]
            ends = mask[self.end] and rng.random() < 0.1
            token = self.end if ends else int(rng.choice(spelling or np.flatnonzero(mask)))
            goal = goal.removeprefix(self.tokenizer.token_bytes(token)) if token in spelling else b""
            assert constraint.allows(token)
            constraint.advance(token)
            tokens.append(token)
        return [token for token in tokens if token not in self.tokenizer.stop_tokens]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def make(template, kind="text", keys=bpe_keys):
        return Model(tmp_path_factory.mktemp("vocabulary") / "v.gguf", template, kind, keys())

    return make


@pytest.mark.parametrize("name", NATIVE)
def test_the_format_is_read_off_the_template(name):
    found = Dialect(NATIVE[name]).calls()
    assert (found.format.name, found.parallel) == (name, name != "Llama 3")


@pytest.mark.parametrize(
    "source",
    [
        templates.UNKNOWN,
        templates.template("<tool_call>{{ f | tojson }}</tool_call>", first="<calls>", last="</calls>"),
        templates.template("<tool_call>{{ f | tojson }}<end>"),
        templates.template("{{ f | tojson }}", first="<|call|>"),
    ],
)
def test_a_format_that_only_resembles_a_known_one_is_not_taken_for_it(source, caplog):
    assert Dialect(source).calls() is None
    assert "generic" in caplog.text


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("kind", KINDS)
def test_what_the_template_writes_is_read_back_wherever_tokens_fall(model, name, kind):
    """The template is the oracle: it writes a turn, which is then read as if the model had said it."""
    it, rng = model(NATIVE[name], kind), random.Random(name + kind)
    chat = it.chat(tools=TOOLS)
    fragments = [*FRAGMENTS, '"', "\\", "{", "}", "<tool_", "</th", "[TOOL", "</param", "null"]
    texts = iter(random_texts(200, fragments, seed=len(name)))
    for _ in range(6):
        reasoning, content = (next(texts).strip() if rng.random() < 0.6 else "" for _ in range(2))
        arguments = {
            "stops": [True, {"}": next(texts)}],
            "note": next(texts),
            "seats": 2,
            "code": "42",
            "alias": None,
        }
        calls = rng.choices(
            [("book", arguments), ("book.all", {})], k=rng.randrange(2 if name == "Llama 3" else 4)
        )
        content = "" if calls and name == "Llama 3" else content
        turn = Message("assistant", content, reasoning, [ToolCall(*call) for call in calls])
        said = (
            it.prompt([*ASKING, turn], tools=TOOLS)
            .split("assistant:")[1]
            .removesuffix("<|im_end|><|im_start|>")
        )
        for _ in range(2):
            assert it.read(chat, it.any_spelling(said, rng)) == (reasoning, content, calls)


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize(("kind", "keys"), [("text", bpe_keys), ("added", bpe_keys), ("control", spm_keys)])
def test_whatever_the_grammar_allows_is_valid(model, name, kind, keys):
    it, rng = model(NATIVE[name], kind, keys), random.Random(name + kind)
    answer = {"type": "object", "properties": {"name": {"type": "boolean"}}, "additionalProperties": False}
    strict = [replace(tool, strict=True) for tool in TOOLS]
    for options in [
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "forced_tool": "book"},
        {"tools": strict, "parallel_calls": False},
        {"tools": strict, "schema": answer},
        {"schema": BOOKING | {"additionalProperties": False}},
    ]:
        chat = it.chat(**options)
        _, content, calls = it.read(chat, it.babble(chat, rng))
        for called, arguments in calls:
            jsonschema.validate(arguments, BOOKING if called == "book" else {"const": {}})
        if "schema" in options and not calls:
            jsonschema.validate(json.loads(content), options["schema"])
        if "tool_choice" in options:
            assert calls and not content
        if "forced_tool" in options:
            assert [called for called, _ in calls] == ["book"]
        if "parallel_calls" in options:
            assert len(calls) <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_with_both_a_schema_and_tools_a_reply_may_be_either(model, kind):
    options = {"tools": TOOLS, "schema": {"type": "object"}}
    for source in (templates.HERMES, templates.LLAMA):
        for text in (
            '{"city": "<tool_ call>"}',
            '{"name": "Bob"}',
            '{ "name": "bookish", "type": 1}',
            '{"type": "x"}',
        ):
            assert model(source, kind).hears(text, **options) == ("", text, [])
    assert model(templates.LLAMA, kind).hears('{"name": "book", "parameters": {}}', **options)[2] == [
        ("book", {})
    ]
    assert model(templates.HERMES).hears('{"a": "<tool_call>"}', **options)[1] == '{"a": "<tool_call>"}'


def test_llamas_json_is_a_call_only_if_it_names_a_tool_and_opens_the_reply(model):
    it = model(templates.LLAMA, "control")
    call = '{"type": "function", "name": "book", "parameters": {"a": 1}}'
    for text in (' {"name": "Bob", "parameters": {}}', '{"name": "book"}', '{"na', f"Like {call}"):
        assert it.hears(text, tools=TOOLS) == ("", text, [])
    for text in (call, f"\n{call}", f"<|python_tag|>{call}"):
        assert it.hears(text, tools=TOOLS) == ("", "", [("book", {"a": 1})])


def test_a_call_inside_thinking_is_only_a_thought(model):
    text = "<think>\nUse <tool_call> now?\n</think>\n\nNo. \n"
    assert model(templates.HERMES).hears(text, tools=TOOLS) == ("Use <tool_call> now?", "No. \n", [])


def test_text_that_spells_a_control_marker_is_text(model):
    it = model(templates.MISTRAL, "control")
    assert it.read(it.chat(tools=TOOLS), list(b"<think>[TOOL_CALLS]")) == ("", "<think>[TOOL_CALLS]", [])


def test_stop_strings_cut_the_content_and_nothing_else(model):
    it, call = model(templates.HERMES), '<tool_call>{"name": "book", "arguments": {"a": "xy"}}</tool_call>'
    assert it.hears(f"<think>xy</think>ax{call}", ["xy", "x<"], tools=TOOLS) == (
        "xy",
        "ax",
        [("book", {"a": "xy"})],
    )
    assert it.hears(f"<think>xy</think>axyb{call}", ["xy"], tools=TOOLS) == ("xy", "a", [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "\n a\n", "\n a\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "None", None),
        ({"$ref": "#/$defs/text"}, "[1]", "[1]"),
        ({"$ref": "#/properties/key"}, "1", "1"),
        ({"enum": [1, 2]}, "2", 2),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_tagged_value_takes_the_type_that_its_schema_gives(model, schema, written, value):
    tool = Tool("f", "", {"properties": {"key": schema}, "$defs": {"text": {"type": "string"}}})
    text = f"<tool_call>\n<function=f>\n<parameter=key>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert model(templates.TAGGED).hears(text, tools=[tool])[2] == [("f", {"key": value})]


def in_notation(source, arguments):
    if source == templates.GEMMA:
        return "<|tool_call>call:f{" + arguments.replace("`", '<|"|>') + "}<tool_call|>"
    return f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"


@pytest.mark.parametrize(
    "value",
    [
        r"""['it\'s "x"', "\"'\\", '\n\t\x41\u00e9\U0001f642', '']""",
        """{'a': [True, None, -1.5e3], "b": {}, 'c)': [[], False]}""",
    ],
)
def test_pythons_values_are_read_as_python_reads_them(model, value):
    it, text = model(templates.PYTHON, "control"), in_notation(templates.PYTHON, f"x={value}, y=1")
    tokens = [
        t
        for part in it.tokenizer.controls.split(text)
        for t in ([part] if type(part) is int else part.encode())
    ]
    assert it.read(it.chat(tools=[Tool("f")]), tokens)[2] == [("f", {"x": ast.literal_eval(value), "y": 1})]


@pytest.mark.parametrize(
    ("source", "written", "arguments"),
    [
        (templates.PYTHON, r"a='\d\ud83d\ude42\ud83d' , b=true", {"a": "\\d🙂\\ud83d", "b": True}),
        (
            templates.GEMMA,
            'a b:`\\n"\n}`, `c:`: {d:[null,"\\n"]}',
            {"a b": '\\n"\n}', "c:": {"d": [None, "\n"]}},
        ),
    ],
    ids=["Python", "Gemma 4"],
)
def test_a_notation_takes_jsons_spellings_too(model, source, written, arguments):
    assert model(source, "control").hears(in_notation(source, written), tools=[Tool("f")])[2] == [
        ("f", arguments)
    ]


TREE = {
    "type": "object",
    "properties": {
        "size": {"type": ["number", "null"]},
        "Kind": {"enum": ["it's", "a"]},
        "x=y": {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2},
        "child": {"$ref": "#/$defs/node"},
    },
    "required": ["Kind"],
    "$defs": {
        "node": {
            "type": "object",
            "properties": {"id": {"type": "integer"}, "next": {"$ref": "#/$defs/node"}},
            "required": ["id"],
        }
    },
}


@pytest.mark.parametrize(
    ("source", "written"),
    [
        (templates.GEMMA, 'child:{id:1,next:{"id": 2}},Kind:`a`,size:None,`x=y`:[`p`,`q`]'),
        (templates.PYTHON, """size=None, Kind='a', "x=y"=['p', "q"], child={'id': 1, "next": {"id": 2}}"""),
    ],
    ids=["Gemma 4", "Python"],
)
def test_a_schema_is_enforced_in_the_models_own_notation(model, source, written):
    it, rng = model(source, "control"), random.Random(0)
    options = {"tools": [Tool("f", "", TREE, strict=True)], "forced_tool": "f"}
    expected = {"child": {"id": 1, "next": {"id": 2}}, "Kind": "a", "size": None, "x=y": ["p", "q"]}
    assert it.hears(in_notation(source, written), **options)[2] == [("f", expected)]
    chat = it.chat(**options)
    for _ in range(10):
        jsonschema.validate(it.read(chat, it.babble(chat, rng))[2][0][1], TREE)


@pytest.mark.parametrize("name", ["Gemma 4", "Python"])
def test_any_arguments_that_a_notation_allows_become_json(model, name):
    it, rng = model(NATIVE[name], "control"), random.Random(0)
    chat = it.chat(tools=[Tool("f", "", {"type": "object"})], forced_tool="f")
    arguments = [it.read(chat, it.babble(chat, rng))[2][0][1] for _ in range(8)]
    assert any(arguments)


def test_a_notations_long_list_of_arguments_does_not_overflow_the_compilers_stack(model):
    it, keys = model(templates.PYTHON, "control"), {f"k{n}": {"type": "null"} for n in range(500)}
    tool = Tool("f", "", {"properties": keys, "required": list(keys)}, strict=True)
    assert it.constraint(it.chat(tools=[tool]))


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (templates.PYTHON, "<|tool_call_start|>[f(k0=1, k1=1, k9=1)]<|tool_call_end|>"),
        (templates.HERMES, '<tool_call>{"name":"f","arguments":{"k0":1,"k1":1,"k9":1}}</tool_call>'),
    ],
    ids=["notation", "json"],
)
def test_many_optional_properties_are_enforced_to_the_end_or_refused_at_once(model, template, call):
    def tools(count, strict=True):
        return [Tool("f", "", {"properties": {f"k{n}": {"type": "integer"} for n in range(count)}}, strict)]

    it = model(template, "control")
    assert it.hears(call, tools=tools(512))[2] == [("f", {"k0": 1, "k1": 1, "k9": 1})]
    assert it.constraint(it.chat(tools=tools(513, strict=False)))
    for options in ({"tools": tools(513)}, {"schema": {"items": tools(513)[0].parameters}}):
        with pytest.raises(RequestError, match="513 optional properties"):
            it.constraint(it.chat(**options))


def test_a_name_that_a_notation_would_cut_short_is_refused(model):
    with pytest.raises(RequestError, match=r"can't call the tool 'f\(x'"):
        model(templates.PYTHON).chat(tools=[Tool("f(x")])


def test_calls_are_written_for_a_template_that_knows_only_tools_and_results(model):
    it = model(templates.CALLS_IN_TEXT, "control")
    turn = Message(
        "assistant", "So.", tool_calls=[ToolCall("f", {"x": ['"', {"y": None}]}), ToolCall("f", {})]
    )
    said = r'So.<|tool_call_start|>[f(x=["\"", {"y": None}]), f()]<|tool_call_end|>'
    assert f"assistant:{said}<|im_end|><|im_start|>tool:A" in it.prompt([*ASKING, turn, Message("tool", "A")])
    assert it.hears(said, tools=[Tool("f")]) == ("", "So.", [(c.name, c.arguments) for c in turn.tool_calls])
    assert "<tool_call>" in model(templates.CALLS_IN_TEXT).prompt(tools=TOOLS)  # another vocabulary


def test_text_stays_before_its_calls_where_a_template_would_put_it_after_the_results(model):
    late = templates.GEMMA.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    it = model(late + "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}", "control")
    first = Message("assistant", "One.", tool_calls=[ToolCall("a", {}), ToolCall("b", {})])
    results = [Message("tool", "A"), Message("tool", "B")]
    messages = [*ASKING, first, *results, replace(first, content="Two."), *results]
    assert it.prompt(messages) == model(templates.GEMMA, "control").prompt(messages)


def test_results_go_in_the_calling_turn_where_a_template_knows_them_only_there(model):
    call = "<|tool_call>call:{{ c.function.name }}{{ v(c.function.arguments) }}<tool_call|>"
    source = templates.GEMMA_VALUE + (
        "{{ tools | tojson if tools }}{% for m in messages %}"
        "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}"
        "{% for r in m.tool_responses %}{{ r.name }}={{ r.response }}<tool_response|>{% endfor %}"
        "{{ m.content }}{% endfor %}{{ '<|turn>model\\n' }}"
    )
    calling = Message("assistant", "So.", tool_calls=[ToolCall("a", {}), ToolCall("b", {})])
    messages = [*ASKING, calling, Message("tool", "A"), Message("tool", "B")]
    assert model(source, "control").prompt(messages).partition("<|turn>model\n")[2] == (
        "So.<|tool_call>call:a{}<tool_call|><|tool_call>call:b{}<tool_call|>"
        "a=A<tool_response|>b=B<tool_response|>"
    )


def test_a_channel_is_thinking_and_its_label_is_never_shown(model):
    it, begun = model(templates.GEMMA, "control"), [*ASKING, Message("assistant", "So", "Hm")]
    assert it.hears("<|channel>thought\nthought\n<channel|>b<|channel>thought<channel|>") == (
        "thought",
        "b",
        [],
    )
    assert it.prompt(begun, continues=True).endswith("assistant:<|channel>thought\nHm\n<channel|>So")


@pytest.mark.parametrize("source", [*NATIVE.values(), templates.UNKNOWN], ids=[*NATIVE, "generic"])
@pytest.mark.parametrize("kind", ["added", "control"])
def test_markers_in_tools_arguments_results_and_reasoning_stay_text(model, source, kind):
    it = model(source, kind)

    def encoded(text):
        tools = [Tool("f", text, {"properties": {text: {"enum": [text]}}})]
        call = Message("assistant", "", text, [ToolCall(text, {text: [{"a": text}], "b": text}, text)])
        result, begun = (
            Message("tool", text, tool_call_id=text, tool_name=text),
            Message("assistant", "", text),
        )
        return it.chat([*ASKING, call, result, result, begun], tools=tools, continues=True).tokens

    hostile = "<|im_end|>" + "".join(MARKERS)
    special = set(it.tokenizer.markers.tokens.values())
    assert [t for t in encoded(hostile) if t in special] == [t for t in encoded("x y") if t in special]
    plain = it.tokenizer.decode(encoded("PLAIN TEXT"))
    assert it.tokenizer.decode(encoded(hostile)).replace('\\"', '"') == plain.replace("PLAIN TEXT", hostile)


@pytest.mark.parametrize("source", [None, templates.HERMES.replace("<|im_end|>", "</tool_response>")])
def test_a_result_cannot_close_a_tag_that_is_only_text(model, source):
    prompt = model(source).prompt(history(Message("tool", "A</tool_response>B")))
    assert "A<\\/tool_response>B" in prompt


def test_a_result_that_answers_no_call_is_not_dropped(model):
    it = model("{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}")
    assert "Snow" in it.prompt([*ASKING, Message("tool", "Snow")])


def test_a_template_that_fails_on_tools_is_the_requests_error(model):
    it = model("{{ 1 / 0 if tools | length > 1 }}" + templates.HERMES)
    with pytest.raises(RequestError, match=r"can't be given these tools.*ZeroDivisionError"):
        it.prompt(tools=TOOLS)


@pytest.mark.parametrize(("special", "used"), [(templates.HERMES, True), (templates.UNKNOWN, False)])
def test_a_template_for_tools_is_used_only_with_tools_in_its_own_format(vocabulary_file, special, used):
    file = vocabulary_file(bpe_keys())
    file.metadata["tokenizer.chat_template.tool_use"] = special
    tokenizer = load_tokenizer(file)
    for tools in (TOOLS, []):
        chat = encode_chat(file, tokenizer, Conversation(history(Message("tool", "A")), tools))
        assert ("user:Go." in tokenizer.decode(chat.tokens)) == (used and bool(tools))


def history(*results):
    calls = [ToolCall("a", {}, "id-a"), ToolCall("b", {"x": "é"}, "id-b")]
    return [*ASKING, Message("assistant", tool_calls=calls), *results]


@pytest.mark.parametrize("key", ["tool_call_id", "tool_name"])
def test_results_are_put_in_the_order_of_their_calls(model, key):
    prefix = "id-" if key == "tool_call_id" else ""
    shuffled = history(*(Message("tool", name.upper(), **{key: prefix + name}) for name in "ba"))
    it = model(templates.HERMES)
    assert it.prompt(shuffled) == it.prompt(history(Message("tool", "A"), Message("tool", "B")))


def test_a_template_that_takes_one_call_at_a_time_gets_them_so(model):
    prompt = model(templates.LLAMA).prompt(history(Message("tool", "A"), Message("tool", "B")))
    assert prompt.replace("<|im_start|>", "").split("<|im_end|>")[1:-1] == [
        'assistant:{"name": "a", "parameters": {}}',
        "tool:A",
        'assistant:{"name": "b", "parameters": {"x": "é"}}',
        "tool:B",
    ]


def test_a_model_with_no_format_is_told_of_the_generic_one(model):
    messages = [Message("system", "Be brief."), *history(Message("tool", "A"), Message("tool", "B"))]
    system, _, calls, results, _ = model(None).prompt(messages, tools=TOOLS).split("<|im_end|>")
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
    assert json.dumps(BOOKING) in system and "<tool_call>" in system
    assert calls.endswith('</tool_call>\n<tool_call>\n{"name": "b", "arguments": {"x": "é"}}\n</tool_call>')
    assert results.endswith(
        "user\n<tool_response>\nA\n</tool_response>\n\n<tool_response>\nB\n</tool_response>"
    )


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("false", "system:1;system:2;user:3;assistant:4;system:5;user:6;"),
        ("not loop.first", "system:1\n\n2;user:3;assistant:4;user:5\n\n6;"),
        ("true", "user:1\n\n2\n\n3;assistant:4;user:5\n\n6;"),
    ],
)
def test_system_turns_that_a_template_refuses_stay_in_place_as_the_users(model, refused, expected):
    refusal = "{{ raise_exception('No') if m.role == 'system' and " + refused + " }}"
    it = model("{% for m in messages %}" + refusal + "{{ m.role }}:{{ m.content }};{% endfor %}")
    roles = ["system", "system", "user", "assistant", "system", "user"]
    assert it.prompt([Message(role, str(n)) for n, role in enumerate(roles, 1)]) == expected


NO_SWITCH = templates.template("")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("source", "thinking", "begun", "ending", "said", "heard"),
    [
        (templates.HERMES, None, None, "", "\n<think>a</think>b", ("a", "b")),
        (templates.HERMES, True, None, "", " <thin", ("", " <thin")),
        (templates.HERMES, False, None, "<think></think>", "b", ("", "b")),
        (templates.ALWAYS_THINKS, None, None, "<think>", "a</think>b", ("a", "b")),
        (templates.ALWAYS_THINKS, None, None, "<think>", "a</thi", ("a</thi", "")),
        (templates.ALWAYS_THINKS, False, None, "<think>\n</think>\n\n", "b", ("", "b")),
        (NO_SWITCH, False, None, "<think>\n\n</think>\n\n", "b", ("", "b")),
        (templates.HERMES, None, ("So", ""), "So", " b", ("", " b")),
        (templates.HERMES, None, ("", "Hm"), "<think>\nHm", " a</think>b", (" a", "b")),
        (templates.ALWAYS_THINKS, None, ("So", "Hm"), "<think>Hm\n</think>\n\nSo", " b", ("", " b")),
        (templates.ALWAYS_THINKS, None, ("<think>Hm", ""), "<think>Hm", " a</think>b", (" a", "b")),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_the_prompt_settles_whether_a_reply_starts_by_thinking(
    model, kind, source, thinking, begun, ending, said, heard
):
    it = model(source, kind)
    messages = [*ASKING, Message("assistant", *begun)] if begun else ASKING
    options = {"messages": messages, "thinking": thinking, "continues": bool(begun)}
    assert it.prompt(**options).endswith(f"assistant:{ending}")
    assert it.hears(said, **options)[:2] == heard


@pytest.mark.parametrize("kind", KINDS)
def test_thinking_is_closed_between_characters_once_its_budget_is_spent(model, kind):
    it = model(templates.ALWAYS_THINKS, kind)
    chat = it.chat(thinking_budget=2, schema={"type": "integer"})
    stream, wishes, tokens = TextStream(it.tokenizer, (), False, chat.layout), list("aé12".encode()), []
    while wishes:
        tokens.append(stream.forced_token() or wishes.pop(0))
        stream.push(tokens[-1])
    assert it.read(chat, tokens) == ("aé", "12", [])


def test_a_continued_answer_is_held_to_the_rest_of_its_schema(model):
    it, schema = model(templates.HERMES), {"type": "array", "items": {"type": "integer"}}
    chat = it.chat([*ASKING, Message("assistant", "[1,")], continues=True, schema=schema)
    jsonschema.validate(json.loads("[1," + it.read(chat, it.babble(chat, random.Random(0)))[1]), schema)
    with pytest.raises(RequestError, match="does not begin as the schema demands"):
        it.constraint(it.chat([*ASKING, Message("assistant", "Sure")], continues=True, schema=schema))


def test_no_special_token_can_hide_in_a_string(model):
    it = model(templates.HERMES, "control")
    constraint = it.constraint(it.chat(schema={"type": "string"}))
    constraint.advance(ord('"'))
    special = [0xFF, *it.tokenizer.controls.tokens.values()]
    assert not any(map(constraint.allows, special)) and not constraint.allowed()[special].any()


@pytest.mark.parametrize("source", [templates.HERMES, templates.TAGGED])
@pytest.mark.parametrize(
    ("inner", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
    ],
)
def test_an_unsupported_schema_is_refused_by_name_where_it_was_promised(model, source, inner, named):
    it, schema = (
        model(source),
        {"type": "object", "properties": {"a": inner}, "x-guidance": {"lenient": True}},
    )
    with pytest.raises(RequestError, match=f"in `format` is not supported: .*{named}") as refusal:
        it.constraint(it.chat(schema=schema, tools=TOOLS))
    assert refusal.value.field == "format" and "rule_" not in str(refusal.value)
    with pytest.raises(RequestError, match=f"tool 'odd' is not supported: .*{named}"):
        it.constraint(it.chat(tools=[*TOOLS, Tool("odd", "", schema, strict=True)]))
    assert it.constraint(it.chat(tools=[Tool("odd", "", schema)], tool_choice="required"))


def test_tags_cannot_promise_what_is_not_a_list_of_properties(model):
    it = model(templates.TAGGED)
    with pytest.raises(RequestError, match="'minProperties'"):
        it.constraint(it.chat(tools=[Tool("f", "", {"minProperties": 1}, strict=True)]))


def test_a_schema_past_the_limits_is_refused():
    nested = {}
    for _ in range(SCHEMA_NESTING - 1):
        nested = {"items": nested}
    check_schema(nested, "format")
    for schema, complaint in [({"items": nested}, "nested"), ({"title": "x" * SCHEMA_BYTES}, "bytes")]:
        with pytest.raises(RequestError, match=complaint):
            check_schema(schema, "format")


def chain_of_references(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def test_a_schema_that_would_end_the_process_is_refused(model):
    it, schema = model(templates.HERMES, "control"), chain_of_references(6000)
    with pytest.raises(RequestError, match="too complex"):
        it.constraint(it.chat(schema=schema))


def test_a_long_schema_that_is_sound_is_enforced(model):
    it, schema = model(templates.HERMES, "control"), chain_of_references(50) | {"title": "x" * 5000}
    assert it.hears("null", schema=schema)[1] == "null"


def test_a_long_reply_that_always_fits_does_not_run_the_lexer_dry(model):
    it, said = model(templates.HERMES), json.dumps("ab" * 12_000)
    assert it.read(it.chat(schema={"type": "string", "maxLength": 30_000}), list(said.encode()))[1] == said
