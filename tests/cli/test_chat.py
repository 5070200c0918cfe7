import os
import pty
import subprocess

from nexamux.cli.terminal import printable
from tests.daemon import PATIENCE_SECONDS, command, environment, run_command

GREEDY = ("--temperature", 0, "--max-tokens", 100)


def reply_to(daemon, *turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    body = {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 100}
    return daemon.call("/v1/chat/completions", body).json()["choices"][0]["message"]["content"]


def shown(reply):
    return printable(reply.replace("\r", ""), keep="\n\t") + "\n"


def test_printable_spells_out_what_a_terminal_would_obey():
    assert printable("é\x1b[2J\x9b\u202e\udce9\n\t", keep="\t") == "é\\x1b[2J\\x9b\\u202e\\udce9\\n\t"


def test_the_prompt_is_an_argument_or_all_of_a_pipe(daemon, daemon_env):
    expected = shown(reply_to(daemon, "one\ntwo"))
    assert run_command("nexamux", "chat", "tiny", "one\ntwo", *GREEDY, env=daemon_env).stdout == expected
    assert (
        run_command("nexamux", "chat", "tiny", *GREEDY, env=daemon_env, input="one\ntwo").stdout == expected
    )


def test_a_models_control_characters_are_spelt_out(daemon_env):
    assert (
        run_command("nexamux", "chat", "unruly", "Hi", *GREEDY, env=daemon_env).stdout == "\\x00" * 100 + "\n"
    )


def test_an_interactive_chat_remembers_earlier_turns(daemon, daemon_env, tmp_path):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"Hi\nMore\n\x04")
    result = subprocess.run(
        command("nexamux", "chat", "tiny", *GREEDY),
        env=environment(tmp_path, daemon_env),
        stdin=terminal,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=True,
    )
    os.close(keyboard)
    os.close(terminal)
    first = reply_to(daemon, "Hi")
    second = reply_to(daemon, "Hi", first, "More")
    assert second != reply_to(daemon, "More")
    assert f"> {shown(first)}> {shown(second)}" in result.stdout


def test_an_unknown_model_gets_the_known_names(daemon_env):
    result = run_command("nexamux", "chat", "nope", "Hi", env=daemon_env)
    assert (result.returncode, result.stdout) == (1, "") and "tiny" in result.stderr
