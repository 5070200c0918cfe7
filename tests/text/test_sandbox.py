import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from nexamux.errors import ModelError, RequestError
from nexamux.text import sandbox
from nexamux.text.sandbox import render_template

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def workers():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if any("template_worker" in part for part in child.cmdline())]


def end_workers():
    for worker in workers():
        worker.kill()
        worker.wait()


@pytest.fixture
def short_time_limit(monkeypatch):
    monkeypatch.setattr(sandbox, "CPU_SECONDS", 0.2)
    end_workers()  # a worker is given its limits when it starts
    yield
    end_workers()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb", "a\nb"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{% generation %}{{ word }}{% endgeneration %}!", "<é>!"),
        ("{{ {'b': word, 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}{{ [1, 2] | tojson(separators=(',', ':')) }}", "[\n 1\n][1,2]"),
    ],
)
def test_the_dialect_is_the_one_models_are_published_in(source, expected):
    assert render_template(source, {"word": "<é>"}) == expected


@pytest.mark.parametrize("unless_done", ["{% if not s.done %}", "{% if s.done %}{% else %}"])
def test_a_search_from_each_message_stops_once_it_is_done(unless_done):
    search = (
        f"{{% for j in range(i, n) %}}{unless_done}{{% set s.done = j > i %}}x{{% endif %}}{{% endfor %}}"
    )
    source = "{% for i in range(n) %}{% set s = namespace(done=false) %}" + search + "{% endfor %}"
    assert render_template(source, {"n": 5000}) == "x" * 9999


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{% if not m.done %}x{% endif %}", "xx"),
        ("{% if loop.first %}{% else %}x{% endif %}", "xx"),
        ("{% if not s.done %}{% else %}x{% endif %}", "xxx"),
        ("{% if not s.done %}y{% elif m.done %}x{% endif %}", "x"),
        ("{% if not s.done %}y{% endif %}x", "xxx"),
    ],
)
def test_a_loop_that_may_still_write_runs_to_its_end(body, expected):
    variables = {"all": [{}, {"done": True}, {}], "s": {"done": True}}
    assert render_template("{% for m in all %}" + body + "{% endfor %}", variables) == expected


def test_strftime_now():
    assert re.fullmatch(r"\d{4}-\d\d", render_template("{{ strftime_now('%Y-%m') }}", {}))


def test_raise_exception_blames_the_messages():
    with pytest.raises(RequestError, match="Roles must alternate") as caught:
        render_template("{{ raise_exception('Roles must alternate') }}", {})
    assert caught.value.field == "messages"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ nothing.here }}", "UndefinedError"),
        ("{{ raise_exception.__globals__.keys() }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'other.txt' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ 'a' * 1000000 }}", "wrote 1000000 characters"),
    ],
)
def test_a_broken_template_blames_the_model(source, cause):
    with pytest.raises(ModelError, match=cause):
        render_template(source, {"messages": []})


@pytest.mark.parametrize("source", [ENDLESS, "{{ 9 ** (9 ** 9) }}"])
def test_a_template_that_never_ends_is_stopped(short_time_limit, source):
    with pytest.raises(ModelError, match="did not finish"):
        render_template(source, {})
    assert render_template("{{ 1 + 1 }}", {}) == "2"


def test_nobody_queues_for_a_slow_template(short_time_limit):
    def failure(_):
        with pytest.raises(ModelError) as caught:
            render_template(source, {"endless": True})
        return str(caught.value)

    source = f"{{% if endless %}}{ENDLESS}{{% endif %}}done"
    with ThreadPoolExecutor(2) as pool:
        failures = list(pool.map(failure, range(40)))
    assert sum("one request at a time" in failure for failure in failures) > 30
    assert render_template(source, {}) == "done"
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: render_template(source, {}), range(20))) == {"done"}


def test_a_template_gets_no_more_than_its_memory():
    source = "{{ 'a'.center(size) | length }}"
    assert render_template(source, {"size": 1 << 20}) == str(1 << 20)
    with pytest.raises(ModelError, match="did not finish"):
        render_template(source, {"size": sandbox.MEMORY_BYTES})


def test_messages_too_large_to_render_blame_the_request():
    with pytest.raises(RequestError, match="too large"):
        render_template("{{ (text * 200) | length }}", {"text": "a" * (1 << 20)})


def test_a_worker_that_died_while_idle_is_replaced():
    render_template("a", {})
    end_workers()
    assert render_template("b", {}) == "b"


def test_threads_get_their_own_answers_from_at_most_two_workers():
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda i: render_template(f"{i % 3}:{{{{ i }}}}", {"i": i}), range(200)))
    assert texts == [f"{i % 3}:{i}" for i in range(200)]
    assert 1 <= len(workers()) <= 2
