"""A small chat template for each way of writing tool calls. They differ in little else."""


def template(call, first="", between="\n", last="", opening="", guard=""):
    """`call` is Jinja for `f`, a call's function; the rest surround a turn's calls or open a reply."""
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}" + guard + "<|im_start|>{{ m.role }}:"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        f"{{{{ {first!r} if loop.first else {between!r} }}}}{call}{{{{ {last!r} if loop.last }}}}"
        "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant:" + opening
    )


SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
_HERMES_CALL = "<tool_call>\n{{ f | tojson }}\n</tool_call>"
_ONE_CALL = "{% if (m.tool_calls or []) | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"

HERMES = template(_HERMES_CALL, opening=SWITCH)
ALWAYS_THINKS = template(_HERMES_CALL, opening="<think>")
TAGGED = template(
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>",
    opening=SWITCH,
)
LLAMA = template(
    "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}", guard=_ONE_CALL, opening=SWITCH
)
MISTRAL_LIST = template(
    "{{ {'name': f.name, 'arguments': f.arguments, 'id': c.id} | tojson }}",
    "[TOOL_CALLS][",
    ", ",
    "]",
    SWITCH,
)
MISTRAL = template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", between="", opening=SWITCH)
GEMMA_VALUE = (
    "{% macro v(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
    "{% for key in x | sort %}{{ key if key.isidentifier() else v(key) }}:"
    "{{ v(x[key]) }}{{ ',' if not loop.last }}"
    "{% endfor %}}{% elif x is sequence %}[{% for y in x %}{{ v(y) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ x | lower if x is boolean else x }}{% endif %}{% endmacro %}"
)
GEMMA = GEMMA_VALUE + template(
    "<|tool_call>call:{{ f.name }}{{ v(f.arguments) }}<tool_call|>", between="", opening=SWITCH
).replace("<think>", "<|channel>thought\n").replace("</think>", "<channel|>")
PYTHON = template(
    "{{ f.name }}({% for key, value in f.arguments.items() %}{{ key }}="
    "{{ value | tojson if value is iterable else value }}{{ ', ' if not loop.last }}{% endfor %})",
    "<|tool_call_start|>[",
    ", ",
    "]<|tool_call_end|>",
    SWITCH,
)
# As LFM2's first ones, it knows tools and results but not calls.
CALLS_IN_TEXT = template("", between="", opening=SWITCH)
UNKNOWN = template("<tool_call>{{ f.name }}({{ f.arguments | tojson }})</tool_call>", opening=SWITCH)

NATIVE = {
    "Hermes": HERMES,
    "Qwen XML": TAGGED,
    "Llama 3": LLAMA,
    "Mistral list": MISTRAL_LIST,
    "Mistral": MISTRAL,
    "Gemma 4": GEMMA,
    "Python": PYTHON,
}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
MARKERS += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
MARKERS += ["<|tool_call_start|>", "<|tool_call_end|>"]
