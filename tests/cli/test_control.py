import pytest

from tests.daemon import run_command


@pytest.fixture
def nexamux(daemon_env):
    def run(*arguments):
        result = run_command("nexamux", *arguments, env=daemon_env)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_pin_unpin_unload_and_load(nexamux, daemon):
    nexamux("pin", "tiny")
    assert daemon.model("tiny").pinned
    nexamux("unpin", "tiny")
    assert "tiny: 0 B of" in nexamux("unload", "tiny")
    nexamux("load", "tiny")
    assert all(daemon.model("tiny").resident_units)


def test_set_changes_shows_and_takes_back(nexamux, daemon):
    nexamux("set", "tiny", "--ttl", "5m", "--priority", "-2", "--context=64")
    model = daemon.model("tiny")
    assert (model.ttl, model.priority, model.context_length) == (300, -2, 64)
    assert "priority = -2" in nexamux("set", "tiny")
    nexamux("set", "tiny", "--ttl", "default", "--priority", "default", "--context", "default")
    model = daemon.model("tiny")
    assert (model.ttl, model.priority, model.context_length) == (None, 0, 512)


def test_chat_uses_an_aliass_defaults(nexamux, daemon):
    shown = nexamux("alias", "cold", "unruly", "--temperature", 0, "--max-tokens", 2, "--stop", '["a", "b"]')
    assert 'stop = ["a", "b"]' in shown
    assert nexamux("chat", "cold", "Hi") == "\\x00\\x00\n"
    nexamux("unalias", "cold")
    assert not daemon.status().aliases


def test_a_mistake_gets_one_line(daemon_env):
    result = run_command("nexamux", "set", "tiny", "--priorty", "1", env=daemon_env)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "did you mean `priority`" in line
