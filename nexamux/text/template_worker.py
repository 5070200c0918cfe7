"""The process that runs chat templates: a line of JSON in, a line of JSON out, until its input closes.

Jinja's sandbox stops a template from running code, but not from looping or filling memory, even while it is
being compiled. The kernel's limits on this process stop those. Run as: template_worker.py SECONDS BYTES
"""

import json
import resource
import signal
import sys
import time
from datetime import datetime
from typing import Any, NoReturn

from cachetools import LRUCache, cached
from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_MESSAGE_CHARACTERS = 500


class _RefusalError(Exception):
    """The template does not accept this conversation."""


class _GenerationTag(Extension):
    """Marks the assistant's text for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: object) -> NoReturn:
    raise _RefusalError(message)


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)


def _tojson(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@cached(LRUCache(32))
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    tree = environment.parse(source)
    for loop in tree.find_all(nodes.For):
        _leave_when_done(loop)
    return environment.from_string(tree)


def _leave_when_done(loop: nodes.For) -> None:
    """Gemma 4's templates search from each message, and once a flag is set idle through all the rest, in
    quadratic time. A pass that only tests a flag changes nothing, so neither would those after it."""
    match loop:
        case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as choice], test=None, else_=[]):
            match choice:
                case nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[] as idle):
                    pass
                case nodes.If(test=flag, body=[] as idle):
                    pass
                case _:
                    return
            match flag:
                case nodes.Getattr(node=nodes.Name(name=holder)) if holder not in (item, "loop"):
                    idle.append(nodes.Break(lineno=loop.lineno))


def _answer(source: str, variables: dict[str, Any], max_characters: int) -> tuple[str, str]:
    try:
        text = _compile(source).render(variables)
    except MemoryError:
        raise  # a new process starts with all its memory
    except _RefusalError as refusal:
        return "refused", str(refusal)[:_MAX_MESSAGE_CHARACTERS]
    except Exception as error:  # a template can provoke nearly any
        return "broken", f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_CHARACTERS]
    if len(text) > max_characters:
        return "broken", f"it wrote {len(text)} characters, far more than the conversation holds"
    return "rendered", text


def main(cpu_seconds: float, memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Unhandled, the timer's signal ends the process even inside a long C call.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        started = time.process_time()
        print(json.dumps([*_answer(*json.loads(line)), time.process_time() - started]), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
