from urllib.parse import urlsplit

import pytest

from nexamux import __version__
from tests.daemon import run_command


def complaint(*arguments):
    result = run_command("nexamuxd", *arguments)
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("name", ["nexamux", "nexamuxd"])
def test_version(name):
    assert run_command(name, "--version").stdout.strip() == __version__


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--models", "/no/such\x1b[2J"], "/no/such\\x1b[2J"),
        (["--config", "/no/such.toml"], "/no/such.toml"),
        (["--bugdet", "1g"], "--budget"),
        (["--budget", "lots"], "512MiB"),
        (["--host", "0.0.0.0", "--port", "0"], "secrets.token_urlsafe"),
        (["--host", "0.0.0.0", "--port", "0", "--api-key", " "], "needs an API key"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause):
    assert cause in complaint(*arguments)


def test_a_taken_port_gets_one_line(daemon):
    port = urlsplit(daemon.url).port
    assert f"Port {port} is taken" in complaint("--port", port)


def test_file_names_reach_the_log_escaped(daemon):
    daemon.status()
    assert "bro\\x1b[2Jken\\n" in daemon.log
    assert "\x1b" not in daemon.log
